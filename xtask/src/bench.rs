//! Runs the benchmarks.

use std::{env, path::Path, time::Duration};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::{
    artifacts,
    guest::{self, Contents, Emulation, Guest, Job, Kernel},
    host::{Host, progress},
};

#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    subject: Option<Subject>,
    /// Measure time on this machine, which must be able to enforce and have nothing of Paddock's loaded
    #[arg(long)]
    native: bool,
    /// Leave out the workloads and the 1,000 sandboxes
    #[arg(long)]
    quick: bool,
    #[arg(long, default_value = "6.12", conflicts_with = "native")]
    kernel: Kernel,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Events a second into the journal, and the time for a sandbox's timeline
    Journal {
        /// The sizes to measure at; ten million events take some 4 GiB in `target`
        #[arg(long, default_value = "1000000,10000000", value_name = "N,N")]
        events: String,
    },
    /// How long admission and /healthz take with 4,000 sandboxes, during a reload, a self-test and a scrape
    Responsiveness,
}

pub fn run(host: &Host, Options { subject, native, quick, kernel }: Options) -> Result<()> {
    if let Some(Subject::Journal { events }) = &subject {
        progress("building the benchmark");
        return Ok(cmd!(
            host.sh,
            "cargo bench --locked -p agent-journal --bench journal -- --events {events}"
        )
        .run()?);
    }
    let (guest, mut binaries) = (Guest::prepare(host, kernel, Contents::Full)?, artifacts::for_tests(host)?);
    binaries.insert("paddock".to_owned(), artifacts::for_release(host)?);
    if subject.is_some() {
        progress(format_args!("booting Linux {}; figures are elapsed time", guest.release));
        let job = Job::new("bench", "bench responsiveness", &binaries, Duration::from_secs(3600));
        return guest.run(&Job { emulation: Emulation::Parallel, ..job }, |line| println!("{line}"));
    }
    // Installing the package would start its service.
    let apparmor = host.target.join("apparmor");
    if !apparmor.exists() {
        guest::unpack(host, &["apparmor"], &apparmor)?;
    }
    let script = format!("unshare --mount --net bench compare {}", if quick { "quickly" } else { "" });
    if native {
        host.install(&["bpftool", "gcc", "git", "iproute2", "nftables"])?;
        progress("figures are nanoseconds");
        let folder =
            |name: &str| binaries[name].parent().map(Path::display).context("a program has a folder");
        let own = format!("{}:{}", folder("paddock")?, folder("bench")?);
        let path = format!("PATH={own}:{}:/usr/sbin:{}/usr/sbin", env::var("PATH")?, apparmor.display());
        return Ok(host.as_root("env").arg(path).args(script.split_whitespace()).run()?);
    }
    binaries.insert("apparmor_parser".to_owned(), apparmor.join("usr/sbin/apparmor_parser"));
    progress(format_args!("booting Linux {}; figures are instructions", guest.release));
    let job = Job {
        emulation: Emulation::Counted,
        ..Job::new("bench", &script, &binaries, Duration::from_secs(3600))
    };
    guest.run(&job, |line| println!("{line}"))
}
