//! The home directories that the host's accounts name.

use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use super::tree::Tree;

/// Has a directory for each user who is logged in, named by the uid.
pub const SESSIONS: &str = "/run/user";
const FIRST_PERSON: u32 = 1000;

/// Those of root and of users who are logged in come first.
pub fn homes(tree: &Tree) -> Vec<PathBuf> {
    let sessions = BTreeSet::<u32>::from_iter(
        tree.list(SESSIONS.as_ref()).flat_map(|entry| entry.file_name().to_string_lossy().parse()),
    );
    let mut accounts = parse(&fs::read(tree.locate("/etc/passwd".as_ref())).unwrap_or_default());
    // A directory service lists no users, but answers about each. A static binary cannot ask it itself.
    let unknown = Vec::from_iter(
        sessions.iter().filter(|uid| accounts.iter().all(|account| account.uid != **uid)).map(u32::to_string),
    );
    if !unknown.is_empty() {
        let answer =
            Command::new("/usr/bin/getent").arg("passwd").args(unknown).stdin(Stdio::null()).output();
        accounts.extend(answer.iter().flat_map(|answer| parse(&answer.stdout)));
    }
    accounts.retain(|account| account.is_used_by_a_person() && account.has_own_home(tree));
    accounts.sort_by_key(|account| (account.uid != 0, !sessions.contains(&account.uid)));
    accounts.into_iter().map(|account| account.home).collect()
}

struct Account {
    uid: u32,
    home: PathBuf,
    has_shell: bool,
}

impl Account {
    fn is_used_by_a_person(&self) -> bool {
        self.uid >= FIRST_PERSON || self.has_shell
    }

    /// A service's "home" is often a directory of the system's, such as `/bin`.
    fn has_own_home(&self, tree: &Tree) -> bool {
        let real = tree.resolve(&self.home).filter(|real| self.home.is_absolute() && real != Path::new("/"));
        real.and_then(|real| tree.metadata(&real)).is_some_and(|home| home.is_dir() && home.uid() == self.uid)
    }
}

fn parse(passwd: &[u8]) -> Vec<Account> {
    let account = |line: &str| {
        let [_, _, uid, _, _, home, shell] = Vec::from_iter(line.split(':'))[..] else { return None };
        Some(Account { uid: uid.parse().ok()?, home: home.into(), has_shell: shell.ends_with("sh") })
    };
    String::from_utf8_lossy(passwd).lines().filter_map(account).collect()
}
