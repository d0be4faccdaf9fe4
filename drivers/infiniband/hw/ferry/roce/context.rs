// SPDX-License-Identifier: GPL-2.0

//! Open device files.

use super::Roce;
use crate::{
    hw::bars::DOORBELL_SIZE,
    verbs::uar::Uar, //
};
use ferry_abi::{
    admin::UarId,
    roce::{
        user::{AllocUcontextCmd, AllocUcontextResp},
        UAR_SIZE, VERSION,
    }, //
};
use kernel::prelude::*;
use rdma::Caller;

/// The core drops it only once the process's mappings are gone.
pub(crate) struct Context<'a> {
    pub(super) uar: Uar<'a>,
    pub(super) response: AllocUcontextResp,
}

/// Where a UAR's doorbell is in the BAR.
pub(super) fn doorbell_of(uar: UarId) -> u32 {
    u32::from(uar.0) * UAR_SIZE
}

/// Refuses a provider that is built for another version of the device's interface, since the
/// provider writes WQEs and reads CQEs without the driver.
fn check_provider_version(roce: &Roce<'_>, caller: &mut Caller<'_>) -> Result {
    // A provider that sends no command is read as having version 0.
    let command: AllocUcontextCmd = caller.udata().request(0)?;
    if command.reserved != 0 {
        return Err(EOPNOTSUPP);
    }
    if command.interface_version != u32::from(VERSION) {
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
    pub(super) fn new(roce: &Roce<'a>, caller: &mut Caller<'_>) -> Result<Self> {
        check_provider_version(roce, caller)?;
        let uar = Uar::new(&roce.hardware)?;
        let response = AllocUcontextResp {
            db_mmap_key: roce
                .doorbells
                .share(caller, doorbell_of(uar.id()), DOORBELL_SIZE)?
                .key,
            max_inline_data: roce.features.queues.inline_buf_size,
            reserved: 0,
        };
        caller.udata().respond(&response)?;
        Ok(Self { uar, response })
    }
}
