//! What the servers can ask of the rest of the daemon.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
    time::Duration,
};

use agent_api::{Injection, NAME_LABEL, Printable, SandboxId, SandboxRef, Status};
use agent_dataplane::Cgroup;
use agent_policy::{Policy, SourceFile};
use agent_sys::lock;
use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::{sync::Notify, task::spawn_blocking};

use crate::{
    control::{Admission, EnvRequest, GrantOrder, Page, ResponseOutcome, ResponseRequest},
    events::Events,
    grants::{Change, Grants, Operator},
    proxy::{ProxyService, Variables},
    reconciler::Reconciler,
    sources::{
        docker::Starts,
        kubernetes::Cluster,
        oci_hook::{self, Start},
        policies::Policies,
        policy_files::OwnSecrets,
    },
    state_dir::StateDir,
    status::{self, ComponentStatus, findings::Findings},
    workloads::Records,
};

pub struct Services {
    pub reconciler: Arc<Reconciler>,
    pub events: Events,
    pub grants: Arc<Grants>,
    pub policies: Policies,
    pub starts: Starts,
    pub proxy: Arc<ProxyService>,
    pub findings: Findings,
    pub cluster: Option<Cluster>,
    pub state_dir: StateDir,
    pub secrets: OwnSecrets,
    pub token_life: Duration,
    pub page_token: String,
    /// Where HTTP is served, or why it is not.
    pub http: Mutex<Result<SocketAddr, String>>,
    pub stop: Notify,
}

