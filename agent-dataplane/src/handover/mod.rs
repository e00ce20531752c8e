//! Hands enforcement from earlier sets of programs to a new one, with all that they learnt and counted.
//!
//! A daemon that is killed at any step leaves a state from which the next can begin again. Whatever is wrong with an
//! old set is logged, and must not keep the new one from its work.

mod earlier;
mod layouts;

use std::collections::BTreeMap;

use agent_api::until_zero;
use agent_common::{
    handover::{Inherited, Standing},
    leases::LeaseKey,
    limits,
    sandbox::{SandboxState, restraint::ISOLATED},
    violation::{Loss, Tally},
};

use self::earlier::{copy_missing, entries_of};
use crate::{DeliveryCounters, ProgramSet, Result, gvisor, maps::Maps, records::Leftovers};

/// What the programs must know before their first sandbox, and could not find out.
const KNOWN_BEFORE: [&str; 2] = ["GUARDED_NETWORKS", "RESTRAINTS"];
/// The runtimes that are running. A set that has its own list has been following them since.
const RUNTIMES_SEEN: [&str; 2] = ["GVISORS", "MARKS"];
/// Entries that stand by themselves, and that the new set may have learnt too.
const LEARNT: [&str; 7] =
    ["IPC_OBJECTS", "GVISOR_HANDSHAKES", "QUERIES", "ANSWER_STREAMS", "FLOWS", "HINTS", "GIVEN_STREAMS"];

pub fn prepare(set: &ProgramSet, maps: &Maps) -> Result<()> {
    let follows_runtimes = !maps.runtimes.keys()?.is_empty();
    for old in set.predecessors() {
        let names = KNOWN_BEFORE.iter().chain(RUNTIMES_SEEN.iter().filter(|_| !follows_runtimes));
        names.for_each(|name| copy_missing(set, &old, name));
        for (id, SandboxState { first_namespace, first_namespace_id, .. }) in
            entries_of(set, &old, &maps.sandboxes)
        {
            if first_namespace != 0 {
                maps.sandboxes.insert_new(
                    id,
                    SandboxState { first_namespace, first_namespace_id, ..SandboxState::NEW },
                )?;
            }
        }
    }
    if !maps.gvisors.keys()?.is_empty() {
        maps.may_be_gvisor.insert(0, 1)?;
    }
    flag_isolation(maps)
}

pub fn flag_isolation(maps: &Maps) -> Result<()> {
    let is_any = maps.restraints.entries()?.values().any(|held| held & ISOLATED != 0);
    maps.may_be_isolated.insert(0, is_any.into())
}

pub fn inheritance(set: &ProgramSet, maps: &Maps) -> crate::Inheritance {
    let mut found = crate::Inheritance::default();
    for other in set.predecessors().iter().rev().chain([set]) {
        let policies = entries_of(set, other, &maps.policies);
        let selectors = entries_of(set, other, &maps.selectors).into_iter();
        for (name, enrolment) in selectors.filter(|(name, enrolment)| name[0] != b'/' && enrolment.own != 0) {
            let policy = policies.get(&enrolment.own).map(|policy| until_zero(&policy.name));
            found.names.push((until_zero(&name), policy.unwrap_or_default()));
        }
        let enrolled = entries_of(set, other, &maps.enrolled).into_iter();
        found.cgroups.extend(enrolled.filter(|(_, enrolment)| enrolment.own != 0).map(|(id, _)| id));
        found.engine_users.extend(entries_of(set, other, &maps.engine_users).into_keys());
    }
    found
}

