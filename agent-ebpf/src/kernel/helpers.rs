//! A hook's arguments, the clock, bounded loops and other small wrappers over BPF helpers.

use core::ffi::c_void;

use agent_common::layout::Field;
use aya_ebpf::helpers::generated as helper;

use super::memory::{MACHINE, address_of, constant, read, read_at};

/// Keeps the compiler from reasoning about a value in ways that the verifier cannot follow.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(&raw const value) }
}

/// As `opaque`, but it takes no stack.
#[inline(always)]
pub fn opaque_word(mut value: u64) -> u64 {
    // SAFETY: it changes nothing. Without an instruction, the verifier would refuse the line information.
    unsafe {
        core::arch::asm!("{0} = {0}", inout(reg) value, options(nomem, nostack, preserves_flags, pure))
    };
    value
}

/// A hook's argument, as a plain number.
#[inline(always)]
pub fn argument(context: *mut c_void, index: u64) -> u64 {
    read_at(context as u64 + index * 8)
}

#[inline(always)]
pub fn kprobe_argument(registers: *mut c_void) -> u64 {
    read(address_of(registers), Field::FirstArgument)
}

/// The index of the dentry among the arguments of `inode_setattr`, which differs between kernels.
#[inline(always)]
pub fn setattr_dentry_argument() -> u64 {
    constant(&MACHINE.setattr_dentry_argument).into()
}

#[inline(always)]
pub fn mmap_protection_argument() -> u64 {
    constant(&MACHINE.mmap_protection_argument).into()
}

#[inline(always)]
pub fn lacks_mount_hooks() -> bool {
    constant(&MACHINE.lacks_mount_hooks) != 0
}

#[inline(always)]
pub fn current_cgroup_id() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helper::bpf_get_current_cgroup_id() }
}

/// Nanoseconds since boot.
#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { helper::bpf_ktime_get_boot_ns() }
}

/// Calls `step` through `bpf_loop` until it returns false, at most `limit` times. `step` must capture
/// nothing.
#[inline(always)]
pub fn bounded_loop<S, F: Fn(&mut S) -> bool>(limit: u32, state: &mut S, _step: F) {
    extern "C" fn round<S, F: Fn(&mut S) -> bool>(_index: u64, state: &mut S) -> i64 {
        const { assert!(size_of::<F>() == 0) };
        // SAFETY: the closure has no bytes, and the caller has shown that one exists.
        let step: F = unsafe { core::mem::zeroed() };
        if step(state) { 0 } else { 1 }
    }
    // SAFETY: `round` has the signature that the helper calls, and `state` outlives the call.
    unsafe { helper::bpf_loop(limit, round::<S, F> as *mut c_void, core::ptr::from_mut(state).cast(), 0) };
}

pub const SECOND: u64 = 1_000_000_000;
