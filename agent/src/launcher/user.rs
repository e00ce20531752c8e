//! Chooses the user that runs the command.

use std::{
    env, fs,
    os::{fd::BorrowedFd, unix::fs::MetadataExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
    str::FromStr,
    thread,
};

use agent_sys::{self, OnFile};
use anyhow::{Context, Result};
use rustix::{
    fs::{Access, AtFlags, accessat},
    process::{Gid, Uid},
    thread::{CapabilitySet, CapabilitySets, set_capabilities},
};

use super::symlinks::ResolvedPath;

const NOBODY: u32 = 65534;

/// The `--user` argument.
#[derive(Clone, Debug, PartialEq)]
pub struct UserChoice {
    user: Id,
    group: Option<Id>,
}

#[derive(Clone, Debug, PartialEq)]
enum Id {
    Number(u32),
    Name(String),
}

#[derive(Debug)]
pub struct User {
    pub uid: Uid,
    pub gid: Gid,
    /// The user name, or the uid if there is no account.
    pub name: String,
    pub home: Option<PathBuf>,
}

/// The home directory whose git settings and toolchains the command gets, and its owner.
pub struct Home {
    pub path: PathBuf,
    pub uid: u32,
    pub gid: u32,
}

impl FromStr for UserChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (user, group) = text.split_once(':').map_or((text, None), |(user, group)| (user, Some(group)));
        Ok(Self { user: user.parse()?, group: group.map(str::parse).transpose()? })
    }
}

impl FromStr for Id {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.is_empty() || text.starts_with(['-', '+']) || text.contains(':') {
            Err("expected a user and perhaps a group, as in alice or 1000:1000")
        } else if text.bytes().all(|byte| byte.is_ascii_digit()) {
            number(text).map(Self::Number).ok_or("an id is at most 4294967294")
        } else {
            Ok(Self::Name(text.to_owned()))
        }
    }
}

/// Parses an id. `u32::MAX` is rejected: to the kernel it means "leave unchanged", which here would mean root.
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|&id| id != u32::MAX)
}

impl Id {
    fn text(&self) -> String {
        match self {
            Self::Number(id) => id.to_string(),
            Self::Name(name) => name.clone(),
        }
    }

    /// Returns the fields of the entry in `passwd` or `group`. A static binary cannot use NSS, so this falls back to
    /// `getent`.
    fn entry(&self, database: &str) -> Option<Vec<String>> {
        let local = fs::read(Path::new("/etc").join(database)).unwrap_or_default();
        self.entry_in(&local).or_else(|| {
            let mut getent = Command::new("/usr/bin/getent");
            self.entry_in(&getent.arg(database).arg(self.text()).stdin(Stdio::null()).output().ok()?.stdout)
        })
    }

    fn entry_in(&self, listing: &[u8]) -> Option<Vec<String>> {
        let (column, wanted) = (if matches!(self, Self::Name(_)) { 0 } else { 2 }, self.text());
        let listing = String::from_utf8_lossy(listing);
        let line = listing.lines().find(|line| line.split(':').nth(column) == Some(&wanted))?;
        Some(line.split(':').map(str::to_owned).collect())
    }

    fn resolve(&self, entry: Option<&[String]>) -> Option<u32> {
        match self {
            Self::Number(id) => Some(*id),
            Self::Name(_) => number(entry?.get(2)?),
        }
    }
}

impl User {
    pub fn choose(choice: Option<&UserChoice>, current_directory: &ResolvedPath) -> Result<Self> {
        if let Some(choice) = choice {
            return Self::look_up(choice);
        }
        let sudoer = env::var("SUDO_UID").ok().and_then(|uid| number(&uid));
        let owner = fs::metadata(&current_directory.real).on_file("stat", &current_directory.real)?.uid();
        // Behind an untrusted symlink the owner is ignored, or whoever created the link would choose the user.
        let owner = current_directory.untrusted_symlink().is_none().then_some(owner);
        let uid = sudoer.into_iter().chain(owner).find(|&uid| uid != 0).unwrap_or(NOBODY);
        Self::look_up(&UserChoice { user: Id::Number(uid), group: None })
    }

