//! What raises an alert, and what does not.

use agent_api::{ClusterStatus, Details};
use agent_common::violation::{Kind, Severity};

use super::*;
use crate::alerts::store::MAX_DETAILED;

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
            Kind::ExecDenied | Kind::ExecUnlisted | Kind::ExecWritable => Some("ForbiddenExec"),
            _ => Some("PolicyViolation"),
        };
        let (mut fixture, (control, reason, severity)) = (Fixture::new(Format::Webhook).await, kind.labels());
        let words = [control.name(), "denied", reason.name(), severity.name()].join(" ");
        fixture.record_event(&event(1, &words, if expected.is_some() { 1 } else { 1000 }));
        fixture.record_event(&event(1, "network allowed other warning", 1));
        let expected = Vec::from_iter(expected.map(|name| format!("firing Paddock{name} 1")));
        assert_eq!(fixture.notifications_after(2).await, expected, "{words}");
    }
}

#[tokio::test]
async fn fifty_writes_are_a_burst_and_a_trickle_is_not() {
    let mut fixture = Fixture::new(Format::Webhook).await;
    for _ in 0..10 {
        fixture.record_event(&event(1, WRITE, 15));
        assert!(!fixture.notifications_after(HOLD / 3).await.concat().contains("Burst"));
    }
    fixture.posts_after(HOLD).await;
    fixture.record_event(&event(1, WRITE, 49));
    fixture.record_event(&event(1, "file denied read_only warning", 1));
    assert_eq!(fixture.notifications_after(2).await[0], "firing PaddockWriteBurst 50");
}

#[tokio::test]
async fn a_flood_is_bounded_and_counted_and_hides_no_other_alert() {
    let mut fixture = Fixture::new(Format::Webhook).await;
    for sandbox in 0..1000 {
        let mut event = event(sandbox, "network denied unlisted warning", 1);
        event.sandbox.policy = format!("p{}", sandbox / 4);
        fixture.record_event(&event);
    }
    fixture.record_event(&event(1000, SECRET, 1));
    let alerts = fixture.alerts_after(2).await;
    assert_eq!((alerts.len(), &alerts[0]["labels"]["sandbox"]), (2 * MAX_DETAILED + 2, &json!("1000")));
    let count = |alert: &Value| alert["annotations"]["count"].as_str().unwrap().parse::<u64>().unwrap();
    assert_eq!(alerts.iter().map(count).sum::<u64>(), 1001);
}

#[tokio::test]
async fn text_from_a_sandbox_is_escaped_truncated_and_kept_out_of_labels() {
    let (mut fixture, mut hostile) = (Fixture::new(Format::Webhook).await, event(1, SECRET, 1));
    hostile.target = agent_api::Target::Path("https://a.test/\n<!channel>[a](b)`\u{202e}".to_owned());
    hostile.sandbox.name = "é".repeat(5000);
    fixture.record_event(&hostile);
    let alert = &fixture.alerts_after(2).await[0];
    assert_eq!(alert["annotations"]["target"], r"https://a.test/\n\u{3c}!channel>[a]\u{28}b)\u{60}\u{202e}");
    assert_eq!(alert["annotations"]["sandbox"], "é".repeat(128) + "...");
    assert!(!alert["labels"].to_string().contains(['é', '!']));
}

#[tokio::test]
async fn each_request_for_a_grant_is_posted_with_its_id() {
    let mut fixture = Fixture::new(Format::Webhook).await;
    for id in ["a1", "b2"] {
        let note = Some("<!channel>".to_owned());
        fixture.record_event(&Event {
            operation: agent_api::Operation::Ask,
            target: agent_api::Target::Scope(agent_api::Scope::Read("/data".to_owned())),
            details: Some(Details::Grant { id: id.to_owned(), by: None, note, until: None }),
            ..event(1, "grant noted other warning", 1)
        });
    }
    let alerts = fixture.alerts_after(2).await;
    assert_eq!(Vec::from_iter(alerts.iter().map(|alert| &alert["labels"]["request"])), ["a1", "b2"]);
    let annotations = ["target", "claimed_reason"].map(|name| &alerts[0]["annotations"][name]);
    assert_eq!(annotations, ["read /data", r"\u{3c}!channel>"]);
}

