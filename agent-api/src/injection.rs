//! What Paddock adds to a container whose policy makes the proxy terminate TLS.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The variable that every JVM reads more options from.
pub const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Injection {
    /// The paths of the CA's certificate, and the credentials' placeholders.
    pub variables: Vec<(String, String)>,
    /// The directory to bind-mount read-only, at the same path in the container as on the host.
    pub trust_directory: PathBuf,
}

impl Injection {
    /// The variables to set in a container whose own are `environment`, each as `NAME=VALUE`.
    ///
    /// They replace the container's own, because many images name their own CA bundle, which lacks the proxy's CA.
    /// Only Java's options are appended.
    pub fn variables_for(&self, environment: &[String]) -> Vec<(String, String)> {
        let own = |name: &str| environment.iter().rev().find_map(|entry| value_of(entry, name));
        let merge = |(name, value): &(String, String)| match own(name).filter(|_| name == JAVA_OPTIONS) {
            Some(options) if options.ends_with(value) => (name.clone(), options.to_owned()),
            Some(options) => (name.clone(), format!("{options} {value}")),
            None => (name.clone(), value.clone()),
        };
        self.variables.iter().map(merge).collect()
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
        let injection = Injection { variables, trust_directory: PathBuf::new() };
        let own = ["KEY=real", "KEYS=kept", "JAVA_TOOL_OPTIONS=-Xmx1g", "KEY=again"];
        let mut environment = own.map(str::to_owned).to_vec();
        for _ in 0..2 {
            injection.apply(&mut environment);
            assert_eq!(environment, ["KEYS=kept", "KEY=placeholder", "JAVA_TOOL_OPTIONS=-Xmx1g -Dtrust"]);
        }
    }
}
