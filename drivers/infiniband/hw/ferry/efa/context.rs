// SPDX-License-Identifier: GPL-2.0

//! User contexts on an EFA. A process gets one when it opens the device with `ibv_open_device`.
//!
//! Each context has a user access region (UAR): the pages of the device's BARs that only this
//! process may map.

use super::Efa;
use crate::verbs::uar::Uar;
use ferry_abi::{
    admin::UarId,
    user::{
        AllocUcontextCmd,
        AllocUcontextResp, //
    }, //
};
use kernel::prelude::*;
use rdma::Udata;

/// A user context. The RDMA core drops it only after the process's mappings of its UAR are gone.
pub(crate) struct Context<'a> {
    uar: Uar<'a>,
}

impl<'a> Context<'a> {
    /// Allocates a UAR, and tells the provider the device's limits.
    pub(crate) fn new(efa: &Efa<'a>, udata: &Udata) -> Result<Self> {
        // The request's size is not checked, so fields that a provider does not send read as 0.
        let request = udata.request_prefix::<AllocUcontextCmd>()?;
        let limits = &efa.features.queues;

        // A provider that is too old to know of one of the device's limits would exceed it, and so
        // is refused.
        let mut required_caps = 0;
        if limits.max_tx_batch != 0 {
            required_caps |= AllocUcontextCmd::TX_BATCH;
        }
        if limits.min_sq_depth != 0 {
            required_caps |= AllocUcontextCmd::MIN_SQ_WR;
        }
        if required_caps & !request.supported_caps != 0 {
            return Err(EOPNOTSUPP);
        }

        let uar = Uar::new(&efa.hardware)?;
        udata.respond(&AllocUcontextResp {
            cmds_supp_udata_mask: AllocUcontextResp::SUPP_UDATA_ALL,
            sub_cqs_per_cq: limits.sub_cqs_per_cq,
            inline_buf_size: limits.inline_buf_size as u16,
            max_llq_size: limits.max_llq_size,
            max_tx_batch: limits.max_tx_batch,
            min_sq_wr: limits.min_sq_depth,
            inline_buf_size_ex: efa.features.more_queues.inline_buf_size_ex,
            ..Default::default()
        })?;
        Ok(Self { uar })
    }

    /// Returns the number of the UAR that has the doorbells of the context's queues.
    pub(crate) fn uar(&self) -> UarId {
        self.uar.id()
    }
}
