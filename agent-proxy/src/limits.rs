//! Every bound on what a client or an upstream can make the proxy hold or wait for.

use std::time::Duration;

/// What hyper may buffer each way on one connection.
pub const BUFFER_BYTES: usize = 128 << 10;
pub const RELAY_BUFFER_BYTES: usize = 32 << 10;
pub const HEADER_LINES: usize = 128;
/// Concurrent streams on one HTTP/2 connection. RFC 9113 advises no fewer.
pub const STREAMS: u32 = 100;
/// The flow-control window of a stream from a client, which is on this machine.
pub const CLIENT_WINDOW_BYTES: u32 = 128 << 10;
/// The window of a stream from a server. A download gets one for each round trip, and every open stream can fill one.
pub const SERVER_WINDOW_BYTES: u32 = 256 << 10;
/// The idle connections to an HTTP/1.1 server that are kept for one HTTP/2 client.
pub const IDLE_UPSTREAMS: usize = 8;
/// How many times a body may have been compressed. Twice happens when a CDN compresses a stored gzip file again.
pub const CONTENT_CODINGS: usize = 2;
pub const DECODED_PIECE_BYTES: usize = 32 << 10;
/// The limit on the head of an upstream proxy's answer.
pub const CONNECT_RESPONSE_BYTES: usize = 16 << 10;
/// The wait for a lookup that an upstream proxy can do without. A resolver with no way out may never answer.
pub const OPTIONAL_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);
/// The longest registered method has 17 bytes.
pub const METHOD_BYTES: usize = 32;
/// The limit on a path, without its query. Few servers accept more.
pub const PATH_BYTES: usize = 8 << 10;
/// The limit on each text in a report, since any of them may quote the client.
pub const REPORTED_TEXT_BYTES: usize = 1024;
/// The limit on a ClientHello. Post-quantum key shares take 2 KiB.
pub const CLIENT_HELLO_BYTES: usize = 32 << 10;
/// How many addresses of one DNS name are tried.
pub const ADDRESSES: usize = 16;
/// Concurrent DNS lookups. Each occupies a thread until the resolver gives up, even if the proxy times out sooner.
pub const LOOKUPS_PER_SANDBOX: usize = 16;
/// The limit on connections that wait to be identified, and separately on those that are being rejected.
pub const PENDING_CONNECTIONS: usize = 256;
/// The minimum time between two log lines about the same kind of connection.
pub const WARNING_INTERVAL: Duration = Duration::from_secs(10);
pub const CACHED_CERTIFICATES: usize = 1024;
pub const PINNED_TOKENS: usize = 65_536;
/// A shorter secret would turn up in responses by chance.
pub const SHORTEST_SECRET: usize = 8;
pub const SECRET_BYTES: usize = 8 << 10;
/// How much of an unfinished word the redactor holds back, unless a secret is longer.
pub const HELD_WORD_BYTES: usize = 1024;
/// How many secrets of one credential are redacted from responses: the current one and the four before it.
pub const REMEMBERED_SECRETS: usize = 5;
pub const REMEMBERED_CREDENTIALS: usize = 1024;

/// The limits that tests override.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub head_bytes: usize,
    /// The timeout for a request's head, counted from the connection's start or the last response.
    pub head_timeout: Duration,
    /// The timeout for the ClientHello, and again for the rest of the TLS handshake.
    pub handshake_timeout: Duration,
    /// The timeout for each of the DNS lookup, the TCP connect and the upstream's TLS handshake.
    pub connect_timeout: Duration,
    /// The timeout with no traffic in either direction. A model may think for ten minutes before its first byte.
    pub idle_timeout: Duration,
    /// How long a closing connection is drained, so that a client that is still sending can read the last response.
    pub linger_timeout: Duration,
    pub connections: usize,
    pub connections_per_sandbox: usize,
    /// Each can hold a few MiB outside its streams, in HPACK's table and in its connections to the server.
    pub http2_connections_per_sandbox: usize,
    /// The last quarter of all connections is reserved for sandboxes that have fewer than this many.
    pub reserve_threshold: usize,
    /// The burst size of a sandbox's rate limit. A large npm install makes about this many requests.
    pub request_burst: u32,
    /// The interval between a sandbox's requests once its burst is used up.
    pub request_interval: Duration,
    /// How many rejected connections may wait on their sandbox's rate limit to be reported.
    pub waiting_rejects: usize,
    /// A sandbox's memory for Brotli windows and for decoded gRPC messages, whose sizes the server chooses.
    pub decoding_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            head_bytes: 64 << 10,
            head_timeout: Duration::from_secs(30),
            handshake_timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(15),
            idle_timeout: Duration::from_secs(15 * 60),
            linger_timeout: Duration::from_secs(2),
            connections: 4096,
            connections_per_sandbox: 256,
            http2_connections_per_sandbox: 32,
            reserve_threshold: 8,
            request_burst: 1000,
            request_interval: Duration::from_millis(5),
            waiting_rejects: 256,
            decoding_bytes: 64 << 20,
        }
    }
}
