// SPDX-License-Identifier: GPL-2.0

//! EFA's AHs.
//!
//! The device allows only one AH for each PD and destination GID, but verbs allow any number. So
//! the verbs' AHs with the same PD and GID share one AH in the device.
//!
//! A `Handle<D, M>` owns an object in the device, the admin command `D` that destroys the object,
//! and the memory `M` that the object uses. `Handle::live` returns that command, which holds the
//! object's number, unless the object may have been destroyed.

use super::{
    Efa,
    Pd, //
};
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
    verbs::{
        check_no_request,
        shared::{
            SharedObjects,
            SharedRef, //
        }, //
    }, //
};
use ferry_abi::{
    admin::{
        AhId,
        CreateAh,
        DeallocPd,
        DestroyAh, //
    },
    user::CreateAhResp, //
};
use kernel::prelude::*;
use rdma::{
    Gid,
    Udata, //
};

/// The AHs that one PD has in the device, by their destination GIDs.
pub(crate) type AhCache<'a> = SharedObjects<Gid, Handle<'a, DestroyAh>>;

/// An AH as verbs see it.
pub(crate) struct Ah<'a> {
    /// The number of the device's AH, which send WQEs hold.
    id: AhId,
    device_ah: SharedRef<Gid, Handle<'a, DestroyAh>>,
}

impl Create for CreateAh {
    type Destroy = DestroyAh;

    fn destroy_command(&self, &ah: &AhId) -> DestroyAh {
        DestroyAh { ah, pd: self.pd }
    }

    /// Lists the objects that must outlive this one, each named by the command that destroys it.
    fn parents(&self) -> ParentIds {
        ObjectId::list([ObjectId::of(&DeallocPd { pd: self.pd })])
    }
}

impl<'a> Ah<'a> {
    /// Creates an AH for `dgid`. The device is asked only if `pd` has no AH for that GID yet.
    pub(crate) fn new(
        efa: &Efa<'a>,
        pd: &Pd<'a>,
        dgid: Gid,
        udata: Option<&Udata>,
    ) -> Result<Self> {
        check_no_request(udata)?;
        let command = CreateAh {
            dest_addr: dgid.0,
            pd: pd.id()?,
        };
        let create = || {
            // An earlier AH for this GID may still be in the device because its destroy has failed.
            // The device would then refuse the new AH, so retry such destroys first.
            efa.hardware.retry_deferred();
            let (handle, _) = Handle::create(&efa.hardware, &command, ())?;
            Ok(handle)
        };
        let cache = &pd.specific;
        // The last closure reads the AH's number, whether the AH is new or the PD already had it.
        let (device_ah, id) = cache.get_or_create(dgid, create, |handle| Ok(handle.live()?.ah))?;
        if let Some(udata) = udata {
            udata.respond(&CreateAhResp {
                efa_address_handle: id,
                ..Default::default()
            })?;
        }
        Ok(Self { id, device_ah })
    }

    /// Destroys the device's AH, unless another AH shares it.
    pub(crate) fn try_destroy(&self) -> Result {
        self.device_ah.try_release(Handle::try_destroy)
    }
}

impl AsRef<AhId> for Ah<'_> {
    fn as_ref(&self) -> &AhId {
        &self.id
    }
}
