//! Tells the proxy, from the kernel's maps, which sandbox a connection comes from and which policy applies.

use std::{os::fd::AsFd, sync::Arc};

use agent_common::{
    packet::{self, Bytes, Packet},
    programs::ProgramTags,
    proxy::ProxyConnectionKey,
};
use agent_proxy::{Caller, CallerSource, Host, Identity, OriginalDestination, Report};
use tokio::net::TcpStream;

use super::{
    Secrets,
    rules::PolicyRules,
    sandboxes::{Sandboxes, or_log},
};
use crate::events::Reporter;

pub struct Callers {
    sandboxes: Arc<Sandboxes>,
    reporter: Reporter,
    secrets: Arc<Secrets>,
}

impl Callers {
    pub fn new(sandboxes: Arc<Sandboxes>, reporter: Reporter, secrets: Arc<Secrets>) -> Self {
        Self { sandboxes, reporter, secrets }
    }
}

impl CallerSource for Callers {
    async fn identify(&self, connection: &TcpStream) -> Option<Identity> {
        let key = key_of(&agent_sys::saved_syn(connection.as_fd()).ok()?)?;
        let caller = or_log(self.sandboxes.reconciler.dataplane.take_proxy_caller(key))??;
        let original = caller.original.map(|(address, names)| OriginalDestination {
            address,
            hosts: names.iter().filter_map(|name| Host::parse(name)).collect(),
        });
        let process = (caller.process.pid != 0).then(|| Arc::new((&caller.process).into()));
        Some(Identity { sandbox: caller.sandbox, process, programs: caller.programs, original })
    }

    async fn caller(&self, sandbox: u64, programs: ProgramTags) -> Option<Caller> {
        let reconciler = &self.sandboxes.reconciler;
        // After a restart, sandboxes may connect before the first policies are in force.
        drop(reconciler.watch().wait_for(|state| state.revision > 0).await);
        if !self.sandboxes.is_known(sandbox) {
            let sandboxes = Arc::clone(&self.sandboxes);
            tokio::task::spawn_blocking(move || sandboxes.refresh()).await.ok()?;
        }
        let sandbox = self.sandboxes.get(sandbox)?;
        let (reference, host) = reconciler
            .read(|state| (state.reference(&sandbox.cgroup, &sandbox.policy), Arc::clone(&state.host)));
        let rules = Arc::new(PolicyRules {
            policy: or_log(reconciler.granted_policy(&sandbox))?.for_tags(programs),
            node_addresses: host.node_addresses.clone(),
            secrets: Arc::clone(&self.secrets),
        });
        Some(Caller { sandbox: reference, rules })
    }

    async fn report(&self, report: Report) {
        self.reporter.report(report).await;
    }
}

/// The key under which the programs stored this SYN as it left its sandbox.
fn key_of(syn: &[u8]) -> Option<ProxyConnectionKey> {
    let from = packet::parse(&syn).filter(|packet| !packet.disguised)?.from;
    let [_ports, sequence] = syn.words(Packet::transport(&syn))?;
    Some(ProxyConnectionKey { from, sequence: u32::from_be(sequence) })
}
