//! Untyped access to BPF maps. Unlike aya's maps, these can be written through a shared reference, and expose their
//! BTF.

use std::{
    ffi::CString,
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::ffi::OsStrExt,
    },
    path::Path,
};

use super::{bpf, object_info, open};

const CREATE: i32 = 0;
const LOOKUP: i32 = 1;
const UPDATE: i32 = 2;
const DELETE: i32 = 3;
const NEXT_KEY: i32 = 4;
const OPEN_PIN: i32 = 7;
const BTF_BY_ID: i32 = 19;
const LOOKUP_AND_DELETE: i32 = 21;

pub struct RawMap {
    descriptor: OwnedFd,
    pub key_bytes: usize,
    pub value_bytes: usize,
    capacity: usize,
    btf_id: u32,
    pub key_type: u32,
    pub value_type: u32,
}

/// Maps success to true and the `expected` error to false.
fn unless(expected: io::ErrorKind, outcome: io::Result<i64>) -> io::Result<bool> {
    outcome.map(|_| true).or_else(|error| if error.kind() == expected { Ok(false) } else { Err(error) })
}

/// Each method that takes a key or a value panics if its size is not the map's.
impl RawMap {
    /// Opens a pinned hash, array, LRU hash, LPM trie or socket storage map. Per-CPU maps are not supported.
    pub fn open(pin: &Path) -> io::Result<Self> {
        const SUPPORTED: [u32; 5] = [1, 2, 9, 11, 24];
        let (path, mut info) = (CString::new(pin.as_os_str().as_bytes())?, [0_u32; 19]);
        // SAFETY: the address is that of a string.
        let descriptor = unsafe { open(OPEN_PIN, &mut [path.as_ptr() as u64, 0]) }?;
        // SAFETY: a `bpf_map_info` of this length holds no address.
        unsafe { object_info(descriptor.as_fd(), &mut info) }?;
        let [kind, _, key_bytes, value_bytes, capacity, .., btf_id, key_type, value_type] = info;
        if !SUPPORTED.contains(&kind) {
            return Err(io::Error::other(
                "it is not a hash, array, LRU hash, LPM trie or socket storage map",
            ));
        }
        let [key_bytes, value_bytes, capacity] = [key_bytes, value_bytes, capacity].map(|size| size as usize);
        Ok(Self { descriptor, key_bytes, value_bytes, capacity, btf_id, key_type, value_type })
    }

    pub fn btf(&self) -> io::Result<Vec<u8>> {
        // SAFETY: the attributes hold no address.
        let btf = unsafe { open(BTF_BY_ID, &mut [self.btf_id.into(), 0]) }?;
        let mut info = [0_u64; 2];
        // SAFETY: with a size of 0, the kernel only reports the size.
        unsafe { object_info(btf.as_fd(), &mut info) }?;
        let mut bytes = vec![0; info[1] as u32 as usize];
        // SAFETY: the address and the size are those of `bytes`.
        unsafe { object_info(btf.as_fd(), &mut [bytes.as_mut_ptr() as u64, bytes.len() as u64]) }?;
        Ok(bytes)
    }

    /// The first two attributes of each command on an entry.
    fn entry(&self, key: &[u8]) -> [u64; 2] {
        assert_eq!(key.len(), self.key_bytes);
        [self.descriptor.as_raw_fd() as u64, key.as_ptr() as u64]
    }

    fn read(&self, command: i32, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        assert_eq!(value.len(), self.value_bytes);
        let [map, key] = self.entry(key);
        // SAFETY: the addresses are those of a key and of a buffer for a value.
        unless(io::ErrorKind::NotFound, unsafe { bpf(command, &mut [map, key, value.as_mut_ptr() as u64]) })
    }

    /// Reads the key's value into `value`. Returns whether the key exists.
    pub fn get(&self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        self.read(LOOKUP, key, value)
    }

    /// Like `get`, but also removes the entry, atomically.
    pub fn take(&self, key: &[u8], value: &mut [u8]) -> io::Result<bool> {
        self.read(LOOKUP_AND_DELETE, key, value)
    }

    /// Writes an entry. Returns false if the key exists and `may_replace` is false.
    pub fn insert(&self, key: &[u8], value: &[u8], may_replace: bool) -> io::Result<bool> {
        assert_eq!(value.len(), self.value_bytes);
        let ([map, key], flags) = (self.entry(key), u64::from(!may_replace));
        // SAFETY: the addresses are those of a key and a value.
        let outcome = unsafe { bpf(UPDATE, &mut [map, key, value.as_ptr() as u64, flags]) };
        unless(io::ErrorKind::AlreadyExists, outcome)
    }

    /// Removes an entry. Returns whether the key existed.
    pub fn remove(&self, key: &[u8]) -> io::Result<bool> {
        // SAFETY: the address is that of a key.
        unless(io::ErrorKind::NotFound, unsafe { bpf(DELETE, &mut self.entry(key)) })
    }

    /// Lists the keys. A key may appear twice, because iteration restarts if the current key is removed.
    pub fn keys(&self) -> io::Result<Vec<Vec<u8>>> {
        let (map, mut keys) = (self.descriptor.as_raw_fd() as u64, Vec::<Vec<u8>>::new());
        for _ in 0..=self.capacity.saturating_mul(16) {
            let (previous, mut next) =
                (keys.last().map_or(0, |key| key.as_ptr() as u64), vec![0; self.key_bytes]);
            // SAFETY: both buffers are the size of a key.
            let outcome = unsafe { bpf(NEXT_KEY, &mut [map, previous, next.as_mut_ptr() as u64]) };
            if !unless(io::ErrorKind::NotFound, outcome)? {
                return Ok(keys);
            }
            keys.push(next);
        }
        Err(io::Error::other("it kept changing while it was listed"))
    }
}

/// Returns once every BPF program that was running has finished.
///
/// The kernel waits for an RCU grace period after each update of a map of maps. membarrier(2) skips that on one CPU.
pub fn wait_for_running_programs() -> io::Result<()> {
    const ARRAY: u64 = 2;
    const ARRAY_OF_MAPS: u64 = 12;
    // The fields are the type, the sizes of key and value, the capacity, the flags and the inner map.
    let create = |kind: u64, inner: u64| {
        // SAFETY: the attributes hold no address.
        unsafe { open(CREATE, &mut [kind | 4 << 32, 4 | 1 << 32, inner << 32]) }
    };
    let inner = create(ARRAY, 0)?;
    let outer = create(ARRAY_OF_MAPS, inner.as_raw_fd() as u64)?;
    let (key, value) = (0_u32, inner.as_raw_fd());
    let mut attributes = [outer.as_raw_fd() as u64, &raw const key as u64, &raw const value as u64, 0];
    // SAFETY: the addresses are those of a key and a value of four bytes each.
    unsafe { bpf(UPDATE, &mut attributes) }.map(drop)
}
