//! Tells gVisor's processes from others, and the files that they serve from their own.
//!
//! gVisor's gofer has a mount namespace whose top is a tmpfs, with the container's `/` at `/root`.
//! Each file of the host that the workload can name lies below that, whichever process opens it.

use agent_common::{
    limits,
    runtime::{Family, Gvisor, Mark},
};
use aya_ebpf::bindings::BPF_NOEXIST;

use crate::{
    kernel::{self, Dentry, Path, Task},
    maps::{GVISORS, Shared, sole},
    names::{self, Climb, Progress},
    nesting::Origin,
    runtimes::family_in,
};

/// Notes the cgroup of a process that has become gVisor.
#[inline(always)]
pub fn note_start(task: Task) {
    sole!(MAY_BE_GVISOR).set(1);
    // A failure leaves it confined, and unable to start.
    let _ =
        GVISORS.insert(task.cgroup().id(), Gvisor { awaits_census: 0, has_served: 0 }, BPF_NOEXIST.into());
}

#[inline(always)]
fn may_be_any() -> bool {
    sole!(MAY_BE_GVISOR).get() != 0
}

/// A cgroup that is used again for something else is no longer gVisor's.
#[inline(always)]
pub fn note_arrival(task: Task, mark: Option<&Mark>) {
    if !mark.is_some_and(|mark| mark.is(Family::Runsc) || mark.is(Family::Gvisor)) {
        let _ = GVISORS.remove(task.cgroup().id());
    }
}

#[inline(always)]
pub fn is_in_its_cgroup(task: Task) -> bool {
    may_be_any() && GVISORS.get_ptr(task.cgroup().id()).is_some()
}

/// Only the kernel and the gofer are marked; the processes that stand in for the workload's are their children.
#[inline(always)]
pub fn awaits_mark(task: Task) -> bool {
    Shared::in_map(&GVISORS, &task.cgroup().id()).is_some_and(|gvisor| gvisor.view().awaits_census != 0)
        && task.parent().cgroup() != task.cgroup()
}

#[inline(always)]
pub fn is_gvisor(task: Task, sandbox: u64) -> bool {
    family_in(task.0, sandbox) == Family::Gvisor as u32
}

/// `None` unless the current task is gVisor.
#[inline(always)]
pub fn origin(path: &Path, sandbox: u64) -> Option<Origin> {
    // Every open in a sandbox comes here, so the cheap questions go first.
    if !may_be_any() {
        return None;
    }
    let gvisor = Shared::in_map(&GVISORS, &kernel::current_cgroup_id())?;
    if !is_gvisor(Task::current(), sandbox) {
        return None;
    }
    // It executes itself again after it has detached the mount that it came from.
    let program = Task::current().program().path();
    if program.mount == path.mount && program.dentry == path.dentry {
        return Some(Origin::Internal);
    }
    let origin = Origin::from_bits(place_of(path.mount.0, path.dentry.0));
    if origin == Origin::Served {
        gvisor.part(|gvisor| &mut gvisor.has_served).set(1);
    }
    Some(origin)
}

/// Whether a report should leave out the path's first component.
#[inline(always)]
pub fn is_served(mount: u64, dentry: u64) -> bool {
    may_be_any()
        && GVISORS.get_ptr(kernel::current_cgroup_id()).is_some()
        && place_of(mount, dentry) == Origin::Served as u32
}

struct Search {
    climb: Climb,
    top: Dentry,
}

verified_once! {
    fn place_of(; mount: u64, dentry: u64) -> u32 {
        let search = &mut Search { climb: Climb::from(mount, dentry), top: Dentry(0) };
        kernel::repeat(limits::WALK_STEPS, search, |search| climb_on(search) == 1);
        let is_detached = kernel::Mount(mount).namespace().0 == 0 && !Dentry(dentry).file_system().is_proc();
        (if search.climb.progress != Progress::AtTop || is_detached {
            Origin::Unknown
        } else if search.top.file_system().is_tmpfs() && names::is_named(search.top, b"root") {
            Origin::Served
        } else {
            Origin::Internal
        }) as u32
    }
}

verified_once! {
    /// Returns 1 if there is further to go.
    fn climb_on(search: &mut Search;) -> u32 {
        if let Some(component) = search.climb.step() {
            search.top = component;
        }
        (search.climb.progress == Progress::Climbing).into()
    }
}
