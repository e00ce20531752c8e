//! Paddock's BPF programs: thin hooks over the decisions in `agent_common`.
//!
//! `cargo xtask ebpf` builds this crate. For any other target it is empty.
//!
//! # Layers
//!
//! A module imports only those above it in this table. No files import each other in a cycle, which
//! `xtask/src/layers.rs` checks.
//!
//! | module | job |
//! | --- | --- |
//! | `kernel` | reads the kernel's structures |
//! | `preemption` | reads the kernel's preemption mode |
//! | `maps` | declares the maps and the types that they store |
//! | `node` | translates PIDs and cgroups into those of the node's namespaces |
//! | `handover` | gives this set of programs its role during an upgrade |
//! | `sandbox` | enrols cgroups, finds a sandbox, and keeps its quotas |
//! | `runtime` | recognises container runtimes and gVisor |
//! | `events` | counts violations, and writes ring buffer records |
//! | `packet` | parses packets, and looks up address rules |
//! | `dns` | checks queries, and keeps the DNS cache |
//! | `fs` | the hooks on files, on running them, and on mounts |
//! | `process` | the hooks on forks, execs, privileges and IPC |
//! | `net` | the hooks on packets and sockets |
//!
//! The loader and upgrades depend on the names of the maps and the programs, and on the field names of the
//! types that maps store. Renaming one of those needs a migration.

#![cfg(target_arch = "bpf")]
#![no_std]
#![feature(asm_experimental_arch, core_intrinsics)]
#![expect(internal_features, reason = "the target has no other atomic addition")]
#![expect(unsafe_code, reason = "kernel helpers are foreign functions")]

/// Declares a BPF global function, which the verifier checks once and for any input. It checks any other
/// function again at each call site and on each path, which soon exceeds its instruction limit.
///
/// References may point only to plain data. They come first, then a `;` and the numbers.
macro_rules! global_function {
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

mod dns;
mod events;
mod fs;
mod handover;
mod kernel;
mod maps;
mod net;
mod node;
mod packet;
mod preemption;
mod process;
mod runtime;
mod sandbox;

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // The verifier refuses an endless loop, so a program that could panic does not load.
    loop {}
}

#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
