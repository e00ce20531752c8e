//! Each test plays both the client and the upstream, on loopback, with a real proxy between them.

mod bounds;
mod chaining;
mod compression;
mod credentials;
mod echoes;
mod fixture;
mod grpc;
mod http2;
mod http2_bounds;
mod inspection;
mod keys;
mod parsing;
mod peer;
mod plain;
mod policy_changes;
mod rate_limits;
mod redaction;
mod redirected;
mod streams;
mod suppliers;
mod tokens;
mod tunnels;
mod websockets;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
