//! Gets a proven set of programs, by taking over the last daemon's or by loading one.

use std::{cmp::Reverse, path::Path};

use agent_common::{
    hook::Hook,
    succession::{Role, Standing},
};
use agent_policy::OWN_CGROUP;
use agent_sys::{self, OnFile};

use super::{Error, Owner, Proof, gvisor, proof, rules::Rules};
use crate::{
    discovery::Cgroups,
    kernel::{self, Loader, Maps, Pins, ProgramSet, Requirement},
};

const DAEMON: &str = "daemon-";
/// With a pid, it names the set of a process that has no daemon, and the sandbox that it makes.
const SOLO: &str = "solo-";

pub struct Proven {
    pub set: ProgramSet,
    pub rules: Rules,
    pub cgroups: Cgroups,
    pub proof: Proof,
}

impl Owner {
    pub fn solo_name() -> String {
        format!("{SOLO}{}", std::process::id())
    }
}

pub fn establish(owner: Owner) -> Result<Proven, Error> {
    Requirement::ALL.iter().try_for_each(|requirement| requirement.check().map(drop))?;
    let cgroups = Requirement::cgroups()?;
    remove_abandoned(&cgroups);
    if owner == Owner::Daemon {
        kernel::Missing::lasting_pins()?;
        remove_unfinished()?;
    }

    let name = match owner {
        Owner::ThisProcess => Owner::solo_name(),
        Owner::Daemon => {
            let build = format!("{DAEMON}{}-", kernel::object_id());
            let number = |set: &ProgramSet| set.name().strip_prefix(&build)?.parse::<u64>().ok();
            let latest = Pins::sets()
                .into_iter()
                .filter_map(|set| Some((number(&set)?, set)))
                .max_by_key(|found| found.0);
            let is_retired =
                |set: &ProgramSet| Role::of(set.standing().generation, set.leader()) == Role::Retired;
            if let Some((_, set)) = latest.as_ref().filter(|(_, set)| !is_retired(set)) {
                match adopt(set, &cgroups) {
                    Ok(proven) => return Ok(proven),
                    Err(error) => tracing::warn!("replacing the pinned programs: {error}"),
                }
            }
            format!("{build}{}", latest.map_or(0, |(number, _)| number + 1))
        }
    };
    let set = Pins::create(&name)?;
    let predecessor = predecessors(&set).into_iter().next().filter(|_| owner == Owner::Daemon);
    load(&set, predecessor.as_ref(), cgroups).or_else(|error| {
        set.remove()?;
        Err(error)
    })
}

/// A daemon that was killed while it loaded leaves a set that was never proven, and so holds no policy.
fn remove_unfinished() -> Result<(), Error> {
    let has_fork_counter = |set: &ProgramSet| set.has(Hook::ForkKprobe) || set.has(Hook::ForkTracepoint);
    for set in Pins::sets().into_iter().filter(|set| set.name().starts_with(DAEMON)) {
        if !has_fork_counter(&set) && !set.has_policies() {
            set.remove()?;
        }
    }
    Ok(())
}

fn adopt(set: &ProgramSet, cgroups: &Cgroups) -> Result<Proven, Error> {
    let mut rules = Rules { maps: Maps::open(set)? };
    let proof = proof::run(set, &mut rules, cgroups)?.complete()?;
    tracing::info!("took over the pinned programs");
    Ok(Proven { set: set.clone(), rules, cgroups: cgroups.clone(), proof })
}

fn load(set: &ProgramSet, predecessor: Option<&ProgramSet>, cgroups: Cgroups) -> Result<Proven, Error> {
    let mut loader = Loader::new(set, predecessor, cgroups.root())?;
    let mut rules = Rules { maps: Maps::open(set)? };
    let standing = Standing {
        generation: predecessor.map_or(0, |old| old.standing().generation.max(old.leader()) + 1),
        has_inherited: predecessor.is_none().into(),
        vocabulary: kernel::vocabulary(),
    };
    rules.maps.standing.set(0, standing)?;
    let is_fork_counter = |hook: &Hook| [Hook::ForkKprobe, Hook::ForkTracepoint].contains(hook);
    Hook::ALL.iter().filter(|hook| !is_fork_counter(hook)).try_for_each(|&hook| loader.attach(hook))?;

    // A kprobe may be impossible to attach, or be attached and switched off.
    let by_kprobe = match loader.attach(Hook::ForkKprobe) {
        Ok(()) => {
            Some(proof::run(set, &mut rules, &cgroups)?).filter(|proof| proof.holds_for(Hook::ForkKprobe))
        }
        Err(error) => {
            tracing::debug!("{error}");
            None
        }
    };
    let proof = match by_kprobe {
        Some(proof) => proof,
        None => {
            tracing::info!("kprobes do not work here, so a tracepoint counts forks");
            set.detach(Hook::ForkKprobe)?;
            loader.attach(Hook::ForkTracepoint)?;
            proof::run(set, &mut rules, &cgroups)?
        }
    };
    Ok(Proven { set: set.clone(), rules, cgroups, proof: proof.complete()? })
}

/// The newest comes first.
pub fn predecessors(current: &ProgramSet) -> Vec<ProgramSet> {
    let mut sets: Vec<_> =
        Pins::sets().into_iter().filter(|set| set.name().starts_with(DAEMON) && set != current).collect();
    sets.sort_by_cached_key(|set| Reverse((set.standing().generation, set.standing().has_inherited)));
    sets
}

/// Removes the sets of killed processes, once the commands that they confine have ended too.
pub fn remove_abandoned(cgroups: &Cgroups) {
    for set in Pins::sets() {
        let name = set.name();
        let owner_is_gone = name.strip_prefix(SOLO).is_some_and(|pid| !Path::new("/proc").join(pid).exists());
        if (owner_is_gone || name == Owner::solo_name())
            && cgroups.remove(&format!("{OWN_CGROUP}/{name}")).is_ok()
        {
            remove_solo(&set).unwrap_or_else(|error| tracing::warn!("{error}"));
        }
    }
}

/// Its owner may have run a proxy.
pub fn remove_solo(set: &ProgramSet) -> Result<(), Error> {
    let trust = Path::new(agent_sys::TRUST_DIR).join(set.name());
    agent_sys::unless_missing(std::fs::remove_dir_all(&trust)).on_file("remove", trust)?;
    Ok(set.remove()?)
}

/// Ends all enforcement. Returns how many programs were unloaded.
pub fn unload() -> Result<usize, Error> {
    gvisor::unguard(&Pins::sets().iter().flat_map(ProgramSet::guarded_networks).collect());
    let programs = Pins::remove_all()?;
    if let Some(cgroups) = Cgroups::find() {
        for run in cgroups.children(OWN_CGROUP) {
            if cgroups.remove(&run.path).is_err() {
                tracing::warn!("the command in the cgroup {} is still running, now unconfined", run.path);
            }
        }
        // It stays for as long as such a command does.
        let _ = cgroups.remove(OWN_CGROUP);
    }
    Ok(programs)
}
