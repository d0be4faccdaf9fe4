// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Definitions of the libibverbs functions that the tested verbs call. A uverbs command succeeds,
//! unless [`fail_next_command`] has been called or it would open a context. If the command has a
//! driver's part, the test can read that part afterwards.
//!
//! The test program is not linked with libibverbs. A test of another verb fails to link until the
//! functions that the verb calls are added here.

use crate::{bindings as c, error::Errno};
use ferry_abi::roce::{io::AddressVector, user::CreateAhResp};
use std::{
    cell::{Cell, RefCell},
    ffi::{c_int, c_void},
    slice,
};
use zerocopy::FromBytes;

/// The number of every QP. The value is arbitrary.
pub(super) const QP_NUM: u32 = 0x42;

/// The address vector of every AH. The values are arbitrary.
pub(super) const AV: AddressVector = AddressVector {
    dgid: [0xfe; 16],
    sl_tclass_flowlabel: 0x1234,
    dmac: [2, 0, 0, 0, 0, 1],
    sgid_index: 3,
    hop_limit: 64,
};

// Each test runs on a thread of its own, so these variables are private to one test.
thread_local! {
    // The error number that the next command returns, or 0. Taking it leaves 0.
    static NEXT_STATUS: Cell<c_int> = const { Cell::new(0) };
    // The driver's part of the last command that `accept` has seen.
    static LAST_COMMAND: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// Makes this thread's next command fail with `error`.
pub(super) fn fail_next_command(error: Errno) {
    NEXT_STATUS.set(error.0);
}

/// Returns the driver's part of the last command that had one.
pub(super) fn last_driver_cmd<T: FromBytes>() -> T {
    LAST_COMMAND.with_borrow(|bytes| T::read_from_bytes(bytes).unwrap())
}

/// Keeps the driver's part of a command, and returns the command's status.
///
/// # Safety
///
/// `cmd` must be readable for `cmd_size` bytes.
unsafe fn accept<Core>(cmd: *mut Core, cmd_size: usize) -> c_int {
    let driver_cmd = cmd.wrapping_add(1).cast::<u8>();
    // SAFETY: The driver's part is the rest of the `cmd_size` readable bytes.
    let bytes = unsafe { slice::from_raw_parts(driver_cmd, cmd_size - size_of::<Core>()) };
    LAST_COMMAND.set(bytes.to_vec());
    NEXT_STATUS.take()
}

/// Defines C functions that take the place of libibverbs'.
macro_rules! replace {
    ($(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        /// # Safety
        ///
        /// The arguments must be valid for libibverbs' function of this name.
        // SAFETY: The test program is not linked with the library that defines this name.
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> c_int $body

        // Fails to compile unless the function has the type that the header declares.
        const _: () = { let _ = [c::$name, $name]; };
    )*};
}

replace! {
    fn ibv_dontfork_range(_base: *mut c_void, _size: usize) { 0 }
    fn ibv_dofork_range(_base: *mut c_void, _size: usize) { 0 }
    fn ibv_cmd_dealloc_pd(_pd: *mut c::ibv_pd) { NEXT_STATUS.take() }
    fn ibv_cmd_destroy_cq(_cq: *mut c::ibv_cq) { NEXT_STATUS.take() }
    fn ibv_cmd_destroy_qp(_qp: *mut c::ibv_qp) { NEXT_STATUS.take() }
    fn ibv_cmd_destroy_srq(_srq: *mut c::ibv_srq) { NEXT_STATUS.take() }

    fn ibv_cmd_create_ah(
        _pd: *mut c::ibv_pd,
        _ah: *mut c::ibv_ah,
        _attr: *mut c::ibv_ah_attr,
        resp: *mut c::ib_uverbs_create_ah_resp,
        _resp_size: usize,
    ) {
        let driver_resp = resp.wrapping_add(1).cast::<CreateAhResp>();
        // SAFETY: The provider's buffer has the driver's response after ib_core's.
        unsafe { driver_resp.write(CreateAhResp { av: AV, reserved: 0 }) };
        NEXT_STATUS.take()
    }

    // The three `ferry_*` functions replace those of `tools/provider/src/helpers.c` that the
    // provider refers to. If one were missing, the linker would take that whole file, which needs
    // the real libibverbs.
    fn ferry_get_context(
        _context: *mut c::verbs_context,
        _cmd: *mut c::ibv_get_context,
        _cmd_size: usize,
        _resp: *mut c::ib_uverbs_get_context_resp,
        _resp_size: usize,
    ) {
        libc::ENOSYS
    }

    fn ferry_query_context(_context: *mut c::ibv_context, _resp: *mut c_void, _resp_size: usize) {
        libc::ENOSYS
    }

    fn ferry_create_cq(
        context: *mut c::ibv_context,
        _attr: *const c::ibv_cq_init_attr_ex,
        cq: *mut c::verbs_cq,
        cmd: *mut c::ibv_create_cq_ex,
        cmd_size: usize,
        _resp: *mut c::ib_uverbs_ex_create_cq_resp,
        _resp_size: usize,
    ) {
        // SAFETY: `cq` is new, and starts with an `ibv_cq`.
        unsafe { (*cq.cast::<c::ibv_cq>()).context = context };
        // SAFETY: `cmd` has `cmd_size` bytes.
        unsafe { accept(cmd, cmd_size) }
    }

    fn ibv_cmd_create_qp_ex(
        context: *mut c::ibv_context,
        qp: *mut c::verbs_qp,
        _attr: *mut c::ibv_qp_init_attr_ex,
        cmd: *mut c::ibv_create_qp,
        cmd_size: usize,
        _resp: *mut c::ib_uverbs_create_qp_resp,
        _resp_size: usize,
    ) {
        // SAFETY: `qp` is new, and starts with an `ibv_qp`.
        let qp = unsafe { &mut *qp.cast::<c::ibv_qp>() };
        qp.context = context;
        qp.qp_num = QP_NUM;
        // SAFETY: `cmd` has `cmd_size` bytes.
        unsafe { accept(cmd, cmd_size) }
    }

    fn ibv_cmd_modify_qp(
        _qp: *mut c::ibv_qp,
        _attr: *mut c::ibv_qp_attr,
        _attr_mask: c_int,
        _cmd: *mut c::ibv_modify_qp,
        _cmd_size: usize,
    ) {
        NEXT_STATUS.take()
    }

    fn ibv_cmd_create_srq_ex(
        context: *mut c::ibv_context,
        srq: *mut c::verbs_srq,
        _attr: *mut c::ibv_srq_init_attr_ex,
        cmd: *mut c::ibv_create_xsrq,
        cmd_size: usize,
        _resp: *mut c::ib_uverbs_create_srq_resp,
        _resp_size: usize,
    ) {
        // SAFETY: `srq` is new.
        unsafe { (*srq).srq.context = context };
        // SAFETY: `cmd` has `cmd_size` bytes.
        unsafe { accept(cmd, cmd_size) }
    }

    fn ibv_cmd_modify_srq(
        _srq: *mut c::ibv_srq,
        _attr: *mut c::ibv_srq_attr,
        _attr_mask: c_int,
        cmd: *mut c::ibv_modify_srq,
        cmd_size: usize,
    ) {
        // SAFETY: `cmd` has `cmd_size` bytes.
        unsafe { accept(cmd, cmd_size) }
    }
}
