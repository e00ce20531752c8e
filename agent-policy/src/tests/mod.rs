mod addresses;
mod containers;
mod errors;
mod exec;
mod forensics;
mod grants;
mod hosts;
mod hosts_file;
mod keys;
mod layer;
mod limits;
mod paths;
mod pods;
mod profiles;
mod programs;
mod remedies;
mod secret_sources;
mod selection;

use proptest::test_runner::{Config, RngSeed};

use super::{Compiled, Error, source};

const HEAD: &str = "version: 1\nname: test\n";

fn try_compile(body: &str) -> Result<Compiled, Error> {
    Compiled::new(source::parse(&format!("{HEAD}{body}"), "p.yaml")?.remove(0))
}

#[track_caller]
fn compile(body: &str) -> Compiled {
    try_compile(body).unwrap()
}

fn seeded() -> Config {
    Config { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
