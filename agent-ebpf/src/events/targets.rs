//! The targets of operations, and how a record describes each. Network targets are in `net::targets`.

use agent_common::{files::Access, record::Violation};

use super::paths;
use crate::{
    kernel::{self, Path, Task},
    node,
};

/// The target of an operation, which can describe itself in a record.
pub trait Target {
    const HAS_TWO_TEXTS: bool = false;

    fn describe(&self, record: &mut Violation);
}

pub struct Number(pub u64);
/// The abstract name of a Unix socket, in kernel memory. It may hold any byte.
pub struct AbstractName {
    pub name: u64,
    pub length: u32,
}
pub struct FileAccess<'a>(pub &'a Path, pub Access);
/// A file that a process executes, or maps as code.
pub struct Program<'a>(pub &'a Path);
/// The two paths of a link or a rename.
pub struct TwoPaths<'a> {
    /// The old path and the new one.
    pub paths: &'a [Path; 2],
    pub new_is_refused: bool,
}

impl Target for Number {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.number = self.0;
    }
}

impl Target for AbstractName {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        if kernel::copy(&mut record.texts[0].bytes, self.length as usize, self.name) {
            record.texts[0].length = self.length;
        }
    }
}

impl Target for Task {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.number = node::process_id(*self).into();
        record.texts[0].length = kernel::copy_string(&mut record.texts[0].bytes, self.comm());
    }
}

impl Target for FileAccess<'_> {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.access = self.1 as u8;
        paths::write_path(self.0, &mut record.texts[0]);
    }
}

impl Target for Program<'_> {
    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.access = Access::Execute as u8;
        paths::write_program_path(self.0, &mut record.texts[0]);
    }
}

impl Target for TwoPaths<'_> {
    const HAS_TWO_TEXTS: bool = true;

    #[inline(always)]
    fn describe(&self, record: &mut Violation) {
        record.refused_text = self.new_is_refused.into();
        paths::write_path(&self.paths[0], &mut record.texts[0]);
        paths::write_path(&self.paths[1], &mut record.texts[1]);
    }
}
