// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Fails to compile unless `include/uapi/rdma/ferry-abi.h` agrees with [`ferry_abi::roce::user`].
//!
//! Both the out-of-tree `ferry.ko` and `libferry` are built with this file, which adds no code to
//! either. `Kbuild` and `tools/provider/build.rs` run bindgen on the header, and put the path of
//! its output in `FERRY_ABI_BINDINGS`.

use core::mem::{align_of, offset_of, size_of};
use ferry_abi::roce::{self, io::AddressVector, user};

/// The header, as bindgen has translated it.
#[allow(dead_code, non_camel_case_types, unreachable_pub, clippy::all)]
mod c {
    include!(env!("FERRY_ABI_BINDINGS"));
}

/// Returns the size of the field that `_accessor` returns.
#[allow(dead_code, reason = "rustc does not count uses in unnamed constants")]
const fn field_size<Struct, Field>(_accessor: fn(&Struct) -> &Field) -> usize {
    size_of::<Field>()
}

/// Asserts that each C structure has the layout of its Rust counterpart.
///
/// The listed fields must fill the structure, so that none can be left out of the comparison.
macro_rules! assert_same_layout {
    ($($c:ident = $rust:ty { $($field:ident),* })*) => {$(
        const _: () = {
            assert!(size_of::<c::$c>() == size_of::<$rust>());
            assert!(align_of::<c::$c>() == align_of::<$rust>());
            let mut compared_bytes = 0;
            $(
                let size = field_size(|layout: &$rust| &layout.$field);
                assert!(field_size(|layout: &c::$c| &layout.$field) == size);
                assert!(offset_of!(c::$c, $field) == offset_of!($rust, $field));
                compared_bytes += size;
            )*
            assert!(compared_bytes == size_of::<$rust>());
        };
    )*};
}

const _: () = assert!(c::FERRY_UVERBS_ABI_VERSION == user::UVERBS_ABI_VERSION);
const _: () = assert!(c::FERRY_INTERFACE_VERSION == roce::VERSION as u32);
const _: () = assert!(c::FERRY_DRIVER_ID == user::DRIVER_ID);
const _: () = assert!(c::FERRY_ATTR_QUERY_CONTEXT_RESP == user::ATTR_QUERY_CONTEXT_RESP as u32);

assert_same_layout! {
    ferry_av = AddressVector { dgid, sl_tclass_flowlabel, dmac, sgid_index, hop_limit }
    ferry_context_cmd = user::AllocUcontextCmd { interface_version, reserved }
    ferry_context_resp = user::AllocUcontextResp { db_mmap_key, max_inline_data, reserved }
    ferry_create_ah_resp = user::CreateAhResp { av, reserved }
    ferry_ring_cmd = user::RingCmd { memory }
    ferry_create_qp_cmd = user::CreateQpCmd { memory, send_cookie, recv_cookie }
    ferry_create_srq_cmd = user::CreateSrqCmd { memory, cookie, reserved }
    ferry_create_srq_resp = user::CreateSrqResp { srqn, reserved }
}
