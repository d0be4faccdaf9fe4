// SPDX-License-Identifier: GPL-2.0 OR BSD-2-Clause

//! Shorthands for declaring layouts.

/// Declares structures that are exchanged as bytes, and checks each one's size.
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

/// Declares integers that name something, so that one kind cannot be passed for another.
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

/// Declares an enum of the values that an integer on the wire may take.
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
            /// Every value.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// Returns the value that `raw` stands for, if any.
            pub const fn from_raw(raw: $ty) -> Option<Self> {
                match raw {
                    $($value => Some(Self::$variant),)*
                    _ => None,
                }
            }
        }
    )*};
}

/// Ties commands to the opcodes of their names, and to their replies.
macro_rules! commands {
    ($($name:ident -> $reply:ty,)*) => {$(
        impl Command for $name {
            const OPCODE: Opcode = Opcode::$name;
            type Reply = $reply;
        }
    )*};
}
