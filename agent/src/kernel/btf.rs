//! Finds in the running kernel's BTF the fields that the programs read.

use std::{collections::HashMap, fs};

use agent_common::layout::{EMBEDDED, Field};
use btfparse::{ErrorKind, Offset, Readable, TypeInformation, TypeVariant};

use super::Error;
use crate::sys::OnFile;

pub const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

struct Blob(Vec<u8>);

impl Readable for Blob {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "the BTF ends early"))?,
        );
        Ok(())
    }
}

pub fn field_offsets() -> Result<[u32; Field::COUNT], Error> {
    let blob = Blob(fs::read(VMLINUX).on_file("read", VMLINUX)?);
    let types = TypeInformation::new(&blob)
        .map_err(|error| Error::Unsupported(format!("its BTF is unreadable ({error:?})")))?;
    // Functions and other structs may share a struct's name.
    let mut structs: HashMap<String, Vec<u32>> = HashMap::new();
    for (&id, variant) in types.get() {
        if let TypeVariant::Struct(found) = variant
            && let Some(name) = found.name()
        {
            structs.entry(name.clone()).or_default().push(id);
        }
    }

    let mut offsets = [0; Field::COUNT];
    for &field in Field::ALL {
        let (name, member, size) = field.source();
        let offset_in = |&id: &u32| match types.offset_of(id, member).ok()? {
            (kind, Offset::ByteOffset(offset)) if size == EMBEDDED || types.size_of(kind).ok()? == size => {
                Some(offset)
            }
            _ => None,
        };
        let offset = structs.get(name).into_iter().flatten().find_map(offset_in);
        offsets[field as usize] = offset.ok_or_else(|| {
            Error::Unsupported(format!("its `struct {name}` has no `{member}` of the expected size"))
        })?;
    }
    Ok(offsets)
}
