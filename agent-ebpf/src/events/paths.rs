//! Writes a file's path into a record, from its last component to its first.

use agent_common::{limits, record::Text};

use crate::{
    kernel::{self, Climb, Path, Progress},
    runtime::gvisor_paths,
};

verified_once! {
    /// Returns 1 if there is further to go.
    fn write_next_component(climb: &mut Climb, text: &mut Text;) -> u32 {
        let start = text.length as usize;
        if start > Text::LAST_START {
            return 0;
        }
        if let Some(component) = climb.step()
            && let Some(room) = text.bytes[start..].first_chunk_mut::<{ limits::NAME_BYTES + 1 }>()
        {
            text.length += kernel::copy_string(room, component.name());
        }
        (climb.progress == Progress::Climbing).into()
    }
}

#[inline(always)]
pub fn write_path(path: &Path, text: &mut Text) {
    write_components(text, path.mount.0, path.dentry.0);
}

verified_once! {
    fn write_components(text: &mut Text; mount: u64, dentry: u64) -> u32 {
        let state = &mut (Climb::from(mount, dentry), text);
        kernel::repeat(limits::WALK_STEPS, state, |(climb, text)| write_next_component(climb, *text) == 1);
        state.1.partial = (state.0.progress != Progress::AtTop).into();
        state.1.served = gvisor_paths::is_served(mount, dentry).into();
        0
    }
}
