//! Recognises a runtime's executable by its path, which still works if the runtime is upgraded while the
//! agent is down.

use agent_common::{
    limits,
    runtime::{Family, ProgramKey, ProgramStep, is_root_only},
};

use crate::{
    kernel::{self, Dentry, File, PathCursor, Progress, Task},
    maps::{RUNTIMES, Shared},
};

struct Search {
    cursor: PathCursor,
    /// The step of the last component.
    step: ProgramStep,
    /// 1 once the walk has passed something that a user other than root can change.
    has_passed_foreign: u32,
    /// The same, as of the last component. It leaves out the namespace's root, and the initramfs that this
    /// covers, which anyone may write.
    is_foreign: u32,
}

global_function! {
    /// The runtime family of a program that the task runs or is about to run, or `Family::NONE`.
    pub fn family_of(; task: u64, file: u64) -> u32 {
        let path = File(file).path();
        let search = &mut Search {
            cursor: PathCursor::from(path.mount.0, path.dentry.0),
            step: ProgramStep { id: 0, family: Family::NONE, is_root_only: 0 },
            has_passed_foreign: 0,
            is_foreign: 0,
        };
        kernel::bounded_loop(limits::WALK_STEPS, search, |search| read_component(search) == 1);
        if search.cursor.progress != Progress::AtRoot {
            return Family::NONE;
        }
        // In a user namespace anyone can mount any of root's programs at any path.
        let namespace = Task(task).mount_namespace();
        let is_roots =
            search.is_foreign == 0 && path.mount.namespace() == namespace && !namespace.owner().is_nested();
        if search.step.is_root_only == 0 || is_roots { search.step.family } else { Family::NONE }
    }
}

global_function! {
    /// Returns 1 if there is further to go. For nearly every program the first component ends it.
    fn read_component(search: &mut Search;) -> u32 {
        let here = search.cursor.dentry;
        let component = search.cursor.step();
        if component.is_some() {
            let Some(step) = step_above(search.step.id, here) else { return 0 };
            search.step = step.get();
        }
        search.has_passed_foreign |= u32::from(!is_root_only(here.inode().owner(), here.inode().mode().into()));
        if component.is_some() {
            search.is_foreign = search.has_passed_foreign;
        }
        (search.cursor.progress == Progress::Walking).into()
    }
}

#[inline(always)]
fn step_above(below: u32, component: Dentry) -> Option<Shared<ProgramStep>> {
    let mut key = ProgramKey { below: below.into(), name: [0; _] };
    kernel::copy_string(&mut key.name, component.name());
    let named = Shared::in_map(&RUNTIMES, &key);
    // The file's own name is never a wildcard.
    if named.is_some() || below == 0 {
        return named;
    }
    key.name = [0; _];
    Shared::in_map(&RUNTIMES, &key)
}
