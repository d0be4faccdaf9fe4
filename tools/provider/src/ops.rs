// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The table of verbs that libibverbs calls on a context. A verb that is not listed fails with
//! `EOPNOTSUPP`, or gets libibverbs' default.

use crate::{ah, bindings as c, context, cq, mr, mw, pd, qp, srq, xrcd};

/// Returns the provider's verbs, except for `free_context`, which [`device`](crate::device) adds.
pub(crate) fn context_ops() -> c::verbs_context_ops {
    c::verbs_context_ops {
        advise_mr: Some(c::ibv_cmd_advise_mr),
        alloc_mw: Some(mw::alloc_mw),
        alloc_parent_domain: Some(pd::alloc_parent_domain),
        alloc_pd: Some(pd::alloc_pd),
        alloc_td: Some(pd::alloc_td),
        attach_mcast: Some(c::ibv_cmd_attach_mcast),
        bind_mw: Some(mw::bind_mw),
        close_xrcd: Some(xrcd::close_xrcd),
        create_ah: Some(ah::create_ah),
        create_cq: Some(cq::create_cq),
        create_cq_ex: Some(cq::create_cq_ex),
        create_qp: Some(qp::create_qp),
        create_qp_ex: Some(qp::create_qp_ex),
        create_srq: Some(srq::create_srq),
        create_srq_ex: Some(srq::create_srq_ex),
        dealloc_mw: Some(mw::dealloc_mw),
        dealloc_pd: Some(pd::dealloc_pd),
        dealloc_td: Some(pd::dealloc_td),
        dereg_mr: Some(mr::dereg_mr),
        destroy_ah: Some(ah::destroy_ah),
        destroy_cq: Some(cq::destroy_cq),
        destroy_qp: Some(qp::destroy_qp),
        destroy_srq: Some(srq::destroy_srq),
        detach_mcast: Some(c::ibv_cmd_detach_mcast),
        get_srq_num: Some(srq::get_srq_num),
        import_mr: Some(mr::import_mr),
        import_pd: Some(pd::import_pd),
        modify_cq: Some(cq::modify_cq),
        modify_qp: Some(qp::modify_qp),
        modify_srq: Some(srq::modify_srq),
        open_qp: Some(qp::open_qp),
        open_xrcd: Some(xrcd::open_xrcd),
        poll_cq: Some(cq::poll_cq),
        post_recv: Some(qp::post_recv),
        post_send: Some(qp::post_send),
        post_srq_recv: Some(srq::post_srq_recv),
        query_device_ex: Some(context::query_device_ex),
        query_port: Some(context::query_port),
        query_qp: Some(qp::query_qp),
        query_rt_values: Some(context::query_rt_values),
        query_srq: Some(srq::query_srq),
        reg_dmabuf_mr: Some(mr::reg_dmabuf_mr),
        reg_mr: Some(mr::reg_mr),
        req_notify_cq: Some(cq::req_notify_cq),
        rereg_mr: Some(mr::rereg_mr),
        resize_cq: Some(cq::resize_cq),
        unimport_mr: Some(mr::unimport_mr),
        unimport_pd: Some(pd::unimport_pd),
        ..Default::default()
    }
}
