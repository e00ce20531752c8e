//! Checks whether `files.containerLayer: writable` takes effect, as far as a mount table shows that.

use std::path::Path;

use agent_api::Declared;
use agent_sys::mount_table::MountTable;

use super::{
    checks,
    host::Host,
    report::{Report, sanitise, sanitise_path},
};

/// Most images have these, and the kernel keeps them read-only.
const USUAL_SYMLINKS: [(&str, &str); 6] = [
    ("/bin", "/usr/bin"),
    ("/lib", "/usr/lib"),
    ("/lib64", "/usr/lib64"),
    ("/sbin", "/usr/sbin"),
    ("/var/lock", "/run/lock"),
    ("/var/run", "/run"),
];

/// Returns whether the root file system is a layer that the sandbox may write.
pub fn evaluate(table: &MountTable, declared: Option<&Declared>, host: &Host, report: &mut Report) -> bool {
    let Some(root) = table.serving(Path::new("/")) else { return false };
    let cause = if host.root_device() == root.source.device {
        "its root is on the host's root file system".to_owned()
    } else if root.file_system != "overlay" {
        format!("its root file system is {}, not overlayfs", sanitise(root.file_system.as_bytes()))
    } else if root.source.path != Path::new("/") {
        "its root is only a directory of an overlayfs".to_owned()
    } else if !root.is_writable {
        "its root file system is mounted read-only".to_owned()
    } else {
        for (_, destination) in declared.iter().flat_map(|declared| &declared.mounts) {
            if goes_through_symlink(Path::new(destination), table) {
                report.add(&checks::MOVABLE_VOLUME, sanitise_path(Path::new(destination)));
            }
        }
        return true;
    };
    report.add(&checks::NO_CONTAINER_LAYER, cause);
    false
}

/// Whether a volume is mounted elsewhere than at its destination, other than by one of the usual symlinks.
fn goes_through_symlink(destination: &Path, table: &MountTable) -> bool {
    let follow = |(link, target)| Some(Path::new(target).join(destination.strip_prefix(link).ok()?));
    let usual = USUAL_SYMLINKS.into_iter().find_map(follow);
    !table.visible().any(|mount| mount.point == destination || Some(&mount.point) == usual.as_ref())
}
