//! Paddock's kernel programs: thin hooks over the decisions in `agent_common`.
//!
//! `cargo xtask ebpf` builds this crate. For any other target it is empty.

#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the target has no other atomic addition")]
#![expect(unsafe_code, reason = "kernel helpers are foreign functions")]

/// Declares a global function, which the verifier checks once and for any input. It follows any
/// other function anew from each call, on each path, which soon passes its limit.
///
/// References may point only to plain data. They come first, then a `;` and the numbers.
macro_rules! verified_once {
    (
        $(#[$about:meta])*
        $visibility:vis fn $name:ident($($reference:ident: &mut $pointee:ty),*; $($number:ident: $kind:ty),*) -> u32 $body:block
    ) => {
        $(#[$about])*
        #[unsafe(no_mangle)]
        #[inline(never)]
        $visibility extern "C" fn $name($($reference: *mut $pointee,)* $($number: $kind),*) -> u32 {
            // SAFETY: the verifier makes each caller pass memory of the right size, or null.
            $(let Some($reference) = (unsafe { $reference.as_mut() }) else { return u32::MAX };)*
            $body
        }
    };
}

mod activity;
mod answers;
mod attribute_hooks;
mod cgroups;
mod connections;
mod device_hooks;
mod escape_hooks;
mod file_hooks;
mod flows;
mod forks;
mod gvisor;
mod homes;
mod ipc_hooks;
mod isolation;
mod kernel;
mod leases;
mod lookups;
mod maps;
mod mount_hooks;
mod mount_search;
mod names;
mod nesting;
mod network_hooks;
mod packets;
mod privileges;
mod programs;
mod proxy;
mod recent;
mod report;
mod runtimes;
mod sandbox;
mod server_names;
mod shares;
mod socket_hooks;
mod sockets;
mod succession;
mod terminals;
mod threads;
mod verdicts;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // The verifier refuses an endless loop, so a program that could panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
