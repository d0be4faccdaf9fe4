// SPDX-License-Identifier: GPL-2.0

//! Shorthands for the border between C and Rust.

/// Declares an enum whose values are C constants.
macro_rules! c_enum {
    ($(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $c:ident,)* }) => {
        $(#[$doc])*
        #[repr(u32)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum $name {
            $($(#[$variant_doc])* $variant = $crate::bindings::$c,)*
        }

        impl TryFrom<u32> for $name {
            type Error = kernel::error::Error;

            fn try_from(raw: u32) -> kernel::error::Result<Self> {
                match raw {
                    $($crate::bindings::$c => Ok(Self::$variant),)*
                    _ => Err(kernel::error::code::EINVAL),
                }
            }
        }
    };
}

/// Implements a bitwise operator for a set and its flags.
macro_rules! set_operator {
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

/// Declares an enum of C's bit constants, and a set of them that may hold unknown bits too.
///
/// With `kernel::impl_flags!`, `flags & !known` would erase those, and a driver would accept them.
macro_rules! c_flags {
    (
        $(#[$set_doc:meta])* $set:ident($bits:ident);
        $(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $c:ident,)* }
    ) => {
        $(#[$set_doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $set($bits);

        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr($bits)]
        pub enum $name {
            $($(#[$variant_doc])* $variant = $crate::bindings::$c as $bits,)*
        }

        impl From<$name> for $set {
            fn from(flag: $name) -> Self {
                Self(flag as $bits)
            }
        }

        impl From<$set> for $bits {
            fn from(set: $set) -> Self {
                set.0
            }
        }

        set_operator!($set, $name, BitOr::bitor, BitOrAssign::bitor_assign);
        set_operator!($set, $name, BitAnd::bitand, BitAndAssign::bitand_assign);
        set_operator!($set, $name, BitXor::bitxor, BitXorAssign::bitxor_assign);

        impl core::ops::Not for $set {
            type Output = Self;

            fn not(self) -> Self {
                Self(!self.0)
            }
        }

        impl core::ops::Not for $name {
            type Output = $set;

            fn not(self) -> $set {
                !$set::from(self)
            }
        }

        impl $set {
            /// The set without a bit.
            pub const fn empty() -> Self {
                Self(0)
            }

            /// The bits of all known flags.
            pub const fn all_bits() -> $bits {
                0 $(| $name::$variant as $bits)*
            }

            /// Whether `flag` is set.
            pub fn contains(self, flag: $name) -> bool {
                self.contains_all(flag.into())
            }

            /// Whether one of `flags` is set.
            pub fn contains_any(self, flags: Self) -> bool {
                self.0 & flags.0 != 0
            }

            /// Whether each of `flags` is set.
            pub fn contains_all(self, flags: Self) -> bool {
                self.0 & flags.0 == flags.0
            }

            /// Whether every bit that is set is a known flag, and among `allowed`.
            pub fn is_within(self, allowed: Self) -> bool {
                self.0 & !allowed.known() == 0
            }

            #[allow(dead_code, reason = "some sets only go from Rust to C")]
            pub(crate) fn from_raw(raw: $bits) -> Self {
                Self(raw)
            }

            /// The bits of the known flags that are set.
            pub(crate) fn known(self) -> $bits {
                self.0 & Self::all_bits()
            }
        }
    };
}

/// A table of operations that has only the given ones.
macro_rules! ops {
    ($($name:ident: $value:expr,)*) => {
        &const {
            $crate::bindings::ib_device_ops {
                $($name: $value,)*
                // SAFETY: The table holds integers, raw pointers and optional function pointers.
                ..unsafe { core::mem::zeroed() }
            }
        }
    };
}
