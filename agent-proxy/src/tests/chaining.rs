//! Connections through an upstream proxy. The test plays that proxy, and then the server inside its tunnel.

use std::{net::Ipv4Addr, time::Duration};

use agent_common::violation::Kind;
use base64::{Engine, engine::general_purpose::STANDARD};
use tokio::net::TcpListener;

use super::{
    fixture::{Fixture, SECRET, redacted, write_private},
    peer::{Message, Peer, with_timeout},
};
use crate::{
    Host, Inspection, Keys, UpstreamProxy,
    limits::{LOOKUPS_PER_SANDBOX, Limits},
};

const ESTABLISHED: &str = "HTTP/1.0 200 Connection established\r\nVia: corporate\r\n\r\n";

struct Chain {
    fixture: Fixture,
    corporate: TcpListener,
}

impl Chain {
    async fn new(inspection: Inspection, configure: impl FnOnce(&mut UpstreamProxy)) -> Self {
        Self::at("127.0.0.1", inspection, Limits::default(), configure).await
    }

    async fn at(
        host: &str,
        inspection: Inspection,
        limits: Limits,
        configure: impl FnOnce(&mut UpstreamProxy),
    ) -> Self {
        let corporate = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let url = format!("http://me:p%40ss:word@{host}:{}", corporate.local_addr().unwrap().port());
        let mut via = UpstreamProxy::parse(&url).unwrap();
        // Every server of these tests is on loopback.
        via.exceptions.clear();
        configure(&mut via);
        let fixture = Fixture::build(inspection, limits, Keys::ephemeral().unwrap(), Some(via)).await;
        Self { fixture, corporate }
    }

    /// Expects a CONNECT to the host, and answers it.
    async fn answer(&self, host: &str, answer: &str) -> (Peer, Message) {
        let mut peer = Peer::new(with_timeout(self.corporate.accept()).await.unwrap().0);
        let request = peer.head().await;
        assert_eq!(request.first_line(), self.fixture.fill(&format!("CONNECT {host}:PORT HTTP/1.1")));
        peer.send(answer).await;
        (peer, request)
    }

    async fn get(&self, scheme: &str, host: &str) -> Peer {
        self.fixture.client(&format!("GET {scheme}://{host}:PORT/ HTTP/1.0\r\n\r\n")).await
    }

    fn assert_unused(self) {
        assert!(self.corporate.into_std().unwrap().accept().is_err());
    }
}

fn basic(login: &str) -> [String; 1] {
    [format!("Basic {}", STANDARD.encode(login))]
}

#[tokio::test]
async fn the_upstream_proxy_gets_its_login_and_the_server_gets_the_secret() {
    let mut chain = Chain::new(Inspection::Inspected, |_| ()).await;
    chain.fixture = chain.fixture.add_credential();
    let mut client = chain.fixture.inspected("api.test").await;
    client.send(chain.fixture.request("GET /", "")).await;
    let (tunnel, connect) = chain.answer("api.test", ESTABLISHED).await;
    assert_eq!(connect.header("proxy-authorization"), basic("me:p@ss:word"));
    assert_eq!(connect.head.lines().count(), 3);
    let mut server = tunnel.accept_tls("api.test", &chain.fixture.public_ca).await.unwrap();
    let request = server.head().await;
    assert!(request.head.contains(SECRET) && request.header("proxy-authorization").is_empty());
    server.reply("", SECRET).await;
    client.message().await.assert(200, &redacted());
}

#[tokio::test]
async fn a_tunnel_goes_to_the_checked_addresses_and_loses_no_byte() {
    let chain = Chain::new(Inspection::Open, |_| ()).await;
    let [refused, down, up] = [2, 3, 4].map(|last| Ipv4Addr::new(127, 0, 0, last));
    chain.fixture.state().addresses = vec![refused, down, up];
    chain.fixture.state().refused_addresses = vec![(refused, Kind::Private)];
    let corporate = async {
        chain.answer("127.0.0.3", "HTTP/1.1 503 Down\r\n\r\n").await;
        let (mut server, _) = chain.answer("127.0.0.4", &ESTABLISHED[..9]).await;
        tokio::task::yield_now().await;
        server.send(format!("{}220", &ESTABLISHED[9..])).await;
        server
    };
    let (mut client, _server) = tokio::join!(chain.fixture.tunnel("api.test", ""), corporate);
    assert_eq!(client.bytes(3).await, b"220");
}

#[tokio::test]
async fn a_name_is_sent_only_if_the_policy_does_not_care_for_the_address() {
    for (scheme, resolves_names, is_restricted, is_by_name) in [
        ("https", false, false, true),
        ("http", false, false, false),
        ("http", true, false, true),
        ("https", true, true, false),
    ] {
        let chain = Chain::new(Inspection::Open, |via| via.resolves_names = resolves_names).await;
        chain.fixture.state().restricts_addresses = is_restricted;
        let _client = chain.get(scheme, "api.test").await;
        let _tunnel = chain.answer(if is_by_name { "api.test" } else { "127.0.0.1" }, ESTABLISHED).await;

        let mut client = chain.get(scheme, "missing.test").await;
        if is_by_name {
            chain.answer("missing.test", ESTABLISHED).await;
        } else {
            client
                .message()
                .await
                .assert(502, if is_restricted { "`within`" } else { "--upstream-proxy-resolves" });
        }
        chain.fixture.state().refused_addresses = vec![(Ipv4Addr::LOCALHOST, Kind::Private)];
        for host in ["api.test", "127.0.0.1"] {
            chain.get(scheme, host).await.message().await.assert(403, "no address");
        }
        chain.assert_unused();
    }
}

