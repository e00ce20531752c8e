//! The project's development tasks. Each installs any tools that it needs.

mod action;
mod arch;
mod artifacts;
mod bench;
mod boots;
mod debian_extras;
mod demo;
mod dist;
mod e2e;
mod ebpf;
mod fuzz;
mod guest;
mod host;
mod image;
mod kubernetes;
#[cfg(test)]
mod layers;
mod lint;
mod monitoring;
mod notices;
mod npm_programs;
mod nss;
mod other_build;
mod release;
mod runner;
mod summary;
mod test;
mod timings;
mod tools;
mod unit_tests;
mod verdicts;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;

use crate::{
    arch::Arch,
    guest::{Emulation, Guest, Kernel},
    host::Host,
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Install the host's packages and build the guests, which the other tasks do on demand
    Setup,
    /// Rebuild the checked-in BPF objects
    Ebpf {
        /// Change nothing, and fail if they are not what the source builds
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt, clippy, shellcheck, eslint, tsc and Helm's checks on all code
    Lint,
    /// Regenerate the plain Kubernetes manifests from the chart
    Generate,
    /// Build the archives, the Debian packages, the image and the chart's package, in target/dist
    Dist {
        /// Build for this architecture only
        #[arg(long)]
        arch: Option<Arch>,
    },
    /// Run the unit tests, then the scenarios in guests
    Test(test::Options),
    /// Run the scenarios of churn, upgrades, crashes and Podman at full size, upgrade from the last release, and test arm64
    Soak {
        /// Run only those whose name contains one of these
        filters: Vec<String>,
        /// Run only the boot of this name; repeatable
        #[arg(long, value_name = "NAME")]
        boot: Vec<String>,
        /// Run on this kernel, in place of each boot's own
        #[arg(long)]
        kernel: Option<Kernel>,
    },
    /// Count the instructions that Paddock adds, beside Landlock, AppArmor and nftables. Fails if a target is missed
    Bench(bench::Options),
    /// Fuzz the parsers of DNS, and of the SNI and `Host`
    Fuzz {
        #[arg(long, default_value_t = 60)]
        seconds: u32,
    },
    /// Boot a guest and watch Paddock confine a sandbox
    Demo {
        /// Keep the guest up with a few busy sandboxes, and print the address of its web UI
        #[arg(long)]
        serve: bool,
        /// How long to serve for
        #[arg(long, default_value_t = 30, requires = "serve", value_parser = clap::value_parser!(u64).range(1..=720))]
        minutes: u64,
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
    },
    /// Run a shell script as root in a fresh guest, with `paddock` on its PATH
    Guest {
        script: PathBuf,
        /// Another static program to put on the PATH, such as an earlier release; repeatable
        #[arg(long, value_name = "FILE")]
        add: Vec<PathBuf>,
        /// Emulate one CPU, whose clock advances a nanosecond for each instruction
        #[arg(long)]
        counted: bool,
        #[arg(long, default_value = "amd64")]
        arch: Arch,
        #[arg(long, default_value = "6.12")]
        kernel: Kernel,
    },
}

fn run(task: Task) -> Result<()> {
    let host = Host::new()?;
    match task {
        Task::Setup => Guest::prepare_all(&host),
        Task::Ebpf { check } => ebpf::build(&host, check),
        Task::Lint => lint::run(&host),
        Task::Generate => kubernetes::generate(&host),
        Task::Dist { arch } => dist::run(&host, arch),
        Task::Test(options) => test::run(&host, &options),
        Task::Soak { filters, boot, kernel } => test::soak(&host, &filters, &boot, kernel),
        Task::Bench(options) => bench::run(&host, options),
        Task::Fuzz { seconds } => fuzz::run(&host, seconds),
        Task::Demo { kernel, serve: true, minutes } => demo::serve(&host, kernel, minutes),
        Task::Demo { kernel, .. } => demo::tour(&host, kernel),
        Task::Guest { script, add, counted, arch, kernel } => {
            let emulation = if counted { Emulation::Counted } else { Emulation::Serial };
            demo::run_script(&host, arch, kernel, emulation, &host.sh.read_file(script)?, &add)
        }
    }
}

fn main() -> ExitCode {
    match run(Task::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<summary::Failed>() => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
