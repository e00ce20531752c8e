//! Runs the unit tests and the scenarios, and counts them. A test that reports nothing has failed.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    path::Path,
    sync::Mutex,
    thread,
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use crate::{
    artifacts::{self, Artifacts},
    boots::{CLUSTERS, INSTALLING, KINDS, Kind, LAB, SOAKS},
    dist,
    guest::{BOOTS, Guest, Job, Kernel},
    host::{Host, progress},
    kubernetes, lab, other_build,
};

const BOOT_LIMIT: Duration = Duration::from_secs(3600);

/// The summary line has said it all.
#[derive(Debug)]
pub struct Failed;

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tests failed")
    }
}

impl std::error::Error for Failed {}

#[derive(Default)]
struct Tally {
    passed: usize,
    failed: Vec<String>,
}

impl Tally {
    fn add(&mut self, place: &str, expected: &[String], passed: &BTreeSet<String>) {
        for name in expected {
            if passed.contains(name) {
                self.passed += 1;
            } else {
                self.failed.push(format!("[{place}] {name}"));
            }
        }
    }

    fn conclude(self, filters: &[String]) -> Result<()> {
        ensure!(self.passed + self.failed.len() > 0, "no test's name contains {filters:?}");
        self.failed.iter().for_each(|name| println!("FAILED {name}"));
        println!("{} passed, {} failed", self.passed, self.failed.len());
        if self.failed.is_empty() { Ok(()) } else { Err(Failed.into()) }
    }
}

struct Boot<'a> {
    guest: &'a Guest,
    kind: &'a Kind,
    binaries: &'a Artifacts,
    scenarios: Vec<String>,
}

/// With no `chosen` kernel, each scenario runs on its usual ones.
pub fn run(host: &Host, filters: &[String], chosen: &[Kernel], guests_only: bool) -> Result<()> {
    let mut tally = Tally::default();
    let kernels = if chosen.is_empty() { &Kernel::ALL } else { chosen };
    let prepare =
        |host: &Host| kernels.iter().map(|&kernel| Guest::prepare(host, kernel)).collect::<Result<Vec<_>>>();
    let binaries = thread::scope(|scope| {
        // Making the guests leaves a core idle. With a filter, it is not yet known whether any is needed.
        let guests = filters.is_empty().then(|| scope.spawn(|| prepare(&Host::new()?)));
        if !guests_only {
            run_unit_tests(host, filters, &mut tally)?;
        }
        let binaries = artifacts::for_guest(host)?;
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
        let passed: BTreeSet<_> = output
            .lines()
            .filter_map(|line| Some(line.strip_prefix("test ")?.strip_suffix(" ... ok")?.to_owned()))
            .collect();
        if passed.len() < expected.len() {
            println!("{output}");
        }
        println!("[{name}] {} of {} ok", passed.len(), expected.len());
        tally.add(&name, &expected, &passed);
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
            for (passed, boot) in worker.join().expect("a guest's thread panicked") {
                tally.add(&boot.guest.release, &boot.scenarios, &passed);
            }
        }
    });
}

/// Gives those that passed. If the emulator crashes the kernel, another boot goes on with those that have no verdict.
fn run_boot(boot: &Boot<'_>) -> BTreeSet<String> {
    let (release, mut passed, mut left) = (&boot.guest.release, BTreeSet::new(), boot.scenarios.clone());
    for _ in 0..BOOTS {
        progress(format_args!("booting Linux {release} for {} scenarios {}", left.len(), boot.kind.args));
        let verdicts = if boot.kind.name == LAB.name || boot.kind.is_cluster() {
            lab::run(boot.guest, boot.kind, boot.binaries, &left)
                .into_iter()
                .map(|name| (name, true))
                .collect()
        } else {
            run_in_guest(boot, &left)
        };
        left.retain(|name| !verdicts.contains_key(name));
        passed.extend(verdicts.into_iter().filter_map(|(name, has_passed)| has_passed.then_some(name)));
        if left.is_empty() || !boot.guest.met_stale_breakpoint(boot.kind.name) {
            break;
        }
        println!("[{release}] the emulator crashed the kernel while that patched its own code");
    }
    passed
}

/// Whether each passed, for those that came to an end.
fn run_in_guest(boot: &Boot<'_>, scenarios: &[String]) -> BTreeMap<String, bool> {
    let (release, Kind { name, args, emulation, .. }) = (&boot.guest.release, *boot.kind);
    let script = &format!("set -- {}\n{}", scenarios.join(" "), include_str!("../guest/scenarios.sh"));
    let job = Job {
        name,
        script,
        binaries: boot.binaries,
        boot_args: args,
        emulation,
        doors: &[],
        api_server: None,
        limit: BOOT_LIMIT,
    };
    let mut verdicts = BTreeMap::new();
    let outcome = boot.guest.run(&job, |line| {
        println!("[{release}] {line}");
        if let [verdict @ ("ok" | "FAILED"), scenario, ..] = Vec::from_iter(line.split(' '))[..] {
            verdicts.insert(scenario.to_owned(), verdict == "ok");
        }
    });
    if let Err(error) = outcome {
        println!("[{release}] {error:#}");
    }
    verdicts
}
