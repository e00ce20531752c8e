//! Each test plays both the client and the upstream, on loopback, with a real proxy between them.

mod bounds;
mod credentials;
mod echoes;
mod inspection;
mod keys;
mod pacing;
mod parsing;
mod peer;
mod plain;
mod rig;
mod scrubbing;
mod tightening;
mod tokens;
mod tunnels;

use proptest::test_runner::{Config, RngSeed};

fn seeded() -> Config {
    Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
