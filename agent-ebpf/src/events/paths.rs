//! Writes a file's path into a record, from its last component to its first.

use agent_common::{limits, record::Text};

use crate::{
    kernel::{self, Path, PathCursor, Progress},
    runtime::gvisor_paths,
};

global_function! {
    /// Returns 1 if there is further to go.
    fn write_next_component(cursor: &mut PathCursor, text: &mut Text;) -> u32 {
        let start = text.length as usize;
        if start > Text::LAST_START {
            return 0;
        }
        if let Some(component) = cursor.step()
            && let Some(buffer) = text.bytes[start..].first_chunk_mut::<{ limits::NAME_BYTES + 1 }>()
        {
            text.length += kernel::copy_string(buffer, component.name());
        }
        (cursor.progress == Progress::Walking).into()
    }
}

#[inline(always)]
pub fn write_path(path: &Path, text: &mut Text) {
    write_components(text, path.mount.0, path.dentry.0);
}

/// Writes the path of a file that runs, which may be a memfd. That has a name, and no directory.
#[inline(always)]
pub fn write_program_path(path: &Path, text: &mut Text) {
    write_path(path, text);
    if text.length == 0 {
        text.length = kernel::copy_string(&mut text.bytes, path.dentry.name());
    }
}

global_function! {
    fn write_components(text: &mut Text; mount: u64, dentry: u64) -> u32 {
        let state = &mut (PathCursor::from(mount, dentry), text);
        kernel::bounded_loop(limits::WALK_STEPS, state, |(cursor, text)| write_next_component(cursor, *text) == 1);
        state.1.partial = (state.0.progress != Progress::AtRoot).into();
        state.1.served = gvisor_paths::is_served(mount, dentry).into();
        0
    }
}
