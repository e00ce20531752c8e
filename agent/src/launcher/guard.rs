//! Who confines a run: the daemon if there is one, or else programs that this process loads.

use std::{net::Ipv4Addr, path::Path, time::Duration};

use agent_api::Event;
use agent_policy::{Compiled, Policy, Record};
use anyhow::{Result, ensure};

use super::say;
use crate::{
    control::{Client, ClientError, Reply, Request},
    discovery::{Cgroup, Cgroups},
    enforcer::{self, Enforcer, Owner},
    gateway::{self, Gateway, Variables},
    supervisor::Supervisor,
};

const FLUSH_AFTER: Duration = Duration::from_millis(500);
/// Without a daemon, the key that signs the token ends with the run.
const WHOLE_RUN: Duration = Duration::from_secs(366 * 86_400);

pub enum Guard {
    /// The client is `None` once the daemon has gone away.
    Daemon {
        client: Option<Client>,
        cgroup: String,
    },
    Own {
        supervisor: Box<Supervisor>,
        cgroup: Cgroup,
    },
}

impl Guard {
    /// Also gives the variables that lead the command to the proxy, if it needs one.
    pub async fn start(policy: Policy, cgroups: &Cgroups) -> Result<(Self, Variables)> {
        gateway::unreadable_secrets(&policy).next().map_or(Ok(()), Err)?;
        if let Some(mut client) = Client::connect().await? {
            let reply = client.ask(&Request::Run(Box::new(policy.clone()))).await;
            // If the policy is at fault, this gives its error as `check` would.
            if reply.is_err() {
                Compiled::new(policy)?;
            }
            let Reply::Started { cgroup, variables } = reply? else {
                return Err(ClientError::Unexpected.into());
            };
            return Ok((Self::Daemon { client: Some(client), cgroup }, variables));
        }
        ensure!(policy.respond.is_empty(), "a policy with `respond` needs the daemon, which is not running");
        // Only the daemon keeps a journal.
        let compiled = Compiled::new(Policy { record: Record::NONE, ..policy.clone() })?;
        // That covers this process's own programs and cgroup.
        Self::load(&policy, compiled).inspect_err(|_| enforcer::remove_abandoned(cgroups))
    }

    fn load(policy: &Policy, compiled: Compiled) -> Result<(Self, Variables)> {
        let mut enforcer = Enforcer::start(Owner::ThisProcess)?;
        let cgroup = enforcer.start_run(&Owner::solo_name(), compiled)?;
        let (mut supervisor, mut variables) =
            (Box::new(Supervisor::new(enforcer, Owner::ThisProcess)?), Variables::new());
        if policy.needs_proxy() {
            let trust = Path::new(agent_sys::TRUST_DIR).join(Owner::solo_name());
            let gateway = Gateway::start(&[(Ipv4Addr::LOCALHOST, 0).into()], None, trust)?;
            variables = gateway.variables(policy, &cgroup.path, gateway.local_address(), WHOLE_RUN);
            supervisor.attach(gateway)?;
        }
        Ok((Self::Own { supervisor, cgroup }, variables))
    }

    pub fn cgroup(&self) -> &str {
        match self {
            Self::Daemon { cgroup, .. } => cgroup,
            Self::Own { cgroup, .. } => &cgroup.path,
        }
    }

    /// Safe to cancel.
    pub async fn next_events(&mut self) -> Vec<Event> {
        match self {
            Self::Daemon { client: None, .. } => std::future::pending().await,
            Self::Daemon { client: slot @ Some(_), .. } => {
                let Some(client) = slot else { return Vec::new() };
                match client.receive().await {
                    Ok(Reply::Event(event)) => return vec![Event::clone(&event)],
                    Ok(_) => {}
                    Err(error) => {
                        say(format_args!(
                            "{error}; refusals are no longer shown, and only `paddock unload` ends them"
                        ));
                        *slot = None;
                    }
                }
                Vec::new()
            }
            Self::Own { supervisor, .. } => {
                let fresh = tokio::time::timeout(FLUSH_AFTER, supervisor.next_events()).await;
                if fresh.is_err()
                    && let Err(error) = supervisor.enforcer.refresh_node_addresses()
                {
                    tracing::warn!("{error}");
                }
                [fresh.unwrap_or_default(), supervisor.flush_due()].concat()
            }
        }
    }

    /// Removes the emptied sandbox, shows its last events, and returns how many violations it made.
    pub async fn finish(self, cgroups: &Cgroups, mut show: impl FnMut(&Event)) -> Result<u64> {
        match self {
            Self::Daemon { client: None, cgroup } => Ok(cgroups.remove(&cgroup).map(|()| 0)?),
            Self::Daemon { client: Some(mut client), .. } => {
                client.send(&Request::Finish).await?;
                loop {
                    match client.receive().await? {
                        Reply::Event(event) => show(&event),
                        Reply::Finished { violations } => return Ok(violations),
                        _ => {}
                    }
                }
            }
            Self::Own { mut supervisor, cgroup } => {
                let settled = supervisor.settle(cgroup.id);
                cgroups.remove(&cgroup.path)?;
                enforcer::remove_solo(supervisor.enforcer.set())?;
                let (events, violations) = settled?;
                events.iter().for_each(show);
                Ok(violations)
            }
        }
    }
}
