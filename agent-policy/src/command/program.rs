//! The files that decide what a command executes. Neither another user nor a sandbox may be able to change them.

use std::{
    fs::File,
    io::Read,
    path::{Path, PathBuf},
};

use agent_common::files::Access;

use super::SecretCommand;
use crate::{Compiled, Mode};

/// Where a program's name is looked up. The caller's `PATH` is never used.
const DIRECTORIES: [&str; 6] =
    ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"];
/// In a container, these are the image's and not the host's.
const IMAGE_DIRECTORIES: [&str; 5] = ["/bin", "/etc", "/lib", "/sbin", "/usr"];
/// The kernel reads this much of a `#!` line.
const SHEBANG_BYTES: u64 = 256;

/// The `PATH` that a command gets. It leaves out a directory that another user can write.
pub fn search_path() -> String {
    let trusted = DIRECTORIES.into_iter().filter(|it| agent_sys::check_root_only(it.as_ref()).is_ok());
    Vec::from_iter(trusted).join(":")
}

/// The paths at which a program is looked for, up to the one that exists.
fn candidates(program: &str) -> Vec<PathBuf> {
    if program.starts_with('/') {
        return vec![program.into()];
    }
    let mut paths = Vec::from(DIRECTORIES.map(|directory| Path::new(directory).join(program)));
    paths.truncate(paths.iter().position(|path| path.is_file()).map_or(DIRECTORIES.len(), |at| at + 1));
    paths
}

fn find(program: &str) -> Result<PathBuf, String> {
    let path = candidates(program).pop().filter(|path| path.is_file()).ok_or_else(|| {
        match program.starts_with('/') {
            true => format!("there is no program at {program:?}"),
            false => format!("there is no program {program:?} in {}", DIRECTORIES.join(":")),
        }
    })?;
    check_root_only(&path).map(|()| path)
}

fn check_root_only(path: &Path) -> Result<(), String> {
    agent_sys::check_root_only(path).map_err(|cause| {
        format!("`command` runs as root, so nobody else may be able to change {path:?}, but {cause}")
    })
}

/// The interpreter that a script's `#!` line names. If that is `env`, the program that it starts follows.
fn interpreters(script: &Path) -> Vec<String> {
    let mut head = Vec::new();
    // A file that cannot be read cannot be interpreted either.
    let _ = File::open(script).and_then(|file| file.take(SHEBANG_BYTES).read_to_end(&mut head));
    let head = String::from_utf8_lossy(&head);
    let line = head.strip_prefix("#!").and_then(|rest| rest.split('\n').next()).unwrap_or_default();
    // The kernel keeps a carriage return, so an error must show it.
    let words = line
        .split([' ', '\t'])
        .filter(|word| !word.is_empty() && !word.starts_with('-') && !word.contains('='));
    let count = if words.clone().next().is_some_and(|first| first.ends_with("/env")) { 2 } else { 1 };
    words.take(count).map(str::to_owned).collect()
}

impl SecretCommand {
    /// The files that it reads instructions from: its environment, and its first operand if that is an absolute path,
    /// as in `python3 -I /etc/token.py`.
    fn inputs(&self) -> impl Iterator<Item = PathBuf> {
        let operand = self.arguments.iter().skip(1).find(|argument| !argument.starts_with('-'));
        let script = operand.filter(|it| it.starts_with('/')).map(PathBuf::from);
        script.into_iter().chain(self.env_file.iter().map(|file| file.to_string().into()))
    }

    /// Finds the program, and checks that only root can change it, its interpreter and its inputs.
    pub(super) fn trusted_program(&self) -> Result<PathBuf, String> {
        let program = find(self.program())?;
        for interpreter in interpreters(&program) {
            find(&interpreter)
                .map_err(|cause| format!("the first line of {program:?} cannot be used: {cause}"))?;
        }
        self.inputs().try_for_each(|input| check_root_only(&input))?;
        Ok(program)
    }

    /// The real path of each file and symlink that decides what runs. It includes the places where a new program of
    /// the same name would be found first.
    pub(super) fn deciding_paths(&self) -> Vec<PathBuf> {
        let interpreters = find(self.program()).map(|program| interpreters(&program)).unwrap_or_default();
        let programs = interpreters.iter().map(String::as_str).chain([self.program()]).flat_map(candidates);
        // A sandbox that can write beside the policy file may have created it.
        let policy_file =
            self.provenance.check().into_iter().flat_map(|file| file.ancestors().take(2)).map(Path::to_owned);
        let mut paths = Vec::new();
        for path in programs.chain(self.inputs()).chain(policy_file) {
            let (mut real, mut links) = (PathBuf::new(), Vec::new());
            // A loop of symlinks leads to nothing that could run.
            let _ = agent_sys::follow_links(&mut real, &path, &mut links);
            paths.extend(links.into_iter().chain([real]));
        }
        paths
    }
}

impl Compiled {
    /// A sandbox may be root, so a file's owner does not protect it.
    pub(super) fn check_cannot_write(&self, paths: &[PathBuf]) -> Result<(), String> {
        let policy = &self.policy;
        let has_own_image = policy.selectors.is_empty() && policy.matches_images() && !policy.is_of_run;
        let is_hosts =
            |path: &&PathBuf| !(has_own_image && IMAGE_DIRECTORIES.iter().any(|it| path.starts_with(it)));
        let is_audited = policy.modes.files == Mode::Audit;
        let is_writable =
            |path: &&PathBuf| is_audited || self.path_trie.verdict(path, Access::Write).allows();
        match paths.iter().filter(is_hosts).find(is_writable) {
            Some(path) if is_audited => Err(format!(
                "`command` runs as root and depends on {path:?}, which policy {} lets a sandbox write, as it only audits files; set its `files.mode` to `enforce`, or take the secret from a `file`",
                policy.name
            )),
            Some(path) => Err(format!(
                "`command` runs as root and depends on {path:?}, which policy {} lets a sandbox write; move it out of that policy's write roots",
                policy.name
            )),
            None => Ok(()),
        }
    }
}
