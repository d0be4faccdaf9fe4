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

/// Declares an enum of C's bit constants, and a set of them that may hold unknown bits too.
macro_rules! c_flags {
    (
        $(#[$set_doc:meta])* $set:ident($bits:ident);
        $(#[$doc:meta])* $name:ident { $($(#[$variant_doc:meta])* $variant:ident = $c:ident,)* }
    ) => {
        kernel::impl_flags!(
            $(#[$set_doc])*
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $set($bits);

            $(#[$doc])*
            #[derive(Clone, Copy, Debug, PartialEq, Eq)]
            #[non_exhaustive]
            pub enum $name {
                $($(#[$variant_doc])* $variant = $crate::bindings::$c as $bits,)*
            }
        );

        impl $set {
            #[allow(dead_code, reason = "some sets only go from Rust to C")]
            pub(crate) fn from_raw(raw: $bits) -> Self {
                Self(raw)
            }

            /// Whether every bit that is set, known or not, is among `allowed`.
            pub fn is_within(self, allowed: Self) -> bool {
                self.0 & !allowed.0 == 0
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
