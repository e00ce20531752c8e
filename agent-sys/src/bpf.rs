//! Reads a BPF map whose types are known only from its own BTF, which aya does not offer.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd},
};

use super::raw::checked;

const LOOKUP: i32 = 1;
const NEXT_KEY: i32 = 4;
const INFO: i32 = 15;
const BTF_BY_ID: i32 = 19;

pub struct RawMap<'a> {
    descriptor: BorrowedFd<'a>,
    key_bytes: usize,
    value_bytes: usize,
    capacity: usize,
    btf_id: u32,
    pub key_type: u32,
    pub value_type: u32,
}

/// # Safety
/// Each address among the attributes must lead to as much memory as the command uses.
unsafe fn bpf(command: i32, attributes: &mut [u64]) -> io::Result<i64> {
    // SAFETY: the size is that of the attributes, and the caller vouches for the rest.
    checked(unsafe {
        libc::syscall(libc::SYS_bpf, command, attributes.as_mut_ptr(), size_of_val(attributes))
    })
}

/// # Safety
/// As for `bpf`, for the addresses in `info`.
unsafe fn describe<T>(object: BorrowedFd<'_>, info: &mut [T]) -> io::Result<()> {
    let object_and_size = object.as_raw_fd() as u64 | (size_of_val(info) as u64) << 32;
    // SAFETY: the size is that of `info`.
    unsafe { bpf(INFO, &mut [object_and_size, info.as_mut_ptr() as u64]) }.map(drop)
}

impl<'a> RawMap<'a> {
    /// Not for a map with a value for each CPU.
    pub fn new(descriptor: BorrowedFd<'a>) -> io::Result<Self> {
        const HASH_ARRAY_OR_LRU: [u32; 3] = [1, 2, 9];
        let mut info = [0_u32; 19];
        // SAFETY: a `bpf_map_info` of this length holds no address.
        unsafe { describe(descriptor, &mut info) }?;
        let [kind, _, key_bytes, value_bytes, capacity, .., btf_id, key_type, value_type] = info;
        if !HASH_ARRAY_OR_LRU.contains(&kind) {
            return Err(io::Error::other("it is another kind of map"));
        }
        let [key_bytes, value_bytes, capacity] = [key_bytes, value_bytes, capacity].map(|size| size as usize);
        Ok(Self { descriptor, key_bytes, value_bytes, capacity, btf_id, key_type, value_type })
    }

    pub fn btf(&self) -> io::Result<Vec<u8>> {
        // SAFETY: the attributes hold no address, and the call gives a new descriptor.
        let btf = unsafe { OwnedFd::from_raw_fd(bpf(BTF_BY_ID, &mut [self.btf_id.into(), 0])? as i32) };
        let mut info = [0_u64; 2];
        // SAFETY: with a size of 0, the kernel only tells the size.
        unsafe { describe(btf.as_fd(), &mut info) }?;
        let mut bytes = vec![0; info[1] as u32 as usize];
        // SAFETY: the address and the size are those of `bytes`.
        unsafe { describe(btf.as_fd(), &mut [bytes.as_mut_ptr() as u64, bytes.len() as u64]) }?;
        Ok(bytes)
    }

    /// Each is a key and then its value. One may come twice, as the listing starts again if its last key goes.
    pub fn entries(&self) -> io::Result<Vec<Vec<u8>>> {
        let (map, mut entries, mut key) = (self.descriptor.as_raw_fd() as u64, Vec::new(), Vec::new());
        for _ in 0..=4 * self.capacity {
            let mut entry = vec![0_u8; self.key_bytes + self.value_bytes];
            let (previous, next) =
                (if key.is_empty() { 0 } else { key.as_ptr() as u64 }, entry.as_mut_ptr() as u64);
            // SAFETY: both addresses have room for a key.
            match unsafe { bpf(NEXT_KEY, &mut [map, previous, next]) } {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                outcome => outcome?,
            };
            // SAFETY: a value fits behind the key.
            let has_value = unsafe { bpf(LOOKUP, &mut [map, next, next + self.key_bytes as u64]) }.is_ok();
            key = entry[..self.key_bytes].to_vec();
            entries.extend(has_value.then_some(entry));
        }
        Ok(entries)
    }

    pub fn key_bytes(&self) -> usize {
        self.key_bytes
    }

    pub fn entry_bytes(&self) -> usize {
        self.key_bytes + self.value_bytes
    }

    /// Removes an entry and gives its value, in one step.
    pub fn take(&self, key: &[u8]) -> io::Result<Option<Vec<u8>>> {
        const LOOKUP_AND_DELETE: i32 = 21;
        assert_eq!(key.len(), self.key_bytes);
        let (map, mut value) = (self.descriptor.as_raw_fd() as u64, vec![0_u8; self.value_bytes]);
        // SAFETY: the addresses are those of a key and of room for a value.
        match unsafe { bpf(LOOKUP_AND_DELETE, &mut [map, key.as_ptr() as u64, value.as_mut_ptr() as u64]) } {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            outcome => outcome.map(|_| Some(value)),
        }
    }

    /// Returns false if the key is there already.
    pub fn insert_new(&self, entry: &[u8]) -> io::Result<bool> {
        const UPDATE: i32 = 2;
        const NO_EXIST: u64 = 1;
        assert_eq!(entry.len(), self.entry_bytes());
        let (map, key) = (self.descriptor.as_raw_fd() as u64, entry.as_ptr() as u64);
        // SAFETY: the entry has the size of a key and a value.
        match unsafe { bpf(UPDATE, &mut [map, key, key + self.key_bytes as u64, NO_EXIST]) } {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }
}
