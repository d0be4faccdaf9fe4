// SPDX-License-Identifier: GPL-2.0

//! User access regions: each process's own pages of the BARs, and the kernel's.

use crate::{
    device::Ferry,
    handle::Handle,
    shared::{Lease, Shared}, //
};
use ferry_abi::{
    admin::{AllocUar, DeallocUar, UarId},
    user::{ContextRequest, ContextResponse}, //
};
use kernel::prelude::*;
use rdma::Udata;

type Uar<'a> = Handle<'a, DeallocUar>;

/// The one region of all kernel clients. It exists only while they have queues.
pub(crate) type KernelUar<'a> = Shared<(), Uar<'a>>;
pub(crate) type KernelUarLease<'a> = Lease<(), Uar<'a>>;

fn alloc_uar<'a>(ferry: &Ferry<'a>) -> Result<Uar<'a>> {
    Ok(
        Handle::create(&ferry.hardware, &AllocUar {}, 0, (), |&uar| DeallocUar {
            uar,
        })?
        .0,
    )
}

pub(crate) fn lease_kernel_uar<'a>(ferry: &Ferry<'a>) -> Result<(KernelUarLease<'a>, UarId)> {
    ferry
        .kernel_uar
        .lease((), || alloc_uar(ferry), |uar| uar.destroy.uar)
}

/// An open device file. The core drops it only once the process's mappings are gone.
pub(crate) struct Context<'a>(Uar<'a>);

impl<'a> Context<'a> {
    pub(crate) fn new(ferry: &Ferry<'a>, udata: &Udata) -> Result<Self> {
        let (request, queues) = (
            udata.request_prefix::<ContextRequest>()?,
            &ferry.features.queues,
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

        let uar = alloc_uar(ferry)?;
        let max_inline = queues.max_inline as u16;
        udata.respond(&ContextResponse {
            responses: ContextResponse::ALL_RESPONSES,
            sub_cqs: queues.sub_cqs,
            max_inline,
            max_sq_bytes: queues.max_sq_bytes,
            max_tx_batch: queues.max_tx_batch,
            min_sq_depth: queues.min_sq_depth,
            max_inline_wide: max_inline,
            ..Default::default()
        })?;
        Ok(Self(uar))
    }

    pub(crate) fn uar(&self) -> UarId {
        self.0.destroy.uar
    }
}
