// SPDX-License-Identifier: GPL-2.0

//! Fails to compile unless `include/uapi/rdma/ferry-abi.h` agrees with [`ferry_abi::roce::user`].
//!
//! It is part of both the module and `libferry`, and adds no code to either.

use core::mem::{align_of, offset_of, size_of};
use ferry_abi::roce::{io::Address, user};

#[allow(dead_code, non_camel_case_types, unreachable_pub, clippy::all)]
mod c {
    include!(env!("FERRY_ABI_BINDINGS"));
}

#[allow(dead_code, reason = "rustc does not count uses in unnamed constants")]
const fn field_size<T, F>(_: fn(&T) -> &F) -> usize {
    size_of::<F>()
}

/// Compares structures field by field. The fields must fill them, so that none can be left out.
macro_rules! same {
    ($($c:ident = $rust:ty { $($field:ident),* })*) => {$(
        const _: () = {
            assert!(size_of::<c::$c>() == size_of::<$rust>());
            assert!(align_of::<c::$c>() == align_of::<$rust>());
            let mut covered = 0;
            $(
                let size = field_size(|it: &$rust| &it.$field);
                assert!(field_size(|it: &c::$c| &it.$field) == size);
                assert!(offset_of!(c::$c, $field) == offset_of!($rust, $field));
                covered += size;
            )*
            assert!(covered == size_of::<$rust>());
        };
    )*};
}

const _: () = assert!(c::FERRY_UVERBS_ABI_VERSION == user::VERSION);
const _: () = assert!(c::FERRY_DRIVER_ID == user::DRIVER_ID);

same! {
    ferry_address = Address { gid, flow, mac, source_index, hop_limit }
    ferry_context_resp = user::ContextResponse { doorbell_key, max_inline, reserved }
    ferry_create_ah_resp = user::AhResponse { address, reserved }
    ferry_ring_cmd = user::RingRequest { memory }
    ferry_create_qp_cmd = user::QpRequest { memory, send_cookie, recv_cookie }
    ferry_create_srq_cmd = user::SrqRequest { memory, cookie, reserved }
    ferry_create_srq_resp = user::SrqResponse { number, reserved }
}
