//! A new policy ends the tunnels and the requests that it refuses.

use std::net::Ipv4Addr;

use agent_common::violation::Kind;

use super::{
    peer::soon,
    rig::{Rig, World},
};
use crate::{Outcome, Passage};

async fn denial(rig: &Rig) -> String {
    match soon(rig.next_report()).await.outcome {
        Outcome::Denied(refusal) => refusal.rule.to_string(),
        other => panic!("{other:?}"),
    }
}

#[tokio::test]
async fn a_tunnel_outlasts_a_change_that_allows_it_and_no_other() {
    type Change = fn(&mut World);
    let changes: [(Change, &str); 3] = [
        (|world| world.passage = None, "no host"),
        (|world| world.passage = Some(Passage::Inspected), "more closely"),
        (|world| world.refused_addresses = vec![(Ipv4Addr::LOCALHOST, Kind::Private)], "no address"),
    ];
    for (change, cause) in changes {
        let rig = Rig::new(Passage::Open).await;
        let (mut client, mut server) = (rig.tunnel("api.test", "").await, rig.server().await);
        for _ in 0..2 {
            server.send("220").await;
            assert_eq!(client.bytes(3).await, b"220");
            rig.change_policy(|_| ());
        }
        rig.report();

        rig.change_policy(change);
        assert_eq!([client.rest().await, server.rest().await], [b""; 2]);
        assert!(denial(&rig).await.contains(cause));
    }
}

#[tokio::test]
async fn a_response_ends_when_its_credential_is_withdrawn() {
    let rig = Rig::with_credential().await;
    let (mut client, mut server, _) = rig.exchange("GET /events", "").await;
    server.send("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n").await;
    server.send_chunk("first\n").await;
    client.head().await;
    assert_eq!(client.chunk().await, "first\n");
    rig.world().reports.clear();

    rig.change_policy(|world| world.credentials.clear());
    assert_eq!([client.rest().await, server.rest().await], [b""; 2]);
    let is_told = |world: &World| format!("{:?}", world.reports).contains("its credential was withdrawn");
    soon(rig.until(is_told)).await;
}
