//! `paddock hook` and `paddock wrap`, which hold a container's start until the daemon has registered it.

use std::{
    ffi::OsString,
    fs::{self, File},
    io::{self, Write},
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    time::Duration,
};

use agent_api::{Printable, json_line};
use anyhow::{Context, Result};
use serde::Deserialize;
use tokio::time::timeout;

use super::daemon_client;
use crate::control::{Request, Start};

/// Longer than the daemon waits for an engine, so that its own answer comes first.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
/// `start` comes after `create` has made the cgroup, which the kernel may have had no room for.
const STARTING: [&str; 4] = ["create", "run", "restore", "start"];
/// A runtime's global flags that take their value as the next word.
const FLAGS_WITH_VALUES: [&str; 6] =
    ["--root", "--log", "--log-format", "--log-level", "--criu", "--cgroup-manager"];

#[derive(clap::Args)]
pub struct WrapOptions {
    /// The real runtime, such as /usr/bin/runc
    runtime: PathBuf,
    /// What the engine passes to its runtime
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<OsString>,
}

async fn wait_for_registration(start: Start) -> Result<()> {
    let refusal = format!("the container {} may not start", Printable(&start.container));
    let ask = async { anyhow::Ok(daemon_client().await?.ask(&Request::Gate(start)).await?) };
    timeout(ANSWER_LIMIT, ask)
        .await
        .ok()
        .context("the daemon does not answer")
        .flatten()
        .map(drop)
        .context(refusal)
}

/// A rootless engine's hook is root too, in a user namespace.
fn is_hosts_root() -> bool {
    let is_first = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    rustix::process::geteuid().is_root() && fs::read_to_string("/proc/self/uid_map").map_or(true, is_first)
}

pub async fn hook() -> Result<()> {
    // Only one value is read, as a runtime may keep the pipe open.
    let start = Start::deserialize(&mut serde_json::Deserializer::from_reader(io::stdin()));
    let start = start.context("expected a container's OCI state on standard input")?;
    // Podman runs the hook for every user, and only root can reach the daemon.
    if is_hosts_root() { wait_for_registration(start).await } else { Ok(()) }
}

/// Returns only if the runtime does not run.
pub async fn wrap(WrapOptions { runtime, arguments }: WrapOptions) -> Result<()> {
    let words: Vec<_> = arguments.iter().map(|word| word.to_string_lossy().into_owned()).collect();
    if let Some((command, container)) = starting_container(&words) {
        let admit = async {
            let pid = match &*words[command] {
                "start" => first_process(&runtime, &arguments[..command], container)?,
                _ => None,
            };
            wait_for_registration(Start { container: container.to_owned(), pid }).await
        };
        admit.await.inspect_err(|error| tell_containerd(&words, error))?;
    }
    Err(Command::new(&runtime).args(arguments).exec()).with_context(|| format!("cannot run {runtime:?}"))
}

/// Asks the runtime for the OCI state of a container that it has created, which tells the daemon the real cgroup.
fn first_process(runtime: &Path, global_flags: &[OsString], container: &str) -> Result<Option<u32>> {
    let mut command = Command::new(runtime);
    let output = command.args(global_flags).args(["state", container]).stderr(Stdio::inherit()).output();
    let state =
        serde_json::from_slice::<Start>(&output.with_context(|| format!("cannot run {runtime:?}"))?.stdout);
    Ok(state
        .with_context(|| format!("{runtime:?} gives no state for {}", Printable(container)))?
        .pid
        .filter(|&pid| pid != 0))
}

/// Also gives the command's position. A flag that is not known here may take a value, so any word may be the command.
fn starting_container(words: &[String]) -> Option<(usize, &str)> {
    const OTHERS: [&str; 5] = ["exec", "kill", "delete", "state", "features"];
    let is_value = |index: usize| index > 0 && FLAGS_WITH_VALUES.contains(&words[index - 1].as_str());
    let mut candidates = words.iter().map(String::as_str).enumerate().filter(|&(index, _)| !is_value(index));
    let (position, command) =
        candidates.find(|(_, word)| STARTING.contains(word) || OTHERS.contains(word))?;
    Some((position, words.last().filter(|_| STARTING.contains(&command))?))
}

/// It shows the user the last error in the runtime's log, and nothing else.
fn tell_containerd(words: &[String], error: &anyhow::Error) {
    let log = words.windows(2).find(|pair| pair[0] == "--log").map(|pair| &pair[1]);
    if let Some(Ok(mut log)) = log.map(|log| File::options().create(true).append(true).open(log)) {
        let entry = serde_json::json!({ "level": "error", "msg": format!("paddock: {error:#}") });
        // Standard error gets it too.
        let _ = writeln!(log, "{}", json_line(&entry));
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_commands_that_make_or_start_a_container_wait() {
        for (line, expected) in [
            (
                "--root /run/r --log l.json --log-format json --systemd-cgroup create --bundle b c1",
                Some((7, "c1")),
            ),
            ("--root exec --platform kvm run c1", Some((4, "c1"))),
            ("--root run exec c1 create", None),
            ("start c1", Some((0, "c1"))),
            ("--version", None),
        ] {
            let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
            assert_eq!(super::starting_container(&words), expected, "{line}");
        }
    }
}