impl Services {
    /// Runs work that reads the kernel or the disk on the blocking pool, so that it delays no other request.
    pub async fn blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = Arc::clone(self);
        spawn_blocking(move || work(&this)).await?
    }

    /// Builds the status. It blocks, so call it through `blocking`.
    pub fn read_status(&self) -> Result<Status> {
        let credentials = self.proxy.secrets().statuses(&self.reconciler.state());
        let faults = [
            ("credentials", credentials.values().flatten().find_map(|credential| credential.fault.clone())),
            ("http", lock(&self.http).clone().err()),
            ("proxy", self.proxy.fault()),
            ("state_dir", self.state_dir.fault()),
        ];
        let counters = self.events.reporter.counters().clone();
        let components = ComponentStatus {
            counters,
            credentials,
            requests: self.grants.pending(),
            proxy_faults: self.proxy.sandbox_faults(),
            sinks: self.events.status()?,
            policy_rejected: self.policies.rejection(),
            kubernetes: self.cluster.as_ref().map(Cluster::status),
            faults: faults.into_iter().map(|(part, fault)| (part.to_owned(), fault)).collect(),
        };
        status::build(&self.reconciler, &self.findings, components)
    }

    pub async fn status(self: &Arc<Self>) -> Result<Status> {
        self.blocking(Self::read_status).await
    }

    /// Returns once the container may start.
    pub async fn admit(self: &Arc<Self>, admission: Admission) -> Result<Option<Injection>> {
        let Admission { id, pid, description, cgroup, wants_injection } = admission;
        let is_described = description.is_some();
        self.starts.announce(id.clone(), description).await?;
        let policy =
            oci_hook::admit(Arc::clone(&self.reconciler), Start { id, pid, cgroup, is_described }).await?;
        let Some(policy) = policy.filter(|_| wants_injection) else { return Ok(None) };
        self.blocking(move |it| Ok(it.proxy.injection(&policy.policy)?)).await
    }

    pub async fn inspect(
        self: &Arc<Self>,
        sandbox: Option<String>,
        max_age: Option<Duration>,
    ) -> Result<Vec<agent_api::Inspection>> {
        self.findings.inspect(self.status().await?.sandboxes, sandbox, max_age).await
    }

    /// The web UI's address and token. Fails while another process has the port, because a link would send that
    /// process the token.
    pub fn page(&self) -> Result<Page> {
        let address =
            lock(&self.http).clone().map_err(|cause| anyhow!("the web UI is not served: {cause}"))?;
        Ok(Page { address, token: self.page_token.clone() })
    }

    pub async fn policy_of(self: &Arc<Self>, id: SandboxId) -> Result<Box<Policy>> {
        let sandboxes = self.blocking(|this| Ok(this.reconciler.snapshot()?.sandboxes)).await?;
        let found = sandboxes.iter().find(|sandbox| Some(sandbox.cgroup.id) == id.cgroup());
        Ok(Box::new(found.context("it is no longer a sandbox")?.policy.policy.clone()))
    }

    pub async fn processes_of(self: &Arc<Self>, id: SandboxId) -> Result<Vec<u32>> {
        let list = move |this: &Self| {
            let sandboxes = this.reconciler.snapshot()?.sandboxes;
            let found = sandboxes.iter().find(|sandbox| Some(sandbox.cgroup.id) == id.cgroup());
            Ok(this
                .reconciler
                .dataplane
                .workload_processes(&found.context("it is no longer a sandbox")?.cgroup)?)
        };
        self.blocking(list).await
    }

    /// The one live sandbox that `wanted` identifies.
    async fn find_sandbox(self: &Arc<Self>, wanted: String) -> Result<SandboxRef> {
        let find = move |this: &Self| {
            let snapshot = this.reconciler.snapshot()?;
            let all = snapshot.sandboxes.iter().map(|it| snapshot.state.reference(&it.cgroup, &it.policy));
            let mut found = Vec::from_iter(all.filter(|sandbox| sandbox.is_identified_by(&wanted)));
            let names = Vec::from_iter(found.iter().map(|sandbox| Printable(&sandbox.name).to_string()));
            ensure!(
                names.len() < 2,
                "{} sandboxes are called {wanted:?}; give the full name of one: {}",
                names.len(),
                names.join(", ")
            );
            found
                .pop()
                .with_context(|| format!("no sandbox is called {wanted:?}; `paddock status` lists them"))
        };
        self.blocking(find).await
    }

    /// Returns what the order changed, and why that is not stored yet, if it is not.
    pub async fn carry_out(
        self: &Arc<Self>,
        order: GrantOrder,
        operator: Operator,
    ) -> Result<(Vec<Change>, Option<String>)> {
        let changes = match order {
            GrantOrder::Grant { sandbox, scopes, duration } => {
                self.grants.grant(self.find_sandbox(sandbox).await?, scopes, duration, operator).await?
            }
            GrantOrder::Revoke(wanted) => self.grants.revoke(wanted, operator).await?,
            GrantOrder::Approve { id, duration } => self.grants.approve(&id, duration, operator).await?,
            GrantOrder::Reject(id) => self.grants.reject(&id, operator).await?,
        };
        self.state_dir.flush().await;
        Ok((changes, self.events.sync().await?.fault.or_else(|| self.state_dir.fault())))
    }

    pub async fn respond(
        self: &Arc<Self>,
        ResponseRequest { response, sandbox, by, note }: ResponseRequest,
    ) -> Result<ResponseOutcome> {
        let sandbox = self.find_sandbox(sandbox).await?;
        let has_changed = self.events.respond(sandbox.clone(), response, by, note).await?;
        Ok(ResponseOutcome { sandbox, has_changed, fault: self.events.sync().await?.fault })
    }

    pub async fn start_run(self: &Arc<Self>, policy: Policy) -> Result<(Cgroup, Variables)> {
        let hidden =
            self.secrets.with(self.reconciler.state().policies.all.iter().map(|compiled| &compiled.policy));
        let policy =
            Policy { selectors: Vec::new(), containers: Vec::new(), pods: Vec::new(), hidden, ..policy };
        let (path, mut variables) =
            (Records::new_run_cgroup(self.reconciler.dataplane.cgroups()), Variables::new());
        self.proxy.secrets().prepare_run(&policy).await?;
        if policy.needs_proxy() {
            let (policy, path) = (policy.clone(), path.clone());
            variables =
                self.blocking(move |this| Ok(this.proxy.running()?.variables_of_run(&policy, &path))).await?;
        }
        let id = self.reconciler.start_run(path.clone(), policy).await?;
        self.state_dir.flush().await;
        Ok((Cgroup { id, path }, variables))
    }

    pub fn files_of_runs(&self) -> Vec<(String, SourceFile)> {
        let runs = self.reconciler.state().workloads.runs;
        let named = runs.iter().filter_map(|(cgroup, run)| {
            let Policy { labels, file_of_run, .. } = &run.policy.policy;
            Some((labels.get(NAME_LABEL).unwrap_or(cgroup).clone(), file_of_run.clone()?))
        });
        named.collect()
    }

    /// Sets whether a run has lost its launcher. Returns false if there is no such run.
    pub fn set_abandoned(&self, cgroup: &str, is_abandoned: bool) -> bool {
        self.reconciler
            .annotate(|workloads| workloads.runs.get_mut(cgroup).map(|run| run.is_abandoned = is_abandoned))
            .is_some()
    }

    /// Ends a run, and returns the number of its violations.
    pub async fn finish_run(&self, cgroup: &Cgroup) -> Result<u64> {
        let violations = self.events.finish_sandbox(cgroup.id).await?;
        self.reconciler.end_run(cgroup.path.clone()).await?;
        Ok(violations)
    }

    /// The proxy's environment variables for a sandbox that someone else starts. It blocks.
    pub fn variables_of(&self, request: &EnvRequest) -> Result<Variables> {
        let policies = self.reconciler.state().policies;
        let is_meant = |policy: &&Policy| {
            policy.needs_proxy() && request.policy.as_ref().is_none_or(|name| *name == policy.name)
        };
        let policy = match (
            &Vec::from_iter(policies.all.iter().map(|it| &it.policy).filter(is_meant))[..],
            &request.policy,
        ) {
            (&[policy], _) => policy,
            ([], Some(name)) => bail!("no policy called {} needs the proxy", Printable(name)),
            ([], None) => bail!("no policy needs the proxy"),
            (several, _) => {
                let names = Vec::from_iter(several.iter().map(|policy| policy.name.as_str()));
                bail!(
                    "use --policy to say which of these policies the sandbox will get: {}",
                    names.join(", ")
                )
            }
        };
        let life = request.life.unwrap_or(self.token_life);
        ensure!(
            life <= self.token_life,
            "the daemon's --token-life allows at most {} seconds",
            self.token_life.as_secs()
        );
        let proxy = self.proxy.running()?;
        Ok(proxy.variables(
            policy,
            &request.sandbox,
            proxy.address_for(request.via).map_err(|cause| anyhow!(cause))?,
            life,
        ))
    }
}
