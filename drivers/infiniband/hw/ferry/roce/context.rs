// SPDX-License-Identifier: GPL-2.0

//! Open device files.

use super::Roce;
use crate::{
    hw::bars::DOORBELL,
    verbs::uar::Uar, //
};
use ferry_abi::{
    admin::UarId,
    roce::{user::ContextResponse, UAR_SIZE}, //
};
use kernel::prelude::*;
use rdma::Caller;

/// The core drops it only once the process's mappings are gone.
pub(crate) struct Context<'a> {
    pub(super) uar: Uar<'a>,
    pub(super) response: ContextResponse,
}

/// Where a UAR's doorbell is in the BAR.
pub(super) fn doorbell_of(uar: UarId) -> u32 {
    u32::from(uar.0) * UAR_SIZE
}

impl<'a> Context<'a> {
    pub(super) fn new(roce: &Roce<'a>, caller: &mut Caller<'_>) -> Result<Self> {
        caller.udata().no_request()?;
        let uar = Uar::new(&roce.hardware)?;
        let response = ContextResponse {
            doorbell_key: roce
                .doorbells
                .share(caller, doorbell_of(uar.id()), DOORBELL)?
                .key,
            max_inline: roce.features.queues.max_inline,
            reserved: 0,
        };
        caller.udata().respond(&response)?;
        Ok(Self { uar, response })
    }
}
