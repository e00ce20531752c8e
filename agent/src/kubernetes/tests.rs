use std::time::{Duration, Instant};

use agent_policy::resource;
use serde_json::json;

use super::{PolicyObject, api::Resource, notices::Limiter, objects::PodObject};

#[test]
fn a_flooding_pod_gets_five_events_and_then_one_a_minute_and_leaves_a_neighbour_its_own() {
    let start = Instant::now();
    let mut limiter = Limiter::new(start);
    assert_eq!((0..1000).filter_map(|_| limiter.admit("loud", start)).count(), 5);
    assert_eq!(limiter.admit("quiet", start), Some(0));
    assert_eq!(
        [59, 60, 61].map(|second| limiter.admit("loud", start + Duration::from_secs(second))),
        [None, Some(996), None]
    );
}

#[test]
fn many_pods_together_get_25_and_then_ten_a_minute() {
    let start = Instant::now();
    let mut limiter = Limiter::new(start);
    let mut round = |second| {
        (0..200)
            .filter_map(|pod| limiter.admit(&pod.to_string(), start + Duration::from_secs(second)))
            .count()
    };
    assert_eq!([round(0), round(60)], [25, 10]);
}

#[test]
fn a_pod_gives_its_controller_and_the_runs_of_every_kind_of_container() {
    let run = json!({ "terminated": { "startedAt": "2026-01-01T00:00:01Z", "finishedAt": "2026-01-01T00:00:03Z" } });
    let pod = json!({
        "metadata": { "ownerReferences": [{ "kind": "A", "name": "a" }, { "kind": "Job", "name": "j", "controller": true }] },
        "status": {
            "initContainerStatuses": [{ "name": "init", "containerID": "containerd://1", "state": run }],
            "containerStatuses": [
                { "name": "main", "containerID": "cri-o://2", "state": { "running": {} }, "lastState": run },
                { "name": "broken", "state": { "terminated": { "startedAt": null, "finishedAt": null } } },
            ],
            "ephemeralContainerStatuses": [{ "name": "debug", "containerID": "containerd://3" }],
        },
    });
    let news = serde_json::from_value::<PodObject>(pod).unwrap().news();
    assert_eq!(
        Vec::from_iter(news.containers.iter().map(|container| &container.name)),
        ["init", "main", "debug"]
    );
    assert_eq!((news.pod.owner.as_str(), news.running, news.runs.len()), ("Job/j", vec!["2".to_owned()], 2));
}

#[test]
fn a_policy_with_an_odd_status_is_still_read_from_the_route_that_its_definition_gives() {
    let object: PolicyObject =
        serde_json::from_value(json!({ "spec": { "mode": "audit" }, "status": { "lastGood": {} } })).unwrap();
    assert_eq!(object.spec["mode"], "audit");
    assert_eq!(
        Resource::POLICIES.route,
        format!("/apis/{}/{}/{}", resource::GROUP, resource::VERSION, resource::PLURAL)
    );
}
