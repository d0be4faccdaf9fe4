// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The trait through which the shared code calls either kind of emulated NIC: the EFA or the RoCE
//! device.
//!
//! A *run* is one call in which a thread does some of a NIC's work. The *checker* is
//! `ferry run --check`, which finds mistakes in how programs use RDMA.

use super::{Nic, command::AdminCommand, wait::QpWait};
use crate::{
    bar::Region,
    check::{ConnectionAttr, QpAddress, RemoteBuffer},
    error::AdminError,
    random::Seed,
};
use ferry_abi::{admin::Opcode, io::Sge};
use std::{sync::Arc, time::Duration};
use vm_memory::MmapRegion;

/// Which of the doorbells in shared memory a device reads.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PollScope {
    All,
    /// The doorbells that are likely to have changed. The device gets to the others in later runs.
    Likely,
}

/// Whether a NIC's cable works, as `--fault link-down` and `link-up` set it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum LinkState {
    Up,
    Down,
}

/// What a kind of device adds to its [`Nic`]. Every method is called with the NIC locked.
pub(crate) trait Device {
    fn nic(&self) -> &Nic;

    fn nic_mut(&mut self) -> &mut Nic;

    /// Destroys the device's own objects. The [`Nic`] has been reset already.
    fn reset(&mut self);

    /// Executes an admin command. A device passes those that it does not handle to
    /// [`Nic::execute`].
    fn execute(&mut self, opcode: Opcode, admin: &mut AdminCommand<'_>) -> Result<(), AdminError>;

    /// Handles a write at `offset` in the doorbell BAR.
    fn write_doorbell(&mut self, offset: usize, value: u32);

    /// Handles a read of the doorbell BAR. `data` has been zeroed.
    fn read_doorbell_bar(&self, _offset: usize, _data: &mut [u8]) {}

    /// Handles a write to the BAR with the send queues.
    fn write_send_queue_bar(&mut self, _offset: usize, _data: &[u8]) {}

    /// Backs a BAR with memory that the guest writes without a trap.
    fn share_bar(&mut self, _region: Region, _memory: Arc<MmapRegion>) {}

    /// Reads the doorbells that are shared memory, and acts on those that have changed.
    fn poll_doorbells(&mut self, _scope: PollScope) {}

    /// Returns how long it is until the device needs a run, apart from the work that its [`Nic`]
    /// has scheduled.
    fn next_poll(&self) -> Option<Duration>;

    /// Raises the events that have built up since the last call. This is called at the end of a
    /// run, so that one interrupt serves many completions.
    fn raise_events(&mut self) {}

    fn set_link(&mut self, _state: LinkState) {}

    /// Restarts the device's own random streams from `seed`.
    fn reseed(&mut self, _seed: Seed) {}

    /// Returns whether `gid` is one of the device's addresses.
    fn has_gid(&self, gid: [u8; 16]) -> bool {
        self.nic().gid() == gid
    }

    /// Returns what each QP is waiting for, so that `ferry run` can explain a program that hangs.
    fn waits(&self) -> Vec<QpWait>;

    /// For the checker: returns the memory that a peer's WR would access through the QP `qp_num`.
    /// `remote` has the WR's remote address, rkey and length.
    fn resolve_remote_buffer(&mut self, qp_num: u32, remote: Sge) -> Option<RemoteBuffer>;

    /// For the checker: returns the attributes of the QP `destination` if that QP is connected, or
    /// else the attributes of a QP that is connected to `sender`.
    fn connection_attr(
        &mut self,
        _destination: QpAddress,
        _sender: QpAddress,
    ) -> Option<ConnectionAttr> {
        None
    }

    /// Tells the checker of the CQs that may have overrun without the device noticing.
    fn suspect_cq_overruns(&mut self) {}

    /// Returns how many objects of each kind the device has, for `ferry ctl objects --count`.
    fn object_counts(&self) -> Vec<(&'static str, usize)>;

    /// Returns a line about each object, for `ferry ctl objects`.
    fn describe_objects(&self) -> Vec<String>;
}
