//! Finds the host's home directories, and the paths that their symlinks and configuration files add to every policy.

mod accounts;
pub mod contents;
mod host_fs;
mod settings;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::Metadata,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};

pub use self::settings::holds_credential;
use self::{
    contents::{SECRETS, SETTINGS, TOOLCHAINS},
    host_fs::{Directory, HostFs},
};
use super::PathPattern;

/// The standard locations of home directories, on the host and in containers.
pub const HOMES: [&str; 2] = ["/root", "/home/*"];
/// Every entry of a directory with one of these names is treated as a home, even if no local account uses it.
const PARENT_NAMES: [&str; 4] = ["home", "homes", "users", "Users"];

// Users are not trusted, so these bound what they add to each policy.
const HOMES_WITH_RULES: usize = 32;
const SCANNED_HOMES: usize = 64;
const LINKS_PER_HOME: usize = 64;
const CLOSED_HOMES: usize = 4096;

static LATEST: Mutex<Option<Arc<Homes>>> = Mutex::new(None);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Homes {
    /// Patterns that each match one or more homes. The lists in `contents` apply below each.
    pub(super) patterns: BTreeSet<PathPattern>,
    pub(super) closed: BTreeSet<PathPattern>,
    /// Configuration files without credentials, and the targets of toolchains that are symlinks.
    pub(super) readable: BTreeSet<PathPattern>,
    /// The targets of secrets that are symlinks, each with the secret's path in the home.
    pub(super) linked_secrets: BTreeMap<PathPattern, String>,
    pub(super) directories: BTreeSet<Directory>,
}

impl Homes {
    /// The result of the latest scan. The first call scans.
    pub fn of_host() -> Arc<Self> {
        let latest = agent_sys::lock(&LATEST).clone();
        latest.unwrap_or_else(Self::rescan)
    }

    /// Scans again and caches the result. It can block for as long as a home's file server does.
    pub fn rescan() -> Arc<Self> {
        let found = Self::scan(None);
        Arc::clone(agent_sys::lock(&LATEST).insert(Arc::new(found)))
    }

    /// Scans the host. `known` is an extra home, which may belong to no local account.
    pub fn scan(known: Option<&Path>) -> Self {
        Self::in_tree(&HostFs::of_host(), known)
    }

    /// How many levels below a directory the deepest of the host's homes lies, wherever that directory is mounted.
    pub fn levels_below(&self, directory: &Metadata) -> Option<usize> {
        let host_fs = HostFs::of_host();
        let is_it = |path: &Path| {
            host_fs
                .metadata(path)
                .is_some_and(|it| (it.dev(), it.ino()) == (directory.dev(), directory.ino()))
        };
        let homes =
            self.patterns.iter().flat_map(|pattern| match (pattern.is_literal(), pattern.literal_part()) {
                (true, home) => vec![home],
                (false, parent) => {
                    host_fs.list(&parent).take(CLOSED_HOMES).map(|it| parent.join(it.file_name())).collect()
                }
            });
        homes.filter_map(|home| home.ancestors().position(is_it)).max()
    }

    fn in_tree(host_fs: &HostFs, known: Option<&Path>) -> Self {
        let mut homes = Self::default();
        homes.directories.extend(host_fs.identify("/".as_ref(), false));
        homes.patterns.extend(HOMES.iter().flat_map(|home| home.parse()));
        homes.close(host_fs, accounts::SESSIONS.as_ref());
        homes.add(host_fs, "/home".as_ref(), true);

        let listed =
            known.map(Path::to_owned).into_iter().chain(["/root".into()]).chain(accounts::homes(host_fs));
        let in_usual_place = host_fs.resolve("/home".as_ref()).into_iter().flat_map(|parent| {
            BTreeSet::from_iter(host_fs.list(&parent).map(|entry| parent.join(entry.file_name())))
        });
        let mut seen = BTreeSet::new();
        for home in listed.chain(in_usual_place).filter_map(|home| host_fs.resolve(&home)).take(CLOSED_HOMES)
        {
            let Some(parent) = home.parent().filter(|_| seen.insert(home.clone())) else { continue };
            if PARENT_NAMES.iter().any(|name| parent.ends_with(name)) {
                homes.add(host_fs, parent, true);
            }
            homes.add(host_fs, &home, false);
            if seen.len() <= SCANNED_HOMES {
                homes.directories.extend(host_fs.identify(&home, true));
                homes.add_contents(host_fs, &home);
            }
        }
        homes
    }

