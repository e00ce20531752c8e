//! Enforces a run's policy: through the daemon if one is running, or else with BPF programs that this process loads.

use std::{net::Ipv4Addr, path::Path, sync::Arc, time::Duration};

use agent_api::Event;
use agent_dataplane::{Cgroup, CgroupTree, Cgroups, Dataplane, Kernel, Owner};
use agent_policy::{Compiled, Policy, Record};
use agent_proxy::UpstreamProxy;
use anyhow::{Result, ensure};
use jiff::Timestamp;

use super::notice;
use crate::{
    control::{Client, ClientError, Reply, Request},
    events::{Processor, Reporter},
    proxy::{self, ProxyService, Secrets, Variables},
    reconciler::{self, Identity, PolicySet, Reconciler},
    why,
    worker::Worker,
    workloads::Workloads,
};

const RECONNECT_INTERVAL: Duration = Duration::from_millis(500);

pub enum Enforcer {
    Daemon(Session),
    Standalone {
        kernel: Arc<Kernel>,
        reconciler: Arc<Reconciler>,
        processor: Box<Processor>,
        cgroup: Cgroup,
        why: Option<Worker>,
    },
}

/// A run's connection to the daemon. It survives a restart of the daemon.
pub struct Session {
    /// `None` while the daemon is down.
    client: Option<Client>,
    cgroup: String,
    last_event: Option<(u64, Timestamp)>,
    has_reported_disconnect: bool,
}

impl Session {
    /// Reconnects if necessary. Safe to cancel: the daemon treats a run with a closed connection as abandoned only
    /// until it is resumed.
    async fn resume(&mut self) -> Option<&mut Client> {
        if self.client.is_none() {
            let mut client = Client::connect().await.ok()??;
            client
                .ask(&Request::Resume { cgroup: self.cgroup.clone(), after: self.last_event })
                .await
                .ok()?;
            (self.client, self.has_reported_disconnect) = (Some(client), false);
        }
        self.client.as_mut()
    }

    async fn next_events(&mut self) -> Vec<Event> {
        if self.client.is_none() {
            tokio::time::sleep(RECONNECT_INTERVAL).await;
        }
        let Some(client) = self.resume().await else { return Vec::new() };
        match client.receive().await {
            Ok(Reply::Event(event)) => {
                self.last_event = Some((event.seq, event.time));
                return vec![Event::clone(&event)];
            }
            Ok(_) => {}
            Err(error) => {
                if !std::mem::replace(&mut self.has_reported_disconnect, true) {
                    notice(format_args!(
                        "{error}; the command stays confined, and its refusals are shown once the daemon is back"
                    ));
                }
                self.client = None;
            }
        }
        Vec::new()
    }

    async fn finish(mut self, cgroups: &Cgroups, mut show: impl FnMut(&Event)) -> Result<u64> {
        let Some(client) = self.resume().await else { return Ok(cgroups.remove(&self.cgroup).map(|()| 0)?) };
        client.send(&Request::Finish).await?;
        loop {
            match client.receive().await? {
                Reply::Event(event) => show(&event),
                Reply::Finished { violations } => return Ok(violations),
                _ => {}
            }
        }
    }
}

impl Enforcer {
    /// Creates the sandbox. Also returns the environment variables for the proxy, if the policy needs it.
    pub async fn start(
        policy: Policy,
        upstream_proxy: Option<&UpstreamProxy>,
        cgroups: &Cgroups,
    ) -> Result<(Self, Variables)> {
        proxy::unreadable_secrets(&policy).next().map_or(Ok(()), Err)?;
        if let Some(mut client) = Client::connect().await? {
            if upstream_proxy.is_some() {
                notice(format_args!(
                    "the daemon's proxy serves this run, so the daemon's --upstream-proxy applies instead"
                ));
            }
            let reply = client.ask(&Request::Run(Box::new(policy.clone()))).await;
            // If the policy is at fault, this gives its error as `check` would.
            if reply.is_err() {
                Compiled::new(policy)?;
            }
            let Reply::Started { cgroup, variables } = reply? else {
                return Err(ClientError::Unexpected.into());
            };
            return Ok((
                Self::Daemon(Session {
                    client: Some(client),
                    cgroup,
                    last_event: None,
                    has_reported_disconnect: false,
                }),
                variables,
            ));
        }
        ensure!(policy.respond.is_empty(), "a policy with `respond` needs the daemon, which is not running");
        // Only the daemon keeps a journal.
        let policy = Compiled::new(Policy { record: Record::NONE, ..policy })?.policy;
        let secrets =
            Secrets::without_daemon(&proxy::keys_directory(agent_journal::DEFAULT_STATE_DIR.as_ref()));
        secrets.prepare_run(&policy).await?;
        // That also removes this process's own programs and cgroup.
        Self::load(policy, upstream_proxy.cloned(), secrets)
            .inspect_err(|_| agent_dataplane::remove_abandoned(cgroups))
    }

