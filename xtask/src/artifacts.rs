//! The binaries that go into a guest.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader},
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::{Cmd, cmd};

use crate::host::{Host, progress};

/// Executables by name.
pub type Artifacts = BTreeMap<String, PathBuf>;

/// Links statically, so that the host's C library need not match the guest's.
pub fn for_guest(host: &Host) -> Result<Artifacts> {
    progress("building Paddock and its scenarios");
    let build = cmd!(host.sh, "cargo build --locked --release --target x86_64-unknown-linux-gnu")
        .args([
            "-p",
            "paddock",
            "-p",
            "paddock-tests",
            "--bins",
            "--test",
            "scenarios",
            "--test",
            "observers",
        ])
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static");
    executables(build, |_| true).map(Artifacts::from_iter)
}

pub fn unit_tests(host: &Host) -> Result<Vec<(String, PathBuf)>> {
    progress("building the unit tests");
    executables(cmd!(host.sh, "cargo test --locked --workspace --no-run"), |built| {
        built["profile"]["test"] == true
    })
}

fn executables(build: Cmd<'_>, wanted: fn(&Value) -> bool) -> Result<Vec<(String, PathBuf)>> {
    let mut cargo = Command::from(build.arg("--message-format=json-render-diagnostics"));
    let mut cargo = cargo.stdout(Stdio::piped()).spawn()?;
    let mut found = Vec::new();
    for line in BufReader::new(cargo.stdout.take().context("cargo has no output")?).lines() {
        let message: Value = serde_json::from_str(&line?)?;
        if let (Some(name), Some(path)) = (message["target"]["name"].as_str(), message["executable"].as_str())
            && wanted(&message)
        {
            found.push((name.to_owned(), path.into()));
        }
    }
    ensure!(cargo.wait()?.success(), "the build failed");
    Ok(found)
}
