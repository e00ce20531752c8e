//! The daemon's part in the gate: it installs the copy that the runtime starts, and reports what is not covered.

use std::{collections::BTreeMap, path::Path, time::Duration};

use agent_kubernetes::NRI;
use tokio::{task::spawn_blocking, time::sleep};

use super::{Cluster, Options};
use crate::{
    pod_gate::{self, Installation},
    state_dir::StateDir,
};

/// The gate's name among the cluster's sources.
pub const SOURCE: &str = "gate";
const POLL_EVERY: Duration = Duration::from_secs(2);

pub fn supervise(cluster: &Cluster, options: &Options, state_dir: &StateDir) {
    let Some(node_state_dir) = options.nri_gate.clone() else { return };
    if let Some(directory) = options.nri_plugin_dir.clone() {
        let boot_fault = cluster.boot_fault.clone();
        spawn_blocking(move || {
            let install =
                || Installation::on_node(&directory)?.install(Path::new("/proc/self/exe"), &node_state_dir);
            let fault = install().err().map(|error| format!("the gate could not be installed: {error:#}"));
            fault.iter().for_each(|fault| tracing::warn!("{fault}"));
            boot_fault.send_replace(fault);
        });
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

/// Says when a matched pod could start unconfined. `sources` has each source's fault.
pub fn warnings(sources: &BTreeMap<String, Option<String>>, boot_fault: Option<&str>) -> Vec<String> {
    let works = |source| sources.get(source).is_some_and(Option::is_none);
    let unconfined =
        |when: &str| format!("a matched pod that does not use the OCI hook can start unconfined {when}");
    let injection = "without NRI, pods do not get the proxy's CA or the credentials' placeholders";
    let start = match boot_fault {
        _ if !works(SOURCE) => {
            Some(unconfined("while the daemon is away, because no gate is connected to NRI"))
        }
        Some(fault) => Some(unconfined(&format!("after a reboot, because {fault}"))),
        None => None,
    };
    start.into_iter().chain((!works(NRI)).then(|| injection.to_owned())).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_gap_has_its_warning() {
        let warn = |working: &[&str], boot_fault| {
            warnings(&working.iter().map(|&name| (name.to_owned(), None)).collect(), boot_fault).join("; ")
        };
        assert_eq!(warn(&[NRI, SOURCE], None), "");
        assert!(warn(&[NRI, SOURCE], Some("of this")).ends_with("after a reboot, because of this"));
        assert!(warn(&[NRI], None).ends_with("no gate is connected to NRI"));
        assert!(warn(&[], None).contains("connected to NRI; without NRI"));
    }
}
