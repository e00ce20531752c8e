//! The daemon's part in the gate: it installs the copy that the runtime starts, and reports what is not covered.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use agent_kubernetes::NRI;
use tokio::{sync::watch, task::spawn_blocking, time::sleep};

use super::{Cluster, Options};
use crate::{
    pod_gate::{self, Installation},
    state_dir::StateDir,
};

/// The gate's name among the cluster's sources.
pub const SOURCE: &str = "gate";
const POLL_EVERY: Duration = Duration::from_secs(2);
const RETRY_INSTALL_AFTER: Duration = Duration::from_mins(1);

pub fn supervise(cluster: &Cluster, options: &Options, state_dir: &StateDir) {
    let Some(node_state_dir) = options.nri_gate.clone() else { return };
    if let Some(directory) = options.nri_plugin_dir.clone() {
        let boot_fault = cluster.boot_fault.clone();
        tokio::spawn(keep_installed(directory, "/proc/self/exe".into(), node_state_dir, boot_fault));
    }
    let (cluster, state_dir) = (cluster.clone(), state_dir.path(""));
    tokio::spawn(async move {
        loop {
            let state_dir = state_dir.clone();
            let is_connected = spawn_blocking(move || pod_gate::is_connected(&state_dir)).await;
            let fault = (!is_connected.unwrap_or_default()).then(|| "it is not connected to NRI".to_owned());
            cluster.set_fault(SOURCE, fault);
            sleep(POLL_EVERY).await;
        }
    });
}

/// Replaces the copy that an earlier daemon left, and installs it again whenever it has gone.
async fn keep_installed(
    directory: PathBuf,
    program: PathBuf,
    node_state_dir: PathBuf,
    boot_fault: watch::Sender<Option<String>>,
) {
    let mut is_current = false;
    loop {
        let (directory, program, state_dir) = (directory.clone(), program.clone(), node_state_dir.clone());
        let install = spawn_blocking(move || {
            let installation = Installation::on_node(&directory)?;
            if is_current && installation.is_complete() {
                Ok(())
            } else {
                installation.install(&program, &state_dir)
            }
        });
        let outcome = install.await.unwrap_or_else(|error| Err(error.into()));
        is_current = outcome.is_ok();
        let fault = outcome.err().map(|error| format!("the gate could not be installed: {error:#}"));
        if boot_fault.send_replace(fault.clone()) != fault {
            fault.iter().for_each(|fault| tracing::warn!("{fault}"));
        }
        sleep(if is_current { POLL_EVERY } else { RETRY_INSTALL_AFTER }).await;
    }
}

/// Says when a matched pod could start unconfined. `sources` has each source's fault.
pub fn warnings(sources: &BTreeMap<String, Option<String>>, boot_fault: Option<&str>) -> Vec<String> {
    let works = |source| sources.get(source).is_some_and(Option::is_none);
    let unconfined =
        |when: &str| format!("a matched pod that does not use the OCI hook can start unconfined {when}");
    let injection = "without NRI, pods do not get the proxy's CA or the credentials' placeholders";
    let start = match boot_fault {
        _ if !works(SOURCE) => {
            Some(unconfined("while the daemon is away, because the gate's pod is not connected to NRI"))
        }
        Some(fault) => Some(unconfined(&format!("after a reboot, because {fault}"))),
        None => None,
    };
    start.into_iter().chain((!works(NRI)).then(|| injection.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_copy_that_has_gone_is_installed_again_or_reported() {
        let (parent, (fault, mut faults)) = (tempfile::tempdir().unwrap(), watch::channel(None));
        let (plugins, program) = (parent.path().join("plugins"), parent.path().join("program"));
        let copy = plugins.join(agent_kubernetes::GATE_FILE_NAME);
        std::os::unix::fs::symlink("/bin/true", &program).unwrap();
        tokio::spawn(keep_installed(plugins, program.clone(), "/state".into(), fault));
        for _ in 0..2 {
            faults.changed().await.unwrap();
            assert_eq!(*faults.borrow(), None);
            std::fs::remove_file(&copy).unwrap();
        }
        std::fs::remove_file(&program).unwrap();
        faults.changed().await.unwrap();
        assert!(faults.borrow().as_ref().unwrap().starts_with("the gate could not be installed"));
    }

    #[test]
    fn each_gap_has_its_warning() {
        let warn = |working: &[&str], boot_fault| {
            warnings(&working.iter().map(|&name| (name.to_owned(), None)).collect(), boot_fault).join("; ")
        };
        assert_eq!(warn(&[NRI, SOURCE], None), "");
        assert!(warn(&[NRI, SOURCE], Some("of this")).ends_with("after a reboot, because of this"));
        assert!(warn(&[NRI], None).ends_with("the gate's pod is not connected to NRI"));
        assert!(warn(&[], None).contains("connected to NRI; without NRI"));
    }
}
