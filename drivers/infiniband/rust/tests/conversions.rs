// SPDX-License-Identifier: GPL-2.0

//! Tests of the conversions between C's values and this crate's.

use crate::{
    bindings,
    values::{
        access::{Access, AccessFlags},
        ah_attr::AhAttr,
        gid::Gid,
        port_attr::Mtu,
        qp_attr::{Attr, Field, Mask}, //
    },
};
use core::mem;
use kernel::prelude::*;

/// Converts a `struct ib_qp_attr` that has only `path_mtu`, and returns the MTU that a driver sees.
/// `mask` is the `attr_mask` of `modify_qp`.
fn read_path_mtu(path_mtu: bindings::ib_mtu, mask: Mask) -> Result<Option<Mtu>> {
    // SAFETY: `ib_qp_attr` holds only integers and raw pointers.
    let mut raw: bindings::ib_qp_attr = unsafe { mem::zeroed() };
    raw.path_mtu = path_mtu;
    // SAFETY: All of `raw` is initialized.
    let attr = unsafe { Attr::read(&raw, mask) }?;
    Ok(attr.path_mtu)
}

#[kunit_tests(rdma_conversions)]
mod suite {
    use super::*;

    #[test]
    fn an_unknown_flag_is_within_no_set() {
        // No `Access` flag has this bit.
        const UNKNOWN_FLAG: u32 = 1 << 19;

        let flags = AccessFlags::from_raw(UNKNOWN_FLAG) | Access::LocalWrite;
        // Even the set in which every bit is set does not allow an unknown flag.
        assert!(!flags.is_within(!AccessFlags::empty()));
        assert_eq!(u32::from(flags & !Access::LocalWrite), UNKNOWN_FLAG);
        assert_eq!(flags.known_bits(), Access::LocalWrite as u32);
    }

    #[test]
    fn an_ah_attr_survives_a_round_trip_through_c() {
        // The values are arbitrary, but all differ, so that a mix-up of two fields shows.
        let attr = AhAttr {
            dgid: Gid(*b"0123456789abcdef"),
            port_num: 1,
            sgid_index: 2,
            dmac: [3, 4, 5, 6, 7, 8],
            hop_limit: 9,
            traffic_class: 10,
            flow_label: 0xabcde,
            sl: 11,
        };
        // SAFETY: `rdma_ah_attr` holds only integers and a raw pointer.
        let mut raw: bindings::rdma_ah_attr = unsafe { mem::zeroed() };
        attr.store(&mut raw);
        // SAFETY: All of `raw` is initialized.
        let read_back = unsafe { AhAttr::read(&raw) };
        assert_eq!(read_back, attr);
    }

    #[test]
    fn path_mtu_is_none_unless_it_is_valid_and_selected() {
        let selected = Mask::from(Field::PathMtu);
        let mtu_1024 = bindings::ib_mtu_IB_MTU_1024;
        // `enum ib_mtu` starts at 1.
        let too_small = 0;
        let too_large = bindings::ib_mtu_IB_MTU_4096 + 1;
        assert_eq!(read_path_mtu(mtu_1024, selected), Ok(Some(Mtu::Mtu1024)));
        assert_eq!(read_path_mtu(too_small, selected), Ok(None));
        assert_eq!(read_path_mtu(too_large, selected), Ok(None));
        assert_eq!(read_path_mtu(too_large, Mask::empty()), Ok(None));
    }
}
