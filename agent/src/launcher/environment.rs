//! The command's environment. The caller's other variables are dropped, as any of them may be a credential.

use std::{
    collections::BTreeMap,
    env,
    ffi::{OsStr, OsString},
    fs,
    os::unix::{ffi::OsStrExt, process::parent_id},
    path::{Path, PathBuf},
};

use super::notice;

/// Passed on if they are set, as are those that start with `LC_`.
const HARMLESS: [&str; 6] = ["COLORTERM", "LANG", "LANGUAGE", "NO_COLOR", "TERM", "TZ"];
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// One `--env` argument.
#[derive(Clone, Debug, PartialEq)]
pub struct Variable {
    name: OsString,
    /// `None` means the caller's value.
    value: Option<OsString>,
}

impl Variable {
    pub fn parse(text: OsString) -> Result<Self, &'static str> {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
        let name = parts.next().filter(|name| !name.is_empty()).ok_or("expected NAME or NAME=VALUE")?;
        Ok(Self { name: name.to_owned(), value: parts.next().map(OsStr::to_owned) })
    }
}

/// Reads a variable that sudo did not pass on from the environment of the sudo process.
pub fn before_sudo(name: &str) -> Option<OsString> {
    env::var_os("SUDO_UID")?;
    let variables = fs::read(format!("/proc/{}/environ", parent_id())).ok()?;
    let value = variables
        .split(|&byte| byte == 0)
        .find_map(|variable| variable.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
    Some(OsStr::from_bytes(value).into())
}

/// A variable of the caller's, whether or not sudo passed it on.
pub fn of_caller(name: &str) -> Option<OsString> {
    env::var_os(name).or_else(|| before_sudo(name))
}

/// The directories of the caller's `PATH`, as it was before sudo replaced it and as it is now, and then `more`.
pub fn search_path(more: impl Iterator<Item = PathBuf>) -> Vec<PathBuf> {
    let lists =
        before_sudo("PATH").into_iter().chain([env::var_os("PATH").unwrap_or_else(|| DEFAULT_PATH.into())]);
    let mut directories = Vec::new();
    for directory in lists.flat_map(|list| Vec::from_iter(env::split_paths(&list))).chain(more) {
        if !directories.contains(&directory) {
            directories.push(directory);
        }
    }
    directories
}

pub struct Environment(BTreeMap<OsString, OsString>);

impl Environment {
    pub fn basic(callers: impl Iterator<Item = (OsString, OsString)>, user: &str, home: &Path) -> Self {
        let is_harmless = |name: &str| HARMLESS.contains(&name) || name.starts_with("LC_");
        let mut environment = Self(BTreeMap::new());
        environment.0.extend(callers.filter(|(name, _)| name.to_str().is_some_and(is_harmless)));
        environment.set("HOME", home);
        environment.set("USER", user);
        environment.set("LOGNAME", user);
        environment
    }

    pub fn set(&mut self, name: impl Into<OsString>, value: impl Into<OsString>) {
        self.0.insert(name.into(), value.into());
    }

    pub fn apply(&mut self, variables: &[Variable]) {
        for Variable { name, value } in variables {
            match value.clone().or_else(|| env::var_os(name)) {
                Some(value) => self.set(name, value),
                None => notice(format_args!(
                    "--env {name:?} is not set here; sudo passes it only with --preserve-env"
                )),
            }
        }
    }

    pub fn variables(&self) -> &BTreeMap<OsString, OsString> {
        &self.0
    }

    /// Whether `program` is a bare name that no directory in `PATH` contains.
    pub fn path_lacks(&self, program: &OsStr) -> bool {
        let mut directories = self.0.get(OsStr::new("PATH")).into_iter().flat_map(env::split_paths);
        !program.as_bytes().contains(&b'/') && !directories.any(|directory| directory.join(program).exists())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Variable, &'static str> {
        Variable::parse(text.into())
    }

    #[test]
    fn a_variable_is_split_at_its_first_equals_sign() {
        for (text, value) in [("A", None), ("A=", Some("")), ("A=b=c", Some("b=c"))] {
            assert_eq!(parse(text), Ok(Variable { name: "A".into(), value: value.map(Into::into) }));
        }
        assert!(parse("").is_err() && parse("=b").is_err());
    }

    #[test]
    fn only_harmless_variables_are_passed_on_and_the_flag_overrides_them() {
        let callers =
            [("API_TOKEN", "t"), ("HOME", "/root"), ("LC_ALL", "C"), ("LD_PRELOAD", "x"), ("TERM", "vt100")];
        let callers = callers.into_iter().map(|(name, value)| (name.into(), value.into()));
        let mut environment = Environment::basic(callers, "alice", Path::new("/tmp/h"));
        environment.apply(&[parse("TERM=dumb").unwrap()]);
        let lines: Vec<_> = environment
            .0
            .iter()
            .map(|(name, value)| format!("{}={}", name.display(), value.display()))
            .collect();
        assert_eq!(lines, ["HOME=/tmp/h", "LC_ALL=C", "LOGNAME=alice", "TERM=dumb", "USER=alice"]);
    }
}
