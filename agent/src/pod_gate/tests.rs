use std::{fs, time::Instant};

use agent_api::PodRef;
use agent_kubernetes::{Change, GATE_FILE_NAME, Gatekeeper, WatchEvent, testing::MockApiServer};
use serde_json::json;
use tempfile::TempDir;

use super::{keeper::ABANDONED_AFTER, *};
use crate::{
    sources::kubernetes::STORED_RESOURCES,
    state_dir::StateDir,
    workloads::{Map, Pod, Records},
};

const UID: &str = "0b9c1f52-7d1e-4c3a-9e55-2f6a8d4b7c10";
const POLICIES: &str = "{ version: 1, name: agents, match: [pod: { labels: { role: agent } }] }\n---\n\
                        { version: 1, name: all, match: [pod: { namespace: own }, cgroup: /a.slice/*] }";
const PADDOCK: &str = "app.kubernetes.io/name=paddock";

fn pod(namespace: &str, labels: &str) -> PodRef {
    let labels = labels.split(' ').filter_map(|label| label.split_once('='));
    let labels = labels.map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
    PodRef { uid: UID.to_owned(), namespace: namespace.to_owned(), labels, ..PodRef::default() }
}

/// A state directory as a daemon leaves it.
async fn state() -> (TempDir, StateDir) {
    let directory = TempDir::new().unwrap();
    let state = StateDir::open(directory.path()).unwrap();
    Matches::new("own", &agent_policy::parse(POLICIES, "").unwrap()).save(&state);
    state.flush().await;
    (directory, state)
}

fn keeper(state_dir: &Path, installation: Option<Installation>) -> Keeper {
    let role = installation.map_or_else(|| pod_role(watch::channel(View::default()).1), Role::Installed);
    Keeper::new(state_dir.to_owned(), role)
}

fn pod_role(view: watch::Receiver<View>) -> Role {
    Role::Pod { view, connected: Arc::default() }
}

/// The keeper of a copy that is installed in `plugins`.
fn installed(plugins: &TempDir, state_dir: &Path) -> Keeper {
    let installation = Installation::of_program(&plugins.path().join(GATE_FILE_NAME)).unwrap();
    installation.install(Path::new("/bin/true"), state_dir).unwrap();
    keeper(&installation.state_dir(), Some(installation))
}

async fn until(mut condition: impl FnMut() -> bool) {
    let poll = async {
        while !condition() {
            sleep(Duration::from_millis(10)).await;
        }
    };
    tokio::time::timeout(Duration::from_mins(1), poll).await.unwrap();
}

/// The name of the policy that holds the pod, or `-`.
fn verdict(keeper: &mut Keeper, pod: &PodRef, cgroup: &str) -> String {
    keeper
        .check(pod, cgroup)
        .err()
        .map_or("-".to_owned(), |cause| cause.split(' ').nth(1).unwrap().to_owned())
}

#[tokio::test]
async fn only_a_pod_that_a_policy_matches_is_held() {
    let (directory, _) = state().await;
    let keeper = &mut keeper(directory.path(), None);
    for (namespace, labels, cgroup, expected) in [
        ("work", "role=agent", "", "agents"),
        ("work", "role=web", "/kubepods/pod1", "-"),
        ("work", &format!("role=agent {PADDOCK}"), "", "agents"),
        ("work", "", "a-pod1.slice", "all"),
        ("kube-system", "role=agent", "", "-"),
        ("own", "", "", "all"),
        ("own", PADDOCK, "", "-"),
    ] {
        assert_eq!(verdict(keeper, &pod(namespace, labels), cgroup), expected, "{namespace} {labels}");
    }
    let static_pod = PodRef { uid: "ab".repeat(16), ..pod("work", "role=agent") };
    assert_eq!(verdict(keeper, &static_pod, ""), "-");
}

#[tokio::test]
async fn a_pod_that_has_lost_its_label_is_still_held() {
    let (directory, state) = state().await;
    let now = pod("work", "");
    let stored = Pod { now: now.clone(), placed_by: Some(pod("", "role=agent").labels), ..Pod::default() };
    Records(state.clone()).write_pods(&Map::from_iter([(UID.to_owned(), stored)]));
    state.flush().await;
    assert_eq!(verdict(&mut keeper(directory.path(), None), &now, ""), "agents");
}

