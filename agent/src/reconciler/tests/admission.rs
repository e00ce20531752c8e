//! A matched workload starts only once the kernel binds it, and no other workload is blocked.

use agent_common::{hook::Hook, limits};

use super::*;

#[test]
fn a_container_whose_cgroup_is_older_than_its_registration_is_enrolled_before_the_answer() {
    let (fixture, cgroup) = (Fixture::new(&[AGENTS]), format!("/docker/{}", id(1)));
    fixture.fake.contents().mkdir(&cgroup, 0);
    describe(&fixture.reconciler, container(1, "agent"));
    assert_eq!(fixture.policy_at(&cgroup), "-");
    fixture.reconciler.admit(Some(&id(1)), Some(&cgroup)).unwrap();
    assert_eq!(fixture.policy_at(&cgroup), "agents");
}

#[test]
fn a_full_map_refuses_the_start_with_its_cgroup_and_without_and_drops_readiness_until_there_is_capacity() {
    let (mut fixture, cgroup) = (Fixture::new(&[AGENTS]), format!("/docker/{}", id(1)));
    [(1, "agent"), (2, "other")]
        .into_iter()
        .for_each(|(number, role)| describe(&fixture.reconciler, container(number, role)));
    fixture.fake.contents().capacity = Some(0);
    assert_fails(fixture.reconciler.admit(Some(&id(1)), None), "ENROLLED is full");

    fixture.start(&cgroup);
    assert_fails(fixture.reconciler.readiness(), "ENROLLED was full");
    assert_fails(fixture.reconciler.admit(Some(&id(1)), Some(&cgroup)), "ENROLLED");
    fixture.reconciler.admit(Some(&id(2)), None).unwrap();
    fixture.wait(60);
    assert_fails(fixture.reconciler.readiness(), "ENROLLED is full");
    assert_eq!((fixture.reported().len(), fixture.reconciler.state().health.self_test.failure()), (0, None));

    fixture.fake.contents().capacity = None;
    fixture.wait(10);
    assert_eq!((fixture.policy_at(&cgroup).as_str(), fixture.reconciler.readiness()), ("agents", Ok(())));
    assert_eq!(fixture.reconciler.state().unconfined.by_policy["agents"].unguarded_starts, 1);
}

#[test]
fn a_full_tracking_map_refuses_matched_starts_and_drops_readiness_whether_or_not_anything_starts() {
    let (mut fixture, cgroup) = (Fixture::new(&[AGENTS, JOBS]), format!("/docker/{}", id(1)));
    describe(&fixture.reconciler, container(1, "agent"));
    fixture.start(&cgroup);
    fixture.wait(0);
    fixture.fake.contents().full_tracking_map = Some("SANDBOXES");
    for cgroup in [None, Some(cgroup.as_str())] {
        assert_fails(fixture.reconciler.admit(Some(&id(1)), cgroup), "SANDBOXES is full");
    }
    fixture.reconciler.admit(Some(&id(2)), None).unwrap();

    for map in ["PROCESSES", "MARKS"] {
        fixture.fake.contents().full_tracking_map = None;
        fixture.reconciler.admit(Some(&id(1)), Some(&cgroup)).unwrap();
        fixture.fake.contents().full_tracking_map = Some(map);
        fixture.wait(2);
        assert_fails(fixture.reconciler.readiness(), &format!("{map} is full"));
        assert_eq!(fixture.reported(), [format!("{cgroup} agents")]);
    }
}

#[test]
fn a_cgroup_that_the_kernel_would_not_confine_is_refused_with_the_cause() {
    let fixture = Fixture::new(&[AGENTS]);
    describe(&fixture.reconciler, container(1, "agent"));
    let deep = format!("{}/{}", "/level".repeat(limits::CGROUP_DEPTH as usize), id(1));
    for (cgroup, cause) in [(deep.as_str(), "more than 16 levels deep"), ("/elsewhere", "is not its own")] {
        fixture.start(cgroup);
        assert_fails(fixture.reconciler.admit(Some(&id(1)), Some(cgroup)), cause);
    }
    let own = format!("/docker/{}", id(1));
    fixture.start(&own);
    fixture.fake.contents().policies.clear();
    assert_fails(fixture.reconciler.admit(Some(&id(1)), Some(&own)), "the kernel does not have its cgroup");
}

