//! Measures what the transparent proxy adds to TLS traffic that gets a credential. The client and the server are
//! both here, and do the same work with and without the proxy.

use std::{
    error::Error,
    fs,
    io::{self, BufRead, BufReader, Read, Write},
    net::{TcpListener, TcpStream},
    sync::Arc,
    thread,
    time::Duration,
};

use paddock_tests::{HOST, site};
use rustls::{
    ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned,
    pki_types::{CertificateDer, pem::PemObject},
};

use crate::{
    daemon::Daemon,
    fixture::{BASE, REFUSED, SANDBOX, cpu_time_of},
};

type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;

/// The server's self-signed certificate, which the daemon must trust.
pub const CERTIFICATE: &str = "/paddock-bench/api.pem";
const HOST_NAME: &str = "api.test";
/// As long as a model API's key.
const SECRET: &str = "sk-bench-0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
const EVENT: &str = "event: content_block_delta\ndata: {\"type\":\"content_block_delta\",\"index\":0,\
                     \"delta\":{\"type\":\"text_delta\",\"text\":\" the next word\"}}\n\n";
const MIB: usize = 1 << 20;
const RUNS: usize = 3;

/// Each kind of traffic, its label, and how many units of it are measured.
const KINDS: [(&str, &str, usize); 4] = [
    ("connections", "HTTPS request with a credential, on a new connection", 20),
    ("requests", "HTTPS request with a credential, on a kept connection", 400),
    ("events", "One server-sent event in a stream with a credential", 2000),
    ("mebibytes", "One MiB of a download with a credential", 16),
];

/// Returns each label, with the cost that the proxy adds to one unit. Call it before the proxy has started, as that
/// reads its root certificates only once.
pub fn added_costs(daemon: &Daemon) -> Vec<(&'static str, f64)> {
    let address = site(2);
    HOST.sh(&format!("ip address add {address} dev lo; (umask 77; echo {SECRET} >{BASE}/key)"));
    start_server().expect("a server");
    let mut resolver = HOST.spawn(&format!("exec dns serve {REFUSED}"));
    resolver.wait_for("serving");

    let credential = format!("{{ host: {HOST_NAME}, file: {BASE}/key, scheme: Bearer }}");
    let [direct, proxied] = [("", CERTIFICATE), (&credential, "/run/paddock-trust/ca.pem")].map(|(credential, trusted)| {
        daemon.apply(&format!(
            "{{ version: 1, name: bench, match: [cgroup: {BASE}/sandboxes/*], credentials: [{credential}],
               network: {{ resolvers: [{REFUSED}], allow: [{{ host: {HOST_NAME}, within: [{address}] }}] }} }}"
        ));
        KINDS.map(|(kind, _, count)| {
            SANDBOX.sh(&format!("dns udp {REFUSED}:53 {HOST_NAME}"));
            let cost = |count: usize| cpu_time_of(|| drop(SANDBOX.sh(&format!("exec bench fetch {kind} {count} {trusted}"))));
            // The cheapest run is one without a self-test, and without what is done only once.
            let least = |count| (0..RUNS).map(|_| cost(count)).fold(f64::INFINITY, f64::min);
            // A single unit pays for the process and its first connection.
            let [one, many] = [1, count + 1].map(least);
            (many - one) / count as f64
        })
    });
    (0..KINDS.len()).map(|index| (KINDS[index].1, proxied[index] - direct[index])).collect()
}

#[expect(deprecated, reason = "the proxy has no post-quantum key exchange either")]
fn start_server() -> Outcome<()> {
    let identity = rcgen::generate_simple_self_signed([HOST_NAME.to_owned()])?;
    fs::write(CERTIFICATE, identity.cert.pem())?;
    let config = ServerConfig::builder().with_no_client_auth();
    let mut config = config.with_single_cert(vec![identity.cert.into()], identity.signing_key.into())?;
    // The proxy resumes no session either. Otherwise the client's full handshake would count as the proxy's cost.
    config.send_tls13_tickets = 0;
    let config = Arc::new(config);
    let listener = TcpListener::bind((site(2), 443))?;
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let config = Arc::clone(&config);
            thread::spawn(move || -> Outcome<()> {
                stream.set_nodelay(true)?;
                Ok(serve(BufReader::new(StreamOwned::new(ServerConnection::new(config)?, stream)))?)
            });
        }
    });
    Ok(())
}

fn read_head(stream: &mut impl BufRead) -> Vec<String> {
    stream.lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect()
}

/// The piece that a response of this kind repeats.
fn piece(kind: &str) -> String {
    EVENT.repeat(if kind == "mebibytes" { MIB / EVENT.len() } else { 1 })
}

/// Answers each `GET /KIND/COUNT` with that many pieces. Events are sent one by one, as a model produces them.
fn serve(mut stream: BufReader<impl Read + Write>) -> io::Result<()> {
    while let Some(start) = read_head(&mut stream).first() {
        let [_, _, kind, count, ..] = Vec::from_iter(start.split([' ', '/']))[..] else { break };
        let (piece, count, out) = (piece(kind), count.parse().map_err(io::Error::other)?, stream.get_mut());
        let mut unsent = format!("HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n", piece.len() * count);
        for _ in 0..count {
            unsent += &piece;
            out.write_all(std::mem::take(&mut unsent).as_bytes())?;
            if kind == "events" {
                thread::sleep(Duration::from_millis(2));
            }
        }
    }
    Ok(())
}

/// The client. It trusts only the certificate in `trusted`, which shows whether the proxy was in between.
#[expect(deprecated, reason = "the proxy has no post-quantum key exchange either")]
pub fn fetch(kind: &str, count: usize, trusted: &str) -> Outcome<()> {
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_slice(&fs::read(trusted)?).map_err(|error| error.to_string())?)?;
    let config = Arc::new(ClientConfig::builder().with_root_certificates(roots).with_no_client_auth());
    let [connections, requests, pieces] = match kind {
        "connections" => [count, 1, 1],
        "requests" => [1, count, 1],
        _ => [1, 1, count],
    };
    let request =
        format!("GET /{kind}/{pieces} HTTP/1.1\r\nHost: {HOST_NAME}\r\nAuthorization: Bearer none\r\n\r\n");
    let length = (piece(kind).len() * pieces) as u64;
    for _ in 0..connections {
        let stream = TcpStream::connect((site(2), 443))?;
        stream.set_nodelay(true)?;
        let connection = ClientConnection::new(Arc::clone(&config), HOST_NAME.try_into()?)?;
        let mut stream = BufReader::new(StreamOwned::new(connection, stream));
        for _ in 0..requests {
            stream.get_mut().write_all(request.as_bytes())?;
            assert_eq!(read_head(&mut stream)[0], "HTTP/1.1 200 OK");
            assert_eq!(io::copy(&mut stream.by_ref().take(length), &mut io::sink())?, length);
        }
    }
    Ok(())
}