/// Every sandbox must be enrolled: from then on the new programs miss nothing that the old ones learn.
pub fn activate(
    set: &ProgramSet,
    maps: &Maps,
    attach_gvisor_filters: impl FnOnce() -> Result<bool>,
    leftovers: &mut Leftovers,
    delivery: DeliveryCounters,
) -> Result<()> {
    let (predecessors, standing) = (set.predecessors(), maps.standing.at(0)?);
    if predecessors.is_empty() {
        return maps.active_generation.insert(0, standing.generation);
    }
    set.iterate_tasks()?;
    inherit_learnt(set, maps, &predecessors)?;
    maps.active_generation.insert(0, standing.generation)?;
    // gVisor's devices get their new filters only now, so the old set has gone on learning for them.
    if attach_gvisor_filters()? {
        inherit_learnt(set, maps, &predecessors)?;
    }
    predecessors.iter().try_for_each(ProgramSet::detach_all)?;
    if standing.has_inherited == 0 {
        inherit_counters(set, maps, &predecessors)?;
        maps.standing.insert(0, Standing { has_inherited: 1, ..standing })?;
    }
    for old in predecessors {
        leftovers.take_from(&old, delivery);
        leftovers.dropped.extend(entries_of(set, &old, &maps.dropped));
        gvisor::detach(&(&old.filtered_networks() - &set.filtered_networks()));
        old.remove()?;
    }
    Ok(())
}

fn inherit_learnt(set: &ProgramSet, maps: &Maps, predecessors: &[ProgramSet]) -> Result<()> {
    for old in predecessors {
        LEARNT.iter().for_each(|name| copy_missing(set, old, name));
        for (key, entry) in entries_of(set, old, &maps.dns_cache) {
            // The programs may have put another name in its slot.
            for key in (0..limits::NAMES_PER_ADDRESS).map(|slot| LeaseKey { slot, ..key }) {
                if maps.dns_cache.insert_new(key, entry)? || maps.dns_cache.at(key)?.name == entry.name {
                    break;
                }
            }
        }
    }
    Ok(())
}

/// Takes the sets newest first, down to the first that has the counts of all before it.
fn inherit_counters(set: &ProgramSet, maps: &Maps, predecessors: &[ProgramSet]) -> Result<()> {
    let (mut totals, mut sandboxes) = (BTreeMap::<u64, Tally>::new(), BTreeMap::<u64, Inherited>::new());
    let mut losses = [0; Loss::COUNT];
    for old in predecessors {
        let is_last = old.standing().has_inherited == 1;
        let wanted = 1 + usize::from(is_last);
        for (name, tally) in
            [&maps.totals, &maps.past_totals][..wanted].iter().flat_map(|map| entries_of(set, old, map))
        {
            totals.entry(name).and_modify(|sum| *sum = sum.plus(&tally)).or_insert(tally);
        }
        for (index, count) in
            [&maps.losses, &maps.past_losses][..wanted].iter().flat_map(|map| entries_of(set, old, map))
        {
            losses.get_mut(index as usize).into_iter().for_each(|sum| *sum += count);
        }
        let own = entries_of(set, old, &maps.sandboxes).into_iter().map(
            |(id, SandboxState { tally, ran_unconfined, .. })| {
                (id, Inherited { tally, ran_unconfined, found_running: 0 })
            },
        );
        let past = if is_last { entries_of(set, old, &maps.past_sandboxes) } else { BTreeMap::new() };
        // Only the first set to see a sandbox knows how it started.
        for (id, older) in own.chain(past) {
            let tally = sandboxes.get(&id).map_or(older.tally, |newer| newer.tally.plus(&older.tally));
            sandboxes.insert(id, Inherited { tally, ..older });
        }
        if is_last {
            let mut requests = entries_of(set, old, &maps.proxy_totals).into_iter();
            requests.try_for_each(|(name, requests)| maps.proxy_totals.insert(name, requests))?;
            break;
        }
    }
    totals.into_iter().try_for_each(|(name, tally)| maps.past_totals.insert(name, tally))?;
    for (id, past) in sandboxes {
        maps.past_sandboxes
            .insert(id, Inherited { found_running: maps.sandboxes.at(id)?.ran_unconfined, ..past })?;
    }
    (0..).zip(losses).try_for_each(|(index, count)| maps.past_losses.insert(index, count))
}
