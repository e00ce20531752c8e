//! Drives the reconciler with random changes and injected failures, and holds it to a model that shares no code with `plan`.

use std::{
    collections::{BTreeSet, VecDeque},
    sync::{LazyLock, Mutex},
};

use agent_dataplane::{Key, fake::Contents, lineage, parent};
use agent_policy::Policy;
use agent_sys::lock;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

use super::*;

/// A policy's name, and what it matches: a cgroup, or a container's role. The first of a set is the strongest.
type Spec = (&'static str, &'static str);

const SETS: [&[Spec]; 6] = [
    &[],
    &[("all", "/jobs/*")],
    &[("all", "/jobs/*"), ("agents", "agent")],
    &[("agents", "agent"), ("one", "/jobs/1"), ("all", "/jobs/*")],
    &[("one", "/jobs/1"), ("others", "other"), ("newer", "agent")],
    &[("outer", "/docker"), ("agents", "agent")],
];
const CONTAINERS: usize = 6;
const RUN: &str = "/paddock/run-1";
/// The calls during which the worker holds no lock, so that a source can act in the middle of them.
const UNLOCKED: [&str; 6] =
    ["load_policy", "enrolments", "walk", "wait_for_creations", "retain_policies", "loaded_policies"];

static COMPILED: LazyLock<Vec<Vec<Arc<Compiled>>>> = LazyLock::new(|| {
    let text = |(rank, &(name, target)): (usize, &Spec)| {
        let matches = if target.starts_with('/') {
            format!("cgroup: {target}")
        } else {
            format!("container: {{ labels: {{ role: {target} }} }}")
        };
        format!("{{ version: 1, name: {name}, priority: -{rank}, match: [{{ {matches} }}] }}")
    };
    SETS.iter().map(|set| set.iter().enumerate().flat_map(|spec| compile(&[&text(spec)])).collect()).collect()
});

fn role(number: usize) -> &'static str {
    ["agent", "other"][number % 2]
}

fn cgroup_of(number: usize) -> String {
    format!("{}/{}", ["/docker", "/jobs", "/jobs/1"][number % 3], id(number))
}

/// The policy that a cgroup should be under.
fn expected(set: usize, known: &BTreeSet<usize>, path: &str) -> Option<&'static str> {
    let matches = |level: &str, target: &str| {
        target == level
            || target.strip_suffix("/*") == Some(parent(level))
            || known.iter().any(|&number| cgroup_of(number) == level && role(number) == target)
    };
    let found = lineage(path).find_map(|level| SETS[set].iter().find(|(_, target)| matches(level, target)));
    found.map(|spec| spec.0).or((path == RUN).then_some("run"))
}

/// What others do, at any moment.
#[derive(Clone, Debug)]
enum Outside {
    Describe(usize),
    Start(usize),
    /// As a runtime with the hook does.
    StartIfAdmitted(usize),
    /// As one with the wrapper does, which asks before the cgroup exists too.
    CreateIfAdmitted(usize),
    Stop(usize),
    StartJob(usize),
    StopJob(usize),
    Impersonate(usize),
}

#[derive(Clone, Debug)]
enum Step {
    Now(Outside),
    /// It happens in the middle of a later step, at that call.
    Meanwhile(usize, Outside),
    /// Of the next calls, those fail that are true.
    Fail(Vec<bool>),
    Capacity(Option<usize>),
    /// Someone removes the entry at that place.
    Tamper(usize),
    Reload(usize),
    Restart,
    StartRun,
    EndRun,
    Wait(u64),
}

fn outside() -> impl Strategy<Value = Outside> {
    use Outside::*;
    let kinds = [
        Describe as fn(_) -> _,
        Describe,
        Start,
        StartIfAdmitted,
        CreateIfAdmitted,
        Stop,
        StartJob,
        StopJob,
        Impersonate,
    ];
    (0..kinds.len(), 0..CONTAINERS).prop_map(move |(kind, number)| kinds[kind](number))
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => outside().prop_map(Step::Now),
        5 => (0..12_usize, outside()).prop_map(|(call, act)| Step::Meanwhile(call, act)),
        3 => vec(prop::bool::weighted(0.08), 1..80).prop_map(Step::Fail),
        1 => prop::option::of(0..5_usize).prop_map(Step::Capacity),
        1 => (0..20_usize).prop_map(Step::Tamper),
        5 => (0..SETS.len()).prop_map(Step::Reload),
        1 => prop_oneof![Just(Step::Restart), Just(Step::StartRun), Just(Step::EndRun)],
        3 => prop_oneof![Just(0), Just(10), Just(61)].prop_map(Step::Wait),
    ]
}

