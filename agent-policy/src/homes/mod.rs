//! Finds the host's home directories, and what their symlinks and settings add to every policy.

mod accounts;
pub mod contents;
mod settings;
#[cfg(test)]
mod tests;
mod tree;

use std::{
    collections::{BTreeMap, BTreeSet},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

use serde::{Deserialize, Serialize};

pub use self::settings::holds_credential;
use self::{
    contents::{SECRETS, SETTINGS, TOOLCHAINS},
    tree::{Directory, Tree},
};
use super::PathPattern;

/// The usual places, which containers have too.
pub const HOMES: [&str; 2] = ["/root", "/home/*"];
/// Every entry of a directory with such a name is a home, whether an account here names it or not.
const PARENT_NAMES: [&str; 4] = ["home", "homes", "users", "Users"];

// Users are not trusted, so these bound what they add to each policy.
const HOMES_WITH_RULES: usize = 32;
const SCANNED_HOMES: usize = 64;
const LINKS_PER_HOME: usize = 64;
const CLOSED_HOMES: usize = 4096;

static LATEST: Mutex<Option<Arc<Homes>>> = Mutex::new(None);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Homes {
    /// Each stands for one home or many, and gets the lists of `contents`.
    pub(super) patterns: BTreeSet<PathPattern>,
    pub(super) closed: BTreeSet<PathPattern>,
    /// Settings that hold no credential, and where the symlinks among the toolchains lead.
    pub(super) readable: BTreeSet<PathPattern>,
    /// Where the symlinks among the secrets lead, each with the secret.
    pub(super) linked_secrets: BTreeMap<PathPattern, String>,
    pub(super) directories: BTreeSet<Directory>,
}

impl Homes {
    /// As the last scan found them. The first call scans.
    pub fn of_host() -> Arc<Self> {
        let latest = agent_sys::lock(&LATEST).clone();
        latest.unwrap_or_else(Self::rescan)
    }

    /// It can block for as long as a home's file server does.
    pub fn rescan() -> Arc<Self> {
        let found = Self::scan(None);
        Arc::clone(agent_sys::lock(&LATEST).insert(Arc::new(found)))
    }

    /// `known` is a home that no local account may name.
    pub fn scan(known: Option<&Path>) -> Self {
        Self::in_tree(&Tree::of_host(), known)
    }

    fn in_tree(tree: &Tree, known: Option<&Path>) -> Self {
        let mut homes = Self::default();
        homes.directories.extend(tree.identify("/".as_ref(), false));
        homes.patterns.extend(HOMES.iter().flat_map(|home| home.parse()));
        homes.close(tree, accounts::SESSIONS.as_ref());
        homes.add(tree, "/home".as_ref(), true);

        let listed =
            known.map(Path::to_owned).into_iter().chain(["/root".into()]).chain(accounts::homes(tree));
        let in_usual_place = tree.resolve("/home".as_ref()).into_iter().flat_map(|parent| {
            BTreeSet::from_iter(tree.list(&parent).map(|entry| parent.join(entry.file_name())))
        });
        let mut seen = BTreeSet::new();
        for home in listed.chain(in_usual_place).filter_map(|home| tree.resolve(&home)).take(CLOSED_HOMES) {
            let Some(parent) = home.parent().filter(|_| seen.insert(home.clone())) else { continue };
            if PARENT_NAMES.iter().any(|name| parent.ends_with(name)) {
                homes.add(tree, parent, true);
            }
            homes.add(tree, &home, false);
            if seen.len() <= SCANNED_HOMES {
                homes.directories.extend(tree.identify(&home, true));
                homes.add_contents(tree, &home);
            }
        }
        homes
    }

    /// Takes a home, or the parent of many.
    fn add(&mut self, tree: &Tree, path: &Path, is_parent: bool) {
        for name in self.close(tree, path) {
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

    /// Gives each name that the directory has on the host.
    fn close(&mut self, tree: &Tree, path: &Path) -> Vec<PathPattern> {
        let Some(real) = tree.resolve(path).filter(|real| real.parent().is_some()) else { return Vec::new() };
        let names =
            Vec::from_iter(tree.aliases(&real).iter().chain([&real]).filter_map(|name| pattern(name)));
        for name in &names {
            if !self.closed.iter().any(|closed| closed.covers(name)) {
                self.closed.insert(name.clone());
                self.directories.extend(tree.identify(&real, true));
            }
        }
        names
    }

    fn add_contents(&mut self, tree: &Tree, home: &Path) {
        let Some(owner) = tree.metadata(home).map(|home| home.uid()) else { return };
        // Or one user's symlink could hide the system's files from every sandbox, or open a neighbour's.
        let is_owners = |path: &PathBuf| {
            !home.starts_with(path)
                && path
                    .ancestors()
                    .find_map(|step| tree.metadata(step))
                    .is_some_and(|found| found.uid() == owner)
        };
        let present = BTreeSet::from_iter(tree.list(home).map(|entry| entry.file_name()));
        let real = |name: &str| {
            let first = Path::new(name).iter().next().filter(|first| present.contains(*first));
            first.and_then(|_| tree.resolve_from(home, name.as_ref())).filter(is_owners)
        };
        let moved = |name: &str| real(name).filter(|real| *real != home.join(name));
        let link_names = |directory: &str| {
            let links = tree
                .list(&home.join(directory))
                .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_symlink()));
            let names = BTreeSet::from_iter(links.filter_map(|entry| {
                Path::new(directory).join(entry.file_name()).into_os_string().into_string().ok()
            }));
            names.into_iter().take(LINKS_PER_HOME)
        };

        for &secret in SECRETS {
            // A history that leads to /dev/null is a way to keep none.
            let target = moved(secret).filter(|target| !target.starts_with("/dev"));
            let target = target.and_then(|target| target.to_str()?.parse::<PathPattern>().ok());
            self.linked_secrets.extend(target.map(|target| (target, secret.to_owned())));
        }
        // Root owns the system's files too, so its other links say nothing about what is private.
        for target in link_names("")
            .filter_map(|name| moved(&name))
            .filter(|target| owner != 0 && tree.metadata(target).is_some())
        {
            self.close(tree, &target);
        }
        // A sandbox may have made a second symlink, where the user's own leads into its workspace.
        let direct = |name: &Path| tree.resolve_by_one_link(home, name).filter(is_owners);
        let programs = link_names(".local/bin").filter_map(|name| direct(name.as_ref())).filter(|target| {
            tree.metadata(target).is_some_and(|found| found.is_file() && found.mode() & 0o100 != 0)
        });
        let mut settings = Vec::new();
        let mut waiting =
            Vec::from_iter(SETTINGS.iter().filter(|name| real(name).is_some()).map(PathBuf::from));
        while let Some(name) = waiting.pop().filter(|_| settings.len() < LINKS_PER_HOME) {
            let found = direct(&name)
                .filter(|file| !settings.contains(file))
                .and_then(|file| Some((tree.read(&file)?, file)));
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
