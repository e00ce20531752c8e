//! Loads the BPF object, and attaches and pins its programs.

mod btf;
mod devices;
mod fmod_ret;
mod node;
mod object;

use std::{
    fs::{self, File},
    io,
    os::{
        fd::{AsFd, AsRawFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use agent_common::{
    hook::{Attach, Hook},
    layout::{KernelConstants, placeholder},
};
use agent_sys::{self, OnFile};
use aya::{
    Btf, Ebpf, EbpfLoader,
    maps::Map,
    programs::{
        BtfTracePoint, CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, CgroupSockAddr, Iter, KProbe, Lsm,
        Program, ProgramError, SchedClassifier, links::FdLink,
    },
};
use rustix::io::{DupFlags, dup3};

use self::fmod_ret::FmodRetPrograms;
pub use self::{
    btf::{Blob, layout},
    devices::{DEVICE_HOOKS, detach_from_device},
    object::object_id,
};
use crate::{
    Backend, Error, ProgramSet, arch,
    backend::Preemption,
    error::During,
    pins::{PREEMPTION_ITERATOR, TASK_ITERATOR},
};

/// The maps that a new set shares with its predecessor. A build that changes the layout of one must rename it.
const SHARED: [&str; 8] = [
    "LEADER",
    "MAY_BE_REWRITTEN",
    "CONNECTIONS",
    "CONNECT_REQUESTS",
    "HANDSHAKES",
    "REDIRECTS",
    "PROCESS_TAGS",
    "SOCKET_TAGS",
];
const CREATE_MAPS: &str = "create the BPF maps";

pub struct Loader<'a> {
    set: &'a ProgramSet,
    backend: Backend,
    /// The patched object file, from which `object` was loaded.
    bytes: Vec<u8>,
    object: Ebpf,
    /// Linked when the first of them is attached.
    fmod_ret: Option<FmodRetPrograms>,
    btf: Btf,
    layout: btf::Layout,
    cgroup_root: File,
    /// Array map descriptors, kept open until the last program that refers to them is loaded.
    _arrays: Vec<OwnedFd>,
}

impl<'a> Loader<'a> {
    /// Creates the maps and pins them. No hook is attached yet.
    pub fn new(
        set: &'a ProgramSet,
        backend: Backend,
        predecessor: Option<&ProgramSet>,
        cgroup_root: &Path,
    ) -> Result<Self, Error> {
        let shared = predecessor.iter().flat_map(|old| SHARED.map(|name| (name.to_owned(), old.pin(name))));
        let shared: Vec<_> = shared.filter(|(_, pin)| pin.exists()).collect();
        let mut loader = Self::with_maps(set, backend, cgroup_root, &shared)?;
        for (name, map) in loader.maps_to_pin() {
            map.pin(set.pin(name)).during(format_args!("pin the map {name}"))?;
        }
        loader.locate_node()?;
        loader.attach_iterators().map(|()| loader)
    }

    /// A loader that attaches more hooks to an existing set of this build, reusing its pinned maps.
    pub fn for_existing_set(
        set: &'a ProgramSet,
        backend: Backend,
        cgroup_root: &Path,
    ) -> Result<Self, Error> {
        let pinned: Vec<_> = set.map_names().into_iter().map(|name| (name.clone(), set.pin(&name))).collect();
        let mut loader = Self::with_maps(set, backend, cgroup_root, &pinned)?;
        if let Some((name, _)) =
            loader.maps_to_pin().find(|(name, _)| !pinned.iter().any(|pin| pin.0 == *name))
        {
            return Err(io::Error::other("its pin is gone; restart the daemon"))
                .during(format_args!("use the map {name}"));
        }
        loader.attach_iterators().map(|()| loader)
    }

    fn with_maps(
        set: &'a ProgramSet,
        backend: Backend,
        cgroup_root: &Path,
        pinned: &[(String, PathBuf)],
    ) -> Result<Self, Error> {
        let layout = layout()?;
        backend.check_hooks(|name| layout.functions.contains_key(name))?;
        let machine = Global(machine(&layout, backend)?);
        let btf = Btf::from_sys_fs().during("read the kernel's BTF")?;
        let mut builder = EbpfLoader::new();
        for (name, pin) in pinned {
            builder.map_pin_path(name, pin);
        }
        let cgroup_root = File::open(cgroup_root).on_file("open", cgroup_root)?;
        // The object must refer to these descriptors before their maps exist, so duplicates of another file reserve the
        // numbers.
        let reserved = placeholder::ARRAYS.iter().map(|_| cgroup_root.as_fd().try_clone_to_owned());
        let mut arrays = reserved.collect::<io::Result<Vec<_>>>().during(CREATE_MAPS)?;
        let bytes = object::patched(layout.cast, &Vec::from_iter(arrays.iter().map(AsRawFd::as_raw_fd)))?;
        let object = builder.override_global("MACHINE", &machine, true).load(&bytes).during(CREATE_MAPS)?;
        for (name, descriptor) in placeholder::ARRAYS.into_iter().zip(&mut arrays) {
            let Some(Map::Array(map)) = object.map(name) else {
                return Err(io::Error::other(format!("{name} is not an array map in the BPF object")))
                    .during(CREATE_MAPS);
            };
            dup3(map.fd(), descriptor, DupFlags::CLOEXEC).map_err(io::Error::from).during(CREATE_MAPS)?;
        }
        Ok(Self { set, backend, bytes, object, fmod_ret: None, btf, layout, cgroup_root, _arrays: arrays })
    }

    /// The maps to pin: all except the ELF data sections, which hold constants.
    fn maps_to_pin(&self) -> impl Iterator<Item = (&str, &Map)> {
        self.object.maps().filter(|(name, _)| !name.starts_with('.'))
    }

    /// Attaches the iterators that the set needs and does not have.
    fn attach_iterators(&mut self) -> Result<(), Error> {
        let reads_preemption = self.backend == Backend::FmodRet && Preemption::fixed().is_none();
        let needed = [(TASK_ITERATOR, "task")]
            .into_iter()
            .chain(reads_preemption.then_some((PREEMPTION_ITERATOR, "ksym")));
        needed.filter(|(name, _)| !self.set.pin(name).exists()).try_for_each(|(name, kind)| {
            self.pin_link(name, |program, btf, _| {
                let iterator: &mut Iter = program.try_into()?;
                iterator.load(kind, btf)?;
                let link = iterator.attach()?;
                Ok(Some(iterator.take_link(link)?.try_into()?))
            })
        })
    }

    pub fn attach(&mut self, hook: Hook) -> Result<(), Error> {
        // Links never replace another tool's programs, and the kernel refuses any other mode for them.
        let mode = CgroupAttachMode::Single;
        let facts = hook.facts();
        if let Attach::Lsm(name) = facts.attach {
            // `check_hooks` has shown that a missing hook is optional.
            let Some(target) = self.layout.hook(self.backend, name) else {
                return self.set.mark_absent(hook);
            };
            if self.backend == Backend::FmodRet {
                return self.attach_fmod_ret(facts.program, target);
            }
        }
        self.pin_link(facts.program, |program, btf, cgroup_root| {
            macro_rules! link {
                ($kind:ty, load($($load:expr),*), attach($($attach:expr),*)) => {{
                    let program: &mut $kind = program.try_into()?;
                    program.load($($load),*)?;
                    let link = program.attach($($attach),*)?;
                    program.take_link(link)?
                }};
            }
            Ok(Some(match facts.attach {
                Attach::DeviceEgress | Attach::DeviceIngress => {
                    return Ok(<&mut SchedClassifier>::try_from(program)?.load().map(|()| None)?);
                }
                Attach::Lsm(name) => link!(Lsm, load(name, btf), attach()).into(),
                Attach::Tracepoint(name) => link!(BtfTracePoint, load(name, btf), attach()).into(),
                Attach::Kprobe(name) => link!(KProbe, load(), attach(name, 0)).try_into()?,
                Attach::Egress => {
                    link!(CgroupSkb, load(), attach(cgroup_root, CgroupSkbAttachType::Egress, mode))
                        .try_into()?
                }
                Attach::Ingress => {
                    link!(CgroupSkb, load(), attach(cgroup_root, CgroupSkbAttachType::Ingress, mode))
                        .try_into()?
                }
                Attach::SocketAddress => {
                    link!(CgroupSockAddr, load(), attach(cgroup_root, mode)).try_into()?
                }
            }))
        })
    }

    fn attach_fmod_ret(&mut self, name: &'static str, target: btf::Function) -> Result<(), Error> {
        let programs = match &mut self.fmod_ret {
            Some(programs) => programs,
            unlinked => unlinked.insert(FmodRetPrograms::link(&self.bytes, &self.object, self.set)?),
        };
        let link = programs.attach(name, target)?;
        replace_pin(self.set, name, |path| link.pin(path))
    }

    /// Loads, attaches and pins a program. For a program that has no link yet, the program itself is pinned.
    fn pin_link(
        &mut self,
        name: &'static str,
        link: impl FnOnce(&mut Program, &Btf, &File) -> Result<Option<FdLink>, LinkFailure>,
    ) -> Result<(), Error> {
        let program = self.object.program_mut(name).ok_or_else(|| not_in_object(name))?;
        let link = link(program, &self.btf, &self.cgroup_root).map_err(|failure| failure.refusal_of(name))?;
        if let Some(steps) = program.info().ok().and_then(|info| info.verified_instruction_count()) {
            tracing::debug!("attached {name}, which the verifier passed in {steps} steps");
        }
        replace_pin(self.set, name, |path| match link {
            Some(link) => link.pin(path).map(drop),
            None => program.pin(path),
        })
    }
}

fn not_in_object(program: &'static str) -> Error {
    Error::refused(program, &io::Error::other("it is not in the object"), None)
}

/// Pins a program or its link, atomically replacing any earlier pin. The pin is a link's only reference, so removing
/// it detaches the program.
fn replace_pin<E: std::error::Error>(
    set: &ProgramSet,
    name: &str,
    pin_at: impl FnOnce(&Path) -> Result<(), E>,
) -> Result<(), Error> {
    let (temporary, pin) = (set.pin("next"), set.pin(name));
    agent_sys::unless_missing(fs::remove_file(&temporary)).on_file("remove", &temporary)?;
    pin_at(&temporary).during(format_args!("pin the program {name}"))?;
    Ok(fs::rename(temporary, &pin).on_file("pin", pin)?)
}

#[derive(Debug, thiserror::Error)]
#[error(transparent)]
enum LinkFailure {
    Program(#[from] ProgramError),
    Link(#[from] aya::programs::links::LinkError),
}

impl LinkFailure {
    fn refusal_of(self, program: &'static str) -> Error {
        match self {
            Self::Program(ProgramError::LoadError { io_error, verifier_log }) => {
                Error::refused(program, &io_error, Some(&verifier_log.to_string()))
            }
            other => Error::refused(program, &other, None),
        }
    }
}

fn machine(layout: &btf::Layout, backend: Backend) -> Result<KernelConstants, Error> {
    const HOST_NETWORK: &str = "/proc/1/ns/net";
    const HOST_IPC: &str = "/proc/1/ns/ipc";
    // The daemon is in the node's cgroup namespace. On WSL, PID 1 may be outside it.
    const HOST_CGROUPS: &str = "/proc/self/ns/cgroup";
    let shared_memory = fs::metadata("/proc/1/root/dev/shm").map_or(0, |directory| directory.dev());
    Ok(KernelConstants {
        offsets: layout.offsets,
        syscalls: arch::HOST.syscall_numbers(),
        compat_flag: arch::HOST.compat_flag,
        is_weakly_ordered: arch::HOST.is_weakly_ordered.into(),
        setattr_dentry_argument: layout
            .hook(backend, "inode_setattr")
            .is_some_and(|it| it.arguments == 3)
            .into(),
        mmap_protection_argument: if backend == Backend::BpfLsm { 2 } else { 1 },
        lacks_mount_hooks: ["sb_mount", "move_mount"]
            .iter()
            .any(|hook| layout.hook(backend, hook).is_none())
            .into(),
        host_network: fs::metadata(HOST_NETWORK).on_file("stat", HOST_NETWORK)?.ino() as u32,
        host_ipc: fs::metadata(HOST_IPC).map_or(0, |namespace| namespace.ino() as u32),
        host_cgroups: fs::metadata(HOST_CGROUPS).on_file("stat", HOST_CGROUPS)?.ino() as u32,
        host_shared_memory: agent_sys::kernel_device(
            rustix::fs::major(shared_memory),
            rustix::fs::minor(shared_memory),
        ),
    })
}

/// Wraps `KernelConstants` so that aya can copy it into the object as a global variable.
#[derive(Clone, Copy)]
#[repr(transparent)]
struct Global(KernelConstants);

#[expect(unsafe_code, reason = "aya's trait can be implemented nowhere else")]
// SAFETY: `KernelConstants` is `FromBytes` and `IntoBytes`, so all its bytes are initialised and any bit pattern is valid.
unsafe impl aya::Pod for Global {}