#[tokio::test]
async fn damaged_matches_hold_every_pod_that_the_daemon_does_not_need() {
    let (directory, _) = state().await;
    fs::write(directory.path().join(matches::FILE), "{").unwrap();
    let keeper = &mut keeper(directory.path(), None);
    assert!(keeper.check(&pod("work", ""), "").unwrap_err().contains("matches.json"));
    assert_eq!(
        [pod("kube-system", ""), pod("own", PADDOCK)].map(|pod| keeper.check(&pod, "")),
        [Ok(()), Ok(())]
    );
}

#[test]
fn a_resource_holds_its_pods_before_any_daemon_has_seen_it() {
    let (directory, (resources, next)) = (TempDir::new().unwrap(), watch::channel(View::default()));
    let mut keeper = Keeper::new(directory.path().to_owned(), pod_role(next));
    let good = json!({ "match": [{ "pod": { "namespace": "work" } }] });
    let object = |spec, status| {
        serde_json::from_value(json!({ "metadata": { "name": "new" }, "spec": spec, "status": status }))
            .unwrap()
    };
    let last_good = json!({ "lastGood": { "generation": 1, "spec": good.to_string() } });
    for (change, expected) in [
        (Change::Listed(vec![object(good.clone(), json!({}))]), "new"),
        (Change::Deleted(object(good, json!({}))), "-"),
        (Change::Applied(object(json!({ "mach": [] }), last_good)), "new"),
        (Change::Listed(Vec::new()), "-"),
        (Change::Applied(object(json!({ "match": [{ "cgroup": "/kubepods/*" }] }), json!({}))), "-"),
    ] {
        resources.send_modify(|resources| resources.take("own", WatchEvent::Policies(change)));
        assert_eq!(verdict(&mut keeper, &pod("work", ""), "/kubepods/a"), expected);
    }
}

#[tokio::test]
async fn the_daemon_sees_whether_the_gates_pod_is_connected() {
    let (directory, _) = state().await;
    let mut keepers = vec![keeper(directory.path(), None), keeper(directory.path(), None)];
    assert!(!is_connected(directory.path()));
    keepers.iter_mut().for_each(Keeper::synchronized);
    keepers.remove(0);
    assert!(is_connected(directory.path()));
    keepers.clear();
    // Another test's child process has a copy of the descriptor until its exec.
    assert!(agent_sys::wait_until(Duration::from_mins(1), || !is_connected(directory.path())));

    let plugins = TempDir::new().unwrap();
    let mut copy = installed(&plugins, directory.path());
    copy.synchronized();
    assert!(!is_connected(directory.path()));
}

#[tokio::test]
async fn the_installed_copy_removes_itself_once_the_gates_pod_has_left_the_node() {
    let ((directory, _), plugins) = (state().await, TempDir::new().unwrap());
    let mut keeper = installed(&plugins, directory.path());
    let (agent, start) = (pod("work", "role=agent"), Instant::now());
    let is_held =
        |keeper: &mut Keeper, waits| keeper.check_at(&agent, "", start + ABANDONED_AFTER * waits).is_err();
    let gate = |namespace| pod(namespace, &format!("{PADDOCK} app.kubernetes.io/component=gate"));

    assert!(is_held(&mut keeper, 0));
    keeper.pod_added("real", &gate("own"));
    keeper.pod_added("other", &gate("work"));
    assert!(is_held(&mut keeper, 5));
    keeper.pod_removed("real");
    assert_eq!([10, 11, 12].map(|waits| is_held(&mut keeper, waits)), [true, false, false]);
    assert_eq!(fs::read_dir(plugins.path()).unwrap().count(), 0);
    assert!(directory.path().join(matches::FILE).exists());
}

