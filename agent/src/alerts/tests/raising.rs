//! What raises an alert, and what does not.

use agent_api::{ClusterStatus, Details};
use agent_common::violation::{Kind, Severity};

use super::*;
use crate::alerts::book::DETAILED;

#[tokio::test]
async fn each_single_violation_fires_one_alert_and_no_amount_of_noise_does() {
    for &kind in Kind::ALL {
        let expected = match kind {
            _ if kind.labels().2 == Severity::Noise => None,
            Kind::Metadata => Some("MetadataProbe"),
            Kind::Private => Some("PrivateNetworkProbe"),
            Kind::Secret => Some("SecretRead"),
            Kind::Ptrace | Kind::Bpf | Kind::Mount | Kind::Escape | Kind::SocketOther => {
                Some("EscapeAttempt")
            }
            Kind::ForkLimit => Some("ForkStorm"),
            _ => Some("PolicyViolation"),
        };
        let (mut rig, (control, reason, severity)) = (Rig::new(Format::Webhook).await, kind.labels());
        let words = [control.name(), "denied", reason.name(), severity.name()].join(" ");
        rig.note(&event(1, &words, if expected.is_some() { 1 } else { 1000 }));
        rig.note(&event(1, "network allowed other warning", 1));
        let expected = Vec::from_iter(expected.map(|name| format!("firing Paddock{name} 1")));
        assert_eq!(rig.news_after(2).await, expected, "{words}");
    }
}

#[tokio::test]
async fn fifty_writes_are_a_burst_and_a_trickle_is_not() {
    let mut rig = Rig::new(Format::Webhook).await;
    for _ in 0..10 {
        rig.note(&event(1, WRITE, 15));
        assert!(!rig.news_after(HOLD / 3).await.concat().contains("Burst"));
    }
    rig.posts_after(HOLD).await;
    rig.note(&event(1, WRITE, 49));
    rig.note(&event(1, "file denied read_only warning", 1));
    assert_eq!(rig.news_after(2).await[0], "firing PaddockWriteBurst 50");
}

#[tokio::test]
async fn a_flood_is_bounded_and_counted_and_hides_no_other_alert() {
    let mut rig = Rig::new(Format::Webhook).await;
    for sandbox in 0..1000 {
        let mut event = event(sandbox, "network denied unlisted warning", 1);
        event.sandbox.policy = format!("p{}", sandbox / 4);
        rig.note(&event);
    }
    rig.note(&event(1000, SECRET, 1));
    let alerts = rig.alerts_after(2).await;
    assert_eq!((alerts.len(), &alerts[0]["labels"]["sandbox"]), (2 * DETAILED + 2, &json!("1000")));
    let count = |alert: &Value| alert["annotations"]["count"].as_str().unwrap().parse::<u64>().unwrap();
    assert_eq!(alerts.iter().map(count).sum::<u64>(), 1001);
}

#[tokio::test]
async fn a_sandboxs_text_is_escaped_cut_and_in_no_label() {
    let (mut rig, mut hostile) = (Rig::new(Format::Webhook).await, event(1, SECRET, 1));
    hostile.target = agent_api::Target::Path("https://a.test/\n<!channel>[a](b)`\u{202e}".to_owned());
    hostile.sandbox.name = "é".repeat(5000);
    rig.note(&hostile);
    let alert = &rig.alerts_after(2).await[0];
    assert_eq!(alert["annotations"]["target"], r"https://a.test/\n\u{3c}!channel>[a]\u{28}b)\u{60}\u{202e}");
    assert_eq!(alert["annotations"]["sandbox"], "é".repeat(128) + "...");
    assert!(!alert["labels"].to_string().contains(['é', '!']));
}

#[tokio::test]
async fn a_response_fires_and_a_release_does_not() {
    let (mut rig, mut response) =
        (Rig::new(Format::Webhook).await, event(1, "response noted other warning", 1));
    response.details = Some(Details::Response { by: "respond: freeze".to_owned(), note: None });
    for operation in [agent_api::Operation::Freeze, agent_api::Operation::Release] {
        rig.note(&Event { operation, ..response.clone() });
    }
    let [alert] = &rig.alerts_after(2).await[..] else { panic!("expected one alert") };
    assert_eq!([&alert["labels"]["response"], &alert["annotations"]["by"]], ["freeze", "respond: freeze"]);
}

