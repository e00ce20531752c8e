use std::os::unix::fs::symlink;

use super::*;

fn named(name: &str) -> String {
    format!("{{ version: 1, name: {name}, match: [cgroup: /jobs/*] }}")
}

#[tokio::test]
async fn a_changed_file_is_applied_and_an_invalid_one_keeps_the_last_good_policy_across_a_restart() {
    let node = Node::new(&[]);
    // As the kubelet updates a ConfigMap's volume.
    let publish = |version: &str, policy: &str| {
        fs::create_dir(node.path(&format!("policies/..{version}"))).unwrap();
        fs::write(node.path(&format!("policies/..{version}/a.yaml")), policy).unwrap();
        symlink(format!("..{version}"), node.path("policies/..new")).unwrap();
        fs::rename(node.path("policies/..new"), node.path("policies/..data")).unwrap();
    };
    publish("1", &named("first"));
    fs::remove_file(node.path("policies/a.yaml")).unwrap();
    symlink("..data/a.yaml", node.path("policies/a.yaml")).unwrap();
    let daemon = node.start().await;
    node.spawn("/jobs/a");
    assert_eq!(node.policy_at("/jobs/a"), "first");
    publish("2", &named("second"));
    until("the new policy", async || node.policy_at("/jobs/a") == "second").await;
    daemon.assert_metrics(&["paddock_policy_rejected 0"]).await;

    publish("3", "version: 1\nname: third\nfiles: { writes: [/] }");
    until("the rejection", async || daemon.status().await.policy_rejected.is_some()).await;
    daemon.stop().await;
    let with_other_files =
        node.try_start(&format!("--policy {}", node.path("policies/a.yaml").display()), None).await;
    assert_has(with_other_files.err().unwrap(), "did you mean `write`?");
    // As after a reboot.
    let node = Node { fake: Arc::default(), ..node };
    let daemon = node.start().await;
    node.spawn("/jobs/a");
    assert_eq!(node.policy_at("/jobs/a"), "second");
    assert_has(daemon.status().await.policy_rejected.unwrap(), "a.yaml:3:10");
    daemon.assert_metrics(&["paddock_policy_rejected 1"]).await;

    node.write_policies(&[&named("fixed")]);
    until("the fixed policy", async || daemon.status().await.policy_rejected.is_none()).await;
    assert_eq!(node.policy_at("/jobs/a"), "fixed");
    daemon.stop().await;
}

#[tokio::test]
async fn a_reload_that_the_kernel_refuses_is_not_remembered_for_the_next_start() {
    let node = Node::new(&[&named("first")]);
    let daemon = node.try_start("--no-watch", None).await.unwrap();
    node.write_policies(&[&named("second")]);
    node.fake.intercept(|method| method == "reserve");
    assert_has(daemon.reload().await.unwrap_err(), "injected");
    assert_has(daemon.status().await.policy_rejected.unwrap(), "injected");
    daemon.stop().await;

    node.write_policies(&["wrong"]);
    let node = Node { fake: Arc::default(), ..node };
    let daemon = node.start().await;
    node.spawn("/jobs/a");
    assert_eq!(node.policy_at("/jobs/a"), "first");
    daemon.stop().await;
}

#[tokio::test]
async fn the_outermost_match_wins_then_priority_and_the_loser_is_reported() {
    let node = Node::new(&[
        &named("all"),
        "{ version: 1, name: vip, priority: 5, match: [cgroup: /jobs/vip] }",
        "{ version: 1, name: low, priority: -1, match: [cgroup: /jobs/low] }",
        "{ version: 1, name: inner, priority: 9, match: [cgroup: /jobs/a/in] }",
    ]);
    let (daemon, cgroups) = (node.start().await, ["/jobs/low", "/jobs/a/in", "/jobs/vip"]);
    cgroups.iter().for_each(|cgroup| _ = node.spawn(cgroup));
    assert_eq!(cgroups.map(|cgroup| node.policy_at(cgroup)), ["all", "all", "vip"]);
    let lines = [
        r#"paddock_policy_shadowed{policy="low"} 1"#,
        r#"paddock_policy_shadowed{policy="inner"} 1"#,
        r#"paddock_policy_shadowed{policy="vip"} 0"#,
    ];
    daemon.assert_metrics(&lines).await;
    let status = daemon.status().await;
    let low = status.policies.iter().find(|policy| policy.name == "low").unwrap();
    assert_eq!((&*low.shadowed[0].cgroup, &*low.shadowed[0].by), ("/jobs/low", "all"));
    assert_eq!(Vec::from_iter(status.sandboxes.iter().map(|it| &*it.sandbox.policy)), ["all", "all", "vip"]);
    daemon.stop().await;
}

#[tokio::test]
async fn a_directory_may_be_empty_unless_it_has_lost_its_policies() {
    let node = Node::new(&[]);
    let empty = || fs::remove_file(node.path("policies/a.yaml")).unwrap();
    empty();
    let daemon = node.try_start("--no-watch", None).await.unwrap();
    daemon.reload().await.unwrap();
    assert_eq!(daemon.status().await.policy_rejected, None);
    node.write_policies(&[&named("first")]);
    daemon.reload().await.unwrap();
    empty();
    assert_has(daemon.reload().await.unwrap_err(), "has no .yaml");
    daemon.stop().await;

    let daemon = node.start().await;
    node.spawn("/jobs/a");
    assert_eq!(node.policy_at("/jobs/a"), "first");
    daemon.stop().await;
}

#[tokio::test]
async fn check_and_reload_agree_on_a_container_policy_that_writes_everywhere() {
    let node = Node::new(&[&named("first")]);
    let daemon = node.try_start("--no-watch", None).await.unwrap();
    for (network, is_valid) in
        [("", true), ("default: public", false), ("default: public, resolvers: [10.0.0.2]", true)]
    {
        node.write_policies(&[&format!(
            "{{ version: 1, name: a, match: [container: {{ name: a }}], files: {{ write: [/] }}, network: {{ {network} }} }}"
        )]);
        let checked = agent_policy::load_one(&node.path("policies")).and_then(agent_policy::Compiled::new);
        assert_eq!([checked.is_ok(), daemon.reload().await.is_ok()], [is_valid; 2], "{network}");
    }
    daemon.stop().await;
}