#[tokio::test]
async fn a_resolver_that_never_answers_does_not_stop_a_name_and_a_stricter_policy_ends_it() {
    let chain = Chain::new(Inspection::Open, |via| via.resolves_names = true).await;
    let (mut client, (mut server, _)) =
        tokio::join!(chain.fixture.tunnel("slow.test", ""), chain.answer("slow.test", ESTABLISHED));
    server.send("220").await;
    assert_eq!(client.bytes(3).await, b"220");
    chain.fixture.report();
    chain.fixture.change_policy(|state| state.restricts_addresses = true);
    assert_eq!(server.rest().await, b"");
    with_timeout(chain.fixture.until(|state| !state.reports.is_empty())).await;
    chain.fixture.assert_denied("the upstream proxy chose");
}

#[tokio::test]
async fn lookups_that_never_end_neither_hide_the_upstream_proxy_nor_skip_the_address_check() {
    let limits = Limits { connect_timeout: Duration::from_secs(3), ..Limits::default() };
    let chain = Chain::at("corporate.test", Inspection::Open, limits, |via| via.resolves_names = true).await;
    let mut clients = Vec::new();
    for _ in 0..LOOKUPS_PER_SANDBOX {
        clients.push(chain.get("http", "slow.test").await);
    }
    for _ in &clients {
        chain.answer("slow.test", ESTABLISHED).await;
    }
    chain.fixture.state().refused_addresses = vec![(Ipv4Addr::LOCALHOST, Kind::Private)];
    chain.get("http", "api.test").await.message().await.assert(504, "other lookups");
    chain.assert_unused();
}

#[tokio::test]
async fn a_refusal_gets_a_502_that_quotes_nothing_and_no_direct_connection_follows() {
    let chain = Chain::new(Inspection::Open, |_| ()).await;
    for (answer, cause) in [
        ("HTTP/1.1 407 p@ss\r\nX: p@ss\r\n\r\np@ss", "407 Proxy Authentication Required to CONNECT"),
        ("HTTP/1.1 403 No\r\n\r\n", "if it accepts only names"),
        ("p@ss\r\n\r\n", "not a valid HTTP response"),
        (&format!("HTTP/1.1 200 OK\r\nX: {}", "y".repeat(20_000)), "not a valid HTTP response"),
    ] {
        let mut client = chain.get("http", "api.test").await;
        let _tunnel = chain.answer("127.0.0.1", answer).await;
        let response = client.message().await;
        response.assert(502, cause);
        assert!(!format!("{response:?}{:?}", chain.fixture.report()).contains("p@ss"));
    }
    assert!(chain.fixture.upstream.into_std().unwrap().accept().is_err());
}

#[tokio::test]
async fn the_login_file_is_read_for_each_connection() {
    let directory = tempfile::tempdir().unwrap();
    let file = directory.path().join("login");
    write_private(&file, "\u{feff}me:one\r\n");
    let chain = Chain::new(Inspection::Open, |via| via.set_login_file(file.clone()).unwrap()).await;
    for (login, next) in [("me:one", "me:two"), ("me:two", "only-a-password")] {
        let _client = chain.get("http", "api.test").await;
        assert_eq!(
            chain.answer("127.0.0.1", ESTABLISHED).await.1.header("proxy-authorization"),
            basic(login)
        );
        write_private(&file, next);
    }
    chain
        .get("http", "api.test")
        .await
        .message()
        .await
        .assert(502, "the file with its password cannot be used");
    let error = UpstreamProxy::parse("proxy.test").unwrap().set_login_file(file).unwrap_err().to_string();
    assert!(error.contains("USER:PASSWORD") && !error.contains("only-a"), "{error}");
}

#[tokio::test]
async fn an_exception_is_reached_directly() {
    for exception in ["api.test", "127.0.0.0/8"] {
        let chain = Chain::new(Inspection::Open, |via| via.add_exceptions(exception).unwrap()).await;
        let _client = chain.get("http", "api.test").await;
        assert_eq!(chain.fixture.server().await.head().await.first_line(), "GET / HTTP/1.1");
        chain.assert_unused();
    }
}

#[test]
fn exceptions_have_the_syntax_of_no_proxy() {
    let mut via = UpstreamProxy::parse("proxy.test:3128").unwrap();
    via.add_exceptions(" .a.test,*.B.test c.test:443,,10.0.0.0/8, fd00::1,[fd00::2]:443").unwrap();
    let is_bypassed = |via: &UpstreamProxy, host, port| via.is_bypassed(&Host::parse(host).unwrap(), port);
    for host in [
        "a.test",
        "x.y.a.test",
        "x.b.test",
        "c.test",
        "10.1.2.3",
        "[fd00::1]",
        "[fd00::2]",
        "127.0.0.9",
        "[::1]",
    ] {
        assert!(is_bypassed(&via, host, 443), "{host}");
    }
    for host in ["xa.test", "a.test.example.org", "c.test", "192.0.2.1", "[fd00::2]"] {
        assert!(!is_bypassed(&via, host, 80), "{host}");
    }
    via.add_exceptions("*").unwrap();
    assert!(is_bypassed(&via, "xa.test", 80));
}
