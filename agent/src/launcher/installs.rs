//! Puts the files that profiles install into the sandbox's mount namespace, with the program that their hooks run.

use std::{
    collections::BTreeMap,
    env,
    ffi::OsString,
    fs::{self, File},
    os::fd::OwnedFd,
    path::{Path, PathBuf},
};

use agent_policy::{PathList, Policy};
use agent_sys::{FileError, OnFile, SHARED_BINARY};
use anyhow::{Context, Result};
use rustix::{
    fs::CWD,
    mount::{self, MountFlags, MoveMountFlags, OpenTreeFlags},
};

use super::notice;

enum Content {
    Text(String),
    /// A file or a directory to bind-mount.
    At(PathBuf),
}

/// By directory and name.
#[derive(Default)]
pub struct Installs(BTreeMap<PathBuf, BTreeMap<OsString, Content>>);

impl Installs {
    pub fn of(policy: &mut Policy) -> Result<Self> {
        let mut installs = Self::default();
        let installed = policy.installs().into_keys().map(ToString::to_string);
        let hooks = Vec::from_iter(installed.chain([SHARED_BINARY.to_owned()]));
        for (path, text) in policy.installs() {
            let path = path.literal_part();
            let is_in_own = |hook: &String| fs::read_to_string(&path).is_ok_and(|own| own.contains(hook));
            // It may hold an administrator's restrictions.
            if path.symlink_metadata().is_err() {
                installs.add(&path, Content::Text(text.clone()));
            } else if hooks.iter().any(|hook| text.contains(hook) && !is_in_own(hook)) {
                notice(format_args!(
                    "{path:?} exists, so the profile's hook is not installed and the agent is not told of refusals; \
                     add the hook to that file, as `paddock profiles NAME` prints it"
                ));
            }
        }
        if !policy.installs().is_empty() {
            installs.add(
                SHARED_BINARY.as_ref(),
                Content::At(env::current_exe().context("cannot find this program")?),
            );
            // The program may be in a home directory.
            policy.add_path(PathList::Read, SHARED_BINARY.parse()?);
        }
        Ok(installs)
    }

    fn add(&mut self, path: &Path, content: Content) {
        if let Some((directory, name)) = path.parent().zip(path.file_name()) {
            self.0.entry(directory.to_owned()).or_default().insert(name.to_owned(), content);
        }
    }

    /// Call it in the sandbox's mount namespace. The sandbox is confined just the same without them.
    pub fn mount(&self) {
        for (directory, files) in &self.0 {
            if let Err(error) = mount_directory(directory, files) {
                notice(format_args!("the profile's hook is not installed: {error}"));
            }
        }
    }
}

/// Covers the directory with a read-only tmpfs that holds its present entries and `files`. A missing directory is
/// created on the host, as a mount point.
fn mount_directory(directory: &Path, files: &BTreeMap<OsString, Content>) -> Result<(), FileError> {
    if !directory.exists() {
        agent_sys::create_public_directory(directory)?;
    }
    let present = fs::read_dir(directory).on_file("list", directory)?.flatten();
    let present = present.filter(|entry| !files.contains_key(&entry.file_name()) && entry.path().exists());
    let sources = present.map(|entry| (entry.file_name(), entry.path())).chain(files.iter().filter_map(
        |(name, content)| {
            if let Content::At(path) = content { Some((name.clone(), path.clone())) } else { None }
        },
    ));
    let clone = |(name, path): (OsString, PathBuf)| {
        let flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
        Ok((name, path.is_dir(), mount::open_tree(CWD, &path, flags).on_file("copy the mount of", &path)?))
    };
    let clones = sources.map(clone).collect::<Result<Vec<(OsString, bool, OwnedFd)>, _>>()?;

    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    mount::mount("tmpfs", directory, "tmpfs", flags, c"mode=755").on_file("mount a tmpfs on", directory)?;
    for (name, is_directory, clone) in clones {
        let point = directory.join(name);
        if is_directory { fs::create_dir(&point) } else { File::create_new(&point).map(drop) }
            .on_file("create", &point)?;
        mount::move_mount(clone, "", CWD, &point, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
            .on_file("mount", &point)?;
    }
    for (name, content) in files {
        if let Content::Text(text) = content {
            fs::write(directory.join(name), text).on_file("write", directory.join(name))?;
        }
    }
    mount::mount_remount(directory, flags | MountFlags::RDONLY, "").on_file("make read-only", directory)
}
