// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The admin commands that modify and query a QP's attributes.
//!
//! A *link* carries traffic between NICs. The *packet link* sends real RoCE v2 frames through an
//! emulated switch. The *direct link* hands data straight from one NIC to another.
//!
//! An `Adapter` is the device without its QPs. It contains the `Nic`, which is the part that an EFA
//! and the RoCE device have in common.

use super::Qp;
use crate::{
    error::{AdminError, check_reserved, check_value},
    nic::is_valid_transition,
    roce::{
        adapter::Adapter,
        port::GID_TABLE_LEN,
        transport::{Psn, Requester, TransportAttr},
    },
};
use ferry_abi::{
    admin::QpState,
    roce::{MULTICAST_QPN, access, admin::QpAttr},
};

/// The largest value of `max_rd_atomic` and of `max_dest_rd_atomic`.
pub(crate) const MAX_RD_ATOMIC: u8 = 128;
/// All the bits that `attr_mask` can have. `EN_SQD_ASYNC_NOTIFY` is the highest.
const ALL_ATTRS: u16 = (QpAttr::EN_SQD_ASYNC_NOTIFY << 1) - 1;

/// Returns `attr` with the attributes that `new.attr_mask` selects, if those are valid. The state
/// is not among them.
fn merge(mut attr: QpAttr, new: &QpAttr) -> Result<QpAttr, AdminError> {
    /// Copies a field if the mask selects it, after checking that it is in a range.
    macro_rules! copy_if_selected {
        ($mask_bit:ident, $field:ident, $range:expr) => {
            if new.attr_mask & QpAttr::$mask_bit != 0 {
                check_value(stringify!($field), new.$field, $range.contains(&new.$field))?;
                attr.$field = new.$field;
            }
        };
    }
    // The arguments are the bit in `attr_mask`, the field, and its valid range. The ranges are
    // those of InfiniBand's encodings: `path_mtu` 1 to 5 stands for 256 to 4096 bytes, a timer has
    // 5 bits, and a retry count 3.
    copy_if_selected!(QKEY, qkey, 0..=u32::MAX);
    copy_if_selected!(SQ_PSN, sq_psn, 0..=Psn::MAX);
    copy_if_selected!(RQ_PSN, rq_psn, 0..=Psn::MAX);
    copy_if_selected!(ACCESS_FLAGS, qp_access_flags, 0..=u8::MAX);
    copy_if_selected!(PATH_MTU, path_mtu, 1..=5);
    copy_if_selected!(TIMEOUT, timeout, 0..=31);
    copy_if_selected!(RETRY_CNT, retry_cnt, 0..=7);
    copy_if_selected!(RNR_RETRY, rnr_retry, 0..=7);
    copy_if_selected!(MIN_RNR_TIMER, min_rnr_timer, 0..=31);
    copy_if_selected!(MAX_RD_ATOMIC, max_rd_atomic, 0..=MAX_RD_ATOMIC);
    copy_if_selected!(MAX_DEST_RD_ATOMIC, max_dest_rd_atomic, 0..=MAX_RD_ATOMIC);
    copy_if_selected!(EN_SQD_ASYNC_NOTIFY, sq_draining, 0..=1);
    if new.attr_mask & QpAttr::DEST_QPN != 0 {
        check_value(
            "dest_qp_num",
            new.dest_qp_num.0,
            new.dest_qp_num.0 <= MULTICAST_QPN,
        )?;
        attr.dest_qp_num = new.dest_qp_num;
    }
    if new.attr_mask & QpAttr::AV != 0 {
        let sgid_index = new.av.sgid_index;
        check_value(
            "sgid_index",
            sgid_index,
            u16::from(sgid_index) < GID_TABLE_LEN,
        )?;
        attr.av = new.av;
    }
    check_reserved(new.attr_mask & !ALL_ATTRS == 0)?;
    check_reserved(attr.qp_access_flags & !access::REMOTE == 0)?;
    Ok(attr)
}

impl Qp {
    /// Returns the QP's attributes, with its present state and PSNs.
    pub(crate) fn query(&self) -> QpAttr {
        let mut attr = self.attr;
        attr.qp_state = self.state as u8;
        let is_draining = self.state == QpState::Sqd && self.has_outstanding_sends();
        attr.sq_draining = is_draining.into();
        if let Some(sq) = &self.sq {
            attr.sq_psn = sq.requester.sq_psn().get();
        }
        if !self.qp_type.is_datagram() {
            attr.rq_psn = self.responder.expected_psn().get();
        }
        attr
    }

    /// Sets the attributes that `new.attr_mask` selects. After an error, none has changed.
    pub(crate) fn modify(&mut self, new: &QpAttr, adapter: &mut Adapter) -> Result<(), AdminError> {
        let merged = merge(self.attr, new)?;
        let new_state = self.requested_state(new)?;

        if new.attr_mask & QpAttr::SQ_PSN != 0 {
            // WRs that are under way keep their PSNs, so the requester ignores a new `sq_psn` while
            // there are any.
            if let Some(sq) = self.sq.as_mut().filter(|sq| !sq.has_outstanding_wrs()) {
                sq.requester = Requester::new(Psn::new(merged.sq_psn.into()));
            }
        }
        if new.attr_mask & QpAttr::RQ_PSN != 0 {
            self.restart_responder(Psn::new(merged.rq_psn.into()));
        }
        if new.attr_mask & QpAttr::AV != 0 {
            // The direct link has to find out anew whether the path leads straight to a NIC.
            self.has_neighbour = false;
        }
        self.attr = merged;
        self.update_transport_attr(adapter);
        if let Some(state) = new_state {
            self.enter_state(state, adapter);
        }
        Ok(())
    }

    /// Returns the state that `new` asks for, if it asks for one that the QP can go to.
    fn requested_state(&self, new: &QpAttr) -> Result<Option<QpState>, AdminError> {
        if new.attr_mask & QpAttr::STATE == 0 {
            return Ok(None);
        }
        let Some(state) = QpState::from_raw(new.qp_state.into()) else {
            return Err(AdminError::BadValue("a QP's state", new.qp_state.into()));
        };
        if !is_valid_transition(self.state, state) {
            return Err(AdminError::BadTransition(self.state, state));
        }
        Ok(Some(state))
    }

    fn update_transport_attr(&mut self, adapter: &Adapter) {
        let mut transport_attr = TransportAttr::new(self.qp_type, &self.attr);
        transport_attr.always_fence = adapter.nic.config.always_fence;
        if adapter.port.is_on_packet_link || self.uses_frames {
            transport_attr = transport_attr.for_lossy_link();
        }
        self.transport_attr = transport_attr;
    }

    /// Records whether the QP's traffic on the direct link goes as frames. Frames can be lost, so
    /// they need the limits and the timers of the packet link.
    pub(crate) fn set_uses_frames(&mut self, uses_frames: bool, adapter: &Adapter) {
        if self.uses_frames != uses_frames {
            self.uses_frames = uses_frames;
            self.update_transport_attr(adapter);
        }
    }
}
