//! A matched workload starts only once the kernel binds it, and no other is held up.

use agent_common::{hook::Hook, limits};

use super::*;

#[test]
fn a_container_whose_cgroup_is_older_than_its_registration_is_enrolled_before_the_answer() {
    let (rig, cgroup) = (Rig::new(&[AGENTS]), format!("/docker/{}", id(1)));
    rig.fake.contents().mkdir(&cgroup, 0);
    describe(&rig.reconciler, container(1, "agent"));
    assert_eq!(rig.policy_at(&cgroup), "-");
    rig.reconciler.admit(Some(&id(1)), Some(&cgroup)).unwrap();
    assert_eq!(rig.policy_at(&cgroup), "agents");
}

#[test]
fn a_full_map_refuses_the_start_with_its_cgroup_and_without_and_drops_readiness_until_there_is_room() {
    let (mut rig, cgroup) = (Rig::new(&[AGENTS]), format!("/docker/{}", id(1)));
    [(1, "agent"), (2, "other")]
        .into_iter()
        .for_each(|(number, role)| describe(&rig.reconciler, container(number, role)));
    rig.fake.contents().capacity = Some(0);
    assert_fails(rig.reconciler.admit(Some(&id(1)), None), "ENROLLED is full");

    rig.start(&cgroup);
    assert_fails(rig.reconciler.readiness(), "ENROLLED was full");
    assert_fails(rig.reconciler.admit(Some(&id(1)), Some(&cgroup)), "ENROLLED");
    rig.reconciler.admit(Some(&id(2)), None).unwrap();
    rig.wait(60);
    assert_fails(rig.reconciler.readiness(), "ENROLLED is full");
    assert_eq!((rig.claimed().len(), rig.reconciler.state().health.self_test.failure()), (0, None));

    rig.fake.contents().capacity = None;
    rig.wait(10);
    assert_eq!((rig.policy_at(&cgroup).as_str(), rig.reconciler.readiness()), ("agents", Ok(())));
    assert_eq!(rig.reconciler.state().unconfined.by_policy["agents"].unguarded_starts, 1);
}

#[test]
fn a_full_tracking_map_refuses_matched_starts_and_drops_readiness_whether_or_not_anything_starts() {
    let (mut rig, cgroup) = (Rig::new(&[AGENTS, JOBS]), format!("/docker/{}", id(1)));
    describe(&rig.reconciler, container(1, "agent"));
    rig.start(&cgroup);
    rig.wait(0);
    rig.fake.contents().full_tracking_map = Some("SANDBOXES");
    for cgroup in [None, Some(cgroup.as_str())] {
        assert_fails(rig.reconciler.admit(Some(&id(1)), cgroup), "SANDBOXES is full");
    }
    rig.reconciler.admit(Some(&id(2)), None).unwrap();

    for map in ["PROCESSES", "MARKS"] {
        rig.fake.contents().full_tracking_map = None;
        rig.reconciler.admit(Some(&id(1)), Some(&cgroup)).unwrap();
        rig.fake.contents().full_tracking_map = Some(map);
        rig.wait(2);
        assert_fails(rig.reconciler.readiness(), &format!("{map} is full"));
        assert_eq!(rig.claimed(), [format!("{cgroup} agents")]);
    }
}

#[test]
fn a_cgroup_that_the_kernel_would_not_confine_is_refused_with_the_cause() {
    let rig = Rig::new(&[AGENTS]);
    describe(&rig.reconciler, container(1, "agent"));
    let deep = format!("{}/{}", "/level".repeat(limits::CGROUP_DEPTH as usize), id(1));
    for (cgroup, cause) in [(deep.as_str(), "more than 16 levels deep"), ("/elsewhere", "is not its own")] {
        rig.start(cgroup);
        assert_fails(rig.reconciler.admit(Some(&id(1)), Some(cgroup)), cause);
    }
    let own = format!("/docker/{}", id(1));
    rig.start(&own);
    rig.fake.contents().policies.clear();
    assert_fails(rig.reconciler.admit(Some(&id(1)), Some(&own)), "the kernel does not have its cgroup");
}

#[test]
fn a_failed_self_test_refuses_whatever_a_policy_may_match() {
    let mut rig = Rig::new(&[AGENTS, JOBS]);
    [(1, "agent"), (2, "other")]
        .into_iter()
        .for_each(|(number, role)| describe(&rig.reconciler, container(number, role)));
    ["/jobs/a", "/free"].into_iter().for_each(|cgroup| _ = rig.start(cgroup));
    rig.fake.contents().silent_hooks = vec![Hook::Mkdir];
    rig.fail(&["repair"]);
    rig.wait(61);
    for (number, cgroup) in [(1, None), (2, None), (2, Some("/jobs/a"))] {
        assert_fails(
            rig.reconciler.admit(Some(&id(number)), cgroup),
            "not enforcing: these hooks did not refuse their probe: path_mkdir",
        );
    }
    rig.reconciler.admit(Some(&id(2)), Some("/free")).unwrap();
}

#[test]
fn a_pause_container_is_no_unconfined_start_and_anything_else_is() {
    for (program, expected) in [("/pause", 0), ("/bin/sh", 1)] {
        let (mut rig, cgroup) = (Rig::new(&[PODS]), format!("/kubepods/pod{UID}"));
        rig.fake.contents().spawn(&format!("{cgroup}/first"), program);
        rig.reconciler.update_pod(&pod("agent"));
        rig.reconciler.admit(Some(UID), Some(&cgroup)).unwrap();
        rig.start(&format!("{cgroup}/second"));
        rig.wait(60);
        assert_eq!(
            (rig.policy_at(&cgroup).as_str(), rig.reconciler.state().unconfined.recent.len()),
            ("pods", expected)
        );
    }
}

#[test]
fn cgroups_that_only_have_a_containers_name_take_no_room_and_do_not_displace_its_own() {
    let mut rig = Rig::new(&[AGENTS]);
    for copy in 0..50 {
        rig.fake.contents().mkdir(&format!("/user/{copy}/{}", id(1)), 1000);
        rig.fake.contents().mkdir(&format!("/{}/{copy}/{}", id(2), id(1)), 0);
    }
    let own = format!("/a/b/c/d/{}", id(1));
    rig.start(&own);
    describe(&rig.reconciler, container(1, "agent"));
    for seconds in [0, 61] {
        rig.wait(seconds);
        assert_eq!(rig.claimed(), [format!("{own} agents")]);
    }
}
