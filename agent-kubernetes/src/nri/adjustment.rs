//! What the daemon changes in a container that it has admitted.

use agent_api::Injection;

use super::messages::{Adjustment, Container, KeyValue, Mount};

/// The annotation that tells the gate that the daemon has admitted a container. Its value is the container's id,
/// which the runtime chooses at random, so a pod cannot supply it.
const ADMITTED: &str = "paddock.internal/admitted";

pub fn is_admitted(container: &Container) -> bool {
    container.annotations.get(ADMITTED) == Some(&container.id)
}

pub fn of_admitted(container: &Container, injection: Option<&Injection>) -> Adjustment {
    let annotations = [(ADMITTED.to_owned(), container.id.clone())].into();
    let Some(injection) = injection else { return Adjustment { annotations, ..Adjustment::default() } };

    // The runtime rejects a container in which two plugins set one variable or mount, unless the later one first
    // removes it, by its name with a `-` in front.
    let mut env = Vec::new();
    for (key, value) in injection.variables_for(&container.env) {
        if container.env.iter().any(|own| own.split('=').next() == Some(&key)) {
            env.push(KeyValue { key: format!("-{key}"), value: String::new() });
        }
        env.push(KeyValue { key, value });
    }
    let (directory, mut mounts) = (injection.trust_directory.to_string_lossy().into_owned(), Vec::new());
    if container.mounts.iter().any(|own| own.destination == directory) {
        mounts.push(Mount { destination: format!("-{directory}"), ..Mount::default() });
    }
    mounts.push(Mount {
        destination: directory.clone(),
        kind: "bind".to_owned(),
        source: directory,
        options: ["bind", "ro", "nosuid", "nodev", "noexec"].map(str::to_owned).into(),
    });
    Adjustment { annotations, mounts, env }
}
