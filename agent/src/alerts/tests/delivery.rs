//! What is posted, when, and what happens when it is not taken.

use super::*;

#[tokio::test]
async fn alertmanager_gets_one_grouped_alert_that_is_renewed_and_then_resolved() {
    let mut rig = Rig::new(Format::Alertmanager).await;
    rig.note(&event(7, SECRET, 1));
    assert_eq!(rig.posts_after(1).await, SILENCE);
    rig.note(&event(7, SECRET, 4));
    let expected = json!([{
        "labels": {
            "alertname": "PaddockSecretRead", "severity": "critical", "instance": agent_sys::node_name(),
            "policy": "p", "sandbox": "7", "control": "file", "action": "denied", "reason": "secret",
        },
        "annotations": {
            "summary": "A sandbox tried to open a secret file (stopped)",
            "runbook": "dashboards/runbooks.md#paddocksecretread",
            "sandbox": "/sandboxes/s7", "command": "cat", "operation": "write", "target": "/root/.ssh/id",
            "rule": "files.secret", "count": "5",
        },
        "startsAt": "2026-01-31T12:00:00Z", "endsAt": "2026-01-31T12:05:01Z",
    }]);
    assert_eq!(rig.posts_after(1).await, [expected]);
    assert_eq!(rig.posts_after(59).await, SILENCE);
    assert_eq!(rig.alerts_after(59).await[0]["endsAt"], "2026-01-31T12:06:00Z");
    assert_eq!(rig.alerts_after(183).await[0]["endsAt"], "2026-01-31T12:05:02Z");
    assert_eq!(rig.posts_after(3600).await, SILENCE);
}

#[tokio::test]
async fn a_webhook_hears_of_an_incident_once_and_of_its_end_from_the_next_daemon() {
    let mut rig = Rig::new(Format::Webhook).await;
    rig.note(&event(7, SECRET, 1));
    rig.note(&event(7, "bpf audited other critical", 1));
    let [post] = &rig.posts_after(2).await[..] else { panic!("expected one post") };
    assert_eq!((&post["status"], &post["commonLabels"]["sandbox"]), (&json!("firing"), &json!("7")));
    assert!(post["commonLabels"]["alertname"].is_null());
    let summary = post["alerts"][1]["annotations"]["summary"].as_str().unwrap();
    assert!(summary.ends_with("(only observed, NOT stopped)"), "{summary}");

    assert_eq!(rig.news_after(100).await, SILENCE);
    rig.note(&event(7, SECRET, 2));
    rig.restart();
    assert_eq!(rig.news_after(100).await, SILENCE);
    assert_eq!(rig.news_after(100).await, ["firing PaddockSecretRead 3", "resolved PaddockEscapeAttempt 1"]);
    assert_eq!(rig.posts_after(100).await[0]["status"], "resolved");
    rig.note(&event(7, SECRET, 1));
    assert_eq!(rig.news_after(2).await, ["firing PaddockSecretRead 1"]);
}

#[tokio::test]
async fn an_alert_that_waited_out_an_outage_still_fires_and_one_that_waited_an_hour_is_given_up() {
    let mut rig = Rig::new(Format::Webhook).await;
    rig.note(&event(7, SECRET, 1));
    for code in [401, 503, 302] {
        rig.mock.answer(code, &[], "");
        assert_eq!(rig.posts_after(HOLD).await.len(), 1);
        assert!(rig.courier.shared.lock().fault.as_ref().unwrap().contains(&code.to_string()));
    }
    assert_eq!(rig.news_after(1).await, ["firing PaddockSecretRead 1"]);
    assert_eq!(rig.courier.shared.lock().fault, None);
    assert_eq!(rig.news_after(HOLD - 1).await, SILENCE);
    assert_eq!(rig.news_after(1).await, ["resolved PaddockSecretRead 1"]);

    rig.note(&event(8, SECRET, 1));
    assert_eq!(rig.news_after(HOLD + 3600).await, SILENCE);
    assert_eq!(rig.courier.shared.lock().book.abandoned, 1);
}

#[tokio::test]
async fn a_violation_during_the_post_of_an_end_fires_anew() {
    let mut rig = Rig::new(Format::Webhook).await;
    rig.note(&event(7, SECRET, 1));
    rig.posts_after(2).await;
    rig.now += Duration::from_secs(HOLD);
    let ended = rig.courier.shared.lock().book.due(rig.format.pace(), false, rig.now);
    rig.note(&event(7, SECRET, 1));
    rig.courier.shared.lock().book.settle(&ended[0], rig.now);
    assert_eq!(rig.news_after(2).await, ["firing PaddockSecretRead 2"]);
}

#[tokio::test]
async fn a_daemon_that_stops_posts_what_it_has_whatever_state_its_file_was_in() {
    let rig = Rig::new(Format::Webhook).await;
    let folder = agent_journal::folder(rig.state.path());
    std::fs::create_dir(&folder).and_then(|()| std::fs::write(folder.join("alerts.json"), "{")).unwrap();
    let alerter = Alerter::start(rig.courier, mpsc::channel(1).0).unwrap();
    alerter.note(&event(7, SECRET, 1));
    let stop = move || {
        let mut alerter = alerter;
        alerter.worker.close(Duration::from_secs(60));
    };
    tokio::task::spawn_blocking(stop).await.unwrap();
    assert_eq!(rig.mock.requests().len(), 1);
    assert_eq!(courier(&rig.mock, rig.format, &rig.state, rig.now).shared.lock().book.firing(), 1);
}

#[tokio::test]
async fn a_step_of_the_clock_neither_drops_an_alert_nor_keeps_it_firing() {
    for (years, restarts) in [(1, false), (-1, false), (1, true), (-1, true)] {
        let (mut rig, step) =
            (Rig::new(Format::Webhook).await, jiff::SignedDuration::from_hours(years * 365 * 24));
        let booted_at = rig.now;
        rig.courier.shared.lock().book.follow_clock(booted_at);
        rig.note(&event(7, SECRET, 1));
        rig.now += step;
        if restarts {
            rig.restart();
        }
        rig.courier.shared.lock().book.follow_clock(booted_at + step);
        assert_eq!(rig.news_after(2).await, ["firing PaddockSecretRead 1"], "{years} {restarts}");
        assert_eq!(rig.news_after(HOLD).await, ["resolved PaddockSecretRead 1"], "{years} {restarts}");
    }
}
