//! Reads kernel and user memory, and holds the struct offsets that the loader fills in.

use core::ffi::c_void;

use agent_common::layout::{Field, KernelConstants, SyscallNumbers};
use aya_ebpf::helpers::generated as helper;

#[unsafe(no_mangle)]
pub(super) static MACHINE: KernelConstants = KernelConstants {
    offsets: [0; _],
    syscalls: [SyscallNumbers { known: [0; _], add_key: 0, request_key: 0, keyctl: 0 }; _],
    compat_flag: 0,
    is_weakly_ordered: 0,
    setattr_dentry_argument: 0,
    mmap_protection_argument: 0,
    lacks_mount_hooks: 0,
    host_network: 0,
    host_ipc: 0,
    host_cgroups: 0,
    host_shared_memory: 0,
};

#[inline(always)]
pub(super) fn constant(field: &'static u32) -> u32 {
    // SAFETY: a reference is valid to read. Volatile, because the agent replaces the initial value.
    unsafe { core::ptr::read_volatile(field) }
}

#[inline(always)]
pub(super) fn offset(field: Field) -> u64 {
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

/// Whether the bytes at `address` equal `expected`.
#[inline(always)]
pub fn is_text<const N: usize>(address: u64, expected: &[u8; N]) -> bool {
    let mut actual = [0; N];
    copy(&mut actual, N, address)
        && actual.iter().zip(expected).fold(0, |differences, (a, b)| differences | (a ^ b)) == 0
}

/// Reads an integer through `bpf_rdonly_cast`.
/// The kernel turns the call into a move, and guards the load as it would the helper's.
#[cfg(feature = "direct")]
#[inline(always)]
pub(super) fn read_at<T: Copy>(address: u64) -> T {
    use agent_common::layout::placeholder;
    const { assert!(size_of::<T>() <= size_of::<u64>()) };
    // SAFETY: this is how every helper is called. A load that faults gives zero, and any bits are a valid integer.
    unsafe {
        let cast: unsafe extern "C" fn(u64, u32) -> *const T =
            core::mem::transmute(placeholder::CAST as usize);
        cast(address, placeholder::WORD_TYPE).read_volatile()
    }
}

/// Reads the eight bytes at `address`.
#[inline(always)]
pub fn word_at(address: u64) -> u64 {
    read_at(address)
}

/// Reads an integer with `bpf_probe_read_kernel`.
#[cfg(not(feature = "direct"))]
#[inline(always)]
pub(super) fn read_at<T: Copy>(address: u64) -> T {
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
pub(super) fn read<T: Copy>(object: u64, field: Field) -> T {
    read_at(object + offset(field))
}

/// Reads a field through a pointer whose type the verifier knows, such as a hook's argument. This is a plain
/// load on every kernel.
#[inline(always)]
pub(super) fn read_typed<T: Copy>(object: *const c_void, field: Field) -> T {
    // SAFETY: the verifier knows the offset, and refuses the program unless the object has such a field there.
    unsafe { object.byte_add(offset(field) as usize).cast::<T>().read_volatile() }
}

/// A pointer's address as a plain number. The verifier forbids arithmetic on the pointer itself.
#[inline(always)]
pub fn address_of<T>(pointer: *const T) -> u64 {
    read_at(&raw const pointer as u64)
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
pub(super) use object;
