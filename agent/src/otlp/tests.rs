//! Real journals, and a mock collector.

use std::{fs, thread, time::Duration};

use agent_api::{
    Details, Event,
    testing::{allowed, denied, event, exec, policy},
};
use agent_journal::{
    Limits,
    testing::{SMALL, State, store},
};
use serde_json::{Value, json};

use super::*;
use crate::http_client::mock::Mock;

/// `store` has a runtime of its own, so it needs another thread.
fn add(state: &State, limits: Limits, events: impl IntoIterator<Item = Event> + Send) {
    thread::scope(|scope| drop(scope.spawn(|| store(&state.start(limits), events))));
}

fn deny(state: &State, targets: &[&str]) {
    add(state, Limits::default(), targets.iter().map(|target| denied("a", target)));
}

fn shipper(url: &Url, state: &State, otlp_activity: bool) -> Shipper {
    let options = Options { otlp_endpoint: Some(url.clone()), otlp_headers: None, otlp_activity };
    options.check(state.path()).unwrap().unwrap()
}

fn records(mock: &Mock) -> Vec<Value> {
    let bodies =
        mock.requests().into_iter().map(|request| serde_json::from_slice::<Value>(request.body()).unwrap());
    let nodes = bodies.flat_map(|body| body["resourceLogs"].as_array().unwrap().clone());
    nodes.flat_map(|node| node["scopeLogs"][0]["logRecords"].as_array().unwrap().clone()).collect()
}

fn attribute<'a>(owner: &'a Value, key: &str) -> &'a Value {
    let found = owner["attributes"].as_array().unwrap().iter().find(|attribute| attribute["key"] == key);
    found.map_or(&Value::Null, |attribute| &attribute["value"])
}

fn text<'a>(record: &'a Value, key: &str) -> &'a str {
    attribute(record, key)["stringValue"].as_str().unwrap()
}

fn targets(mock: &Mock) -> Vec<String> {
    records(mock).iter().map(|record| text(record, "paddock.target").to_owned()).collect()
}

/// Sent, lost and waiting.
fn counts(shipper: &Shipper) -> [u64; 3] {
    let status = shipper.status.borrow();
    [status.sent, status.lost, status.backlog]
}

#[tokio::test]
async fn a_violation_becomes_a_log_record() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let time = jiff::Timestamp::now();
    let hostile = Event {
        time,
        severity: agent_common::violation::Severity::Critical,
        count: 3,
        ..denied("a", "/x\n\"y")
    };
    add(&state, Limits::default(), [hostile]);
    shipper(&mock.url, &state, false).round().await.unwrap();

    let [request] = &mock.requests()[..] else { panic!("expected one request") };
    assert_eq!((request.method().as_str(), request.uri().path()), ("POST", "/v1/logs"));
    let node = &serde_json::from_slice::<Value>(request.body()).unwrap()["resourceLogs"][0];
    assert_eq!(
        ["service.name", "host.name"].map(|key| text(&node["resource"], key)),
        ["paddock", "node.test"]
    );
    let record = &node["scopeLogs"][0]["logRecords"][0];
    assert_eq!(record["timeUnixNano"], time.as_nanosecond().to_string());
    assert_eq!(
        (&record["severityNumber"], &record["eventName"]),
        (&json!(17), &json!("paddock.file.create"))
    );
    assert!(record["body"]["stringValue"].as_str().unwrap().starts_with(r#"denied create /x\n"y by sh"#));
    assert_eq!(
        ["paddock.target", "paddock.sandbox.name"].map(|key| text(record, key)),
        ["/x\n\"y", "/sandboxes/a"]
    );
    assert_eq!(attribute(record, "paddock.count"), &json!({ "intValue": "3" }));
}

#[tokio::test]
async fn activity_goes_only_on_request_and_redacted() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let details = Some(Details::Response { by: "root".to_owned(), note: None });
    let freeze = Event { details, ..event("a", "noted response freeze", "frozen") };
    let events = [policy("a", "/w"), exec("a", &["curl", "--password=hunter2"]), denied("a", "/1"), freeze];
    add(&state, Limits::default(), events.clone());
    shipper(&mock.url, &state, false).round().await.unwrap();
    assert_eq!(targets(&mock), ["/1", "frozen"]);

    add(&state, Limits::default(), events);
    let mut all = shipper(&mock.url, &state, true);
    all.round().await.unwrap();
    let records = records(&mock);
    assert_eq!(counts(&all), [4, 0, 0]);
    assert!(!records[0].to_string().contains("/w"));
    let args = &attribute(&records[1], "paddock.details.exec.args")["arrayValue"]["values"];
    assert_eq!(args, &json!([{ "stringValue": "curl" }, { "stringValue": "--password=***" }]));
}

