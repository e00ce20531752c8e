//! Runs one script in a guest and shows its output.

use std::time::Duration;

use anyhow::Result;

use crate::{
    artifacts,
    guest::{Guest, Job, Kernel},
    host::{Host, progress},
};

pub fn run_script(host: &Host, kernel: Kernel, script: &str) -> Result<()> {
    let guest = Guest::prepare(host, kernel)?;
    let binaries = artifacts::for_guest(host)?;
    progress(format_args!("booting Linux {}", guest.release));
    let job =
        Job { name: "script", script, binaries: &binaries, boot_args: "", limit: Duration::from_secs(900) };
    guest.run(&job, |line| println!("{line}"))
}
