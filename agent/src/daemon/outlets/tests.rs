use std::fs::{self, File};

use agent_api::testing::{allowed, denied, exec};
use agent_journal::{Filter, testing::State};
use serde_json::json;
use tempfile::NamedTempFile;
use tokio::sync::oneshot;

use super::*;
use crate::metrics;

fn outlets(state_dir: &Path, output: &Path) -> Outlets {
    let counter = || &*Box::leak(Box::new(AtomicU64::new(0)));
    let accounts = Accounts { unwritten: counter(), unprinted: counter(), lost_in_restarts: counter() };
    Outlets::printing_to(File::create(output).unwrap(), accounts, state_dir, Limits::default())
}

async fn sync(outlets: &Outlets) -> Synced {
    let (to, answer) = oneshot::channel();
    outlets.sync(to);
    answer.await.unwrap().unwrap()
}

fn status(outlets: &Outlets) -> Status {
    let mut status = serde_json::from_value(json!({
        "version": "1", "node": "node.test", "ready": true, "proven_at": "2026-01-01T00:00:00Z",
        "fork_counter": "kprobe", "controls": [], "policies": [], "sandboxes": [], "events_lost": {},
    }))
    .unwrap();
    outlets.add_to(&mut status);
    status
}

#[track_caller]
fn expect_metrics(status: &Status, lines: &[&str]) {
    let text = String::from_utf8(metrics::render(status).unwrap().into()).unwrap();
    lines.iter().for_each(|line| assert!(text.contains(&format!("\npaddock_{line}\n")), "{line} in {text}"));
}

#[test]
fn activity_is_stored_and_never_printed_and_crowds_out_no_violation() {
    let (state, output) = (State::empty(), NamedTempFile::new().unwrap());
    let mut outlets = outlets(state.path(), output.path());
    let (mut subscription, violation) = (outlets.subscribe(), denied("a", "/outside"));
    outlets.publish(vec![violation.clone()]);
    outlets.publish(vec![allowed("a", "/inside"); QUEUED + 1]);

    assert_eq!(*subscription.live.try_recv().unwrap(), violation);
    assert!(subscription.live.is_empty());
    assert_eq!(outlets.subscribe().recent, [Arc::new(violation.clone())]);
    outlets.close();
    assert_eq!(fs::read_to_string(output.path()).unwrap(), json_line(&violation) + "\n");
    assert_eq!(state.reader().extent().unwrap().events, QUEUED as u64 + 2);
}

#[tokio::test]
async fn subscribers_get_activity_as_it_is_stored() {
    let (state, output) = (State::empty(), NamedTempFile::new().unwrap());
    let mut outlets = outlets(state.path(), output.path());
    let mut subscription = outlets.subscribe();
    outlets.publish(vec![exec("a", &["tool", "--verbose"])]);
    assert_eq!(sync(&outlets).await, Synced { state_dir: state.path().to_owned(), fault: None });

    let (live, mut stored) = (subscription.activity.try_recv().unwrap(), Vec::new());
    state.reader().each(&Filter::default(), |entry| stored.push(Arc::new(entry.event))).unwrap();
    assert_eq!(live.details, exec("a", &["tool", "--verbose"]).details);
    assert_eq!(stored, [live]);
    let head = format!("journal_head {}", state.reader().extent().unwrap().head.id);
    expect_metrics(&status(&outlets), &["journal_up 1", "journal_events 1", &head]);
}

#[tokio::test]
async fn a_fault_of_the_journal_is_shown_and_stops_no_other_outlet() {
    let (no_folder, output) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
    let mut outlets = outlets(no_folder.path(), output.path());
    let violation = denied("a", "/outside");
    outlets.publish(vec![violation.clone(), allowed("a", "/inside")]);
    assert!(sync(&outlets).await.fault.unwrap().contains("cannot make"));

    assert!(agent_sys::wait_until(Duration::from_mins(1), || outlets.journal.health().lost > 0));
    let status = status(&outlets);
    assert!(status.ready);
    expect_metrics(&status, &["journal_up 0", "events_lost_total{stage=\"journal\"} 1"]);
    outlets.close();
    assert_eq!(fs::read_to_string(output.path()).unwrap(), json_line(&violation) + "\n");
}
