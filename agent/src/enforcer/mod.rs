//! Keeps the kernel in step with the policies. It is the only writer of the policy maps.

mod containers;
mod coverage;
mod gaps;
mod gvisor;
mod ledgers;
mod names;
mod placement;
mod pods;
mod probe;
mod proof;
mod proxy;
mod queries;
mod registry;
mod repair;
mod restraints;
mod rules;
mod runtimes;
mod sets;
mod status;
mod succession;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    sync::{Arc, atomic::AtomicU64},
    time::Instant,
};

use agent_common::{hook::Hook, limits, record::Untold, sandbox::Enrolment, violation::ProxyTally};

use self::{gaps::Gaps, gvisor::Guards, pods::Pods, registry::Registry, rules::Rules, sets::Proven};
pub use self::{
    pods::Notice,
    probe::attempt_everything,
    proof::Proof,
    sets::{remove_abandoned, remove_solo, unload},
};
use agent_api::Response;
use agent_policy::{self, Compiled, OWN_CGROUP, Selection};
use agent_sys::{self, FileError};

use crate::{
    discovery::{self, Cgroup, Cgroups, Container},
    kernel::{self, Leftovers, Missing, ProgramSet},
};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Missing(#[from] Missing),
    #[error(transparent)]
    Kernel(#[from] kernel::Error),
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    Policy(#[from] agent_policy::Error),
    #[error("cannot prove the controls: {0}")]
    Probe(String),
    #[error("{}", .0.complaint())]
    Unproven(Proof),
    #[error("a node takes at most {} policies, those of `run` included", limits::POLICIES)]
    TooManyPolicies,
    #[error("{} is frozen or isolated, and would be no sandbox under these policies. Remedy: release it, and reload", agent_api::Printable(.0))]
    Restrained(String),
    #[error("cannot {} {}: {cause}", .response.name(), agent_api::Printable(.sandbox))]
    Response { response: Response, sandbox: String, cause: String },
}

/// Whose programs they are.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// They outlast it, and the next daemon takes them over.
    Daemon,
    /// A set of its own, for a command that runs without a daemon.
    ThisProcess,
}

pub struct Enforcer {
    set: ProgramSet,
    rules: Rules,
    cgroups: Cgroups,
    proof: Proof,
    policies: Vec<Arc<Compiled>>,
    selection: Selection,
    /// The sandboxes of `run`, by cgroup path.
    runs: BTreeMap<String, Arc<Compiled>>,
    /// The latest policy of each name that `run` has used, so that its totals outlast it.
    past_runs: BTreeMap<String, Arc<Compiled>>,
    /// All that an engine has told of, by id.
    containers: BTreeMap<String, Container>,
    pub pods: Pods,
    registry: Registry,
    registered_at: BTreeMap<String, Instant>,
    own_cgroup: String,
    guards: Guards,
    gaps: Gaps,
    node_addresses: Vec<IpAddr>,
    proxy_addresses: Vec<SocketAddr>,
    /// The proxy's refusals, by sandbox.
    proxied: BTreeMap<u64, ProxyTally>,
    repairs: u64,
    /// The silent hooks that were last replaced, so that a hopeless case is not tried at each proof.
    replaced: Vec<Hook>,
    pub leftovers: Leftovers,
    /// Counts each violation as it leaves a ring, which would have kept it through a crash.
    pub taken: Option<&'static AtomicU64>,
    /// By sandbox, from earlier sets.
    untold: Vec<(u64, Untold)>,
    /// How many entries the kernel had made when all were last taken.
    untold_made: Option<u64>,
    /// How often each was made, by policy.
    responses: BTreeMap<String, BTreeMap<Response, u64>>,
}

impl Enforcer {
    /// Returns only once every control is proven. What was in force before still is.
    pub fn start(owner: Owner) -> Result<Self, Error> {
        let Proven { set, rules, cgroups, proof } = sets::establish(owner)?;
        let (policies, selection, runs, past_runs, containers, registry, registered_at, guards, gaps) =
            Default::default();
        Ok(Self {
            set,
            rules,
            cgroups,
            proof,
            policies,
            selection,
            runs,
            past_runs,
            containers,
            registry,
            registered_at,
            pods: Pods::default(),
            own_cgroup: discovery::cgroup_of("self")?,
            guards,
            gaps,
            node_addresses: Vec::new(),
            proxy_addresses: Vec::new(),
            proxied: BTreeMap::new(),
            repairs: 0,
            replaced: Vec::new(),
            leftovers: Leftovers::default(),
            taken: None,
            untold: Vec::new(),
            untold_made: None,
            responses: BTreeMap::new(),
        })
    }

    /// Checks policies against each other and against this host, without touching the kernel.
    pub fn select(policies: &[Arc<Compiled>]) -> Result<Selection, Error> {
        let selection = Selection::new(policies)?;
        Self::spare_the_host(&selection).map(|()| selection)
    }

    pub fn spare_the_host(selection: &Selection) -> Result<(), Error> {
        selection.spare(&discovery::cgroup_of(1)?, "PID 1")?;
        Ok(selection.spare(&discovery::cgroup_of("self")?, "Paddock itself")?)
    }

    /// The last daemon's, which stay confined. Call it before `take_over`.
    pub fn recall_runs(&mut self, runs: Vec<(String, Compiled)>) {
        self.runs = runs.into_iter().map(|(cgroup, policy)| (cgroup, Arc::new(policy))).collect();
    }

    /// Takes over from the last daemon. Whatever it left that has not been recalled goes.
    pub fn take_over(&mut self, policies: Vec<Arc<Compiled>>) -> Result<(), Error> {
        self.prepare_succession()?;
        self.enrol(policies)?;
        self.succeed()?;
        self.drop_stray_restraints()?;
        self.settle()
    }

    /// Each cgroup goes from its old policy to its new one in one step.
    pub fn apply(&mut self, policies: Vec<Arc<Compiled>>) -> Result<(), Error> {
        self.keep_restrained(&policies)?;
        self.enrol(policies)?;
        self.settle()
    }

    fn enrol(&mut self, policies: Vec<Arc<Compiled>>) -> Result<(), Error> {
        let selection = Self::select(&policies)?;
        let mut enrolments = selection.enrolments();
        enrolments.extend(self.runs.iter().map(|(cgroup, policy)| (cgroup.clone(), sole(policy))));
        self.refresh_node_addresses()?;
        let installed =
            policies.iter().chain(self.runs.values()).try_for_each(|policy| self.rules.install(policy));
        if let Err(error) = installed {
            // A full map would fail the next proof too.
            self.rules.remove_unenrolled(&self.policies)?;
            return Err(error.into());
        }
        let registry = self.registry_for(&selection);
        let names = registry
            .iter()
            .flat_map(|(id, &own)| self.cgroup_names(id).into_iter().map(move |name| (name, own)));
        let selectors = enrolments.clone().into_iter().chain(names).collect();
        self.rules.enrol_only(&selectors, || registry::existing(&self.cgroups, &enrolments, &registry))?;
        (self.policies, self.selection, self.registry) = (policies, selection, registry);
        self.note_placements();
        Ok(())
    }

    /// Takes in the sandboxes that were running, and drops what no policy needs any more.
    fn settle(&mut self) -> Result<(), Error> {
        self.adopt()?;
        self.rules.remove_unenrolled(&self.policies)?;
        let ledgers: Vec<_> =
            self.in_force().chain(self.past_runs.values()).map(|policy| policy.settings.ledger).collect();
        self.rules.maps.proxy_totals.retain(|ledger| ledgers.contains(ledger))?;
        self.rules.maps.past_totals.retain(|ledger| ledgers.contains(ledger))?;
        Ok(self.rules.maps.totals.retain(|ledger| ledgers.contains(ledger))?)
    }

    /// Makes a sandbox that is confined from its birth.
    pub fn start_run(&mut self, name: &str, policy: Compiled) -> Result<Cgroup, Error> {
        let mut keys: Vec<_> = self.in_force().map(|policy| policy.key()).chain([policy.key()]).collect();
        keys.sort_unstable();
        keys.dedup();
        if keys.len() > limits::POLICIES {
            return Err(Error::TooManyPolicies);
        }
        let (path, policy) = (format!("{OWN_CGROUP}/{name}"), Arc::new(policy));
        self.refresh_node_addresses()?;
        let cgroup = self.cgroups.make(&path)?;
        self.runs.insert(path.clone(), Arc::clone(&policy));
        if let Err(error) =
            self.rules.install(&policy).and_then(|()| self.rules.enrol(&path, sole(&policy), Some(cgroup.id)))
        {
            self.end_run(&path)?;
            return Err(error.into());
        }
        Ok(cgroup)
    }

    /// Fails, and leaves it confined, if a process is still in it.
    pub fn end_run(&mut self, cgroup: &str) -> Result<(), Error> {
        self.cgroups.remove(cgroup)?;
        self.rules.forget(cgroup)?;
        let Some(policy) = self.runs.remove(cgroup) else { return Ok(()) };
        if self.policy(policy.key()).is_none() {
            self.rules.uninstall(&policy)?;
        }
        self.past_runs.insert(policy.policy.name.clone(), policy);
        if self.past_runs.len() > limits::POLICIES
            && let Some((name, oldest)) = self.past_runs.pop_first()
            && !self.in_force().any(|policy| policy.policy.name == name)
        {
            self.rules.maps.totals.remove(oldest.settings.ledger)?;
            self.rules.maps.past_totals.remove(oldest.settings.ledger)?;
            self.rules.maps.proxy_totals.remove(oldest.settings.ledger)?;
        }
        Ok(())
    }

    pub fn refresh_node_addresses(&mut self) -> Result<(), Error> {
        use agent_sys::OnFile;
        self.node_addresses = discovery::node_addresses().on_file("list the addresses of", "this node")?;
        self.rules.set_node_addresses(&self.node_addresses)?;
        self.write_proxy_addresses()
    }

    /// If the probe cannot run, nothing counts as proven.
    pub fn prove_again(&mut self) -> &Proof {
        self.proof = proof::run(&self.set, &mut self.rules, &self.cgroups).unwrap_or_else(|error| {
            tracing::error!("{error}");
            Proof::of_nothing(&self.set)
        });
        if self.proof.is_complete() {
            self.replaced.clear();
        }
        &self.proof
    }
}

fn sole(policy: &Compiled) -> Enrolment {
    Enrolment { own: policy.key(), ..Enrolment::NONE }
}
