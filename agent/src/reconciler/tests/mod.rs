//! Tests of the reconciler on the fake dataplane. A test's own thread acts as the worker's, unless it spawns one.

mod admission;
mod concurrency;
mod faults;
mod grants;
mod model;
mod monitors;
mod reloads;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use agent_api::{ContainerRef, PodRef};
use agent_dataplane::{Dataplane, fake::Fake};
use agent_kubernetes::PodUpdate;
use agent_policy::Compiled;

use super::{Config, Identity, PolicySet, Reconciler, Result, Worker};
use crate::workloads::{Container, DOCKER, Workloads};

const PERIOD: Duration = Duration::from_secs(60);
pub const JOBS: &str = "{ version: 1, name: jobs, match: [{ cgroup: /jobs/* }] }";
pub const AGENTS: &str = "{ version: 1, name: agents, match: [{ container: { labels: { role: agent } } }] }";
pub const PODS: &str = "{ version: 1, name: pods, match: [{ pod: { labels: { role: agent } } }] }";
pub const UID: &str = "0b9c1f52-7d1e-4c3a-9e55-2f6a8d4b7c10";

pub fn compile(documents: &[&str]) -> Vec<Arc<Compiled>> {
    let policies = documents.iter().flat_map(|text| agent_policy::parse(text, "test").unwrap());
    policies.map(|policy| Arc::new(Compiled::new(policy).unwrap())).collect()
}

pub fn id(number: usize) -> String {
    format!("{number:064x}")
}

pub fn container(number: usize, role: &str) -> Container {
    let (name, labels) = (format!("job-{number}"), [("role".to_owned(), role.to_owned())].into());
    Container::new(ContainerRef {
        id: id(number),
        engine: DOCKER.to_owned(),
        name,
        image: "runner".to_owned(),
        labels,
    })
}

pub fn pod(role: &str) -> PodUpdate {
    let (uid, labels) = (UID.to_owned(), [("role".to_owned(), role.to_owned())].into());
    let pod =
        PodRef { uid, namespace: "work".to_owned(), name: "p".to_owned(), owner: String::new(), labels };
    PodUpdate { pod, ..PodUpdate::default() }
}

pub fn describe(reconciler: &Reconciler, container: Container) {
    reconciler.update(&container.now.id.clone(), |workloads| workloads.put_container(container));
}

pub struct Fixture {
    pub fake: Arc<Fake>,
    pub reconciler: Arc<Reconciler>,
    pub worker: Worker,
    now: Instant,
}

impl Fixture {
    /// A reconciler on this dataplane, with no policies yet.
    pub fn on(fake: Arc<Fake>, mut workloads: Workloads) -> Self {
        workloads.inherit(fake.inheritance().unwrap());
        let (identity, (runtimes, engine_sockets)) = (Identity::default(), Default::default());
        let config = Config {
            identity,
            self_test: fake.self_test(),
            period: Some(PERIOD),
            runtimes,
            engine_sockets,
            records: None,
        };
        let (reconciler, worker) = Reconciler::new(Arc::clone(&fake) as _, workloads, config);
        Self { fake, reconciler, worker, now: Instant::now() }
    }

    pub fn new(documents: &[&str]) -> Self {
        let mut fixture = Self::on(Arc::default(), Workloads::default());
        fixture.reload(documents).unwrap();
        fixture
    }

    pub fn reload(&mut self, documents: &[&str]) -> Result<()> {
        self.worker.set_policies(PolicySet::new(compile(documents)).unwrap())
    }

    /// Advances the clock, and runs the work that is then due.
    pub fn wait(&mut self, seconds: u64) {
        self.now = self.now.max(Instant::now()) + Duration::from_secs(seconds);
        self.worker.tick(self.now);
        self.worker.run_queued_jobs();
    }

    pub fn start(&self, cgroup: &str) -> u32 {
        self.fake.contents().spawn(cgroup, "/bin/sh")
    }

    /// The name of the policy that the kernel would apply to the cgroup, or `-` for none.
    pub fn policy_at(&self, cgroup: &str) -> String {
        self.fake.contents().policy_at(cgroup).unwrap_or("-").to_owned()
    }

    /// Each sandbox of the snapshot, with its policy.
    pub fn reported(&self) -> Vec<String> {
        let sandboxes = self.reconciler.snapshot().unwrap().sandboxes;
        sandboxes.iter().map(|it| format!("{} {}", it.cgroup.path, it.policy.policy.name)).collect()
    }

    pub fn not_covered(&self) -> Vec<String> {
        let found = self.reconciler.not_covered(&self.reconciler.snapshot().unwrap()).unwrap();
        found.into_iter().map(|entry| entry.cause).collect()
    }

    pub fn fail(&self, methods: &'static [&str]) {
        self.fake.intercept(|method| methods.contains(&method));
    }
}

#[track_caller]
fn assert_fails<T>(outcome: Result<T, impl ToString>, words: &str) {
    let error = outcome.err().map(|error| error.to_string());
    assert!(error.as_ref().is_some_and(|error| error.contains(words)), "{error:?}");
}