#[test]
fn a_failed_self_test_refuses_whatever_a_policy_may_match() {
    let mut fixture = Fixture::new(&[AGENTS, JOBS]);
    [(1, "agent"), (2, "other")]
        .into_iter()
        .for_each(|(number, role)| describe(&fixture.reconciler, container(number, role)));
    ["/jobs/a", "/free"].into_iter().for_each(|cgroup| _ = fixture.start(cgroup));
    fixture.fake.contents().silent_hooks = vec![Hook::Mkdir];
    fixture.fail(&["repair"]);
    fixture.wait(61);
    for (number, cgroup) in [(1, None), (2, None), (2, Some("/jobs/a"))] {
        assert_fails(
            fixture.reconciler.admit(Some(&id(number)), cgroup),
            "not enforcing: these hooks did not refuse their probe: path_mkdir",
        );
    }
    fixture.reconciler.admit(Some(&id(2)), Some("/free")).unwrap();
}

#[test]
fn a_pause_container_is_not_an_unconfined_start_and_anything_else_is() {
    const RUNC: &str = "/memfd:runc_cloned:/proc/self/exe (deleted)";
    for (processes, expected) in [
        (&[("first", "/pause")][..], 0),
        (&[("first", RUNC), ("first", RUNC)], 0),
        (&[("first", "/bin/sh")], 1),
        (&[("first", "/pause"), ("other", "/runc")], 1),
    ] {
        let (mut fixture, cgroup) = (Fixture::new(&[PODS]), format!("/kubepods/pod{UID}"));
        for (container, program) in processes {
            fixture.fake.contents().spawn(&format!("{cgroup}/{container}"), program);
        }
        fixture.reconciler.update_pod(&pod("agent"));
        fixture.reconciler.admit(Some(UID), Some(&cgroup)).unwrap();
        fixture.start(&format!("{cgroup}/second"));
        fixture.wait(60);
        assert_eq!(
            (fixture.policy_at(&cgroup).as_str(), fixture.reconciler.state().unconfined.recent.len()),
            ("pods", expected)
        );
    }
}

#[test]
fn a_workload_with_the_pause_programs_name_is_counted_once_whenever_its_container_is_reported() {
    // The last is a real pause container, in a pod whose status dates from before a reboot.
    for (reported, is_early, expected) in [(1, true, 1), (1, false, 1), (2, true, 0)] {
        let (mut fixture, cgroup) = (Fixture::new(&[PODS]), format!("/kubepods/pod{UID}"));
        fixture.fake.contents().spawn(&format!("{cgroup}/crio-{}.scope/container", id(1)), "/pause");
        let containers = vec![PodUpdate::container(&id(reported), "main", "")];
        let running = PodUpdate { containers, running: vec![id(reported)], ..pod("agent") };
        fixture.reconciler.update_pod(&if is_early { running.clone() } else { pod("agent") });
        fixture.reconciler.admit(Some(UID), Some(&cgroup)).unwrap();
        for _ in 0..2 {
            fixture.wait(60);
            fixture.reconciler.update_pod(&running);
        }
        let state = fixture.reconciler.state();
        assert_eq!(state.unconfined.recent.len(), expected, "{reported} {is_early}");
        assert_eq!(state.workloads.pods[UID].has_run_unconfined(), expected == 1);
    }
}

#[test]
fn cgroups_that_only_have_a_containers_name_use_no_capacity_and_do_not_displace_its_own() {
    let mut fixture = Fixture::new(&[AGENTS]);
    for copy in 0..50 {
        fixture.fake.contents().mkdir(&format!("/user/{copy}/{}", id(1)), 1000);
        fixture.fake.contents().mkdir(&format!("/{}/{copy}/{}", id(2), id(1)), 0);
    }
    let own = format!("/a/b/c/d/{}", id(1));
    fixture.start(&own);
    describe(&fixture.reconciler, container(1, "agent"));
    for seconds in [0, 61] {
        fixture.wait(seconds);
        assert_eq!(fixture.reported(), [format!("{own} agents")]);
    }
}
