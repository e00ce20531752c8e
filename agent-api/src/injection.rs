//! What Paddock adds to a container that a policy matches.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// The variable that every JVM reads more options from.
pub const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injection {
    /// The paths of the CA's certificate, the credentials' placeholders, and the profiles' variables.
    pub variables: Vec<(String, String)>,
    /// The directory to bind-mount read-only, at the same path in the container as on the host.
    pub trust_directory: PathBuf,
    /// The files that the profiles install.
    #[serde(default)]
    pub files: Vec<BindMount>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BindMount {
    pub source: PathBuf,
    pub destination: PathBuf,
}

impl BindMount {
    /// They lack `noexec`, as `paddock why` is run from such a mount.
    pub const OPTIONS: [&str; 4] = ["bind", "ro", "nosuid", "nodev"];
}

impl Injection {
    /// The mounts for a container whose own are at `taken`. The directory replaces one of those, but a file that the
    /// container has been given stays, and so does a directory that it would go in, which may be read-only.
    pub fn mounts_for(&self, taken: &[&Path]) -> Vec<BindMount> {
        let directory = &self.trust_directory;
        let is_free = |file: &&BindMount| !taken.iter().any(|own| file.destination.starts_with(own));
        let files = self.files.iter().filter(is_free).cloned();
        [BindMount { source: directory.clone(), destination: directory.clone() }]
            .into_iter()
            .chain(files)
            .collect()
    }

    /// The variables to set in a container whose own are `environment`, each as `NAME=VALUE`.
    ///
    /// They replace the container's own, because many images name their own CA bundle, which lacks the proxy's CA.
    /// Only Java's options and `PATH` are appended. Without a `PATH`, programs use a default that must not be lost.
    pub fn variables_for(&self, environment: &[String]) -> Vec<(String, String)> {
        let own = |name: &str| environment.iter().rev().find_map(|entry| value_of(entry, name));
        let merge = |(name, value): &(String, String)| {
            let merged = match (name.as_str(), own(name)) {
                (JAVA_OPTIONS | "PATH", Some(own)) if own.ends_with(value) => own.to_owned(),
                (JAVA_OPTIONS, Some(own)) => format!("{own} {value}"),
                ("PATH", own) => format!("{}:{value}", own?),
                _ => value.clone(),
            };
            Some((name.clone(), merged))
        };
        self.variables.iter().filter_map(merge).collect()
    }

    /// Sets the variables in `environment`. Doing so twice changes nothing.
    pub fn apply(&self, environment: &mut Vec<String>) {
        for (name, value) in self.variables_for(environment) {
            environment.retain(|entry| value_of(entry, &name).is_none());
            environment.push(format!("{name}={value}"));
        }
    }
}

fn value_of<'a>(entry: &'a str, name: &str) -> Option<&'a str> {
    entry.strip_prefix(name)?.strip_prefix('=')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn variables_replace_the_containers_own_and_javas_options_are_appended_once() {
        let variables = [("KEY", "placeholder"), (JAVA_OPTIONS, "-Dtrust")];
        let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned())).to_vec();
        let injection = Injection { variables, trust_directory: PathBuf::new(), files: Vec::new() };
        let own = ["KEY=real", "KEYS=kept", "JAVA_TOOL_OPTIONS=-Xmx1g", "KEY=again"];
        let mut environment = own.map(str::to_owned).to_vec();
        for _ in 0..2 {
            injection.apply(&mut environment);
            assert_eq!(environment, ["KEYS=kept", "KEY=placeholder", "JAVA_TOOL_OPTIONS=-Xmx1g -Dtrust"]);
        }
    }

    #[test]
    fn only_an_existing_path_is_extended_and_no_file_covers_a_mount() {
        let file = |path: &str| BindMount { source: "/run/t/1".into(), destination: path.into() };
        let injection = Injection {
            variables: vec![("PATH".into(), "/run/t/bin".into())],
            trust_directory: "/run/t".into(),
            files: vec![file("/etc/a/hook"), file("/etc/b/hook")],
        };
        assert_eq!(injection.variables_for(&[]), []);
        assert_eq!(
            injection.variables_for(&["PATH=/bin".into()]),
            [("PATH".into(), "/bin:/run/t/bin".into())]
        );
        let mounts = injection.mounts_for(&["/etc/a".as_ref(), "/run/t".as_ref()]);
        assert_eq!(
            Vec::from_iter(mounts.iter().map(|it| it.destination.to_str().unwrap())),
            ["/run/t", "/etc/b/hook"]
        );
    }
}
