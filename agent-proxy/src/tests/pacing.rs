//! How fast a sandbox can make events, and a stranger lines in the log.

use std::{fs, sync::Arc, time::Duration};

use tokio::time::Instant;

use super::{
    peer::soon,
    rig::{HOUR, Rig},
};
use crate::{
    Passage,
    limits::{ARRIVALS, Limits, WARNING_INTERVAL},
    pace::Pacer,
    tally::Tally,
};

const REFUSED: &str = "GET http://api.test:PORT/ HTTP/1.0\r\n\r\n";

/// What is sent, how many connections a sandbox may have, and the answer.
const EVENT_MAKERS: [(&str, usize, u16); 4] = [
    (REFUSED, 99, 403),
    ("CONNECT api.test:PORT HTTP/1.1\r\n\r\n", 99, 403),
    ("\0\r\n\r\n", 99, 400),
    (REFUSED, 0, 503),
];

async fn refusing(limits: Limits) -> Rig {
    let rig = Rig::limited(Passage::Open, Limits { request_burst: 1, ..limits }).await;
    rig.world().passage = None;
    rig
}

#[test]
fn a_sandbox_gets_a_burst_of_1000_and_then_200_a_second() {
    let (pacer, start) = (Pacer::new(&Limits::default()), Instant::now());
    let free_turns = |sandbox, seconds| {
        let now = start + Duration::from_secs(seconds);
        std::iter::from_fn(|| pacer.book(sandbox, now, Duration::ZERO)).count()
    };
    assert_eq!([free_turns(1, 0), free_turns(2, 0), free_turns(1, 1)], [1000, 1000, 200]);
    assert_eq!([(); 2].map(|()| pacer.book(2, start, HOUR).unwrap().as_millis()), [5, 10]);
    assert_eq!(free_turns(1, 3600), 1000);
    assert_eq!((free_turns(3, 7200), pacer.buckets()), (1000, 1));
}

#[tokio::test]
async fn a_sandbox_past_its_burst_waits_and_another_does_not() {
    for (request, connections_per_sandbox, status) in EVENT_MAKERS {
        let rig =
            refusing(Limits { request_interval: HOUR, connections_per_sandbox, ..Limits::default() }).await;
        rig.ask(request).await.assert(status, "");
        assert_eq!(rig.report().sandbox.id, 1.into());
        let _waiting = rig.client(request).await;
        soon(rig.until(|world| world.identified == 2)).await;
        rig.world().sandbox = Some(2);
        rig.ask(request).await.assert(status, "");
        assert_eq!(rig.report().sandbox.id, 2.into());
    }
}

#[tokio::test]
async fn what_had_to_wait_is_still_reported_though_its_client_has_left() {
    for (request, connections_per_sandbox, status) in EVENT_MAKERS {
        let rig = refusing(Limits { connections_per_sandbox, ..Limits::default() }).await;
        for _ in 0..20 {
            drop(rig.client(request).await);
        }
        soon(rig.until(|world| world.reports.len() == 20)).await;
        assert!(rig.world().reports.iter().all(|report| report.status == Some(status)));
    }
}

#[tokio::test]
async fn turned_away_connections_that_wait_are_bounded_and_keep_no_other_sandbox_out() {
    let rig =
        refusing(Limits { request_interval: HOUR, connections_per_sandbox: 0, ..Limits::default() }).await;
    for count in 1..=ARRIVALS + 1 {
        drop(rig.client(REFUSED).await);
        soon(rig.until(|world| world.identified == count)).await;
    }
    assert_eq!(soon(rig.next_report()).await.sandbox.id, 1.into());
    rig.ask(REFUSED).await.assert(503, "too many");
    rig.world().sandbox = Some(2);
    rig.ask(REFUSED).await.assert(503, "too many");
    assert_eq!(rig.report().sandbox.id, 2.into());
}

#[tokio::test]
async fn a_connection_from_no_sandbox_is_refused_and_logged_but_no_event() {
    let rig = Rig::new(Passage::Open).await;
    let log = rig.folder.path().join("log");
    let logger = tracing_subscriber::fmt().with_writer(Arc::new(fs::File::create(&log).unwrap())).finish();
    let _logging = tracing::subscriber::set_default(logger);
    rig.world().sandbox = None;
    rig.ask(REFUSED).await.assert(403, "try again");
    assert_eq!(rig.world().reports, []);
    let log = fs::read_to_string(log).unwrap();
    assert!(log.contains("WARN") && log.contains("1 unknown caller(s), the last from 127.0.0.1:"), "{log}");
}

#[test]
fn a_line_in_the_log_counts_all_since_the_last() {
    let (tally, start) = (Tally::default(), Instant::now());
    let later = start + WARNING_INTERVAL;
    assert_eq!(
        [start, start, start, later, later].map(|now| tally.add(now)),
        [Some(1), None, None, Some(3), None]
    );
}
