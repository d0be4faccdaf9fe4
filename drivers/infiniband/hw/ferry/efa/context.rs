// SPDX-License-Identifier: GPL-2.0

//! Open device files.

use super::Efa;
use crate::verbs::uar::Uar;
use ferry_abi::{
    admin::UarId,
    user::{AllocUcontextCmd, AllocUcontextResp},
};
use kernel::prelude::*;
use rdma::Udata;

/// The core drops it only once the process's mappings are gone.
pub(crate) struct Context<'a> {
    uar: Uar<'a>,
}

impl<'a> Context<'a> {
    pub(crate) fn new(efa: &Efa<'a>, udata: &Udata) -> Result<Self> {
        let (request, queues) = (
            udata.request_prefix::<AllocUcontextCmd>()?,
            &efa.features.queues,
        );
        // A provider that does not know of a limit would break it.
        let limits = [
            (queues.max_tx_batch, AllocUcontextCmd::TX_BATCH),
            (queues.min_sq_depth, AllocUcontextCmd::MIN_SQ_WR),
        ];
        if limits
            .iter()
            .any(|&(limit, bit)| limit != 0 && request.supported_caps & bit == 0)
        {
            return Err(EOPNOTSUPP);
        }

        let uar = Uar::new(&efa.hardware)?;
        udata.respond(&AllocUcontextResp {
            cmds_supp_udata_mask: AllocUcontextResp::SUPP_UDATA_ALL,
            sub_cqs_per_cq: queues.sub_cqs_per_cq,
            inline_buf_size: queues.inline_buf_size as u16,
            max_llq_size: queues.max_llq_size,
            max_tx_batch: queues.max_tx_batch,
            min_sq_wr: queues.min_sq_depth,
            inline_buf_size_ex: efa.features.more_queues.inline_buf_size_ex,
            ..Default::default()
        })?;
        Ok(Self { uar })
    }

    pub(crate) fn uar(&self) -> UarId {
        self.uar.id()
    }
}
