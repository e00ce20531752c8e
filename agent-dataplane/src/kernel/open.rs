//! Obtains a program set that has passed its self-test, by adopting the previous daemon's or loading a new one. Also
//! removes program sets.

use std::{fs, path::Path, sync::Mutex};

use agent_common::{
    handover::{HandoverState, Role},
    hook::Hook,
    record,
};
use agent_sys::OnFile;

use super::Kernel;
use crate::{
    Backend, CgroupTree, Cgroups, DeliveryCounters, Missing, Pins, ProgramSet, Requirement, Result, SelfTest,
    backend::Watch,
    gvisor, handover,
    loader::{Loader, object_id},
    maps::Maps,
    pins::DAEMON_PREFIX,
    repair::Repairs,
    self_test,
};

/// Followed by a pid, this names the program set and the sandbox of a process that runs without a daemon.
const STANDALONE_PREFIX: &str = "solo-";

/// The owner of a program set.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// The programs outlive the daemon, and the next daemon takes them over.
    Daemon,
    /// A private set, for a command that runs without a daemon.
    ThisProcess,
}

impl Owner {
    pub fn standalone_name() -> String {
        format!("{STANDALONE_PREFIX}{}", std::process::id())
    }
}

type Tested = (ProgramSet, Maps, SelfTest);

impl Kernel {
    /// Adopts or loads the programs, and succeeds only if every hook passes the self-test. Earlier programs stay in
    /// force.
    pub fn open(owner: Owner) -> Result<(Self, SelfTest)> {
        Requirement::ALL.iter().try_for_each(|requirement| requirement.check().map(drop))?;
        let cgroups = Requirement::cgroups()?;
        remove_abandoned(&cgroups);
        let ((set, maps, self_test), delivery) = match owner {
            Owner::ThisProcess => {
                (load(&Owner::standalone_name(), owner, &cgroups)?, DeliveryCounters::in_memory())
            }
            Owner::Daemon => {
                let (set, maps, self_test) = adopt_or_load(&cgroups)?;
                handover::prepare(&set, &maps)?;
                ((set, maps, self_test), DeliveryCounters::of_daemon()?)
            }
        };
        let (filters, backlog, updating) = (gvisor::Filters::default(), Mutex::default(), Mutex::default());
        let (repairs, watch) = (Repairs::new(&set), Watch::new(&set)?);
        Ok((
            Self { owner, set, maps, cgroups, filters, repairs, watch, backlog, updating, delivery },
            self_test,
        ))
    }

    /// Detaches the programs. Only for `Owner::ThisProcess`.
    pub fn remove(&self) -> Result<()> {
        remove_standalone(&self.set)
    }
}

fn adopt_or_load(cgroups: &Cgroups) -> Result<Tested> {
    Missing::check_persistent_pins()?;
    // A daemon that was killed while loading leaves a set that was never self-tested, and so holds no policy.
    for set in Pins::sets().into_iter().filter(|set| set.name().starts_with(DAEMON_PREFIX)) {
        if !Hook::FORK_COUNTERS.iter().any(|&hook| set.has(hook)) && !set.has_policies() {
            set.remove()?;
        }
    }
    let build = format!("{DAEMON_PREFIX}{}-", object_id());
    let number = |set: &ProgramSet| set.name().strip_prefix(&build)?.parse::<u64>().ok();
    let latest =
        Pins::sets().into_iter().filter_map(|set| Some((number(&set)?, set))).max_by_key(|found| found.0);
    let is_draining =
        |set: &ProgramSet| Role::of(set.standing().generation, set.active_generation()) == Role::Draining;
    if let Some((_, set)) = latest.as_ref().filter(|(_, set)| !is_draining(set)) {
        match adopt(set, cgroups) {
            Ok(tested) => return Ok(tested),
            Err(error) => tracing::warn!("replacing the pinned programs: {error}"),
        }
    }
    load(&format!("{build}{}", latest.map_or(0, |(number, _)| number + 1)), Owner::Daemon, cgroups)
}

