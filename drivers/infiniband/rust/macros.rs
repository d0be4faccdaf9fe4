// SPDX-License-Identifier: GPL-2.0

//! Macros that declare Rust enums and sets of flags from C's constants.

/// Declares an enum whose variants have the values of constants in `bindings`.
///
/// The enum converts from a `u32` with `TryFrom`, which gives `EINVAL` for any other number.
macro_rules! c_enum {
    (
        $(#[$enum_attr:meta])*
        $name:ident { $($(#[$variant_attr:meta])* $variant:ident = $constant:ident,)* }
    ) => {
        $(#[$enum_attr])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_attr])* $variant = $crate::bindings::$constant,)*
        }

        impl TryFrom<u32> for $name {
            type Error = kernel::error::Error;

            fn try_from(raw: u32) -> kernel::error::Result<Self> {
                match raw {
                    $($crate::bindings::$constant => Ok(Self::$variant),)*
                    _ => Err(kernel::error::code::EINVAL),
                }
            }
        }
    };
}

/// Implements a bitwise operator, and its assigning form, for a set from [`c_flags!`]. The
/// arguments are the set's type, its enum of flags, and the `Trait::method` of each of the two
/// operators.
macro_rules! flags_operator {
    ($set:ident, $flag:ident, $op:ident::$apply:ident, $assign_op:ident::$assign:ident) => {
        impl<T: Into<$set>> core::ops::$op<T> for $set {
            type Output = Self;

            fn $apply(self, other: T) -> Self {
                Self(core::ops::$op::$apply(self.0, other.into().0))
            }
        }

        impl<T: Into<$set>> core::ops::$assign_op<T> for $set {
            fn $assign(&mut self, other: T) {
                *self = core::ops::$op::$apply(*self, other);
            }
        }

        impl core::ops::$op for $flag {
            type Output = $set;

            fn $apply(self, other: Self) -> $set {
                core::ops::$op::$apply($set::from(self), other)
            }
        }
    };
}

/// Declares an enum of C's bit constants, and a set of them that can hold unknown bits too. The
/// input is `SetName(integer_type); EnumName { Variant = c_constant, ... }`.
///
/// `kernel::impl_flags!` is not suitable here. Its `!` clears the unknown bits, so a driver that
/// tested `flags & !supported` would accept every flag that is newer than this crate.
macro_rules! c_flags {
    (
        $(#[$set_attr:meta])* $set:ident($bits:ident);
        $(#[$flag_attr:meta])*
        $flag:ident { $($(#[$variant_attr:meta])* $variant:ident = $constant:ident,)* }
    ) => {
        $(#[$set_attr])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $set($bits);

        $(#[$flag_attr])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[repr($bits)]
        pub enum $flag {
            $($(#[$variant_attr])* $variant = $crate::bindings::$constant as $bits,)*
        }

        impl From<$flag> for $set {
            fn from(flag: $flag) -> Self {
                Self(flag as $bits)
            }
        }

        impl From<$set> for $bits {
            fn from(set: $set) -> Self {
                set.0
            }
        }

        flags_operator!($set, $flag, BitOr::bitor, BitOrAssign::bitor_assign);
        flags_operator!($set, $flag, BitAnd::bitand, BitAndAssign::bitand_assign);
        flags_operator!($set, $flag, BitXor::bitxor, BitXorAssign::bitxor_assign);

        impl core::ops::Not for $set {
            type Output = Self;

            fn not(self) -> Self {
                Self(!self.0)
            }
        }

        impl core::ops::Not for $flag {
            type Output = $set;

            fn not(self) -> $set {
                !$set::from(self)
            }
        }

        impl $set {
            /// Returns the set in which no bit is set.
            pub const fn empty() -> Self {
                Self(0)
            }

            /// Returns the bits of all the flags that this crate knows.
            pub const fn all_bits() -> $bits {
                0 $(| $flag::$variant as $bits)*
            }

            /// Returns whether `flag` is set.
            pub fn contains(self, flag: $flag) -> bool {
                self.contains_all(flag.into())
            }

            /// Returns whether at least one of `flags` is set.
            pub fn contains_any(self, flags: Self) -> bool {
                self.0 & flags.0 != 0
            }

            /// Returns whether all of `flags` are set.
            pub fn contains_all(self, flags: Self) -> bool {
                self.0 & flags.0 == flags.0
            }

            /// Returns whether every bit that is set is a known flag, and is in `allowed`.
            pub fn is_within(self, allowed: Self) -> bool {
                self.0 & !allowed.known_bits() == 0
            }

            /// Wraps C's value, with any bits that this crate does not know.
            #[allow(dead_code, reason = "some sets only go from Rust to C")]
            pub(crate) fn from_raw(raw: $bits) -> Self {
                Self(raw)
            }

            /// Returns C's value, without the bits that this crate does not know.
            pub(crate) fn known_bits(self) -> $bits {
                self.0 & Self::all_bits()
            }
        }
    };
}