#[tokio::test]
async fn a_wrong_state_fires_once_it_has_lasted_and_is_resolved_after_it() {
    let down = json!([{ "control": "file", "up": false, "unproven_hooks": ["file_open"] }]);
    let stray = json!([{ "id": "", "name": "", "policy": "p", "cause": "a virtual machine" }]);
    for (name, seconds, changes) in [
        ("EnforcementLost", 0, json!({ "controls": down })),
        ("PolicyRejected", 0, json!({ "policy_rejected": "line 3" })),
        ("SandboxNotCovered", 60, json!({ "not_covered": stray })),
        ("JournalFault", 60, json!({ "journal": { "stored": 0, "bytes": 0, "lost": 0, "fault": "full" } })),
        (
            "KubernetesFailing",
            300,
            json!({ "kubernetes": ClusterStatus { sources: [("nri".to_owned(), Some(String::new()))].into(), ..ClusterStatus::default() } }),
        ),
        ("EngineFailing", 120, json!({ "engines": [{ "socket": "/s", "state": "failing", "detail": "" }] })),
        (
            "OtlpFailing",
            600,
            json!({ "otlp": { "endpoint": "", "sent": 0, "lost": 0, "backlog": 0, "fault": "401" } }),
        ),
    ] {
        let (mut rig, wrong) = (Rig::new(Format::Webhook).await, status(changes));
        for _ in 0..seconds / 10 {
            rig.look(&wrong);
            assert_eq!(rig.news_after(10).await, SILENCE);
        }
        rig.look(&wrong);
        assert_eq!(rig.news_after(10).await, [format!("firing Paddock{name} 1")]);
        rig.look(&status(json!({})));
        assert_eq!(rig.news_after(60).await, [format!("resolved Paddock{name} 1")]);
    }
}

#[tokio::test]
async fn counters_fire_for_what_they_gain_even_between_two_daemons() {
    let mut rig = Rig::new(Format::Webhook).await;
    let lost = |ring: u64, subscriber: u64| {
        status(json!({ "events_lost": { "ring": ring, "subscriber": subscriber } }))
    };
    rig.look(&lost(5, 0));
    rig.look(&lost(5, 9));
    assert_eq!(rig.news_after(10).await, SILENCE);
    rig.restart();
    rig.look(&lost(8, 0));
    assert_eq!(rig.news_after(10).await, ["firing PaddockEventsLost 3"]);
    rig.look(&status(json!({ "hooks_repaired": 1, "policies": policies(&[], 2) })));
    assert_eq!(rig.news_after(10).await, ["firing PaddockHookRepaired 1", "firing PaddockUnguardedStart 2"]);
}

#[tokio::test]
async fn a_violation_whose_event_was_lost_fires_from_its_counter_and_a_told_one_does_not_fire_twice() {
    let mut rig = Rig::new(Format::Webhook).await;
    let counted =
        |count| status(json!({ "policies": policies(&[series(SECRET, count), series(WRITE, count)], 0) }));
    rig.look(&counted(3));
    rig.look(&counted(4));
    rig.note(&event(1, WRITE, 1));
    rig.look(&counted(4));
    assert_eq!(rig.news_after(10).await, ["firing PaddockSecretRead 1", "firing PaddockPolicyViolation 1"]);

    // One write in sixty has its event, and the earlier one is too old to be taken for another.
    (0..2).for_each(|_| rig.look(&counted(4)));
    rig.note(&event(1, WRITE, 1));
    (0..2).for_each(|_| rig.look(&status(json!({ "policies": policies(&[series(WRITE, 64)], 0) }))));
    assert_eq!(rig.news_after(10).await, ["firing PaddockWriteBurst 59", "firing PaddockPolicyViolation 59"]);
}
