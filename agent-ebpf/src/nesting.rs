//! Under `mount: nested` a sandbox can give any file any name. So a file on a mount of its making
//! is judged by the name that it has in the mount namespace which the sandbox started from.

use agent_common::{
    limits,
    sandbox::{SandboxState, Settings},
};

use crate::{
    gvisor,
    kernel::{self, Dentry, Mount, MountNamespace, Path, Task},
    maps::{SANDBOXES, Shared},
    mount_search::Sight,
    sandbox::Sandbox,
};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub enum Origin {
    /// The path gives its name in the sandbox's own namespace.
    Named,
    /// It has no name anywhere, as a pipe has none, or it is gVisor's own.
    Internal,
    /// Its mount is in someone else's namespace.
    Foreign,
    /// It is on a file system that the sandbox made, which began empty.
    MadeInside,
    /// gVisor serves it to its workload, which sees its path without the first component.
    Served,
    Unknown,
}

impl Origin {
    #[inline(always)]
    pub fn from_bits(bits: u32) -> Self {
        match bits {
            0 => Self::Named,
            1 => Self::Internal,
            2 => Self::Foreign,
            3 => Self::MadeInside,
            4 => Self::Served,
            _ => Self::Unknown,
        }
    }
}

impl Sandbox<'_> {
    /// Notes where the sandbox starts from. Returns whether the current task may nest.
    #[inline(always)]
    pub fn begin_nesting(&self) -> bool {
        let Some(state) = self.state().filter(|_| self.policy.has(Settings::MOUNT_NESTED)) else {
            return false;
        };
        let own = Task::current().mount_namespace();
        match first_namespace(state) {
            // Names from one namespace must not be judged by those of another.
            Some(first) => own == first || own.owner().is_nested(),
            None if own.owner().is_nested() => false,
            None => {
                state.part(|state| &mut state.first_namespace_id).set(own.id());
                state.part(|state| &mut state.first_namespace).set(own.0);
                true
            }
        }
    }

    /// Whether the current task's mounts are of the sandbox's own making, and seen by nobody else.
    #[inline(always)]
    pub fn is_in_nest(&self) -> bool {
        let task = Task::current();
        task.user_namespace().is_nested()
            && task.mount_namespace().owner().is_nested()
            && self.begin_nesting()
    }
}

/// `None` if the sandbox has not nested, or if that namespace has ended, whose memory may be in use again.
#[inline(always)]
fn first_namespace(state: Shared<SandboxState>) -> Option<MountNamespace> {
    let first = MountNamespace(state.part(|state| &mut state.first_namespace).get());
    let is_same = first.id() == state.part(|state| &mut state.first_namespace_id).get();
    (first.0 != 0 && is_same && first.root().namespace() == first).then_some(first)
}

/// Moves `path` to the mount that gives its name, if that is another.
#[inline(always)]
pub fn trace_origin(sandbox: &Sandbox, path: &mut Path) -> Origin {
    Origin::from_bits(find_origin(path, sandbox.id))
}

verified_once! {
    fn find_origin(path: &mut Path; sandbox: u64) -> u32 {
        let Some(namespace) = path.mount.visible_namespace() else { return Origin::Internal as u32 };
        if let Some(origin) = gvisor::origin(path, sandbox) {
            return origin as u32;
        }
        let as_it_stands = match namespace {
            // The top of a detached tree would pass for `/`, and hide the secrets below it.
            MountNamespace(0) => Origin::Unknown,
            _ if namespace == Task::current().mount_namespace() => Origin::Named,
            _ => Origin::Foreign,
        };
        // A mount that was detached, or outlived its namespace, may have been the sandbox's too.
        if namespace.0 != 0 && !namespace.owner().is_nested() {
            return as_it_stands as u32;
        }
        let Some(state) = Shared::in_map(&SANDBOXES, &sandbox) else { return as_it_stands as u32 };
        if state.part(|state| &mut state.first_namespace).get() == 0 {
            return as_it_stands as u32;
        }
        let Some(first) = first_namespace(state) else { return Origin::Unknown as u32 };

        let search = &mut Search {
            first,
            at: first.root(),
            root: path.mount.root(),
            file: path.dentry,
            sight: Sight::from(*path, Mount(0)),
            progress: Progress::Arrived,
            takes_read_only: path.mount.is_read_only(),
        };
        kernel::repeat(limits::WALK_STEPS, search, |search| search_on(search) == 1);
        match search.progress {
            Progress::Found => {
                path.mount = search.at;
                Origin::Named as u32
            }
            Progress::Exhausted if path.dentry.file_system().is_nested_scratch() => Origin::MadeInside as u32,
            _ => Origin::Unknown as u32,
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
enum Progress {
    /// At a mount that has not been looked at.
    Arrived,
    /// It fits, if nothing covers the file's name on it.
    Checking,
    /// Done with the mount and all on top of it.
    Leaving,
    Found,
    Exhausted,
}

/// Looks through `first` for the mount that a nested one was copied or bound from: the one whose
/// root is nearest above its own, and on which the sandbox could have reached the file anyway.
struct Search {
    first: MountNamespace,
    at: Mount,
    /// The root that is looked for in this round.
    root: Dentry,
    file: Dentry,
    sight: Sight,
    progress: Progress,
    /// A writable mount cannot have come from a read-only one.
    takes_read_only: bool,
}

verified_once! {
    /// Returns 1 if there is further to go.
    fn search_on(search: &mut Search;) -> u32 {
        let at = search.at;
        let fits = || {
            at.root() == search.root && at.namespace() == search.first && (search.takes_read_only || !at.is_read_only())
        };
        let visit = |next: Mount, otherwise| if next.0 == 0 { (otherwise, Progress::Leaving) } else { (next, Progress::Arrived) };
        let descend = || visit(at.first_child(), at);
        (search.at, search.progress) = match search.progress {
            Progress::Arrived if fits() => {
                search.sight = Sight::from(Path { mount: at, dentry: search.file }, Mount(0));
                (at, Progress::Checking)
            }
            Progress::Arrived => descend(),
            Progress::Checking => match search.sight.step() {
                None => (at, Progress::Checking),
                Some(true) => (at, Progress::Found),
                Some(false) => descend(),
            },
            _ if at.parent() != at => visit(at.next_sibling(), at.parent()),
            _ if search.root.parent() == search.root => (at, Progress::Exhausted),
            _ => {
                search.root = search.root.parent();
                (at, Progress::Arrived)
            }
        };
        (!matches!(search.progress, Progress::Found | Progress::Exhausted)).into()
    }
}
