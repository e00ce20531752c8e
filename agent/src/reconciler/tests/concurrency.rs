//! Admission and the read-back wait for nothing that the worker does.

use std::{
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use super::*;

/// Only so that a test which waits for good fails.
const LIMIT: Duration = Duration::from_secs(60);

#[test]
fn a_container_is_registered_admitted_and_shown_at_each_slow_step_of_a_reload_and_a_self_test() {
    const SLOW: [&str; 8] = [
        "load_policy",
        "enrolments",
        "walk",
        "wait_for_creations",
        "count_processes",
        "retain_policies",
        "self_test",
        "repair",
    ];
    let mut rig = Rig::new(&[AGENTS]);
    describe(&rig.reconciler, container(0, "agent"));
    rig.start("/jobs/a");
    let (fake, reconciler) = (Arc::clone(&rig.fake), Arc::clone(&rig.reconciler));
    let ((reached, next_step), (go_on, may_go_on)) = (mpsc::channel(), mpsc::channel());
    let (may_go_on, done) = (Mutex::new(may_go_on), reached.clone());
    fake.intercept(move |method| {
        if thread::current().name() == Some("worker") && SLOW.contains(&method) {
            reached.send(Some(method)).unwrap();
            may_go_on.lock().unwrap().recv_timeout(LIMIT).expect("something waits for the worker");
        }
        false
    });
    let work = move || {
        rig.reload(&[&AGENTS.replace("agents", "newer"), JOBS]).unwrap();
        rig.wait(61);
        done.send(None).unwrap();
        rig
    };
    let (worker, mut steps) =
        (thread::Builder::new().name("worker".to_owned()).spawn(work).unwrap(), Vec::new());

    while let Some(step) = next_step.recv_timeout(LIMIT).unwrap() {
        steps.push(step);
        let (number, cgroup) = (steps.len(), format!("/docker/{}", id(steps.len())));
        describe(&reconciler, container(number, "agent"));
        fake.contents().spawn(&cgroup, "/bin/sh");
        reconciler.admit(Some(&id(number)), Some(&cgroup)).unwrap();
        let shown = reconciler.snapshot().unwrap().sandboxes;
        assert_eq!(
            shown.iter().filter(|it| it.cgroup.path.starts_with("/docker")).count(),
            number,
            "at {step}"
        );
        assert_eq!(reconciler.readiness(), Ok(()));
        go_on.send(()).unwrap();
    }
    let rig = worker.join().unwrap();
    assert!(SLOW.iter().all(|step| steps.contains(step)), "{steps:?}");
    assert!((1..=steps.len()).all(|number| rig.policy_at(&format!("/docker/{}", id(number))) == "newer"));
    assert_eq!(rig.reconciler.state().unconfined.recent.len(), 1, "only /jobs/a ran unconfined");
}

#[test]
fn a_resync_removes_no_name_that_was_registered_after_it_made_its_plan() {
    let mut rig = Rig::new(&[AGENTS]);
    // As a daemon leaves them whose container has since been forgotten.
    describe(&rig.reconciler, container(1, "agent"));
    rig.wait(0);
    rig.reconciler.annotate(|workloads| workloads.containers.remove_mut(&id(1)));

    let (fake, names) = (Arc::downgrade(&rig.fake), rig.fake.contents().enrolments.len());
    let (reconciler, has_returned) = (Arc::downgrade(&rig.reconciler), AtomicBool::new(false));
    rig.fake.intercept(move |method| {
        if method == "wait_for_creations" && !has_returned.swap(true, SeqCst) {
            describe(&reconciler.upgrade().unwrap(), container(1, "agent"));
        }
        assert!(fake.upgrade().unwrap().contents().enrolments.len() >= names, "before {method}");
        false
    });
    rig.wait(61);
    assert_eq!(rig.reconciler.state().workloads.containers.size(), 1);
}
