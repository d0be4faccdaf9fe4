// SPDX-License-Identifier: GPL-2.0

//! QP states, capabilities and shared objects.

use super::*;
use crate::{
    efa::{qp::state::plan, query::user_caps},
    verbs::shared::Shared, //
};
use ferry_abi::admin::{ModifyQp, QpType};
use rdma::qp::{Attr, Field, Mask, State};

fn attr(state: State) -> Attr {
    let mut attr = Attr::default();
    (attr.qp_state, attr.port_num, attr.qkey, attr.sq_psn) = (state, 1, 0x11, 0x22);
    attr.rnr_retry = 3;
    attr
}

fn to_init() -> Mask {
    Field::State | Field::PkeyIndex | Field::Port | Field::Qkey
}

#[kunit_tests(ferry_qp_state)]
mod states {
    use super::*;
    use State::{Init, Reset, Rtr, Rts, Sqd, Sqe};

    #[test]
    fn transitions_that_need_no_attribute() {
        let states = [Reset, Init, Rtr, Rts, Sqd, Sqe, State::Err];
        let allowed = [
            b"x......", b"xxx...x", b"x.....x", b"x..xx.x", b"x..xx.x", b"x..x..x", b"x.....x",
        ];
        for (from, row) in states.into_iter().zip(allowed) {
            for (to, &mark) in states.into_iter().zip(row) {
                let next = plan(QpType::Srd, from, &attr(to), Field::State.into());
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
        let planned = plan(QpType::Ud, Reset, &attr(Init), to_init());
        assert_eq!(planned, Ok((expected, Init)));
    }

    #[test]
    fn the_state_stays_unless_it_is_named() -> Result {
        let (command, next) = plan(QpType::Ud, Rts, &attr(Reset), Field::Qkey.into())?;
        assert_eq!(
            (command.modify_mask, command.qp_state, next),
            (0b100, 0, Rts)
        );
        Ok(())
    }

    #[test]
    fn only_srd_takes_a_retry_count() -> Result {
        let mask = Field::State | Field::SqPsn | Field::RnrRetry;
        let (command, _) = plan(QpType::Srd, Rtr, &attr(Rts), mask)?;
        assert_eq!((command.modify_mask, command.cur_qp_state), (0b10_1011, 2));
        assert_eq!((command.sq_psn, command.rnr_retry), (0x22, 3));
        assert_eq!(plan(QpType::Ud, Rtr, &attr(Rts), mask), Err(EINVAL));
        let later = Field::State | Field::RnrRetry;
        assert_eq!(plan(QpType::Srd, Rts, &attr(Rts), later), Err(EINVAL));
        Ok(())
    }

    #[test]
    fn what_the_device_lacks() {
        let refusal = |attr: &Attr, mask| plan(QpType::Ud, Reset, attr, mask).err();
        let (mut port, mut pkey) = (attr(Init), attr(Init));
        (port.port_num, pkey.pkey_index) = (2, 1);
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
        for (device, user) in [(0, 0), (1, 1), (2, 4), (3, 5), (4, 6), (5, 8), (10, 9)] {
            assert_eq!(user_caps(1 << device, false), 1 << user | 0x88);
        }
        assert_eq!(user_caps(0, true), 0x8c);
    }

    #[test]
    fn unknown_bits_are_hidden() {
        assert_eq!(user_caps(!0x43f, false), 0x88);
        assert_eq!(user_caps(u32::MAX, true), 0x3ff);
    }
}

/// Counts itself among the living.
struct Counted<'a>(&'a Cell<u32>);

impl<'a> Counted<'a> {
    fn new(living: &'a Cell<u32>) -> Result<Self> {
        living.set(living.get() + 1);
        Ok(Self(living))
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
    fn a_value_lasts_as_long_as_its_leases() -> Result {
        let living = Cell::new(0);
        let shared = Shared::new()?;
        let lease = |key: u8| shared.lease(key, || Counted::new(&living), |_| Ok(()));
        let (first, second, other) = (lease(1)?, lease(1)?, lease(2)?);
        assert_eq!(living.get(), 2);
        drop(first);
        assert_eq!(living.get(), 2);
        drop(second);
        assert_eq!(living.get(), 1);
        drop(shared);
        assert_eq!(living.get(), 1);
        drop(other);
        assert_eq!(living.get(), 0);
        Ok(())
    }

    #[test]
    fn a_failure_leaves_nothing_behind() -> Result {
        let shared = Shared::<u8, u32>::new()?;
        let lease = |made| shared.lease(1, || made, |&value| Ok(value));
        assert_eq!(lease(Err(EIO)).err(), Some(EIO));
        let (held, value) = lease(Ok(5))?;
        assert_eq!((value, lease(Err(EIO))?.1), (5, 5));
        drop(held);
        assert_eq!(lease(Ok(6))?.1, 6);
        Ok(())
    }
}
