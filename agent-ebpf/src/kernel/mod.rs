//! The one module that reads the kernel's own structures, at offsets that the agent found in BTF.
//!
//! A failed read gives zero. Callers treat a null pointer as an error, which refuses.

use core::ffi::c_void;

use agent_common::layout::{Field, Machine};
use aya_ebpf::helpers::generated as helper;

#[unsafe(no_mangle)]
static MACHINE: Machine = Machine {
    offsets: [0; _],
    call_numbers: [0; _],
    setattr_dentry_argument: 0,
    host_network: 0,
    host_ipc: 0,
    host_shared_memory: 0,
};

#[inline(always)]
fn constant(field: &'static u32) -> u32 {
    // SAFETY: a reference is valid to read. Volatile, because the agent replaces the initial value.
    unsafe { core::ptr::read_volatile(field) }
}

#[inline(always)]
fn offset(field: Field) -> u64 {
    constant(&MACHINE.offsets[field as usize]).into()
}

/// Copies `size` bytes, at most the whole of `to`. Returns whether it could.
#[inline(always)]
pub fn copy<const N: usize>(to: &mut [u8; N], size: usize, from: u64) -> bool {
    // SAFETY: the size is within `to`, and the helper checks the source.
    unsafe {
        helper::bpf_probe_read_kernel(to.as_mut_ptr().cast(), size.min(N) as u32, from as *const c_void) == 0
    }
}

/// Copies a string and ends it with a zero. Returns the bytes written, or 0.
#[inline(always)]
pub fn copy_string<const N: usize>(to: &mut [u8; N], from: u64) -> u32 {
    // SAFETY: the size is that of `to`, and the helper checks the source.
    let copied =
        unsafe { helper::bpf_probe_read_kernel_str(to.as_mut_ptr().cast(), N as u32, from as *const c_void) };
    copied.max(0) as u32
}

/// As `copy_string`, from the current process's memory.
#[inline(always)]
pub fn copy_user_string<const N: usize>(to: &mut [u8; N], from: u64) -> u32 {
    // SAFETY: the size is that of `to`, and the helper checks the source.
    let copied =
        unsafe { helper::bpf_probe_read_user_str(to.as_mut_ptr().cast(), N as u32, from as *const c_void) };
    copied.max(0) as u32
}

#[inline(always)]
pub fn is_text<const N: usize>(address: u64, expected: &[u8; N]) -> bool {
    let mut actual = [0; N];
    copy(&mut actual, N, address)
        && actual.iter().zip(expected).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}

/// Only for integers. The kernel turns the call into a move, and guards the load as it would the helper's.
#[cfg(feature = "direct")]
#[inline(always)]
fn read_at<T: Copy>(address: u64) -> T {
    use agent_common::layout::placeholder;
    const { assert!(size_of::<T>() <= size_of::<u64>()) };
    // SAFETY: this is how every helper is called. A load that faults gives zero, and any bits are a valid integer.
    unsafe {
        let cast: unsafe extern "C" fn(u64, u32) -> *const T =
            core::mem::transmute(placeholder::CAST as usize);
        cast(address, placeholder::WORD_TYPE).read_volatile()
    }
}

/// The first eight bytes there.
#[inline(always)]
pub fn word_at(address: u64) -> u64 {
    read_at(address)
}

/// Only for integers.
#[cfg(not(feature = "direct"))]
#[inline(always)]
fn read_at<T: Copy>(address: u64) -> T {
    let mut value = core::mem::MaybeUninit::<T>::uninit();
    // SAFETY: the helper fills `value` with the data or with zeros, and either is a valid integer.
    unsafe {
        helper::bpf_probe_read_kernel(
            value.as_mut_ptr().cast(),
            size_of::<T>() as u32,
            address as *const c_void,
        );
        value.assume_init()
    }
}

#[inline(always)]
fn read<T: Copy>(object: u64, field: Field) -> T {
    read_at(object + offset(field))
}

/// For a pointer whose type the verifier knows, as it does a hook's arguments. A plain load on every kernel.
#[inline(always)]
fn read_typed<T: Copy>(object: *const c_void, field: Field) -> T {
    // SAFETY: the verifier knows the offset, and refuses the program unless the object has such a field there.
    unsafe { object.byte_add(offset(field) as usize).cast::<T>().read_volatile() }
}

/// A pointer's address as a plain number. The verifier forbids arithmetic on the pointer itself.
#[inline(always)]
pub fn address_of<T>(pointer: *const T) -> u64 {
    read_at(&raw const pointer as u64)
}

/// Keeps the compiler from reasoning about a value in ways that the verifier cannot follow.
#[inline(always)]
pub fn opaque(value: u32) -> u32 {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(&raw const value) }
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

#[inline(always)]
fn user_register(field: Field) -> u64 {
    // SAFETY: the second helper gets the typed pointer that the first gives.
    let registers = unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) };
    read(address_of(registers as *const c_void), field)
}

/// The number of the system call that the current task is in.
#[inline(always)]
pub fn current_call_number() -> u64 {
    user_register(Field::CallNumber)
}

/// That call's first argument, unless the caller uses the i386 ABI.
#[inline(always)]
pub fn first_call_argument() -> u64 {
    user_register(Field::FirstArgument)
}

/// Takes a place in `Call::ALL`.
#[inline(always)]
pub fn call_number(index: usize) -> u64 {
    constant(&MACHINE.call_numbers[index]).into()
}

#[inline(always)]
pub fn setattr_dentry_argument() -> u64 {
    constant(&MACHINE.setattr_dentry_argument).into()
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

/// Calls `step`, which captures nothing, until it returns false or `limit` times.
#[inline(always)]
pub fn repeat<S, F: Fn(&mut S) -> bool>(limit: u32, state: &mut S, _step: F) {
    extern "C" fn round<S, F: Fn(&mut S) -> bool>(_index: u64, state: &mut S) -> i64 {
        const { assert!(size_of::<F>() == 0) };
        // SAFETY: the closure has no bytes, and the caller has shown that one exists.
        let step: F = unsafe { core::mem::zeroed() };
        if step(state) { 0 } else { 1 }
    }
    // SAFETY: `round` has the signature that the helper calls, and `state` outlives the call.
    unsafe { helper::bpf_loop(limit, round::<S, F> as *mut c_void, core::ptr::from_mut(state).cast(), 0) };
}

/// Declares a kernel object by its address, with a method for each field that is read as it is.
macro_rules! object {
    ($name:ident { $($method:ident: $value:ty = $field:ident),* $(,)? }) => {
        #[derive(Clone, Copy, PartialEq, Eq)]
        #[repr(transparent)]
        pub struct $name(pub u64);

        impl $name {
            $(#[inline(always)]
            pub fn $method(self) -> $value {
                read(self.0, Field::$field)
            })*
        }
    };
}

mod files;
mod network;
mod tasks;
mod terminals;

pub use self::{files::*, network::*, tasks::*, terminals::*};
