//! The command line that an engine gives to an OCI runtime.

use std::{ffi::OsString, path::Path};

use crate::engines::flag_values;

/// The commands whose last word is a container's id. Only the first five concern Paddock.
const COMMANDS: [&str; 9] =
    ["create", "run", "restore", "start", "exec", "kill", "delete", "state", "features"];
/// A runtime's global flags that take their value as the next word.
const FLAGS_WITH_VALUES: [&str; 6] =
    ["--root", "--log", "--log-format", "--log-level", "--criu", "--cgroup-manager"];

pub struct Arguments(Vec<String>);

impl Arguments {
    pub fn new(words: &[OsString]) -> Self {
        Self(words.iter().map(|word| word.to_string_lossy().into_owned()).collect())
    }

    /// The command's position, its name, and the container's id. An unknown flag may take a value, so any word may be
    /// the command.
    pub fn command(&self) -> Option<(usize, &str, &str)> {
        let is_value = |index: usize| index > 0 && FLAGS_WITH_VALUES.contains(&self.0[index - 1].as_str());
        let mut words = self.0.iter().map(String::as_str).enumerate();
        let (position, command) =
            words.find(|&(index, word)| !is_value(index) && COMMANDS.contains(&word))?;
        Some((position, command, self.0.last()?))
    }

    /// The value of a flag.
    pub fn path(&self, flag: &str) -> Option<&Path> {
        flag_values(&self.0, flag).into_iter().next().map(Path::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Arguments {
        Arguments(line.split(' ').map(str::to_owned).collect())
    }

    #[test]
    fn the_command_is_told_from_the_values_of_flags() {
        for (line, expected) in [
            (
                "--root /r --log l.json --log-format json --systemd-cgroup create --bundle b c1",
                Some((7, "create", "c1")),
            ),
            ("--root exec --platform kvm run c1", Some((4, "run", "c1"))),
            ("--root run kill c1 create", Some((2, "kill", "create"))),
            ("start c1", Some((0, "start", "c1"))),
            ("--version", None),
        ] {
            assert_eq!(parse(line).command(), expected, "{line}");
        }
    }

    #[test]
    fn a_value_is_found_in_both_forms() {
        let arguments = parse("--log-format json --log=l create --bundle b --pid-file");
        let found =
            ["--log", "--bundle", "--pid-file"].map(|flag| arguments.path(flag).and_then(Path::to_str));
        assert_eq!(found, [Some("l"), Some("b"), None]);
    }
}
