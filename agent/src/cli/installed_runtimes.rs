//! The part of `paddock doctor` that is about container runtimes and engines.

use std::{
    fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use agent_api::Printable;
use agent_dataplane::host;
use serde_json::Value;

use crate::{
    engines::{self, HOOK_DIRECTORIES},
    sources::docker::DEFAULT_SOCKETS,
};

pub fn describe(out: &mut impl Write) -> io::Result<()> {
    let shown = |path: &Path| Printable(&path.to_string_lossy()).to_string();
    for (path, runtime) in host::installed_runtimes(&[]) {
        match runtime {
            Ok(_) => writeln!(out, "runtime {}", shown(&path))?,
            Err(foreign) => writeln!(
                out,
                "note    {} is not trusted as a runtime, because a user other than root can change {}. Remedy: make \
                 root its owner and its only writer",
                shown(&path),
                shown(&foreign)
            )?,
        }
    }
    if host::is_installed("podman")
        && !DEFAULT_SOCKETS.iter().any(|socket| socket.contains("podman") && Path::new(socket).exists())
    {
        writeln!(
            out,
            "note    Without Podman's socket, a container that is already running is not matched by its name or labels. Remedy: systemctl enable --now podman.socket"
        )?;
    }
    engines::warnings().iter().try_for_each(|warning| writeln!(out, "note    {}", Printable(warning)))?;
    let entries = HOOK_DIRECTORIES.iter().flat_map(fs::read_dir).flatten().flatten();
    for file in entries.map(|entry| entry.path()) {
        if let Some(program) = missing_hook_program(&file) {
            writeln!(
                out,
                "note    Podman skips the hook {} with no error, because {} does not exist. Remedy: set its path to \
                 what `command -v paddock` prints",
                shown(&file),
                shown(&program)
            )?;
        }
    }
    Ok(())
}

/// The program of an OCI hook's file, if that is Paddock and does not exist.
fn missing_hook_program(file: &Path) -> Option<PathBuf> {
    let settings: Value = serde_json::from_slice(&fs::read(file).ok()?).ok()?;
    let program = Path::new(settings["hook"]["path"].as_str()?);
    (program.ends_with("paddock") && !program.exists()).then(|| program.to_owned())
}
