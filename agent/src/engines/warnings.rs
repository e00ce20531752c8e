//! Finds the ways in which Docker or Podman can start a container here without the wrapper or the hook.

use std::{fs, path::Path};

use agent_dataplane::host::is_installed;
use serde_json::{Value, json};

use super::{
    links::{PODMAN_HOOK, PODMAN_WRAPPERS, RUNTIMES, is_wrapper},
    processes::CommandLine,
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
        let directories = settings::containerd_bin_directories().into_iter();
        let links = directories.flat_map(|directory| RUNTIMES.map(|name| directory.join(name)));
        warnings.extend(links.filter(|link| !is_wrapper(link)).take(1).map(|link| {
            format!(
                "Docker's containers may not wait for Paddock, because {} is not its wrapper. Remedy: paddock link-engines",
                link.display()
            )
        }));
        if settings::is_containerds_opt_disabled() {
            let text = "Docker's containers do not wait for Paddock, because containerd's opt plugin is disabled. \
                        Remedy: remove it from disabled_plugins, and restart containerd";
            warnings.push(text.to_owned());
        }
        let dockerd = CommandLine::of_dockerd();
        let file = dockerd.values("--config-file").pop().unwrap_or(DOCKER_CONFIG);
        warnings.extend(unwrapped_runtimes(&read_json(file.as_ref()), &format!("{file}, and reload Docker")));
        for (name, path) in dockerd.values("--add-runtime").iter().filter_map(|it| it.split_once('=')) {
            let config = json!({ "runtimes": { name: { "path": path } } });
            warnings.extend(unwrapped_runtimes(&config, "dockerd's --add-runtime, and restart Docker"));
        }
    }
    if is_installed("podman") {
        warnings.extend(missing_hook());
        warnings.extend(missing_podman_wrapper());
    }
    warnings
}

/// An engine does not start with a file that it cannot read.
fn read_json(file: &Path) -> Value {
    let text = fs::read_to_string(file).unwrap_or_default();
    serde_json::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default()
}

fn unwrapped_runtimes(config: &Value, place: &str) -> Vec<String> {
    let runtimes = config["runtimes"].as_object().into_iter().flatten();
    let warning = |(name, runtime): (&String, &Value)| {
        // A shim of another type looks its runtime up in containerd's PATH, or starts a virtual machine.
        let path = runtime["path"].as_str().or(runtime["options"]["BinaryName"].as_str())?;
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
        Some(format!("{which} does not wait for Paddock. Remedy: {remedy} in {place}"))
    };
    runtimes.filter_map(warning).collect()
}

fn missing_hook() -> Option<String> {
    let configured = settings::of_podman("/engine/hooks_dir").filter(|directories| !directories.is_empty());
    let remedy = match configured {
        Some(_) => format!("add {} to hooks_dir in containers.conf", HOOK_DIRECTORIES[0]),
        None => format!("paddock link-engines, which creates {PODMAN_HOOK}"),
    };
    let directories = configured.unwrap_or_else(|| vec![HOOK_DIRECTORIES[0].to_owned()]);
    let mut files = directories.iter().flat_map(fs::read_dir).flatten().flatten().map(|entry| entry.path());
    let is_paddocks = |program: &str| program.ends_with("/paddock") && Path::new(program).exists();
    let has_hook = files.any(|file| {
        let hook = read_json(&file);
        // An image can set the annotations that a condition looks at.
        file.extension().is_some_and(|end| end == "json")
            && hook["hook"]["path"].as_str().is_some_and(is_paddocks)
            && hook["when"]["always"] == true
    });
    (!has_hook).then(|| format!("Podman's containers do not wait for Paddock, because Podman finds no hook of it. Remedy: {remedy}"))
}

/// The hook confines a container, but only the wrapper can change its spec.
fn missing_podman_wrapper() -> Option<String> {
    let chosen = settings::of_podman("/engine/runtime").and_then(|mut names| names.pop());
    let name = chosen.unwrap_or_else(|| if is_installed("crun") { "crun" } else { "runc" }.to_owned());
    let link = Path::new(PODMAN_WRAPPERS).join(&name);
    let remedy = match settings::of_podman(&format!("/engine/runtimes/{name}")) {
        _ if !RUNTIMES.contains(&name.as_str()) => {
            "set runtime to just \"crun\" or \"runc\" in containers.conf".to_owned()
        }
        Some(paths) if paths.first().is_some_and(|path| is_wrapper(path.as_ref())) => return None,
        Some(_) => format!("put {} first under [engine.runtimes] in containers.conf", link.display()),
        None if is_wrapper(&link) && Path::new(settings::PODMAN_DROP_IN).exists() => return None,
        None => "paddock link-engines".to_owned(),
    };
    Some(format!(
        "Podman's containers get no CA or placeholders, because {name} is not wrapped. Remedy: {remedy}"
    ))
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_runtime_that_bypasses_the_wrapper_gets_a_warning() {
        let warnings = super::unwrapped_runtimes(
            &serde_json::json!({
                "default-runtime": "a",
                "runtimes": {
                    "a": { "path": "/usr/bin/crun" },
                    "b": { "path": "youki" },
                    "c": { "path": "runsc" },
                    "d": { "path": "/usr/bin/paddock", "runtimeArgs": ["wrap", "youki"] },
                    "e": { "runtimeType": "io.containerd.runsc.v1" },
                    "f": { "runtimeType": "io.containerd.runc.v2", "options": { "BinaryName": "/bin/runc" } },
                    "nvidia": { "path": "nvidia-container-runtime" },
                },
            }),
            "a file",
        );
        let [default, other, shim] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(shim.starts_with("`docker run --runtime f`"), "{shim}");
        assert!(
            default.starts_with("Docker's default runtime a ") && default.contains("just \"crun\""),
            "{default}"
        );
        assert!(other.starts_with("`docker run --runtime b`") && other.contains("paddock wrap"), "{other}");
    }
}
