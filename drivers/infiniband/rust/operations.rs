// SPDX-License-Identifier: GPL-2.0

//! The verbs that every driver has.

use crate::{
    qp,
    AccessFlags,
    AhAttr,
    Caller,
    CqInit,
    DeviceAttr,
    Gid,
    Keys,
    PortAttr,
    Udata,
    User,
    UserMemory, //
};
use kernel::prelude::*;

/// The state of one device, and its verbs.
///
/// Every method may sleep, and any number may run at once, also on the same object. Some run while
/// the device is being registered and unregistered. Where a method takes an optional [`User`] or
/// [`Udata`], `None` means that a kernel client is calling.
///
/// # Examples
///
/// ```
/// use rdma::{Operations, User};
///
/// /// An object tells the device when it goes.
/// struct Pd(u16);
///
/// impl Drop for Pd {
///     fn drop(&mut self) {
///         pr_debug!("PD {} is free again\n", self.0);
///     }
/// }
///
/// /// The body of an `alloc_pd`. A `Result` serves as the initialiser.
/// fn alloc_pd<T: Operations>(user: Option<&mut User<'_, T>>) -> impl PinInit<Pd, Error> {
///     let pd = Pd(7);
///     // If the process cannot be answered, the object is dropped.
///     user.map_or(Ok(()), |user| user.udata().respond(&u32::from(pd.0))).map(|()| pd)
/// }
/// ```
#[vtable]
pub trait Operations: Send + Sync + Sized {
    /// The `RDMA_DRIVER_*` number by which libibverbs picks a provider.
    const DRIVER_ID: u32;
    /// The version of the structures that the driver exchanges with its provider.
    const ABI_VERSION: u32;

    /// Whether making or dropping an address handle may sleep.
    ///
    /// If so, a kernel client that cannot sleep gets `EOPNOTSUPP` for both. If not, both are also
    /// called in atomic context, without a user.
    const AH_MAY_SLEEP: bool = true;

    /// What the driver keeps for an open device file.
    type Context: Send + Sync;
    /// A protection domain.
    type Pd: Send + Sync;
    /// An address handle.
    type Ah: Send + Sync;
    /// A completion queue.
    type Cq: Send + Sync;
    /// A queue pair.
    type Qp: Send + Sync;
    /// A memory region.
    type Mr: Send + Sync;

    /// The device's limits.
    fn query_device(&self, udata: Option<&Udata>) -> Result<DeviceAttr>;

    /// A port's state. Ports are numbered from 1, and the core has checked `port`.
    fn query_port(&self, port: u32) -> Result<PortAttr>;

    /// An entry of a port's address table. The core keeps that of a RoCE port itself.
    fn query_gid(&self, _port: u32, _index: u32) -> Result<Gid> {
        Err(EOPNOTSUPP)
    }

    /// An entry of a port's partition table.
    fn query_pkey(&self, port: u32, index: u16) -> Result<u16>;

    /// A process opens the device.
    fn alloc_context(&self, caller: &mut Caller<'_>) -> impl PinInit<Self::Context, Error>;

    /// Makes a protection domain.
    fn alloc_pd(&self, user: Option<&mut User<'_, Self>>) -> impl PinInit<Self::Pd, Error>;

    /// Makes an address handle.
    fn create_ah(
        &self,
        pd: &Self::Pd,
        attr: &AhAttr,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Ah, Error>;

    /// Makes a completion queue.
    fn create_cq(
        &self,
        init: &mut CqInit,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Cq, Error>;

    /// Makes a queue pair.
    fn create_qp(
        &self,
        init: &mut qp::Init<'_, Self>,
        user: Option<&mut User<'_, Self>>,
    ) -> impl PinInit<Self::Qp, Error>;

    /// Changes the attributes that `mask` names. The driver checks the transition.
    fn modify_qp(
        &self,
        qp: &Self::Qp,
        attr: &qp::Attr,
        mask: qp::Mask,
        udata: Option<&Udata>,
    ) -> Result;

    /// Reads at least the attributes that `mask` names.
    fn query_qp(&self, qp: &Self::Qp, mask: qp::Mask) -> Result<qp::Attr>;

    /// Registers a user's memory, which work requests will address from `iova`, and sets `keys`.
    fn reg_user_mr(
        &self,
        pd: &Self::Pd,
        memory: UserMemory<'_>,
        iova: u64,
        access: AccessFlags,
        keys: &mut Keys,
        udata: &Udata,
    ) -> impl PinInit<Self::Mr, Error>;

    /// [May refuse](crate#destruction) a process's call to destroy a protection domain.
    fn try_dealloc_pd(&self, _pd: &Self::Pd) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destruction) a process's call to destroy an address handle.
    fn try_destroy_ah(&self, _ah: &Self::Ah) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destruction) a process's call to destroy a completion queue.
    fn try_destroy_cq(&self, _cq: &Self::Cq) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destruction) a process's call to destroy a queue pair.
    fn try_destroy_qp(&self, _qp: &Self::Qp) -> Result {
        Ok(())
    }

    /// [May refuse](crate#destruction) a process's call to destroy a region that is not paged
    /// on demand.
    fn try_dereg_mr(&self, _mr: &Self::Mr) -> Result {
        Ok(())
    }

    /// Tells the driver of a call that was refused without asking it, in case it counts errors.
    fn note_refusal(&self, _call: Refused) {}
}

/// A call that this crate can refuse by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refused {
    /// A process's `mmap`.
    Mmap,
    /// Making a queue pair with a transport, flags or a shared receive queue that is not offered.
    CreateQp,
}
