// SPDX-License-Identifier: GPL-2.0

//! Open device files.

use super::Efa;
use crate::verbs::uar::Uar;
use ferry_abi::{
    admin::UarId,
    user::{ContextRequest, ContextResponse},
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
            udata.request_prefix::<ContextRequest>()?,
            &efa.features.queues,
        );
        // A provider that does not know of a limit would break it.
        let limits = [
            (queues.max_tx_batch, ContextRequest::TX_BATCH),
            (queues.min_sq_depth, ContextRequest::MIN_SQ_DEPTH),
        ];
        if limits
            .iter()
            .any(|&(limit, bit)| limit != 0 && request.understands & bit == 0)
        {
            return Err(EOPNOTSUPP);
        }

        let uar = Uar::new(&efa.hardware)?;
        udata.respond(&ContextResponse {
            responses: ContextResponse::ALL_RESPONSES,
            sub_cqs: queues.sub_cqs,
            max_inline: queues.max_inline as u16,
            max_sq_bytes: queues.max_sq_bytes,
            max_tx_batch: queues.max_tx_batch,
            min_sq_depth: queues.min_sq_depth,
            max_inline_wide: efa.features.more_queues.max_inline_wide,
            ..Default::default()
        })?;
        Ok(Self { uar })
    }

    pub(crate) fn uar(&self) -> UarId {
        self.uar.id()
    }
}