    fn look_up(UserChoice { user, group }: &UserChoice) -> Result<Self> {
        let account = user.entry("passwd");
        let field = |column: usize| account.as_ref()?.get(column);
        let uid = user
            .resolve(account.as_deref())
            .with_context(|| format!("there is no user {:?}", user.text()))?;
        let gid = match group {
            Some(group) => (group.resolve(group.entry("group").as_deref()))
                .with_context(|| format!("there is no group {:?}", group.text()))?,
            None => field(3).and_then(|gid| number(gid)).unwrap_or(uid),
        };
        Ok(Self {
            uid: Uid::from_raw(uid),
            gid: Gid::from_raw(gid),
            name: field(0).cloned().unwrap_or_else(|| uid.to_string()),
            home: field(5).and_then(|home| fs::canonicalize(home).ok()),
        })
    }

    /// The lines of `/etc/passwd` and `/etc/group` that the user would need, if only a directory service knows them.
    pub fn remote_entries(&self) -> impl Iterator<Item = (PathBuf, String)> {
        [("passwd", self.uid.as_raw()), ("group", self.gid.as_raw())].into_iter().filter_map(
            |(database, id)| {
                let (file, id) = (Path::new("/etc").join(database), Id::Number(id));
                if id.entry_in(&fs::read(&file).ok()?).is_some() {
                    return None;
                }
                let mut fields = id.entry(database)?;
                // NIS serves password hashes.
                "*".clone_into(fields.get_mut(1)?);
                Some((file, fields.join(":")))
            },
        )
    }

    /// Returns the user's home directory. If `nobody` is the default stand-in for root, and not `is_chosen` with
    /// `--user`, returns root's.
    pub fn tools_home(&self, is_chosen: bool) -> Option<Home> {
        if self.uid.as_raw() == NOBODY && !is_chosen {
            return Self::look_up(&UserChoice { user: Id::Number(0), group: None }).ok()?.tools_home(true);
        }
        let (path, uid) = (self.home.clone().filter(|home| home.parent().is_some())?, self.uid.as_raw());
        (fs::metadata(&path).ok()?.uid() == uid).then(|| Home { path, uid, gid: self.gid.as_raw() })
    }

    /// Whether the user has this access to the directory. It asks the kernel from a thread that runs as the user, so
    /// that ACLs count.
    pub fn may(&self, access: Access, directory: BorrowedFd<'_>) -> bool {
        let ask = || {
            let none = CapabilitySet::empty();
            agent_sys::become_user(self.uid, self.gid).ok()?;
            set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })
                .ok()?;
            accessat(directory, ".", access, AtFlags::empty()).ok()
        };
        thread::scope(|scope| matches!(scope.spawn(ask).join(), Ok(Some(()))))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_user_and_a_group_are_names_or_numbers() {
        assert_eq!("alice".parse(), Ok(UserChoice { user: Id::Name("alice".into()), group: None }));
        let both = UserChoice { user: Id::Number(1000), group: Some(Id::Name("staff".into())) };
        assert_eq!("1000:staff".parse(), Ok(both));
        for wrong in ["", ":", "alice:", ":1", "1:2:3", "-1", "+0", "4294967295", "1:99999999999"] {
            assert!(wrong.parse::<UserChoice>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn an_account_is_found_by_its_own_column() {
        let passwd = b"# note\nbob:x:7:1000::/home/bob:/bin/sh\nalice:x:1000:50::/home/alice:/bin/sh\n";
        assert_eq!(Id::Number(1000).entry_in(passwd).unwrap()[0], "alice");
        assert_eq!(Id::Name("bob".into()).entry_in(passwd).unwrap()[2], "7");
        assert_eq!(Id::Name("x".into()).entry_in(passwd), None);
    }
}