    /// Adds a home, or a directory whose entries are all homes.
    fn add(&mut self, host_fs: &HostFs, path: &Path, is_parent: bool) {
        for name in self.close(host_fs, path) {
            let home = if is_parent { name.join("*") } else { Ok(name) };
            let is_new = |home: &PathPattern| {
                !self
                    .patterns
                    .iter()
                    .any(|known| known.covers(home) && known.components().len() == home.components().len())
            };
            if let Some(home) = home.ok().filter(is_new).filter(|_| self.patterns.len() < HOMES_WITH_RULES) {
                self.patterns.insert(home);
            }
        }
    }

    /// Marks a directory as unreadable, and returns each path that it has on the host.
    fn close(&mut self, host_fs: &HostFs, path: &Path) -> Vec<PathPattern> {
        let Some(real) = host_fs.resolve(path).filter(|real| real.parent().is_some()) else {
            return Vec::new();
        };
        let names =
            Vec::from_iter(host_fs.aliases(&real).iter().chain([&real]).filter_map(|name| pattern(name)));
        for name in &names {
            if !self.closed.iter().any(|closed| closed.covers(name)) {
                self.closed.insert(name.clone());
                self.directories.extend(host_fs.identify(&real, true));
            }
        }
        names
    }

    fn add_contents(&mut self, host_fs: &HostFs, home: &Path) {
        let Some(owner) = host_fs.metadata(home).map(|home| home.uid()) else { return };
        // Follow symlinks only to the owner's files. Otherwise a user could hide system files from every sandbox, or
        // expose another user's.
        let is_owners = |path: &PathBuf| {
            !home.starts_with(path)
                && path
                    .ancestors()
                    .find_map(|step| host_fs.metadata(step))
                    .is_some_and(|found| found.uid() == owner)
        };
        let present = BTreeSet::from_iter(host_fs.list(home).map(|entry| entry.file_name()));
        let real = |name: &str| {
            let first = Path::new(name).iter().next().filter(|first| present.contains(*first));
            first.and_then(|_| host_fs.resolve_from(home, name.as_ref())).filter(is_owners)
        };
        let moved = |name: &str| real(name).filter(|real| *real != home.join(name));
        let link_names = |directory: &str| {
            let links = host_fs
                .list(&home.join(directory))
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            let names = BTreeSet::from_iter(links.filter_map(|entry| {
                Path::new(directory).join(entry.file_name()).into_os_string().into_string().ok()
            }));
            names.into_iter().take(LINKS_PER_HOME)
        };

        for &secret in SECRETS {
            // Linking a history file to /dev/null is a common way to disable it.
            let target = moved(secret).filter(|target| !target.starts_with("/dev"));
            let target = target.and_then(|target| target.to_str()?.parse::<PathPattern>().ok());
            self.linked_secrets.extend(target.map(|target| (target, secret.to_owned())));
        }
        // Root also owns the system's files, so the targets of its other symlinks are not necessarily private.
        for target in link_names("")
            .filter_map(|name| moved(&name))
            .filter(|target| owner != 0 && host_fs.metadata(target).is_some())
        {
            self.close(host_fs, &target);
        }
        // Follow one symlink only: if the user's symlink points into a workspace, a sandbox may have created a second
        // one there.
        let direct = |name: &Path| host_fs.resolve_by_one_link(home, name).filter(is_owners);
        let programs = link_names(".local/bin").filter_map(|name| direct(name.as_ref())).filter(|target| {
            host_fs.metadata(target).is_some_and(|found| found.is_file() && found.mode() & 0o100 != 0)
        });
        let mut settings = Vec::new();
        let mut waiting =
            Vec::from_iter(SETTINGS.iter().filter(|name| real(name).is_some()).map(PathBuf::from));
        while let Some(name) = waiting.pop().filter(|_| settings.len() < LINKS_PER_HOME) {
            let found = direct(&name)
                .filter(|file| !settings.contains(file))
                .and_then(|file| Some((host_fs.read(&file)?, file)));
            if let Some((text, file)) = found.filter(|(text, _)| !holds_credential(text)) {
                let from_home =
                    |path: &str| path.strip_prefix("~/").map_or(name.with_file_name(path), PathBuf::from);
                waiting.extend(settings::includes(&text).take(LINKS_PER_HOME).map(from_home));
                settings.push(file);
            }
        }
        let toolchains =
            TOOLCHAINS.iter().filter(|name| moved(name).is_some()).filter_map(|name| direct(name.as_ref()));
        let readable = toolchains.chain(programs).chain(settings);
        self.readable.extend(readable.filter_map(|path| pattern(&path)));
    }
}

fn pattern(path: &Path) -> Option<PathPattern> {
    PathPattern::literal(path.to_str()?).ok().filter(|pattern| !pattern.components().is_empty())
}