    /// Loads this process's own BPF programs. It is not async, so no signal can cancel it halfway and leave them
    /// behind.
    fn load(
        policy: Policy,
        upstream_proxy: Option<UpstreamProxy>,
        secrets: Arc<Secrets>,
    ) -> Result<(Self, Variables)> {
        let (kernel, self_test) = Kernel::open(Owner::ThisProcess)?;
        let (kernel, (runtimes, engine_sockets)) = (Arc::new(kernel), Default::default());
        let config = reconciler::Config {
            identity: Identity::default(),
            self_test,
            period: None,
            runtimes,
            engine_sockets,
            records: None,
        };
        let (reconciler, mut worker) =
            Reconciler::new(Arc::clone(&kernel) as _, Workloads::default(), config);
        let (path, (reporter, requests)) = (
            format!("{}/{}", kernel.cgroups().own_cgroup(), Owner::standalone_name()),
            Reporter::new(Arc::clone(&reconciler)),
        );
        let mut variables = Variables::new();
        let trust = Path::new(agent_sys::TRUST_DIR).join(Owner::standalone_name());
        if policy.needs_proxy() {
            let config = proxy::Config {
                addresses: vec![(Ipv4Addr::LOCALHOST, 0).into()],
                transparent_port: 0,
                keys: None,
                trust: trust.clone(),
                upstream_proxy,
                secrets,
            };
            let service = ProxyService::new(config, Arc::clone(&reconciler), reporter.clone());
            variables = service.running()?.variables_of_run(&policy, &path);
        }
        worker.run_queued_jobs();
        worker.set_policies(PolicySet::default())?;
        let cgroup = Cgroup { id: worker.start_run(&path, policy)?, path };
        let why = why::start(&trust, Arc::clone(&reconciler), reporter.clone(), None)
            .inspect_err(|error| notice(format_args!("`paddock why` gets no answers in this run: {error:#}")))
            .ok();
        let processor = Box::new(Processor::open(reporter, requests, false)?);
        worker.spawn()?;
        Ok((Self::Standalone { kernel, reconciler, processor, cgroup, why }, variables))
    }

    pub fn cgroup(&self) -> &str {
        match self {
            Self::Daemon(session) => &session.cgroup,
            Self::Standalone { cgroup, .. } => &cgroup.path,
        }
    }

    /// Safe to cancel.
    pub async fn next_events(&mut self) -> Vec<Event> {
        match self {
            Self::Daemon(session) => session.next_events().await,
            Self::Standalone { processor, .. } => processor.next_events().await,
        }
    }

    /// Removes the emptied sandbox, shows its last events, and returns how many violations it made.
    pub async fn finish(self, cgroups: &Cgroups, show: impl FnMut(&Event)) -> Result<u64> {
        match self {
            Self::Daemon(session) => session.finish(cgroups, show).await,
            Self::Standalone { kernel, reconciler, mut processor, cgroup, why } => {
                drop(why);
                reconciler.stop().await;
                let settled = processor.finish_sandbox(cgroup.id);
                cgroups.remove(&cgroup.path)?;
                kernel.remove()?;
                let (events, violations) = settled?;
                events.iter().for_each(show);
                Ok(violations)
            }
        }
    }
}
