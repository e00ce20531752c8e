//! Finds the ways in which Docker or Podman can start a container here without the wrapper or the hook.

use std::{fs, path::Path};

use agent_dataplane::host::is_installed;
use serde_json::Value;

use super::{
    links::{PODMAN_HOOK, RUNTIMES, is_wrapper},
    settings,
};
use crate::workloads::is_virtual_machine;

pub const HOOK_DIRECTORIES: [&str; 2] = ["/usr/share/containers/oci/hooks.d", "/etc/containers/oci/hooks.d"];
const DOCKER_CONFIG: &str = "/etc/docker/daemon.json";
const DOCKER_SNAP: &str = "/snap/docker/current";
/// NVIDIA's runtime runs the runc that it finds in containerd's `PATH`.
const RUNS_RUNC: &str = "nvidia-container-runtime";

/// One sentence and a remedy for each.
pub fn warnings() -> Vec<String> {
    let mut warnings = Vec::new();
    if Path::new(DOCKER_SNAP).exists() {
        let text = "Docker's snap cannot run the wrapper, so its containers do not wait for Paddock. Remedy: install \
                    Docker from a package, or use a `cgroup` match";
        warnings.push(text.to_owned());
    }
    if is_installed("dockerd") {
        let links =
            settings::containerd_bin_directories().into_iter().map(|directory| directory.join("runc"));
        warnings.extend(links.filter(|link| !is_wrapper(link)).take(1).map(|link| {
            format!(
                "Docker's containers may not wait for Paddock, because {} is not its wrapper. Remedy: paddock link-engines",
                link.display()
            )
        }));
        warnings.extend(unwrapped_runtimes(&read_json(DOCKER_CONFIG.as_ref())));
    }
    if is_installed("podman") {
        warnings.extend(missing_hook());
    }
    warnings
}

/// An engine does not start with a file that it cannot read.
fn read_json(file: &Path) -> Value {
    let text = fs::read_to_string(file).unwrap_or_default();
    serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default()
}

fn unwrapped_runtimes(config: &Value) -> Vec<String> {
    let runtimes = config["runtimes"].as_object().into_iter().flatten();
    let warning = |(name, runtime): (&String, &Value)| {
        // A shim of another type looks its runtime up in containerd's PATH, or starts a virtual machine.
        let path = runtime["path"].as_str()?;
        let program = path.rsplit('/').next()?;
        if RUNTIMES.contains(&path)
            || program == "paddock"
            || program.starts_with(RUNS_RUNC)
            || is_virtual_machine(name)
        {
            return None;
        }
        let which = match config["default-runtime"] == **name {
            true => format!("Docker's default runtime {name}"),
            false => format!("`docker run --runtime {name}`"),
        };
        let remedy = match RUNTIMES.contains(&program) {
            true => format!("set its path to just \"{program}\""),
            false => "run it through `paddock wrap`".to_owned(),
        };
        Some(format!(
            "{which} does not wait for Paddock. Remedy: {remedy} in {DOCKER_CONFIG}, and reload Docker"
        ))
    };
    runtimes.filter_map(warning).collect()
}

fn missing_hook() -> Option<String> {
    let configured =
        settings::of_podman("[engine", "hooks_dir").filter(|directories| !directories.is_empty());
    let remedy = match configured {
        Some(_) => format!("add {} to hooks_dir in containers.conf", HOOK_DIRECTORIES[0]),
        None => format!("paddock link-engines, which creates {PODMAN_HOOK}"),
    };
    let directories = configured.unwrap_or_else(|| vec![HOOK_DIRECTORIES[0].to_owned()]);
    let mut files = directories.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let is_paddocks = |program: &str| program.ends_with("/paddock") && Path::new(program).exists();
    let has_hook = files.any(|file| {
        file.extension().is_some_and(|end| end == "json")
            && read_json(&file)["hook"]["path"].as_str().is_some_and(is_paddocks)
    });
    (!has_hook).then(|| format!("Podman's containers do not wait for Paddock, because Podman finds no hook of it. Remedy: {remedy}"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_runtime_that_bypasses_the_wrapper_gets_a_warning() {
        let warnings = super::unwrapped_runtimes(&serde_json::json!({
            "default-runtime": "a",
            "runtimes": {
                "a": { "path": "/usr/bin/crun" },
                "b": { "path": "youki" },
                "c": { "path": "runsc" },
                "d": { "path": "/usr/bin/paddock", "runtimeArgs": ["wrap", "youki"] },
                "e": { "runtimeType": "io.containerd.runsc.v1" },
                "nvidia": { "path": "nvidia-container-runtime" },
            },
        }));
        let [default, other] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(
            default.starts_with("Docker's default runtime a ") && default.contains("just \"crun\""),
            "{default}"
        );
        assert!(other.starts_with("`docker run --runtime b`") && other.contains("paddock wrap"), "{other}");
    }
}