#[tokio::test]
async fn it_resumes_after_an_outage_and_a_restart_with_the_same_ids() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let names = Vec::from_iter((0..600).map(|number| format!("/{number}")));
    add(&state, Limits::default(), names.iter().map(|name| denied("a", name)));
    let mut first = shipper(&mock.url, &state, false);
    mock.answer(200, &[], "{}");
    mock.answer(503, &[("retry-after", "7")], "");
    assert_eq!(first.round().await.unwrap_err().retry_after, Some(Duration::from_secs(7)));
    assert_eq!(counts(&first), [512, 0, 88]);
    let refused = records(&mock).split_off(512);
    mock.answer(401, &[], "");
    first.round().await.unwrap_err();
    assert_eq!((counts(&first), records(&mock).len()), ([512, 0, 88], 88));

    let mut second = shipper(&mock.url, &state, false);
    second.round().await.unwrap();
    second.round().await.unwrap();
    let identify = |records: &[Value]| {
        Vec::from_iter(
            records.iter().map(|it| ["paddock.target", "log.record.uid"].map(|key| text(it, key).to_owned())),
        )
    };
    assert_eq!(identify(&records(&mock)), identify(&refused));
    assert_eq!((text(&refused[0], "paddock.target"), counts(&second)), ("/512", [88, 0, 0]));
}

#[tokio::test]
async fn what_the_collector_rejects_is_counted_and_not_sent_again() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let mut shipper = shipper(&mock.url, &state, false);
    let partial = r#"{"partialSuccess":{"rejectedLogRecords":"1","errorMessage":"too old"}}"#;
    let echo = r#"{"message":"who is ghp_a1a1a1a1a1a1a1a1a1?"}"#;
    for (status, body, expected, fault) in [
        (400, r#"{"message":"no"}"#, [0, 2, 0], Some("the collector answered 400 Bad Request: no")),
        (200, partial, [1, 3, 0], Some("the collector rejected some events: too old")),
        (200, r#"{"partialSuccess":{}}"#, [3, 3, 0], None),
        (422, echo, [3, 5, 0], Some("the collector answered 422 Unprocessable Entity: who is ghp_***?")),
    ] {
        deny(&state, &["/1", "/2"]);
        mock.answer(status, &[], body);
        shipper.round().await.unwrap();
        assert_eq!((counts(&shipper), shipper.status.borrow().fault.as_deref()), (expected, fault));
        assert_eq!(targets(&mock), ["/1", "/2"]);
    }
}

#[tokio::test]
async fn only_what_was_pruned_before_it_was_sent_is_lost() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let mut shipper = shipper(&mock.url, &state, false);
    deny(&state, &["/early"]);
    shipper.round().await.unwrap();
    assert_eq!(targets(&mock), ["/early"]);

    let long = "/x".repeat(2000);
    add(&state, SMALL, (0..400).flat_map(|_| [denied("a", &long), allowed("a", "/w")]));
    shipper.round().await.unwrap();
    let mut records = records(&mock);
    let (gap, lost) = (records.pop().unwrap(), 400 - records.len() as u64);
    assert!(lost > 0);
    assert_eq!(counts(&shipper)[1..], [lost, 0]);
    assert_eq!(text(&gap, "paddock.target"), "otlp");
    assert_eq!(attribute(&gap, "paddock.count")["intValue"], lost.to_string());
}

#[tokio::test]
async fn a_replaced_journal_is_a_gap_and_is_sent_from_its_start() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let mut shipper = shipper(&mock.url, &state, false);
    deny(&state, &["/1", "/2"]);
    mock.answer(429, &[], "");
    shipper.round().await.unwrap_err();
    mock.requests();

    fs::remove_dir_all(state.path().join("journal")).unwrap();
    deny(&state, &["/3", "/4", "/5"]);
    shipper.round().await.unwrap();
    assert_eq!((targets(&mock).join(" "), counts(&shipper)), ("otlp /3 /4 /5".to_owned(), [4, 2, 0]));
}

#[tokio::test]
async fn neither_a_damaged_record_nor_a_damaged_cursor_blocks_later_events() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    let mut first = shipper(&mock.url, &state, false);
    deny(&state, &["/1"]);
    first.round().await.unwrap();
    fs::write(state.path().join(cursor::FILE), "{").unwrap();
    let mut second = shipper(&mock.url, &state, false);
    second.round().await.unwrap();
    assert_eq!(targets(&mock), ["/1", "/1"]);

    deny(&state, &["/2"]);
    state.sql().execute("UPDATE records SET body = '{' WHERE instr(body, '/2')", []).unwrap();
    second.round().await.unwrap();
    deny(&state, &["/3"]);
    second.round().await.unwrap();
    assert_eq!((targets(&mock).join(" "), counts(&second)[1]), ("otlp /3".to_owned(), 1));
}

#[tokio::test]
async fn its_thread_sends_the_last_events_as_it_stops() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    deny(&state, &["/first"]);
    let exporter = Exporter::start(shipper(&mock.url, &state, false)).unwrap();
    let mut status = exporter.status.clone();
    status.wait_for(|status| status.sent == 1).await.unwrap();
    deny(&state, &["/last"]);
    tokio::task::spawn_blocking(|| drop(exporter)).await.unwrap();
    status.wait_for(|status| status.sent == 2).await.unwrap();
    assert_eq!(targets(&mock), ["/first", "/last"]);
}

#[tokio::test]
async fn a_journal_that_was_first_seen_empty_is_not_taken_for_a_replaced_one() {
    let (mock, state) = (Mock::start(None).await, State::empty());
    state.create_without_commit();
    let mut shipper = shipper(&mock.url, &state, false);
    shipper.round().await.unwrap();

    deny(&state, &["/1"]);
    shipper.round().await.unwrap();
    assert_eq!((targets(&mock).join(" "), counts(&shipper)), ("/1".to_owned(), [1, 0, 0]));
}
