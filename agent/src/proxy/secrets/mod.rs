//! The secrets that come from commands and from Kubernetes Secrets. They are cached in memory, and a task keeps each
//! one current for as long as it is needed.

mod cache;
mod command;
mod env_file;
mod error_output;
mod kubernetes;
mod process;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    path::Path,
    sync::{Arc, Mutex, OnceLock, Weak},
    time::Duration,
};

use agent_api::{CredentialStatus, json_line};
use agent_kubernetes::Client;
use agent_policy::{Compiled, Policy, Provenance, SecretCommand, SecretSource, check_commands_out_of_reach};
use agent_proxy::{SecretSupplier, SecretText, SuppliedSecret};
use agent_sys::lock;
use tokio::{
    runtime::Handle,
    task::{AbortHandle, spawn_blocking},
};

use self::{
    cache::Cache,
    command::{Mentions, Runner},
};
use crate::reconciler::{Reconciler, State};

/// How long a secret is kept after it was last needed, so that a series of short jobs does not fetch it for each one.
const LINGER: Duration = Duration::from_secs(60);

pub struct Secrets {
    runtime: Handle,
    runner: Arc<Runner>,
    cluster: Option<Client>,
    reconciler: Arc<OnceLock<Weak<Reconciler>>>,
    active: Mutex<HashMap<String, Active>>,
}

/// A secret that is being kept current.
struct Active {
    cache: Arc<Cache>,
    /// It is empty unless the source is a command.
    mentions: Mentions,
    task: AbortHandle,
    /// The time since boot.
    needed_at: Duration,
}

impl Drop for Active {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Secrets {
    pub const NO_CLUSTER: &str = "only a daemon with --kubernetes-node can read a `secretKeyRef`";

    /// The tasks run on the current tokio runtime. `keys` is the directory of the proxy's keys, which is hidden from
    /// sandboxes.
    pub fn new(keys: &Path, cluster: Option<Client>) -> Arc<Self> {
        Self::build(keys, cluster, true)
    }

    /// For a `paddock run` without the daemon, which exits if a secret cannot be fetched.
    pub fn without_daemon(keys: &Path) -> Arc<Self> {
        Self::build(keys, None, false)
    }

    fn build(keys: &Path, cluster: Option<Client>, keeps_errors: bool) -> Arc<Self> {
        let reconciler = Arc::<OnceLock<Weak<Reconciler>>>::default();
        let known = Arc::clone(&reconciler);
        let in_force = move || {
            let state = known.get().and_then(Weak::upgrade).map(|reconciler| reconciler.state());
            state.iter().flat_map(|state: &State| state.in_force().chain(state.granted())).cloned().collect()
        };
        let mut runner = Runner::new(keys.join("home"), Box::new(in_force));
        runner.keeps_errors = keeps_errors;
        let runner = Arc::new(runner);
        Arc::new(Self { runtime: Handle::current(), runner, cluster, reconciler, active: Mutex::default() })
    }

    /// From now on, no command runs that a sandbox of this reconciler could change.
    pub fn attach(&self, reconciler: &Arc<Reconciler>) {
        self.reconciler.get_or_init(|| Arc::downgrade(reconciler));
    }

    /// The source, as the proxy takes it.
    pub fn for_proxy(self: &Arc<Self>, source: &SecretSource) -> agent_proxy::SecretSource {
        if let SecretSource::File(file) = source {
            return agent_proxy::SecretSource::File(file.to_string().into());
        }
        agent_proxy::SecretSource::Supplied(Arc::new(Supplier {
            id: identity(source),
            source: source.clone(),
            secrets: Arc::clone(self),
        }))
    }

    /// Checks the policy of a `paddock run`, and waits until its secrets have been fetched.
    pub async fn prepare_run(&self, policy: &Policy) -> anyhow::Result<()> {
        let (own, others) = (policy.clone(), self.runner.policies_in_force());
        if own.has_commands() || others.iter().any(|other| other.policy.has_commands()) {
            spawn_blocking(move || check_run(own, &others)).await??;
        }
        for credential in
            policy.credentials.iter().filter(|it| !matches!(it.value.source, SecretSource::File(_)))
        {
            let source = &credential.value.source;
            let has_failed = |cache: &Cache| matches!(cache.health(), (false, Some(_)));
            // The cause of an earlier failure may have been fixed since.
            if let SecretSource::SecretKeyRef(_) = source {
                lock(&self.active).retain(|id, active| *id != identity(source) || !has_failed(&active.cache));
            } else if let Some(cache) = Some(self.need(source)).filter(|cache| has_failed(cache)) {
                cache.retry().await;
            }
            let fetched = self.current(source).await;
            fetched.map_err(|cause| policy.error(credential.position, cause))?;
        }
        Ok(())
    }

    async fn current(&self, source: &SecretSource) -> Result<SecretText, String> {
        self.need(source).current().await
    }

    /// Starts keeping the secret current, unless that is being done.
    fn need(&self, source: &SecretSource) -> Arc<Cache> {
        let (mut all, now) = (lock(&self.active), agent_sys::time_since_boot());
        let active = all.entry(identity(source)).or_insert_with(|| {
            let cache = Arc::new(Cache::new(source.to_string()));
            let mentions = Arc::new(Mutex::new(Vec::from_iter(command_of(source).cloned())));
            let task = self.runtime.spawn(self.keep_current(
                source.clone(),
                Arc::clone(&mentions),
                Arc::clone(&cache),
            ));
            Active { cache, mentions, task: task.abort_handle(), needed_at: now }
        });
        active.needed_at = now;
        Arc::clone(&active.cache)
    }

