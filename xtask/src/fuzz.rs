//! Fuzzes the DNS parser that the programs run, with libFuzzer and stable Rust.

use anyhow::Result;
use xshell::cmd;

use crate::host::{Host, progress};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const COVERAGE: [&str; 7] = [
    "--cfg=fuzzing",
    "-Cdebug-assertions",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=4",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
];

/// What it finds, and the inputs for its next run, stay in `target/fuzz`.
pub fn run(host: &Host, seconds: u32) -> Result<()> {
    host.install(&["g++"])?;
    progress("building the fuzzer");
    let folder = host.target.join("fuzz");
    cmd!(host.sh, "cargo build --locked --release -p paddock-fuzz --features engine --target {TARGET} --target-dir {folder}")
        .env("CARGO_ENCODED_RUSTFLAGS", COVERAGE.join("\x1f"))
        .run()?;
    let corpus = host.sh.create_dir(folder.join("corpus"))?;
    let (fuzzer, limit) =
        (folder.join(TARGET).join("release/fuzz-dns"), format!("-max_total_time={seconds}"));
    let _inside = host.sh.push_dir(&folder);
    Ok(cmd!(host.sh, "{fuzzer} {limit} -max_len=2048 {corpus}").run()?)
}
