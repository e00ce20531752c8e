//! The tasks `test` and `soak`: builds and installs what the chosen tests need, and runs them.

use std::thread::{self, ScopedJoinHandle};

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::{
    action,
    arch::Arch,
    artifacts::{self, Artifacts},
    boots::{self, Boot, BootKind, KINDS, SOAKS, Setup},
    debian_extras, dist, e2e, ebpf,
    guest::{Contents, Guest, Kernel},
    host::Host,
    kubernetes, lint, npm_programs, nss, other_build, release,
    runner::{self, Prepared},
    summary::Summary,
    timings::phase,
    unit_tests,
};

#[derive(clap::Args)]
pub struct Options {
    /// Run only tests whose name contains one of these
    filters: Vec<String>,
    /// Run every chosen scenario on this kernel and no other; repeatable
    #[arg(long)]
    kernel: Vec<Kernel>,
    /// Run only the boots of this name, which each line of the output starts with
    #[arg(long, value_name = "NAME")]
    boot: Option<String>,
    /// Neither build nor run the unit tests
    #[arg(long)]
    guests_only: bool,
    /// Run only the unit tests
    #[arg(long, conflicts_with_all = ["guests_only", "kernel", "shipped", "lint"])]
    host_only: bool,
    /// Give the guests the binary that `dist` ships, which takes minutes more to build
    #[arg(long)]
    shipped: bool,
    /// Run `lint` and `ebpf --check` too, while the tests are built
    #[arg(long)]
    lint: bool,
}

pub fn run(host: &Host, options: &Options) -> Result<()> {
    let summary = Summary::default();
    let outcome = run_all(host, options, &summary);
    summary.conclude(outcome, &options.filters)
}

fn run_all(host: &Host, options: &Options, summary: &Summary) -> Result<()> {
    let Options { filters, kernel: chosen, boot, guests_only, host_only, shipped, lint } = options;
    if *host_only {
        return unit_tests::run(host, filters, summary);
    }
    let boots = thread::scope(|scope| {
        let spawn_if = |is_wanted: bool, work: fn(&Host) -> Result<()>| {
            is_wanted.then(|| scope.spawn(move || work(&Host::new()?)))
        };
        let join = |other: Option<ScopedJoinHandle<'_, Result<()>>>| {
            other.map_or(Ok(()), |other| other.join().expect("a thread panicked"))
        };
        // With a filter, it is not yet known whether any guest is needed.
        let guests = spawn_if(filters.is_empty() && chosen.is_empty(), Guest::prepare_all);
        let lint = spawn_if(*lint, |host| lint::run(host).and_then(|()| ebpf::build(host, true)));
        let mut binaries = artifacts::for_tests(host)?;
        if *shipped {
            binaries.insert("paddock".to_owned(), artifacts::for_release(host, Arch::HOST)?);
        }
        if !guests_only {
            unit_tests::run(host, filters, summary)?;
        }
        join(guests)?;
        let kinds = boots::named(KINDS, boot.as_deref())?;
        let boots = boots::plan(kinds, &guest_tests(host, &binaries, filters)?, chosen);
        let boots = phase("install what the boots need", || prepare(host, boots, binaries))?;
        join(lint).map(|()| boots)
    })?;
    runner::run(boots, summary);
    Ok(())
}

pub fn soak(host: &Host, filters: &[String], boots: &[String], kernel: Option<Kernel>) -> Result<()> {
    let summary = Summary::default();
    let chosen = boots.iter().map(|name| boots::named(SOAKS, Some(name))).collect::<Result<Vec<_>>>()?;
    let outcome =
        run_soak(host, filters, if boots.is_empty() { &[SOAKS] } else { &chosen }, kernel, &summary);
    summary.conclude(outcome, filters)
}

fn run_soak(
    host: &Host,
    filters: &[String],
    groups: &[&'static [BootKind]],
    kernel: Option<Kernel>,
    summary: &Summary,
) -> Result<()> {
    let mut binaries = artifacts::for_tests(host)?;
    let tests = guest_tests(host, &binaries, filters)?;
    let mut boots =
        Vec::from_iter(groups.iter().flat_map(|kinds| boots::plan(kinds, &tests, kernel.as_slice())));
    // On arm64, Linux 6.1 cannot attach the programs.
    boots.retain(|boot| boot.kind.setup != Setup::Arm64 || boot.kernel != Kernel::Oldest);
    if boots.iter().any(|boot| boot.kind.name == "upgrades") {
        binaries.insert("paddock-release".to_owned(), release::build(host)?);
        binaries.insert("paddock-other".to_owned(), other_build::make(host)?);
        // The other build has overwritten this one's binaries.
        binaries.extend(artifacts::for_tests(host)?);
    }
    runner::run(prepare(host, boots, binaries)?, summary);
    Ok(())
}

fn guest_tests(host: &Host, binaries: &Artifacts, filters: &[String]) -> Result<Vec<String>> {
    let list = |filters| -> Result<Vec<String>> {
        let in_binary = |name| artifacts::tests_in(host, &binaries[name], filters);
        Ok([in_binary("scenarios")?, in_binary("e2e")?].concat())
    };
    let unused = boots::unused_prefixes(&list(&[])?);
    ensure!(unused.is_empty(), "xtask/src/boots.rs names {unused:?}, but no test's name starts with that");
    list(filters)
}

fn contents(boot: &Boot) -> Contents {
    if boot.kind.setup == Setup::Arm64 { Contents::Arm64 } else { Contents::Full }
}

fn prepare(host: &Host, boots: Vec<Boot>, mut common: Artifacts) -> Result<Vec<Prepared>> {
    let releases = host.target.join("releases.tar");
    cmd!(host.sh, "tar -cf {releases} -C tests/releases .").quiet().run()?;
    common.insert("releases.tar".to_owned(), releases);
    let prepare = |boot: Boot| {
        let guest = Guest::prepare(host, boot.kernel, contents(&boot))?;
        let binaries = match boot.kind.setup {
            Setup::Scenarios => {
                let extras = [
                    nss::for_guest(host, &boot.tests)?,
                    debian_extras::for_guest(host, &boot.tests)?,
                    npm_programs::for_guest(host, &boot.tests)?,
                ];
                common.clone().into_iter().chain(extras.into_iter().flatten()).collect()
            }
            Setup::Arm64 => artifacts::for_arm64_guest(host)?,
            Setup::Packages => action::for_guest(host, dist::for_guest(host, &common)?)?,
            Setup::EndToEnd => e2e::prepare(host, &boot.tests).map(|()| common.clone())?,
            Setup::Cluster => kubernetes::for_node(host, &guest, &common)?,
        };
        Ok(Prepared { boot, guest, binaries })
    };
    boots.into_iter().map(prepare).collect()
}
