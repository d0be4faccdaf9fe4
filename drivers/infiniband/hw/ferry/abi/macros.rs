// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! The macros with which this crate declares its structures, identifiers and enums.

/// Declares `repr(C)` structures that are exchanged as bytes, with all their fields public.
///
/// The number in brackets after a structure's name is its size in bytes, which is checked at
/// compile time.
macro_rules! layout {
    ($(
        $(#[$doc:meta])*
        $name:ident[$size:literal] { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* }
    )*) => {$(
        $(#[$doc])*
        #[repr(C)]
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
        #[derive(zerocopy_derive::Immutable)]
        #[allow(missing_docs, reason = "only fields that need more than their name have docs")]
        pub struct $name { $($(#[$field_doc])* pub $field: $ty,)* }

        const _: () = assert!(core::mem::size_of::<$name>() == $size);
    )*};
}

/// Declares a newtype for each kind of object number, so that one kind cannot be passed for
/// another.
macro_rules! ids {
    ($($(#[$doc:meta])* $name:ident($ty:ty);)*) => {$(
        $(#[$doc])*
        #[repr(transparent)]
        #[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
        #[derive(zerocopy_derive::FromBytes, zerocopy_derive::IntoBytes)]
        #[derive(zerocopy_derive::Immutable)]
        pub struct $name(pub $ty);

        impl core::fmt::Debug for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                write!(f, "{:#x}", self.0)
            }
        }
    )*};
}

/// Declares enums of the values that an integer field may take.
///
/// The field itself stays an integer, because its writer, the device or software, can put any value
/// there. Each enum gets a `from_raw` function that checks such a value.
macro_rules! codes {
    ($(
        $(#[$doc:meta])*
        $name:ident($ty:ident) { $($(#[$variant_doc:meta])* $variant:ident = $value:literal,)* }
    )*) => {$(
        $(#[$doc])*
        #[repr($ty)]
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        #[allow(missing_docs, reason = "only values that need more than their name have docs")]
        pub enum $name { $($(#[$variant_doc])* $variant = $value,)* }

        impl $name {
            /// Every variant, in the order of declaration.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// Returns the variant whose value is `raw`, if there is one.
            pub const fn from_raw(raw: $ty) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    )*};
}

/// Implements [`Command`](crate::admin::Command) for each `Payload -> Reply` pair. The opcode is
/// the variant of [`Opcode`](crate::admin::Opcode) that has the payload's name.
macro_rules! commands {
    ($($name:ident -> $reply:ty,)*) => {$(
        impl Command for $name {
            const OPCODE: Opcode = Opcode::$name;
            type Reply = $reply;
        }
    )*};
}
