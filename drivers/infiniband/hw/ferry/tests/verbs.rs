// SPDX-License-Identifier: GPL-2.0

//! Tests an EFA's `modify_qp` and its capability bits, and the table of shared device objects.
//!
//! In the device's `modify_mask`, bits 0 to 5 select the state, the current state, the Q_Key, the
//! send PSN, the event for a drained send queue, and `rnr_retry`. States are numbered as in
//! `enum ib_qp_state`.
//!
//! `modify_command(qp_type, state, attr, mask)` returns the admin command for a QP that is in
//! `state`, and the QP's next state.

use super::*;
use crate::{
    efa::{
        qp::state::modify_command,
        query::user_caps, //
    },
    verbs::shared::SharedObjects, //
};
use ferry_abi::admin::{
    ModifyQp,
    QpType, //
};
use rdma::qp::{
    Attr,
    Field,
    Mask,
    State, //
};

/// Returns valid attributes for a change to `qp_state`. The Q_Key, the PSN and `rnr_retry` are
/// arbitrary.
fn attr(qp_state: State) -> Attr {
    Attr {
        qp_state,
        port_num: 1,
        qkey: 0x11,
        sq_psn: 0x22,
        rnr_retry: 3,
        ..Default::default()
    }
}

/// Returns the attributes that a UD QP needs to go from reset to INIT.
fn to_init() -> Mask {
    Field::State | Field::PkeyIndex | Field::Port | Field::Qkey
}

#[kunit_tests(ferry_qp_state)]
mod states {
    use super::*;
    use State::{
        Init,
        Reset,
        Rtr,
        Rts,
        Sqd,
        Sqe, //
    };

    #[test]
    fn transitions_without_attributes_follow_the_state_machine() {
        let states = [Reset, Init, Rtr, Rts, Sqd, Sqe, State::Err];
        // A row is the current state and a column the next, both in the order of `states`. An `x`
        // marks a transition that is allowed when the mask has only the state. A `.` marks one that
        // is forbidden or, like reset to INIT, needs more attributes.
        let allowed = [
            b"x......", b"xxx...x", b"x.....x", b"x..xx.x", b"x..xx.x", b"x..x..x", b"x.....x",
        ];
        for (from, row) in states.into_iter().zip(allowed) {
            for (to, &mark) in states.into_iter().zip(row) {
                let next = modify_command(QpType::Srd, from, &attr(to), Field::State.into());
                let expected = if mark == b'x' { Ok(to) } else { Err(EINVAL) };
                assert_eq!(next.map(|(_, state)| state), expected);
            }
        }
    }

    #[test]
    fn a_command_holds_only_what_the_mask_names() {
        let expected = ModifyQp {
            modify_mask: 0b111,
            qp_state: 1,
            qkey: 0x11,
            ..Default::default()
        };
        let result = modify_command(QpType::Ud, Reset, &attr(Init), to_init());
        assert_eq!(result, Ok((expected, Init)));
    }

    #[test]
    fn the_state_stays_unless_it_is_named() -> Result {
        let (command, next) = modify_command(QpType::Ud, Rts, &attr(Reset), Field::Qkey.into())?;
        assert_eq!(
            (command.modify_mask, command.qp_state, next),
            (0b100, 0, Rts)
        );
        Ok(())
    }

    #[test]
    fn only_srd_takes_a_retry_count() -> Result {
        let mask = Field::State | Field::SqPsn | Field::RnrRetry;
        let (command, _) = modify_command(QpType::Srd, Rtr, &attr(Rts), mask)?;
        assert_eq!((command.modify_mask, command.cur_qp_state), (0b10_1011, 2));
        assert_eq!((command.sq_psn, command.rnr_retry), (0x22, 3));
        assert_eq!(
            modify_command(QpType::Ud, Rtr, &attr(Rts), mask),
            Err(EINVAL)
        );
        // Even SRD takes `rnr_retry` only from RTR to RTS.
        let later = Field::State | Field::RnrRetry;
        assert_eq!(
            modify_command(QpType::Srd, Rts, &attr(Rts), later),
            Err(EINVAL)
        );
        Ok(())
    }

