// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! How control verbs fail, and that a failure leaves the objects as they were.
//!
//! The test plays the device. `device.complete(cookie, count)` writes a successful CQE: the
//! *cookie* names a work queue, and the *count* names a WQE by its sequence number in that queue,
//! from 0. The argument of `post_empty_send` is an arbitrary `wr_id`. `fail_next_command(error)`
//! makes the stand-in for the kernel refuse the next uverbs command with `error`.

use super::{
    fake_kernel::fail_next_command,
    fixture::{DEVICE_MAX_DEPTH, Device, MAX_INLINE, MAX_SGE},
};
use crate::{
    bindings as c, cq,
    device::version_mismatch_message,
    error::{EBUSY, EINVAL, ENOMEM, EOPNOTSUPP, EPROTO, Errno},
    pd, qp,
};
use std::ptr;

/// Returns the error of creating an RC QP whose attributes `change` has modified.
fn create_qp_error(change: impl FnOnce(&mut c::ibv_qp_init_attr_ex)) -> Option<Errno> {
    let device = Device::open();
    let mut attr = device.qp_attr(c::IBV_QPT_RC);
    change(&mut attr);
    device.create_qp(attr).err()
}

#[test]
fn a_qp_beyond_the_devices_limits_is_invalid() {
    let changes: [fn(&mut c::ibv_qp_cap); 5] = [
        |cap| cap.max_send_wr = DEVICE_MAX_DEPTH + 1,
        |cap| cap.max_recv_wr = u32::MAX,
        |cap| cap.max_send_sge = MAX_SGE as u32 + 1,
        |cap| cap.max_recv_sge = MAX_SGE as u32 + 1,
        |cap| cap.max_inline_data = MAX_INLINE as u32 + 1,
    ];
    for change in changes {
        assert_eq!(create_qp_error(|attr| change(&mut attr.cap)), Some(EINVAL));
    }
}

#[test]
fn a_qp_needs_a_pd_and_cqs_of_its_own_context() {
    let other = Device::open();
    assert_eq!(create_qp_error(|attr| attr.pd = other.pd), Some(EINVAL));
    let foreign_cq = create_qp_error(|attr| attr.send_cq = other.cq);
    assert_eq!(foreign_cq, Some(EINVAL));
    let null_cq = create_qp_error(|attr| attr.recv_cq = ptr::null_mut());
    assert_eq!(null_cq, Some(EINVAL));
}

#[test]
fn qp_features_that_the_device_lacks_are_not_supported() {
    let changes: [fn(&mut c::ibv_qp_init_attr_ex); 4] = [
        |attr| attr.qp_type = c::IBV_QPT_RAW_PACKET,
        |attr| attr.comp_mask |= c::IBV_QP_INIT_ATTR_RX_HASH,
        |attr| attr.send_ops_flags = c::IBV_QP_EX_WITH_TSO.into(),
        |attr| {
            attr.qp_type = c::IBV_QPT_UD;
            attr.send_ops_flags = c::IBV_QP_EX_WITH_SEND_WITH_INV.into();
        },
    ];
    for change in changes {
        assert_eq!(create_qp_error(change), Some(EOPNOTSUPP));
    }
}

#[test]
fn a_qp_that_the_kernel_refuses_leaves_its_cq_and_pd_unused() {
    let device = Device::open();
    fail_next_command(ENOMEM);
    let result = device.create_qp(device.qp_attr(c::IBV_QPT_RC));
    assert_eq!(result.err(), Some(ENOMEM));
    // SAFETY: The CQ is live, and is not used again.
    assert_eq!(unsafe { cq::destroy_cq(device.cq) }, 0);
    // SAFETY: The PD is live, and is not used again.
    assert_eq!(unsafe { pd::dealloc_pd(device.pd) }, 0);
}

#[test]
fn the_cq_and_the_pd_of_a_qp_are_busy() {
    let device = Device::open();
    // The QP is never destroyed, so it goes on using the CQ and the PD.
    device.qp(c::IBV_QPT_RC);
    // SAFETY: The CQ is live, and stays so because this fails.
    assert_eq!(unsafe { cq::destroy_cq(device.cq) }, EBUSY.0);
    // SAFETY: The PD is live, and stays so because this fails.
    assert_eq!(unsafe { pd::dealloc_pd(device.pd) }, EBUSY.0);
    assert_eq!(Errno::last(), EBUSY);
}

#[test]
fn a_refused_destroy_keeps_the_qp_but_a_removed_device_does_not() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    fail_next_command(EBUSY);
    // SAFETY: The QP is live, and stays so because this fails.
    assert_eq!(unsafe { qp::destroy_qp(qp.verbs) }, EBUSY.0);
    assert_eq!(qp.post_empty_send(1), Ok(()));

    // The kernel answers `EIO` once the device has been removed.
    fail_next_command(Errno(libc::EIO));
    // SAFETY: The QP is live, and is not used again.
    assert_eq!(unsafe { qp::destroy_qp(qp.verbs) }, 0);
    // SAFETY: The CQ is live, and is not used again.
    assert_eq!(unsafe { cq::destroy_cq(device.cq) }, 0);
}

#[test]
fn a_refused_reset_keeps_the_qps_completions() {
    let device = Device::open();
    let qp = device.qp(c::IBV_QPT_RC);
    qp.post_empty_send(7).unwrap();
    device.complete(qp.cmd.send_cookie, 0);
    fail_next_command(EINVAL);
    assert_eq!(qp.reset(), Err(EINVAL));
    assert_eq!(device.poll_wr_ids(), [7]);
}

#[test]
fn only_a_driver_of_another_version_gets_the_advice_to_rebuild() {
    for error in [EPROTO, EOPNOTSUPP] {
        let message = version_mismatch_message(error).unwrap();
        assert!(message.contains("rebuild libferry"), "{message}");
    }
    assert_eq!(version_mismatch_message(ENOMEM), None);
    // A status of 0 is success.
    assert_eq!(version_mismatch_message(Errno(0)), None);
}
