//! Runs the unit tests and the scenarios.

use std::{path::Path, sync::Mutex, thread, time::Duration};

use anyhow::{Context, Result};
use xshell::cmd;

use crate::{
    artifacts::{self, Artifacts},
    boots::{CLUSTERS, INSTALLING, KINDS, Kind, LAB, SOAKS},
    dist,
    guest::{Emulation, Guest, Job, Kernel},
    host::{Host, progress},
    kubernetes, lab, other_build,
    verdicts::{Tally, Verdicts},
};

const BOOT_LIMIT: Duration = Duration::from_secs(3600);
/// A false alarm costs only a boot.
const LONGEST_PARALLEL_SCENARIO: Duration = Duration::from_secs(600);

struct Boot<'a> {
    guest: &'a Guest,
    kind: &'a Kind,
    binaries: &'a Artifacts,
    scenarios: Vec<String>,
}

#[derive(clap::Args)]
pub struct Options {
    /// Run only tests whose name contains one of these
    filters: Vec<String>,
    /// Run every chosen scenario on this kernel and no other; repeatable
    #[arg(long)]
    kernel: Vec<Kernel>,
    /// Neither build nor run the unit tests
    #[arg(long)]
    guests_only: bool,
    /// Give the guests the binary that `dist` ships, which takes minutes more to build
    #[arg(long)]
    shipped: bool,
}

pub fn run(host: &Host, options: &Options) -> Result<()> {
    let Options { filters, kernel: chosen, guests_only, shipped } = options;
    let mut tally = Tally::default();
    let kernels = if chosen.is_empty() { &Kernel::ALL } else { &chosen[..] };
    let prepare =
        |host: &Host| kernels.iter().map(|&kernel| Guest::prepare(host, kernel)).collect::<Result<Vec<_>>>();
    let binaries = thread::scope(|scope| {
        // Making the guests leaves a core idle. With a filter, it is not yet known whether any is needed.
        let guests = filters.is_empty().then(|| scope.spawn(|| prepare(&Host::new()?)));
        if !guests_only {
            run_unit_tests(host, filters, &mut tally)?;
        }
        let mut binaries = artifacts::for_guest(host)?;
        if *shipped {
            binaries.insert("paddock".to_owned(), artifacts::for_release(host)?);
        }
        guests.map(|guests| guests.join().expect("making the guests panicked")).transpose()?;
        anyhow::Ok(binaries)
    })?;
    let scenarios = list(host, binaries.get("scenarios").context("the scenarios were not built")?, filters)?;
    let observers = list(host, binaries.get("observers").context("the observers were not built")?, filters)?;
    if !observers.is_empty() {
        lab::prepare(host, &observers)?;
    }
    if !scenarios.is_empty() || !observers.is_empty() {
        let guests = prepare(host)?;
        let is_for_cluster = |name: &String| CLUSTERS.iter().any(|kind| kind.runs(name));
        let for_node =
            observers.iter().any(is_for_cluster).then(|| kubernetes::for_node(host, &guests[0], &binaries));
        let for_node = for_node.transpose()?.unwrap_or_default();
        let packages =
            scenarios.iter().any(|name| INSTALLING.runs(name)).then(|| dist::for_guest(host, &binaries));
        let packages = packages.transpose()?.unwrap_or_default();
        let boots = [
            (&CLUSTERS[..], &observers, &for_node),
            (&KINDS, &scenarios, &binaries),
            (&[LAB], &observers, &binaries),
            (&[INSTALLING], &scenarios, &packages),
        ];
        let boots = boots
            .into_iter()
            .flat_map(|(kinds, names, binaries)| plan(kinds, &guests, binaries, names, !chosen.is_empty()));
        run_scenarios(boots.collect(), &mut tally);
    }
    tally.conclude(filters)
}

pub fn soak(host: &Host, filters: &[String], kernel: Kernel) -> Result<()> {
    let (mut tally, guests) = (Tally::default(), [Guest::prepare(host, kernel)?]);
    let built = artifacts::for_guest(host)?;
    let scenarios = list(host, built.get("scenarios").context("the scenarios were not built")?, filters)?;
    let other = scenarios
        .iter()
        .any(|name| name.starts_with("upgrades::"))
        .then(|| other_build::make(host))
        .transpose()?;
    // The other build has taken this one's place.
    let mut binaries = artifacts::for_guest(host)?;
    binaries.extend(other.map(|other| ("paddock-other".to_owned(), other)));
    run_scenarios(plan(&SOAKS, &guests, &binaries, &scenarios, true), &mut tally);
    tally.conclude(filters)
}

