use agent_api::testing::{allowed, denied};

use super::*;

/// A server that talks to one client, with the daemon's end and the client's.
fn start() -> (mpsc::Receiver<Command>, Connection, Arc<AtomicU64>) {
    let ((commands, daemon), (near, far)) = (mpsc::channel(1), UnixStream::pair().unwrap());
    let server = Server { commands, missed: Arc::default() };
    let missed = Arc::clone(&server.missed);
    tokio::spawn(async move { server.answer(&mut Connection::new(far)).await });
    (daemon, Connection::new(near), missed)
}

#[tokio::test]
async fn a_subscriber_gets_what_it_lacks_and_violations_before_activity() {
    let (mut daemon, mut client, missed) = start();
    let recent = Vec::from_iter((1..4).map(|seq| Arc::new(Event { seq, ..denied("a", &seq.to_string()) })));
    let after = Some((2, recent[1].time));
    client.send(&Request::Events { follow: true, activity: true, after }).await.unwrap();
    let Some(Command::Subscribe(to)) = daemon.recv().await else { panic!("it did not subscribe") };
    let ((violations, live), (acts, activity)) = (broadcast::channel(1), broadcast::channel(1));
    for target in ["lost", "lost", "kept"] {
        acts.send(Arc::new(allowed("a", target))).unwrap();
    }
    violations.send(Arc::new(denied("a", "4"))).unwrap();
    assert!(to.send(Ok(Subscription { recent, live, activity })).is_ok());

    for expected in ["3", "4", "missed 2", "kept"] {
        match client.receive().await.unwrap() {
            Reply::Event(event) => assert_eq!(event.target.text(), expected),
            Reply::Missed(count) => assert_eq!(format!("missed {count}"), expected),
            reply => panic!("{reply:?}"),
        }
    }
    assert_eq!(missed.load(Ordering::Relaxed), 0, "only violations and requests count");
}

#[tokio::test]
async fn one_connection_may_sync_again_and_again() {
    let (mut daemon, mut client, _) = start();
    for fault in [None, Some("the disk is full".to_owned())] {
        let synced = Synced { state_dir: "/state".into(), fault };
        client.send(&Request::Sync).await.unwrap();
        let Some(Command::Sync(to)) = daemon.recv().await else { panic!("it did not ask") };
        to.send(Ok(synced.clone())).unwrap();
        assert!(matches!(client.receive().await.unwrap(), Reply::Synced(answer) if answer == synced));
    }
}
