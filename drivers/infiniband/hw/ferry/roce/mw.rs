// SPDX-License-Identifier: GPL-2.0

//! The verbs for MWs.
//!
//! The driver only allocates and frees MWs. A process binds them with WRs on a send queue.
//!
//! A `Handle<D>` owns an object in the device, and the admin command `D` that destroys the object.

use super::Roce;
use crate::{
    hw::{
        handle::{
            Create,
            Handle, //
        },
        hardware::{
            ObjectId,
            ParentIds, //
        }, //
    },
    verbs::pd::Pd, //
};
use ferry_abi::{
    admin::{
        DeallocPd,
        Key, //
    },
    roce::admin::{
        AllocMw,
        DeallocMw, //
    }, //
};
use kernel::prelude::*;
use rdma::MwType;

impl Create for AllocMw {
    type Destroy = DeallocMw;

    fn destroy_command(&self, &rkey: &Key) -> DeallocMw {
        DeallocMw { rkey }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DeallocPd { pd: self.pd })])
    }
}

impl<'a> rdma::MwOperations for Roce<'a> {
    type Mw = Handle<'a, DeallocMw>;

    fn alloc_mw(
        &self,
        pd: &Pd<'a>,
        mw_type: MwType,
        rkey: &mut u32,
    ) -> impl PinInit<Self::Mw, Error> {
        let command = AllocMw {
            pd: pd.id()?,
            mw_type: mw_type as u16,
        };
        let (handle, key) = Handle::create(&self.hardware, &command, ())?;
        *rkey = key.0;
        Ok(handle)
    }

    fn try_dealloc_mw(&self, mw: &Self::Mw) -> Result {
        mw.try_destroy()
    }
}
