//! Grants, and the hooks that are attached on demand.

use agent_api::Scope;
use agent_dataplane::{Cgroup, Dataplane};
use agent_policy::PathList;
use agent_sys::nanos_since_boot;

use super::{Fixture, JOBS, assert_fails};
use crate::{reconciler::Result, workloads::Grant};

const HOUR: u64 = 3_600_000_000_000;

fn jobs_with(rules: &str) -> String {
    JOBS.replace("match:", &format!("{rules}, match:"))
}

impl Fixture {
    fn job(&self, name: usize) -> Cgroup {
        let path = format!("/jobs/{name}");
        self.start(&path);
        self.fake.cgroups().get(&path).unwrap().unwrap()
    }

    fn grant_writing(&mut self, sandbox: &Cgroup, path: &str, deadline: u64) -> Result<()> {
        let (id, scope) = (path.to_owned(), Scope::Write(path.to_owned()));
        self.worker.grant(sandbox, &[Grant { id, scope, deadline, by: "ada".to_owned(), note: None }])
    }

    /// The write roots of the policy that the kernel's maps give the sandbox now.
    fn write_roots(&self, sandbox: &Cgroup) -> Vec<String> {
        let sandbox = self.reconciler.sandbox_at(&sandbox.path).unwrap().unwrap();
        let policy = self.reconciler.granted_policy(&sandbox).unwrap();
        policy.policy.listed(PathList::Write).map(ToString::to_string).collect()
    }

    fn grant_faults(&self) -> Vec<Option<String>> {
        let all = self.reconciler.grant_statuses(&self.reconciler.state()).unwrap();
        all.into_iter().map(|grant| grant.fault).collect()
    }
}

#[test]
fn a_grant_follows_each_reload_and_says_when_the_policy_forbids_it() {
    let mut fixture = Fixture::new(&[JOBS]);
    let (job, neighbour) = (fixture.job(1), fixture.job(2));
    fixture.grant_writing(&job, "/a", nanos_since_boot() + HOUR).unwrap();
    fixture.grant_writing(&job, "/ended", nanos_since_boot()).unwrap();
    fixture.reload(&[&jobs_with("files: { write: [/b] }")]).unwrap();
    assert_eq!(fixture.write_roots(&job), ["/b", "/a"]);
    assert_eq!(fixture.write_roots(&neighbour), ["/b"]);

    fixture.reload(&[&jobs_with("files: { secret: [/a] }")]).unwrap();
    assert_eq!(fixture.write_roots(&job), [""; 0]);
    assert_eq!(fixture.grant_faults(), [Some("it is secret, because of files.secret: /a".to_owned())]);
    fixture.reload(&[JOBS]).unwrap();
    assert_eq!((fixture.write_roots(&job), fixture.grant_faults()), (vec!["/a".to_owned()], vec![None]));
}

#[test]
fn a_grant_that_the_kernel_lacks_is_reported_and_restored() {
    let mut fixture = Fixture::new(&[JOBS]);
    let job = fixture.job(1);
    fixture.fail(&["set_schedule"]);
    assert!(fixture.grant_writing(&job, "/a", nanos_since_boot() + HOUR).is_err());
    fixture.fail(&[]);
    fixture.wait(60);
    assert_eq!((fixture.write_roots(&job), fixture.grant_faults()), (vec![], vec![]));

    fixture.grant_writing(&job, "/a", nanos_since_boot() + HOUR).unwrap();
    fixture.fake.contents().schedules.clear();
    assert_eq!(fixture.grant_faults(), [Some("it is missing from the BPF maps".to_owned())]);
    fixture.wait(60);
    assert_eq!(fixture.grant_faults(), [None]);
}

#[test]
fn a_revocation_that_fails_is_an_error_and_is_retried() {
    let mut fixture = Fixture::new(&[JOBS]);
    let job = fixture.job(1);
    fixture.grant_writing(&job, "/a", nanos_since_boot() + HOUR).unwrap();
    fixture.fail(&["set_schedule"]);
    assert!(fixture.worker.end_grants(|_, _| true).1.is_err());
    fixture.fail(&[]);
    fixture.wait(60);
    assert!(fixture.fake.contents().schedules.is_empty());
}

#[test]
fn a_sandbox_takes_8_grants_and_a_node_64() {
    let mut fixture = Fixture::new(&[JOBS]);
    let jobs = Vec::from_iter((0..9).map(|name| fixture.job(name)));
    for job in &jobs[..8] {
        for number in 0..8 {
            fixture.grant_writing(job, &format!("/{number}"), nanos_since_boot() + HOUR).unwrap();
        }
        assert_eq!(fixture.write_roots(job).len(), 8);
        assert_fails(fixture.grant_writing(job, "/more", nanos_since_boot() + HOUR), "at most 8 grants");
    }
    assert_fails(fixture.grant_writing(&jobs[8], "/more", nanos_since_boot() + HOUR), "at most 64 grants");
    fixture.worker.end_grants(|_, grant| grant.id == "/0").1.unwrap();
    fixture.grant_writing(&jobs[8], "/more", nanos_since_boot() + HOUR).unwrap();
}

#[test]
fn a_sandbox_is_granted_to_write_64_paths_in_its_life() {
    let mut fixture = Fixture::new(&[JOBS]);
    let job = fixture.job(1);
    for number in 0..64 {
        fixture.grant_writing(&job, &format!("/{number}"), nanos_since_boot() + HOUR).unwrap();
        fixture.worker.end_grants(|_, _| true).1.unwrap();
    }
    assert_fails(fixture.grant_writing(&job, "/64", nanos_since_boot() + HOUR), "at most 64 different paths");
    fixture.grant_writing(&job, "/63/below", nanos_since_boot() + HOUR).unwrap();
}

#[test]
fn a_policy_with_exec_rules_is_in_force_only_once_their_hooks_are() {
    let (mut fixture, with_rules) = (Fixture::new(&[JOBS]), jobs_with("process: { exec: { deny: [/a] } }"));
    assert!(!fixture.fake.contents().has_exec_hooks);
    fixture.fail(&["attach_exec_hooks"]);
    assert!(fixture.reload(&[&with_rules]).is_err());
    assert!(fixture.reconciler.state().in_force().all(|it| it.policy.exec.is_unset()));
    fixture.fail(&[]);
    fixture.reload(&[&with_rules]).unwrap();
    assert!(fixture.fake.contents().has_exec_hooks && fixture.reconciler.readiness().is_ok());
}