fn adopt(set: &ProgramSet, cgroups: &Cgroups) -> Result<Tested> {
    let maps = Maps::open(set)?;
    Backend::of_set(set)?.check_soundness(set)?;
    let self_test = self_test::run(set, &maps, cgroups)?.passed()?;
    tracing::info!("took over the pinned programs");
    Ok((set.clone(), maps, self_test))
}

fn load(name: &str, owner: Owner, cgroups: &Cgroups) -> Result<Tested> {
    let set = Pins::create(name)?;
    let predecessor = set.predecessors().into_iter().next().filter(|_| owner == Owner::Daemon);
    attach_all(&set, predecessor.as_ref(), cgroups).or_else(|error| set.remove().and(Err(error)))
}

fn attach_all(set: &ProgramSet, predecessor: Option<&ProgramSet>, cgroups: &Cgroups) -> Result<Tested> {
    let backend = Backend::of_kernel();
    let mut loader = Loader::new(set, backend, predecessor, cgroups.root())?;
    backend.check_soundness(set)?;
    let maps = Maps::open(set)?;
    let standing = HandoverState {
        generation: predecessor.map_or(0, |old| old.standing().generation.max(old.active_generation()) + 1),
        has_inherited: predecessor.is_none().into(),
        vocabulary: record::VERSION.into(),
    };
    maps.standing.insert(0, standing)?;
    let mut others =
        Hook::ALL.iter().filter(|hook| !Hook::FORK_COUNTERS.contains(hook) && !hook.is_on_demand());
    others.try_for_each(|&hook| loader.attach(hook))?;

    // A kprobe may fail to attach, or may attach while kprobes are disabled.
    let has_kprobe = loader.attach(Hook::ForkKprobe).inspect_err(|error| tracing::debug!("{error}")).is_ok();
    let with_kprobe = has_kprobe.then(|| self_test::run(set, &maps, cgroups)).transpose()?;
    let self_test = match with_kprobe.filter(|self_test| self_test.has_passed(Hook::ForkKprobe)) {
        Some(self_test) => self_test,
        None => {
            tracing::info!("kprobes do not work here, so a tracepoint counts forks");
            set.detach(Hook::ForkKprobe)?;
            loader.attach(Hook::ForkTracepoint)?;
            self_test::run(set, &maps, cgroups)?
        }
    };
    // A failure stops the daemon for good, so it must not be one slow attempt on a busy host.
    let self_test = self_test.passed().or_else(|_| self_test::run(set, &maps, cgroups)?.passed())?;
    Ok((set.clone(), maps, self_test))
}

/// Removes the sets of killed processes, once the commands that they confine have ended too.
pub fn remove_abandoned(cgroups: &Cgroups) {
    for set in Pins::sets() {
        let name = set.name();
        let owner_is_gone =
            name.strip_prefix(STANDALONE_PREFIX).is_some_and(|pid| !Path::new("/proc").join(pid).exists());
        if (owner_is_gone || name == Owner::standalone_name())
            && cgroups.remove(&format!("{}/{name}", cgroups.own_cgroup())).is_ok()
        {
            remove_standalone(&set).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }
}

/// Removes a standalone set, and its owner's directory for the sandbox.
fn remove_standalone(set: &ProgramSet) -> Result<()> {
    let trust = Path::new(agent_sys::TRUST_DIR).join(set.name());
    agent_sys::unless_missing(fs::remove_dir_all(&trust)).on_file("remove", trust)?;
    set.remove()
}

/// Ends all enforcement. Returns how many programs were unloaded.
pub fn unload() -> Result<usize> {
    let counters = DeliveryCounters::file();
    agent_sys::unless_missing(fs::remove_file(&counters)).on_file("remove", counters)?;
    gvisor::detach(&Pins::sets().iter().flat_map(ProgramSet::filtered_networks).collect());
    let programs = Pins::remove_all()?;
    if let Some(cgroups) = Cgroups::find() {
        for run in cgroups.children(cgroups.own_cgroup()) {
            if cgroups.remove(&run.path).is_err() {
                tracing::warn!("the command in the cgroup {} is still running, now unconfined", run.path);
            }
        }
        // This fails for as long as such a command is running.
        let _ = cgroups.remove(cgroups.own_cgroup());
    }
    Ok(programs)
}
