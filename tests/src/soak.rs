//! `cargo xtask soak` runs some scenarios again, at full size and with a second build.

use std::{fs, os::unix::fs::PermissionsExt};

use crate::HOST;

pub fn is_soak() -> bool {
    fs::read_to_string("/proc/cmdline").is_ok_and(|boot| boot.contains("paddock.soak=1"))
}

/// A build with other programs. In a soak its maps have other layouts too.
pub fn other_build() -> String {
    if is_soak() {
        return "paddock-other".to_owned();
    }
    altered_build("other", "is confined from its start", "is confined from its birth")
}

/// A copy of the binary, with a text of its programs changed.
pub fn altered_build(name: &str, old: &str, new: &str) -> String {
    let path = format!("/run/paddock-{name}");
    let mut binary = fs::read(HOST.sh("command -v paddock")).expect("the binary");
    let places = Vec::from_iter(memchr::memmem::find_iter(&binary, old));
    assert!(!places.is_empty(), "the binary lacks {old:?}");
    places.into_iter().for_each(|at| binary[at..at + old.len()].copy_from_slice(new.as_bytes()));
    fs::write(&path, binary).expect("a copy");
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).expect("its mode");
    path
}
