//! Runs one script in a guest and shows its output.

use std::{path::PathBuf, time::Duration};

use anyhow::{Context, Result};

use crate::{
    artifacts,
    guest::{Emulation, Guest, Job, Kernel},
    host::{Host, progress},
    lab,
};

pub fn run_script(
    host: &Host,
    kernel: Kernel,
    emulation: Emulation,
    script: &str,
    added: &[PathBuf],
) -> Result<()> {
    let guest = Guest::prepare(host, kernel)?;
    let mut binaries = artifacts::for_guest(host)?;
    for path in added {
        let name = path.file_name().with_context(|| format!("{} is no file", path.display()))?;
        binaries.insert(name.to_string_lossy().into_owned(), path.clone());
    }
    progress(format_args!("booting Linux {}", guest.release));
    let job = Job { emulation, ..Job::new("script", script, &binaries, Duration::from_secs(900)) };
    guest.run(&job, |line| println!("{line}"))
}

/// Ctrl-C reaches QEMU too, and ends it.
pub fn serve(host: &Host, kernel: Kernel, minutes: u64) -> Result<()> {
    let (guest, binaries) = (Guest::prepare(host, kernel)?, artifacts::for_guest(host)?);
    let [_, page, _] = lab::PORTS;
    let doors = lab::doors([page])?;
    progress(format_args!("booting Linux {}", guest.release));
    let (script, limit) = (format!("busy {minutes}"), Duration::from_secs(900 + minutes * 60));
    let job = Job { doors: &doors, ..Job::new("serve", &script, &binaries, limit) };
    guest.run(&job, |line| match line {
        "the sandboxes are busy" => {
            println!(
                "The live page is at http://127.0.0.1:{}/ for {minutes} min. Ctrl-C ends it.",
                doors[0].0
            );
        }
        _ => println!("{line}"),
    })
}