fn list(host: &Host, binary: &Path, filters: &[String]) -> Result<Vec<String>> {
    let listing = cmd!(host.sh, "{binary} --list --format=terse {filters...}").read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(str::to_owned).collect())
}

fn run_unit_tests(host: &Host, filters: &[String], tally: &mut Tally) -> Result<()> {
    for (name, binary) in artifacts::unit_tests(host)? {
        let expected = list(host, &binary, filters)?;
        if expected.is_empty() {
            continue;
        }
        let output = cmd!(host.sh, "{binary} --include-ignored {filters...}").ignore_status().read()?;
        let passed = output.lines().filter_map(|line| line.strip_prefix("test ")?.strip_suffix(" ... ok"));
        let mut verdicts = Verdicts::default();
        verdicts.of.extend(passed.map(|name| (name.to_owned(), true)));
        println!("[{name}] {} of {} ok", verdicts.of.len(), expected.len());
        if verdicts.of.len() < expected.len() {
            let failures = output.split_once("\nfailures:\n").map_or(&*output, |(_, failures)| failures);
            println!("{failures}");
            verdicts.causes.push(failures.to_owned());
        }
        tally.add(&name, &expected, &verdicts);
    }
    Ok(())
}

fn plan<'a>(
    kinds: &'a [Kind],
    guests: &'a [Guest],
    binaries: &'a Artifacts,
    scenarios: &[String],
    on_every_guest: bool,
) -> Vec<Boot<'a>> {
    let mut boots = Vec::new();
    for kind in kinds {
        let scenarios: Vec<_> = scenarios.iter().filter(|name| kind.runs(name)).cloned().collect();
        let fits = |guest: &&Guest| on_every_guest || kind.kernel.is_none_or(|kernel| kernel == guest.kernel);
        if !scenarios.is_empty() {
            boots.extend(guests.iter().filter(fits).map(|guest| Boot {
                guest,
                kind,
                binaries,
                scenarios: scenarios.clone(),
            }));
        }
    }
    boots
}

fn run_scenarios(boots: Vec<Boot<'_>>, tally: &mut Tally) {
    // A guest mostly keeps one core busy, and waits now and then.
    let workers = thread::available_parallelism().map_or(1, |cores| cores.get() + 1).min(boots.len());
    let queue = Mutex::new(boots.into_iter());
    let next = || queue.lock().ok()?.next();
    thread::scope(|scope| {
        let work = || std::iter::from_fn(next).map(|boot| (run_boot(&boot), boot)).collect::<Vec<_>>();
        for worker in (0..workers).map(|_| scope.spawn(work)).collect::<Vec<_>>() {
            for (verdicts, boot) in worker.join().expect("a guest's thread panicked") {
                tally.add(&boot.guest.release, &boot.scenarios, &verdicts);
            }
        }
    });
}

fn run_boot(boot: &Boot<'_>) -> Verdicts {
    let release = &boot.guest.release;
    let first = boot.kind.emulation_on(boot.guest.kernel);
    Verdicts::of_boots(&boot.scenarios, first, |left, emulation, verdicts| {
        progress(format_args!("booting Linux {release} for {} scenarios {}", left.len(), boot.kind.args));
        let kind = boot.kind.under(emulation);
        let outcome = if kind.name == LAB.name || kind.is_cluster() {
            lab::run(boot.guest, &kind, boot.binaries, left, verdicts)
        } else {
            run_in_guest(boot.guest, &kind, boot.binaries, left, verdicts)
        };
        outcome.inspect_err(|error| println!("[{release}] {error:#}"))
    })
}

fn run_in_guest(
    guest: &Guest,
    kind: &Kind,
    binaries: &Artifacts,
    scenarios: &[String],
    verdicts: &mut Verdicts,
) -> Result<()> {
    let script = format!("set -- {}\n{}", scenarios.join(" "), include_str!("../guest/scenarios.sh"));
    let job = Job {
        boot_args: kind.args,
        emulation: kind.emulation,
        longest_silence: if kind.emulation == Emulation::Parallel {
            LONGEST_PARALLEL_SCENARIO
        } else {
            BOOT_LIMIT
        },
        ..Job::new(kind.name, &script, binaries, BOOT_LIMIT)
    };
    guest.run(&job, |line| {
        println!("[{}] {line}", guest.release);
        verdicts.hear(line);
    })
}
