//! What the kernel programs and the agent must agree on: the layout of maps and records, and the
//! decisions themselves. Nothing here does I/O, so both sides run the same code.

#![no_std]

pub mod capabilities;
pub mod dns;
pub mod dns_cache;
pub mod exec;
pub mod files;
pub mod globs;
pub mod grants;
pub mod handover;
pub mod hook;
pub mod hosts;
pub mod ioctls;
pub mod layout;
pub mod limits;
pub mod network;
pub mod node;
pub mod packet;
pub mod programs;
pub mod proxy;
pub mod record;
pub mod rule;
pub mod runtime;
pub mod sandbox;
pub mod server_name;
pub mod shortcuts;
pub mod sockets;
pub mod violation;

pub use zerocopy::FromBytes;

/// Declares a `u8` enum with `ALL`, `from_index` and a getter that returns a constant value for each variant.
#[macro_export]
macro_rules! table {
    (
        $(#[$about:meta])* $name:ident, $getter:ident: $facts:ty {
            $($(#[$variant_about:meta])* $variant:ident => $value:expr,)*
        }
    ) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[repr(u8)]
        pub enum $name { $($(#[$variant_about])* $variant,)* }

        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant,)*];
            pub const COUNT: usize = Self::ALL.len();

            pub fn from_index(index: u8) -> Option<Self> {
                Self::ALL.get(usize::from(index)).copied()
            }

            pub const fn $getter(self) -> $facts {
                match self { $(Self::$variant => $value,)* }
            }
        }
    };
}

/// An enum whose variants have stable names. Users' scripts and stored journals hold the names, so none may
/// change.
pub trait Named: Copy + 'static {
    fn all() -> impl Iterator<Item = Self>;
    fn name(self) -> &'static str;

    fn from_name(name: &str) -> Option<Self> {
        Self::all().find(|member| member.name() == name)
    }
}

/// Declares a `table!` whose value for each variant is its name, which `Display` also prints.
#[macro_export]
macro_rules! named {
    ($(#[$about:meta])* $name:ident $variants:tt) => {
        $crate::table! { $(#[$about])* $name, name: &'static str $variants }

        impl $crate::Named for $name {
            fn all() -> impl Iterator<Item = Self> {
                Self::ALL.iter().copied()
            }

            fn name(self) -> &'static str {
                self.name()
            }
        }

        impl core::fmt::Display for $name {
            fn fmt(&self, f: &mut core::fmt::Formatter<'_>) -> core::fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

/// Declares a `repr(C)` struct that is exchanged with the kernel as plain bytes. The derives reject padding.
macro_rules! plain {
    ($(#[$about:meta])* pub struct $name:ident $body:tt) => {
        $(#[$about])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(zerocopy::FromBytes, zerocopy::IntoBytes, zerocopy::Immutable)]
        #[repr(C)]
        pub struct $name $body
    };
}
pub(crate) use plain;