#[derive(Default)]
struct World {
    reconciler: Option<Arc<Reconciler>>,
    known: BTreeSet<usize>,
    /// The set in force, and the one that a reload is putting in its place.
    sets: [usize; 2],
    failures: VecDeque<bool>,
    meanwhile: VecDeque<(usize, Outside)>,
    is_acting: bool,
    is_checking: bool,
    /// The cgroups that have been confined and have been wanted so ever since, by their ids.
    protected: BTreeSet<u64>,
}

impl World {
    /// Enforcement never lapses, and no cgroup ever has a policy that is not loaded.
    fn check_continuity(&mut self, contents: &Contents) {
        for (path, cgroup) in &contents.cgroups {
            let policy = contents.policy_at(path);
            assert_ne!(policy, Some("(missing)"), "{path}");
            if !self.sets.iter().all(|&set| expected(set, &self.known, path).is_some()) {
                self.protected.remove(&cgroup.id);
            } else if policy.is_some() {
                self.protected.insert(cgroup.id);
            } else {
                assert!(!self.protected.contains(&cgroup.id), "{path} was released");
            }
        }
    }
}

fn act(world: &Mutex<World>, fake: &Fake, act: &Outside) {
    let reconciler = lock(world).reconciler.clone().unwrap();
    let tell = |number| {
        lock(world).known.insert(number);
        describe(&reconciler, container(number, role(number)));
    };
    let was_acting = std::mem::replace(&mut lock(world).is_acting, true);
    match *act {
        Outside::Describe(number) => tell(number),
        Outside::Start(number) => _ = fake.contents().spawn(&cgroup_of(number), "/bin/sh"),
        Outside::StartIfAdmitted(number) => {
            let cgroup = fake.contents().mkdir(&cgroup_of(number), 0).path;
            tell(number);
            if reconciler.admit(Some(&id(number)), Some(&cgroup)).is_ok() {
                let (world, contents) = (lock(world), fake.contents());
                let is_wanted = world.sets.iter().all(|&set| expected(set, &world.known, &cgroup).is_some());
                assert!(
                    !is_wanted || contents.policy_at(&cgroup).is_some(),
                    "{cgroup} was admitted unconfined"
                );
            }
        }
        Outside::CreateIfAdmitted(number) => {
            fake.contents().rmdir(&cgroup_of(number));
            tell(number);
            if reconciler.admit(Some(&id(number)), None).is_ok() {
                let (world, mut contents) = (lock(world), fake.contents());
                let (missed, cgroup) =
                    (contents.missed_enrolments, contents.mkdir(&cgroup_of(number), 0).path);
                let by_label = |&set: &usize| SETS[set].iter().any(|spec| spec.1 == role(number));
                let is_confined =
                    contents.policy_at(&cgroup).is_some() || contents.missed_enrolments > missed;
                assert!(
                    is_confined || !world.sets.iter().all(by_label),
                    "{cgroup} was created unconfined and unnoticed"
                );
            }
        }
        Outside::Stop(number) => fake.contents().rmdir(&cgroup_of(number)),
        Outside::StartJob(number) => _ = fake.contents().spawn(&format!("/jobs/{number}"), "/bin/sh"),
        Outside::StopJob(0) => fake.contents().rmdir("/jobs"),
        Outside::StopJob(number) => fake.contents().rmdir(&format!("/jobs/{number}")),
        Outside::Impersonate(number) => _ = fake.contents().mkdir(&format!("/user/{}", id(number)), 1000),
    }
    lock(world).is_acting = was_acting;
}

fn intercept(shared: &Mutex<World>, fake: &Fake, method: &str) -> bool {
    let mut world = lock(shared);
    if world.is_checking {
        return false;
    }
    world.check_continuity(&fake.contents());
    let (fails, may_act) =
        (world.failures.pop_front().unwrap_or(false), !world.is_acting && UNLOCKED.contains(&method));
    match world.meanwhile.front_mut().filter(|_| may_act) {
        Some((0, _)) => {
            let (_, due) = world.meanwhile.pop_front().unwrap();
            drop(world);
            act(shared, fake, &due);
        }
        Some((calls, _)) => *calls -= 1,
        None => {}
    }
    fails
}

struct Trial {
    rig: Rig,
    world: Arc<Mutex<World>>,
    /// No resync has yet been due since an entry was removed behind the agent's back.
    is_tampered: bool,
}

