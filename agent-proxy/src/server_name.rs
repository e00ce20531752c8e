//! Checks the SNI or `Host` in an open tunnel, as the kernel does for a direct connection, and with the same parser.

use agent_api::HostPort;
use agent_common::server_name::{Parser, Step};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use super::{Host, Inspection, Rules, limits::RELAY_BUFFER_BYTES, problem::Problem, stream::Stream};

/// Copies both ways until the client has named its server, or has turned out to speak neither TLS nor HTTP.
/// It cannot wait for that first: in another protocol, the client may be waiting for the server.
pub async fn relay_until_named(
    client: &mut Stream,
    upstream: &mut TcpStream,
    to: &HostPort,
    rules: &dyn Rules,
) -> Result<(), Problem> {
    let mut parser = Parser::new(to.port);
    let (mut request, mut answer) = (vec![0; RELAY_BUFFER_BYTES], vec![0; RELAY_BUFFER_BYTES]);
    let mut may_answer = true;
    loop {
        tokio::select! {
            length = client.read(&mut request) => {
                let bytes = &request[..length.map_err(|_| Problem::Disconnected)?];
                let is_ending = bytes.is_empty();
                let is_done = check_bytes(if is_ending && parser.awaits_line_break() { b"\n\n" } else { bytes }, &mut parser, to, rules)?;
                upstream.write_all(bytes).await.map_err(|_| Problem::Disconnected)?;
                if is_done || is_ending {
                    return Ok(());
                }
            }
            length = upstream.read(&mut answer), if may_answer => {
                let bytes = &answer[..length.map_err(|_| Problem::Disconnected)?];
                may_answer = !bytes.is_empty();
                let passed = if may_answer { client.write_all(bytes).await } else { client.shutdown().await };
                passed.map_err(|_| Problem::Disconnected)?;
            }
        }
    }
}

/// Checks the next bytes from the client. Returns whether the rest of the stream needs no checking.
fn check_bytes(
    mut bytes: &[u8],
    parser: &mut Parser,
    to: &HostPort,
    rules: &dyn Rules,
) -> Result<bool, Problem> {
    loop {
        match (parser.read(&mut bytes), &to.host) {
            (Step::More, _) => return Ok(false),
            (Step::Name, host) => {
                let name = parser.name().to_string();
                let needs_proxy = |named: &Host| {
                    rules
                        .inspection(named, to.port)
                        .is_ok_and(|(inspection, _)| inspection != Inspection::Open)
                };
                let is_allowed = match (host, Host::parse(&name)) {
                    (Host::Name(_), named) => named.as_ref() == Some(host),
                    (Host::Address(_), named) => {
                        !named.is_some_and(|named| named != *host && needs_proxy(&named))
                    }
                };
                if !is_allowed {
                    return Err(Problem::forbidden(format_args!(
                        "the tunnel to {host} carries a request for {name}"
                    )));
                }
            }
            (Step::Done, _) | (_, Host::Address(_)) => return Ok(true),
            (Step::Unnamed | Step::Malformed, host) => {
                return Err(Problem::forbidden(format_args!(
                    "the tunnel's first message does not name {host}"
                )));
            }
        }
    }
}
