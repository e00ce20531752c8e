//! What the daemon changes in a container that it has admitted.

use std::path::Path;

use agent_api::{BindMount, Injection};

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
    let (taken, mut mounts) =
        (Vec::from_iter(container.mounts.iter().map(|own| Path::new(&own.destination))), Vec::new());
    for BindMount { source, destination } in injection.mounts_for(&taken) {
        if taken.contains(&destination.as_path()) {
            mounts.push(Mount { destination: format!("-{}", destination.display()), ..Mount::default() });
        }
        mounts.push(Mount {
            destination: destination.display().to_string(),
            kind: "bind".to_owned(),
            source: source.display().to_string(),
            options: BindMount::OPTIONS.map(str::to_owned).into(),
        });
    }
    Adjustment { annotations, mounts, env }
}