impl Trial {
    fn undisturbed<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        lock(&self.world).is_checking = true;
        (work(self), lock(&self.world).is_checking = false).0
    }

    fn reload(&mut self, set: usize) -> bool {
        let before = lock(&self.world).sets[0];
        lock(&self.world).sets[1] = set;
        let is_reloaded =
            self.rig.worker.set_policies(PolicySet::new(COMPILED[set].clone()).unwrap()).is_ok();
        lock(&self.world).sets = [if is_reloaded { set } else { before }; 2];
        is_reloaded
    }

    fn take(&mut self, step: Step) {
        match step {
            Step::Now(now) => act(&self.world, &self.rig.fake, &now),
            Step::Meanwhile(call, act) => lock(&self.world).meanwhile.push_back((call, act)),
            Step::Fail(failures) => lock(&self.world).failures = failures.into(),
            Step::Capacity(capacity) => self.rig.fake.contents().capacity = capacity,
            Step::Tamper(place) => {
                let enrolments = &mut self.rig.fake.contents().enrolments;
                enrolments.keys().nth(place).cloned().map(|key| enrolments.remove(&key));
                (lock(&self.world).protected, self.is_tampered) = (BTreeSet::new(), true);
            }
            Step::Reload(set) => _ = self.reload(set),
            Step::Restart => self.undisturbed(|trial| {
                trial.rig.fake.contents().capacity = None;
                trial.rig = Rig::on(Arc::clone(&trial.rig.fake), trial.rig.reconciler.state().workloads);
                lock(&trial.world).reconciler = Some(Arc::clone(&trial.rig.reconciler));
                let set = lock(&trial.world).sets[0];
                assert!(trial.reload(set));
            }),
            Step::StartRun if self.rig.reconciler.state().workloads.runs.is_empty() => {
                if self.rig.worker.start_run(RUN, Policy::named("run", "test")).is_ok() {
                    assert_eq!(self.rig.policy_at(RUN), "run");
                }
            }
            Step::StartRun => {}
            Step::EndRun => _ = self.rig.worker.end_run(RUN),
            Step::Wait(seconds) => self.rig.wait(seconds),
        }
    }

    /// The snapshot claims what the kernel has, no more and no less.
    fn check_snapshot(&self) {
        let (snapshot, contents) = (self.rig.reconciler.snapshot().unwrap(), self.rig.fake.contents());
        let claimed =
            BTreeSet::from_iter(snapshot.sandboxes.iter().map(|it| (it.cgroup.id, it.policy.key())));
        let held = contents.cgroups.keys().filter_map(|path| contents.membership(path));
        assert_eq!(claimed, held.map(|it| (it.sandbox, it.policy)).collect());
    }

    fn check_kernel_is_as_wanted(&self) {
        let (world, contents) = (lock(&self.world), self.rig.fake.contents());
        for path in contents.cgroups.keys() {
            assert_eq!(contents.policy_at(path), expected(world.sets[0], &world.known, path), "{path}");
        }
    }

    /// A daemon that has nothing left to do and says that it is ready has confined everything.
    fn check_readiness(&self) {
        let is_ready = self.rig.reconciler.readiness().is_ok();
        let is_idle = Some(self.rig.reconciler.pending.lock())
            .is_some_and(|it| !it.needs_resync && it.unsearched.is_empty());
        if is_ready && is_idle && !self.is_tampered {
            self.check_kernel_is_as_wanted();
        }
    }

    /// Once nothing fails any more, it ends up with what is wanted, and with nothing else.
    fn check_recovery(&mut self) {
        self.rig.fake.contents().capacity = None;
        (0..2).for_each(|_| self.rig.wait(61));
        assert_eq!((self.rig.reconciler.readiness(), self.rig.not_covered()), (Ok(()), Vec::new()));
        self.check_kernel_is_as_wanted();
        let (state, contents) = (self.rig.reconciler.state(), self.rig.fake.contents());
        assert_eq!(
            BTreeSet::from_iter(contents.policies.keys().copied()),
            state.in_force().map(|it| it.key()).collect()
        );
        let exists = |id: &u64| contents.cgroups.values().any(|cgroup| cgroup.id == *id);
        assert!(
            contents
                .enrolments
                .iter()
                .all(|(key, it)| it.own | it.children != 0 && !matches!(key, Key::Cgroup(id) if !exists(id)))
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(17), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn the_snapshot_never_claims_more_than_the_dataplane_has(steps in vec(step(), 1..40)) {
        let rig = Rig::new(&[]);
        let world = Arc::new(Mutex::new(World { reconciler: Some(Arc::clone(&rig.reconciler)), ..World::default() }));
        let (shared, fake) = (Arc::downgrade(&world), Arc::downgrade(&rig.fake));
        rig.fake.intercept(move |method| intercept(&shared.upgrade().unwrap(), &fake.upgrade().unwrap(), method));
        let mut trial = Trial { rig, world, is_tampered: false };
        for step in steps {
            trial.take(step);
            trial.undisturbed(|trial| {
                lock(&trial.world).check_continuity(&trial.rig.fake.contents());
                trial.check_snapshot();
                trial.check_readiness();
            });
        }
        trial.undisturbed(Trial::check_recovery);
    }
}
