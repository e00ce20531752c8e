//! Every bound on what a client or an upstream can make the proxy hold or wait for.

use std::time::Duration;

/// What hyper may buffer each way on one connection.
pub const BUFFER_BYTES: usize = 128 << 10;
pub const RELAY_BUFFER_BYTES: usize = 32 << 10;
pub const HEADER_LINES: usize = 128;
/// The longest registered method has 17.
pub const METHOD_BYTES: usize = 32;
/// Without the query. Few servers take more.
pub const PATH_BYTES: usize = 8 << 10;
/// Each text in a report, since any may quote the client.
pub const REPORTED_TEXT_BYTES: usize = 1024;
/// Post-quantum key shares take 2 KiB.
pub const HELLO_BYTES: usize = 32 << 10;
/// The addresses of one name that are tried.
pub const ADDRESSES: usize = 16;
/// Each takes a thread until the resolver gives up, however soon the proxy does.
pub const LOOKUPS_PER_SANDBOX: usize = 16;
/// Connections that wait to be identified, and as many again that are being turned away.
pub const ARRIVALS: usize = 256;
/// Between two lines in the log about the same kind of connection.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);
pub const CACHED_CERTIFICATES: usize = 1024;
pub const PINNED_TOKENS: usize = 65_536;
/// A shorter secret would turn up in responses by chance.
pub const SHORTEST_SECRET: usize = 8;
pub const SECRET_FILE_BYTES: usize = 8 << 10;
/// How much of an unfinished word waits for its rest, unless a secret needs more.
pub const HELD_WORD_BYTES: usize = 1024;
/// The secrets of one credential that are looked for in responses: the current one and four before it.
pub const REMEMBERED_SECRETS: usize = 5;
pub const REMEMBERED_CREDENTIALS: usize = 1024;

/// Those that tests shorten.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub head_bytes: usize,
    /// For a request's head, counted from the connection's start or the last response.
    pub head_time: Duration,
    /// For the TLS hello, and again for the rest of the handshake.
    pub hello_time: Duration,
    /// For each of the look-up, the connection and the upstream's handshake.
    pub connect_time: Duration,
    /// With no byte either way. A model may think for ten minutes before its first.
    pub idle_time: Duration,
    /// For a client to read the last answer while it is still sending.
    pub parting_time: Duration,
    pub connections: usize,
    pub connections_per_sandbox: usize,
    /// The last quarter of all connections is for sandboxes that have fewer than this.
    pub modest_connections: usize,
    /// The requests that a sandbox may make at once. A large npm install has about as many.
    pub request_burst: u32,
    /// Between its requests after those.
    pub request_interval: Duration,
    /// Connections that are turned away, and wait for their sandbox's turn to be reported.
    pub waiting_rejects: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            head_bytes: 64 << 10,
            head_time: Duration::from_secs(30),
            hello_time: Duration::from_secs(10),
            connect_time: Duration::from_secs(15),
            idle_time: Duration::from_secs(15 * 60),
            parting_time: Duration::from_secs(2),
            connections: 4096,
            connections_per_sandbox: 256,
            modest_connections: 8,
            request_burst: 1000,
            request_interval: Duration::from_millis(5),
            waiting_rejects: 256,
        }
    }
}
