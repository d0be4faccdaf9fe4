// SPDX-License-Identifier: GPL-2.0

//! User contexts on the RoCE device. A process gets one when it calls `ibv_open_device`.
//!
//! Each context has a user access region (UAR): the page of the doorbell BAR that only this process
//! may map. `libferry` is the device's libibverbs provider.

use super::Roce;
use crate::{
    hw::bars::DOORBELL_SIZE,
    verbs::uar::Uar, //
};
use ferry_abi::{
    admin::UarId,
    roce::{
        user::{
            AllocUcontextCmd,
            AllocUcontextResp, //
        },
        UAR_SIZE,
        VERSION, //
    }, //
};
use kernel::prelude::*;
use rdma::Caller;

/// A user context. The RDMA core drops it only after the process's mappings of its UAR are gone.
pub(crate) struct Context<'a> {
    pub(super) uar: Uar<'a>,
    /// What the provider was told. `ibv_import_device` asks for this response again, through
    /// `query_ucontext`.
    pub(super) response: AllocUcontextResp,
}

/// Returns the offset of a UAR's doorbell in the BAR of doorbells.
pub(super) fn doorbell_offset(uar: UarId) -> u32 {
    u32::from(uar.0) * UAR_SIZE
}

/// Refuses a provider that is built for another version of the device's interface, since the
/// provider writes WQEs and reads CQEs without the driver.
fn check_provider_version(roce: &Roce<'_>, caller: &mut Caller<'_>) -> Result {
    // The request's minimum size is 0, so a provider that sends none is read as having version 0.
    let request: AllocUcontextCmd = caller.udata().request(0)?;
    if request.reserved != 0 {
        return Err(EOPNOTSUPP);
    }
    if request.interface_version != u32::from(VERSION) {
        warn_ratelimited!(
            roce.hardware,
            "refused a libferry that is not built for version {} of the RoCE interface: \
             rebuild libferry from this driver's release of Ferry\n",
            VERSION
        );
        return Err(EPROTO);
    }
    Ok(())
}

impl<'a> Context<'a> {
    /// Allocates a UAR, and tells the provider where to map its doorbell.
    pub(super) fn new(roce: &Roce<'a>, caller: &mut Caller<'_>) -> Result<Self> {
        check_provider_version(roce, caller)?;
        let uar = Uar::new(&roce.hardware)?;
        let offset = doorbell_offset(uar.id());
        // `share` lets the process `mmap()` the page with the doorbell.
        let doorbell = roce.doorbells.share(caller, offset, DOORBELL_SIZE)?;
        let response = AllocUcontextResp {
            db_mmap_key: doorbell.key,
            max_inline_data: roce.features.queues.inline_buf_size,
            reserved: 0,
        };
        caller.udata().respond(&response)?;
        Ok(Self { uar, response })
    }
}
