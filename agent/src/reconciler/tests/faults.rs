//! What fails, or is changed behind the agent's back, shows in the snapshot and is mended.

use agent_common::{hook::Hook, sandbox::SandboxState};

use super::*;

#[test]
fn a_pod_whose_registration_fails_is_retried_with_no_further_news() {
    let (mut rig, cgroup) = (Rig::new(&[PODS]), format!("/kubepods/pod{UID}"));
    rig.start(&format!("{cgroup}/{}", id(1)));
    rig.fail(&["enrol"]);
    rig.reconciler.update_pod(&PodUpdate { running: vec![id(1)], ..pod("agent") });
    rig.wait(0);
    assert_fails(rig.reconciler.readiness(), "injected");
    assert!(rig.not_covered()[0].ends_with("which is no sandbox"));

    rig.fail(&[]);
    rig.wait(10);
    assert_eq!((rig.claimed(), rig.not_covered().len()), (vec![format!("{cgroup} pods")], 0));
    // Its labels now hold it.
    rig.reconciler.update_pod(&pod("other"));
    rig.wait(61);
    assert_eq!((rig.policy_at(&cgroup).as_str(), rig.reconciler.readiness()), ("pods", Ok(())));
}

#[test]
fn entries_that_vanish_are_not_claimed_and_come_back_with_the_resync() {
    let mut rig = Rig::new(&[JOBS]);
    rig.start("/jobs/a");
    let losses: [(fn(&Fake), _); 2] = [
        (|fake| fake.contents().enrolments.clear(), "the kernel has not enrolled its cgroup"),
        (|fake| fake.contents().policies.clear(), "the kernel has it under a policy that is not loaded"),
    ];
    for (lose, cause) in losses {
        lose(&rig.fake);
        assert_eq!((rig.claimed().len(), rig.not_covered()), (0, vec![cause.to_owned()]));
        rig.wait(61);
        assert_eq!((rig.claimed(), rig.not_covered().len()), (vec!["/jobs/a jobs".to_owned()], 0));
    }
}

#[test]
fn a_cgroup_tree_that_cannot_be_listed_releases_nothing() {
    let (mut rig, cgroup) = (Rig::new(&[AGENTS]), format!("/docker/{}", id(1)));
    describe(&rig.reconciler, container(1, "agent"));
    rig.start(&cgroup);
    rig.fail(&["walk"]);
    rig.wait(61);
    assert_eq!(rig.policy_at(&cgroup), "agents");
    assert_fails(rig.reconciler.readiness(), "cannot list");
    assert!(rig.reconciler.snapshot().is_err());
}

#[test]
fn a_silent_hook_is_repaired_and_a_self_test_that_could_not_run_is_soon_tried_again() {
    let mut rig = Rig::new(&[JOBS]);
    rig.fake.contents().silent_hooks = vec![Hook::Egress];
    rig.wait(61);
    assert_eq!((rig.reconciler.state().health.hooks_repaired, rig.reconciler.readiness()), (1, Ok(())));

    rig.fail(&["self_test"]);
    rig.wait(61);
    assert_fails(rig.reconciler.readiness(), "cannot self_test: injected");
    rig.fail(&[]);
    rig.wait(2);
    assert_eq!(rig.reconciler.readiness(), Ok(()));
}

#[test]
fn a_hook_that_is_removed_is_put_back_though_the_map_is_full() {
    let mut rig = Rig::new(&[JOBS]);
    let mut contents = rig.fake.contents();
    (contents.capacity, contents.has_lost_hooks, contents.silent_hooks) = (Some(0), true, vec![Hook::Egress]);
    drop(contents);
    rig.wait(2);
    assert_eq!(
        (rig.reconciler.state().health.hooks_repaired, rig.fake.contents().silent_hooks.len()),
        (1, 0)
    );
}

#[test]
fn with_a_full_tracking_map_the_self_test_goes_on_and_removed_sandboxes_are_forgotten() {
    let mut rig = Rig::new(&[JOBS]);
    let mut contents = rig.fake.contents();
    let live = contents.mkdir("/jobs/a", 0).id;
    contents.sandboxes.extend([live, 1 << 40].map(|id| (id, SandboxState::NEW)));
    (contents.full_tracking_map, contents.silent_hooks) = (Some("SANDBOXES"), vec![Hook::Egress]);
    drop(contents);
    [2, 61].into_iter().for_each(|seconds| rig.wait(seconds));
    assert_eq!(rig.reconciler.state().health.hooks_repaired, 1);
    assert_eq!(Vec::from_iter(rig.fake.contents().sandboxes.keys().copied()), [live]);
}

#[test]
fn a_rootless_container_stays_confined_across_a_restart_and_an_upgrade_while_its_engine_has_no_socket() {
    let (first, cgroup) = (Rig::new(&[AGENTS]), format!("/user/{}", id(1)));
    describe(&first.reconciler, container(1, "agent"));
    let restart = |fake| {
        let mut rig = Rig::on(fake, first.reconciler.state().workloads);
        rig.reload(&[AGENTS]).unwrap();
        rig
    };
    first.fake.contents().host.engine_users = [1000].into();
    let second = restart(Arc::clone(&first.fake));
    second.fake.contents().mkdir(&cgroup, 1000);
    assert_eq!(second.policy_at(&cgroup), "agents");

    // The release knew no engine's user.
    let upgraded = Arc::new(Fake::default());
    let cgroup_id = upgraded.contents().mkdir(&cgroup, 1000).id;
    upgraded.contents().enrolled_earlier = [cgroup_id].into();
    assert_eq!(restart(upgraded).policy_at(&cgroup), "agents");
}

#[test]
fn a_running_container_is_confined_on_its_engines_word_whoever_created_its_cgroup() {
    let (mut rig, cgroup) = (Rig::new(&[AGENTS]), format!("/nested/{}", id(1)));
    describe(&rig.reconciler, container(1, "agent"));
    rig.fake.contents().mkdir(&cgroup, 1000);
    let mut running = container(1, "agent");
    running.pid = Some(rig.start(&cgroup));
    rig.wait(0);
    assert_eq!(rig.policy_at(&cgroup), "-");
    describe(&rig.reconciler, running);
    for seconds in [0, 61] {
        rig.wait(seconds);
        assert_eq!(rig.policy_at(&cgroup), "agents");
    }
}
