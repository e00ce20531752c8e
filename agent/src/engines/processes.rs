//! The command lines of the running containerd and dockerd.
//!
//! Any process can take their names, so they are found only through files that the host's root controls.

use std::fs;

pub struct CommandLine(Vec<String>);

impl CommandLine {
    pub fn of_containerd() -> Self {
        Self::of("containerd", "/sys/fs/cgroup/system.slice/containerd.service/cgroup.procs")
    }

    pub fn of_dockerd() -> Self {
        Self::of("dockerd", "/run/docker.pid")
    }

    /// It is empty if the program is not running.
    fn of(program: &str, pid_file: &str) -> Self {
        let pids = fs::read_to_string(pid_file).unwrap_or_default();
        let lines = pids.lines().filter_map(|pid| fs::read_to_string(format!("/proc/{pid}/cmdline")).ok());
        let mut lines = lines.map(|line| Vec::from_iter(line.split('\0').map(str::to_owned)));
        Self(lines.find(|words| words[0].rsplit('/').next() == Some(program)).unwrap_or_default())
    }

    pub fn values(&self, flag: &str) -> Vec<&str> {
        flag_values(&self.0, flag)
    }
}

/// Each value of a flag, which follows it either as the next word or after an equals sign.
pub fn flag_values<'a>(words: &'a [String], flag: &str) -> Vec<&'a str> {
    let values = words.iter().enumerate().filter_map(|(index, word)| match word.strip_prefix(flag)? {
        "" => words.get(index + 1).map(String::as_str),
        rest => rest.strip_prefix('='),
    });
    values.collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_value_of_a_flag_is_found() {
        let words = ["dockerd", "--add", "a=b", "--add-more=c", "--add=d=e", "--add"];
        assert_eq!(super::CommandLine(words.map(str::to_owned).into()).values("--add"), ["a=b", "d=e"]);
    }
}