#[tokio::test]
async fn a_response_fires_and_a_release_does_not() {
    let (mut fixture, mut response) =
        (Fixture::new(Format::Webhook).await, event(1, "response noted other warning", 1));
    response.details = Some(Details::Response { by: "respond: freeze".to_owned(), note: None });
    for operation in [agent_api::Operation::Freeze, agent_api::Operation::Release] {
        fixture.record_event(&Event { operation, ..response.clone() });
    }
    let [alert] = &fixture.alerts_after(2).await[..] else { panic!("expected one alert") };
    assert_eq!([&alert["labels"]["response"], &alert["annotations"]["by"]], ["freeze", "respond: freeze"]);
}

#[tokio::test]
async fn an_unhealthy_state_fires_once_it_has_lasted_and_is_resolved_after_it() {
    let down = json!([{ "control": "file", "up": false, "unproven_hooks": ["file_open"] }]);
    let stray = json!([{ "id": "", "name": "", "policy": "p", "cause": "a virtual machine" }]);
    for (name, seconds, changes) in [
        ("EnforcementLost", 0, json!({ "controls": down })),
        ("CannotEnforce", 0, json!({ "controls": down, "not_ready": "no BTF", "cannot_enforce": "no BTF" })),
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
        let (mut fixture, wrong) = (Fixture::new(Format::Webhook).await, status(changes));
        for _ in 0..seconds / 10 {
            fixture.check_status(&wrong);
            assert_eq!(fixture.notifications_after(10).await, NOTHING);
        }
        fixture.check_status(&wrong);
        assert_eq!(fixture.notifications_after(10).await, [format!("firing Paddock{name} 1")]);
        fixture.check_status(&status(json!({})));
        assert_eq!(fixture.notifications_after(60).await, [format!("resolved Paddock{name} 1")]);
    }
}

#[tokio::test]
async fn a_counters_increase_fires_even_across_a_restart() {
    let mut fixture = Fixture::new(Format::Webhook).await;
    let lost = |ring: u64, subscriber: u64| {
        status(json!({ "events_lost": { "ring": ring, "subscriber": subscriber } }))
    };
    fixture.check_status(&lost(5, 0));
    fixture.check_status(&lost(5, 9));
    assert_eq!(fixture.notifications_after(10).await, NOTHING);
    fixture.restart();
    fixture.check_status(&lost(8, 0));
    assert_eq!(fixture.notifications_after(10).await, ["firing PaddockEventsLost 3"]);
    fixture.check_status(&status(json!({ "hooks_repaired": 1, "policies": policies(&[], 2) })));
    assert_eq!(
        fixture.notifications_after(10).await,
        ["firing PaddockHookRepaired 1", "firing PaddockUnguardedStart 2"]
    );
    fixture.check_status(&status(json!({ "skipped_runs": 4 })));
    assert_eq!(fixture.notifications_after(10).await, ["firing PaddockChecksSkipped 4"]);
}

#[tokio::test]
async fn a_violation_whose_event_was_lost_fires_from_its_counter_and_a_reported_one_does_not_fire_twice() {
    let mut fixture = Fixture::new(Format::Webhook).await;
    let counted =
        |count| status(json!({ "policies": policies(&[series(SECRET, count), series(WRITE, count)], 0) }));
    fixture.check_status(&counted(3));
    fixture.check_status(&counted(4));
    fixture.record_event(&event(1, WRITE, 1));
    fixture.check_status(&counted(4));
    assert_eq!(
        fixture.notifications_after(10).await,
        ["firing PaddockSecretRead 1", "firing PaddockPolicyViolation 1"]
    );

    // Only one write in sixty has an event, and the earlier event is too old to be credited to these.
    (0..2).for_each(|_| fixture.check_status(&counted(4)));
    fixture.record_event(&event(1, WRITE, 1));
    (0..2).for_each(|_| {
        fixture.check_status(&status(json!({ "policies": policies(&[series(WRITE, 64)], 0) })))
    });
    assert_eq!(
        fixture.notifications_after(10).await,
        ["firing PaddockWriteBurst 59", "firing PaddockPolicyViolation 59"]
    );
}