#[test]
fn a_copy_that_cannot_run_does_not_replace_the_installed_one() {
    let plugins = TempDir::new().unwrap();
    let program = plugins.path().join("new").join(GATE_FILE_NAME);
    let install =
        |source| Installation::of_program(&program).unwrap().install(Path::new(source), Path::new("/state"));
    install("/bin/true").unwrap();
    assert!(install("/bin/false").unwrap_err().to_string().contains("failed with exit status: 1"));
    assert_eq!(fs::read(&program).unwrap(), fs::read("/bin/true").unwrap());
    assert_eq!(fs::read_dir(program.with_file_name("paddock")).unwrap().count(), 1);
}

#[tokio::test]
async fn an_installed_copy_that_was_told_of_no_pod_stays_while_the_daemon_or_the_gates_pod_is_there() {
    let ((directory, _), plugins) = (state().await, TempDir::new().unwrap());
    let (mut copy, agent, start) =
        (installed(&plugins, directory.path()), pod("work", "role=agent"), Instant::now());
    for waits in [0, 5] {
        assert!(copy.check_at(&agent, "", start + ABANDONED_AFTER * waits).is_err());
        copy.admitted();
    }
    let mut gate = keeper(directory.path(), None);
    gate.synchronized();
    for waits in [10, 15] {
        assert!(copy.check_at(&agent, "", start + ABANDONED_AFTER * waits).is_err());
    }
    assert!(plugins.path().join(GATE_FILE_NAME).exists());
}

#[tokio::test]
async fn nothing_is_held_for_a_daemon_that_marks_no_container() {
    let (directory, _) = state().await;
    for (stored, expected) in [
        (r#"{"format":1,"content":{}}"#, "-"),
        (r#"{"format":1,"content":{},"marks_containers":true}"#, "agents"),
        ("{", "agents"),
    ] {
        fs::write(directory.path().join(STORED_RESOURCES), stored).unwrap();
        assert_eq!(verdict(&mut keeper(directory.path(), None), &pod("work", "role=agent"), ""), expected);
    }
}

#[tokio::test]
async fn a_policy_file_and_a_new_label_hold_a_pod_before_any_daemon_has_seen_them() {
    let (directory, mut server) = (TempDir::new().unwrap(), MockApiServer::start().await);
    let file = directory.path().join("policies.yaml");
    fs::write(&file, POLICIES).unwrap();
    let view = View::follow(server.client(), "node", vec![file.clone()]);
    let keeper = &mut Keeper::new(directory.path().to_owned(), pod_role(view));
    assert_eq!(["role=agent", ""].map(|labels| verdict(keeper, &pod("work", labels), "")), ["agents", "-"]);

    let metadata = json!({ "name": "p", "uid": UID, "namespace": "work", "labels": { "role": "agent" } });
    let _watch = server.list_and_watch("pods", &[json!({ "metadata": metadata })]).await;
    until(|| verdict(keeper, &pod("work", ""), "") == "agents").await;
    fs::write(&file, POLICIES.replace("agents", "renamed")).unwrap();
    until(|| verdict(keeper, &pod("work", ""), "") == "renamed").await;
}

#[tokio::test]
async fn the_gates_pod_is_ready_once_it_has_both_lists_and_the_runtime_has_accepted_it_or_has_no_nri() {
    for has_nri in [false, true] {
        let (directory, mut server) = (TempDir::new().unwrap(), MockApiServer::start().await);
        let (socket, ready_file) = (directory.path().join("nri"), directory.path().join("ready"));
        let listener = has_nri.then(|| net::UnixListener::bind(&socket).unwrap());
        let options = || Options { ready_file: ready_file.clone(), ..Options::default() };
        let is_ready = async || {
            sleep(3 * RETRY_AFTER).await;
            run(Options { probe: true, ..options() }).await.is_ok()
        };
        fs::write(&ready_file, "").unwrap();
        let own = Options { nri_socket: Some(socket), kubernetes_node: Some("node".to_owned()), ..options() };
        let _gate = tokio::spawn(run_as_pod(own, server.client()));
        let _pods = server.list_and_watch("pods", &[""; 0]).await;
        assert!(!is_ready().await);
        let _policies = server.list_and_watch("sandboxpolicies", &[""; 0]).await;
        assert!(!has_nri || !is_ready().await);
        drop(listener);
        until(|| ready_file.exists()).await;
        assert!(is_ready().await);
    }
}