    #[test]
    fn unsupported_attributes_are_refused() {
        let refusal = |attr: &Attr, mask| modify_command(QpType::Ud, Reset, attr, mask).err();
        let port = Attr {
            port_num: 2,
            ..attr(Init)
        };
        let pkey = Attr {
            pkey_index: 1,
            ..attr(Init)
        };
        assert_eq!(refusal(&port, to_init()), Some(EOPNOTSUPP));
        assert_eq!(refusal(&pkey, to_init()), Some(EOPNOTSUPP));
        let resize = to_init() | Field::Cap;
        assert_eq!(refusal(&attr(Init), resize), Some(EOPNOTSUPP));
    }
}

#[kunit_tests(ferry_caps)]
mod caps {
    use super::*;

    #[test]
    fn known_bits_are_translated() {
        // Each pair has the position of a capability's bit for the device, and for `libefa`. 0x88
        // is always set: `CQ_WITH_SGID` and `CQ_WITH_EXT_MEM`. The arguments of `user_caps` are the
        // device's bits and the number of event queues.
        for (device, user) in [(0, 0), (1, 1), (2, 4), (3, 5), (4, 6), (5, 8), (10, 9)] {
            assert_eq!(user_caps(1 << device, 0), (1 << user) | 0x88);
        }
        // An event queue adds `CQ_NOTIFICATIONS`, which is 0x4.
        assert_eq!(user_caps(0, 1), 0x8c);
    }

    #[test]
    fn unknown_bits_are_hidden() {
        // 0x43f is all the device's bits that the driver knows, and 0x3ff is all of `libefa`'s.
        assert_eq!(user_caps(!0x43f, 0), 0x88);
        assert_eq!(user_caps(u32::MAX, 1), 0x3ff);
    }
}

/// An object that adds 1 to a shared count for as long as the object exists.
struct Counted<'a>(&'a Cell<u32>);

impl<'a> Counted<'a> {
    fn new(live_objects: &'a Cell<u32>) -> Result<Self> {
        live_objects.set(live_objects.get() + 1);
        Ok(Self(live_objects))
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.set(self.0.get() - 1);
    }
}

#[kunit_tests(ferry_shared)]
mod shared {
    use super::*;

    #[test]
    fn an_object_lasts_as_long_as_its_references() -> Result {
        let live_objects = Cell::new(0);
        let shared = SharedObjects::new()?;
        let get = |key: u8| shared.get_or_create(key, || Counted::new(&live_objects), |_| Ok(()));
        // The table's keys are arbitrary. The first two references share one object.
        let first = get(1)?;
        let second = get(1)?;
        let other = get(2)?;
        assert_eq!(live_objects.get(), 2);
        drop(first);
        assert_eq!(live_objects.get(), 2);
        drop(second);
        assert_eq!(live_objects.get(), 1);
        drop(shared);
        assert_eq!(live_objects.get(), 1);
        drop(other);
        assert_eq!(live_objects.get(), 0);
        Ok(())
    }

    #[test]
    fn a_failure_leaves_nothing_behind() -> Result {
        let shared = SharedObjects::<u8, u32>::new()?;
        // `get` asks for the object of one fixed key. `created` is what creating that object would
        // yield, and the result has a reference and the object's value.
        let get = |created| shared.get_or_create(1, || created, |&value| Ok(value));
        assert_eq!(get(Err(EIO)).err(), Some(EIO));
        let (held, value) = get(Ok(5))?;
        assert_eq!(value, 5);
        // The object exists, so nothing is created and nothing can fail.
        assert_eq!(get(Err(EIO))?.1, 5);
        drop(held);
        assert_eq!(get(Ok(6))?.1, 6);
        Ok(())
    }
}