    fn keep_current(
        &self,
        source: SecretSource,
        mentions: Mentions,
        cache: Arc<Cache>,
    ) -> impl Future<Output = ()> + use<> {
        let (runner, cluster) = (Arc::clone(&self.runner), self.cluster.clone());
        async move {
            match (source, cluster) {
                (SecretSource::Command(_), _) => runner.keep_current(mentions, &cache).await,
                (SecretSource::SecretKeyRef(reference), Some(client)) => {
                    kubernetes::keep_current(&client, &reference, &cache).await
                }
                (SecretSource::SecretKeyRef(_), None) => cache.withdraw(Self::NO_CLUSTER.to_owned()),
                (SecretSource::File(_), _) => {}
            }
        }
    }

    /// Starts and stops tasks to suit the state. A command runs while its policy is in force. A Secret is watched while a
    /// pod on this node runs under its policy, and after any request that used it. `now` is the time since boot.
    pub fn follow(&self, state: &State, now: Duration) {
        let running = std::cell::LazyCell::new(|| {
            let pods = state.workloads.pods.values().filter(|pod| !pod.running.is_empty());
            HashSet::<_>::from_iter(pods.filter_map(|pod| Some(state.placement(pod)?.policy.key())))
        });
        let is_needed = |compiled: &Compiled, source: &SecretSource| match source {
            SecretSource::File(_) => false,
            SecretSource::Command(_) => true,
            SecretSource::SecretKeyRef(_) => running.contains(&compiled.key()),
        };
        let needed = state.in_force().flat_map(|compiled| {
            let sources = compiled.policy.credentials.iter().map(|credential| &credential.value.source);
            sources.filter(|source| is_needed(compiled, source))
        });
        self.keep_only(needed, now);
    }

    /// Keeps these secrets current, and forgets the others once they have lingered.
    fn keep_only<'a>(&self, sources: impl IntoIterator<Item = &'a SecretSource>, now: Duration) {
        let mut needed = HashMap::<_, Vec<_>>::new();
        for source in sources {
            self.need(source);
            needed.entry(identity(source)).or_default().extend(command_of(source).cloned());
        }
        lock(&self.active).retain(|id, active| match needed.remove(id) {
            Some(mut mentions) => {
                mentions.dedup();
                *lock(&active.mentions) = mentions;
                true
            }
            None => now < active.needed_at + LINGER,
        });
    }

    /// Makes each command run again now.
    pub fn refresh(&self) {
        lock(&self.active).values().for_each(|active| active.cache.request_refresh());
    }

    /// The state of the secrets, by the name of their policy. This blocks.
    pub fn statuses(&self, state: &State) -> BTreeMap<String, Vec<CredentialStatus>> {
        let mut statuses = BTreeMap::new();
        for Compiled { policy, .. } in state.in_force().map(Arc::as_ref) {
            statuses.entry(policy.name.clone()).or_insert_with(|| self.status(policy));
        }
        statuses
    }

    fn status(&self, policy: &Policy) -> Vec<CredentialStatus> {
        let statuses = policy.credentials.iter().map(|credential| {
            let source = &credential.value.source;
            let (is_available, fault) = match source {
                SecretSource::File(file) => match SecretText::read(file.to_string().as_ref()) {
                    Ok(_) => (true, None),
                    Err(error) => (false, Some(error.to_string())),
                },
                _ => {
                    lock(&self.active).get(&identity(source)).map(|it| it.cache.health()).unwrap_or_default()
                }
            };
            let (host, source) = (credential.value.host.to_string(), source.to_string());
            CredentialStatus { host, source, available: is_available, fault }
        });
        statuses.collect()
    }
}

/// Sources with the same identity share one value. A new `refresh` or policy file must neither discard the last good
/// value nor start a second run.
fn identity(source: &SecretSource) -> String {
    match source {
        SecretSource::Command(SecretCommand {
            arguments,
            env_file,
            provenance: Provenance::RootOnly(_),
            refresh: _,
        }) => json_line(&(arguments, env_file)),
        // A policy that may not run a command must not get its output either.
        _ => json_line(source),
    }
}

fn command_of(source: &SecretSource) -> Option<&SecretCommand> {
    match source {
        SecretSource::Command(command) => Some(command),
        SecretSource::File(_) | SecretSource::SecretKeyRef(_) => None,
    }
}

/// A run's policy comes over the control socket, so what it says of its own file is verified.
fn check_run(policy: Policy, others: &[Arc<Compiled>]) -> Result<(), agent_policy::Error> {
    policy.confirm_provenance()?;
    let own = Compiled::new(policy)?;
    let all = Vec::from_iter(others.iter().map(Arc::as_ref).chain([&own]));
    check_commands_out_of_reach(&[&own], &all)?;
    check_commands_out_of_reach(&all, &[&own])
}

struct Supplier {
    id: String,
    source: SecretSource,
    secrets: Arc<Secrets>,
}

impl SecretSupplier for Supplier {
    fn id(&self) -> &str {
        &self.id
    }

    fn current(&self) -> SuppliedSecret<'_> {
        Box::pin(self.secrets.current(&self.source))
    }
}
