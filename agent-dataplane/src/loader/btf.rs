//! Looks up, in the running kernel's BTF, the offsets of the fields that the programs read and the available LSM hooks.

use std::{collections::HashMap, fs};

use agent_common::layout::{ABSENT, EMBEDDED, Field};
use agent_sys::OnFile;
use btfparse::{ErrorKind, Integer32Value, Offset, Readable, TypeInformation, TypeVariant};

use crate::{Backend, Error, arch, requirements::VMLINUX};

pub struct Blob(pub Vec<u8>);

impl Readable for Blob {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(
            bytes.ok_or_else(|| btfparse::Error::new(ErrorKind::EOF, "the BTF ends early"))?,
        );
        Ok(())
    }
}

pub struct Layout {
    pub offsets: [u32; Field::COUNT],
    /// The functions that either back end attaches to, by name.
    pub functions: HashMap<String, Function>,
    /// `None` if the kernel lacks `bpf_rdonly_cast`, as Linux 6.1 does, or if plain loads are not safe on it.
    pub cast: Option<Cast>,
}

impl Layout {
    /// The function that stands for an LSM hook, if the kernel has it.
    pub fn hook(&self, backend: Backend, name: &str) -> Option<Function> {
        self.functions.get(&backend.function(name)).copied()
    }
}

#[derive(Clone, Copy)]
pub struct Function {
    pub id: u32,
    pub arguments: usize,
    pub returns_value: bool,
}

/// The BTF ids that `paddock-direct.bpf.o` needs to call `bpf_rdonly_cast`.
#[derive(Clone, Copy)]
pub struct Cast {
    pub function: u32,
    pub word_type: u32,
}

/// A kernel struct whose first field is a 64-bit integer on every architecture.
const WORD_TYPE: &str = "timespec64";

fn has_function(types: &TypeInformation, name: &str) -> bool {
    let mut all = types.get().values();
    all.any(
        |variant| matches!(variant, TypeVariant::Func(function) if function.name().as_deref() == Some(name)),
    )
}

pub fn layout() -> Result<Layout, Error> {
    let blob = Blob(fs::read(VMLINUX).on_file("read", VMLINUX)?);
    let types = TypeInformation::new(&blob)
        .map_err(|error| Error::Unsupported(format!("its BTF is unreadable ({error:?})")))?;
    // Functions and other structs may share a struct's name.
    let mut structs: HashMap<&str, Vec<u32>> = Field::ALL
        .iter()
        .map(|field| field.source().0)
        .chain([WORD_TYPE])
        .map(|name| (name, Vec::new()))
        .collect();
    let (mut functions, mut cast) = (HashMap::new(), None);
    let mut attach_types = Vec::new();
    for (&id, variant) in types.get() {
        match variant {
            TypeVariant::Enum(found) if found.name().as_deref() == Some("cgroup_bpf_attach_type") => {
                attach_types.extend(found.named_value_list().iter().map(|named| {
                    let index = match named.value {
                        Integer32Value::Signed(index) => index.cast_unsigned(),
                        Integer32Value::Unsigned(index) => index,
                    };
                    (format!("[{}]", named.name), format!("[{index}]"))
                }));
            }
            TypeVariant::Struct(found) => {
                found
                    .name()
                    .as_deref()
                    .and_then(|name| structs.get_mut(name))
                    .into_iter()
                    .for_each(|ids| ids.push(id));
            }
            TypeVariant::Func(function) if function.name().as_deref() == Some("bpf_rdonly_cast") => {
                cast = Some(id)
            }
            TypeVariant::Func(function) => {
                if let Some(name) = function.name()
                    && (name.starts_with("bpf_lsm_") || name.starts_with("security_"))
                    && let Some(TypeVariant::FuncProto(prototype)) = types.get().get(function.prototype_tid())
                {
                    let (arguments, returns_value) =
                        (prototype.parameter_list().len(), *prototype.return_tid() != 0);
                    functions.insert(name.to_string(), Function { id, arguments, returns_value });
                }
            }
            _ => {}
        }
    }

    if arch::HOST.direct_calls_function.is_some_and(|name| !has_function(&types, name)) {
        return Err(Error::Unsupported(
            "it lacks CONFIG_DYNAMIC_FTRACE_WITH_DIRECT_CALLS, without which no program can attach to an LSM hook".to_owned(),
        ));
    }
    let cast = cast.filter(|_| arch::HOST.load_check_function.is_none_or(|name| has_function(&types, name)));

    let mut offsets = [0; Field::COUNT];
    for &field in Field::ALL {
        let (name, members, size) = field.source();
        let members =
            attach_types.iter().fold(members.to_owned(), |path, (name, index)| path.replace(name, index));
        let offset_in = |id, member: &str| {
            if member.is_empty() {
                return u32::try_from(types.size_of(id).ok()?).ok();
            }
            match types.offset_of(id, member).ok()? {
                (kind, Offset::ByteOffset(offset))
                    if size == EMBEDDED || types.size_of(kind).ok()? == size =>
                {
                    Some(offset)
                }
                _ => None,
            }
        };
        let offset =
            structs[name].iter().find_map(|&id| members.split('|').find_map(|member| offset_in(id, member)));
        let lacks_conntrack =
            field == Field::PacketConntrack || offsets[Field::PacketConntrack as usize] == ABSENT;
        let may_be_absent = field == Field::BackingFilePath || (field.needs_conntrack() && lacks_conntrack);
        let offset = offset.or(may_be_absent.then_some(ABSENT));
        offsets[field as usize] = offset.ok_or_else(|| {
            Error::Unsupported(format!("its `struct {name}` has no `{members}` of the expected size"))
        })?;
    }
    let cast =
        cast.zip(structs[WORD_TYPE].first()).map(|(function, &word_type)| Cast { function, word_type });
    Ok(Layout { offsets, functions, cast })
}
