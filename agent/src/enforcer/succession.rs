//! Hands enforcement from earlier sets of programs to this one, with all that they learnt and counted.
//! A daemon that is killed at any step leaves a state from which the next can begin again.

use std::{collections::BTreeMap, sync::atomic::Ordering};

use agent_common::{
    leases::{Lease, LeaseKey},
    limits,
    record::Untold,
    sandbox::SandboxState,
    succession::{Inherited, Standing},
    violation::{Loss, ProxyTally, Tally},
};
use zerocopy::FromBytes;

use super::{Enforcer, Error, gvisor, sets};
use crate::kernel::ProgramSet;

/// Entries that stand by themselves, and that the new set may have noted too.
const NOTES: [&str; 7] =
    ["IPC_OBJECTS", "GVISOR_HANDSHAKES", "QUERIES", "ANSWER_STREAMS", "FLOWS", "HINTS", "GIVEN_STREAMS"];

/// Whatever is wrong with an old set must not keep a new one from its work.
pub fn or_warn<T: Default>(outcome: Result<T, crate::kernel::Error>) -> T {
    outcome.inspect_err(|error| tracing::warn!("not carried over: {error}")).unwrap_or_default()
}

impl Enforcer {
    fn entries_of<K: FromBytes + Ord, V: FromBytes>(&self, old: &ProgramSet, name: &str) -> BTreeMap<K, V> {
        or_warn(self.set.entries_of(old, name)).into_iter().collect()
    }

    /// What the programs must know before their first sandbox, and could not find out.
    pub(super) fn prepare_succession(&mut self) -> Result<(), Error> {
        for old in sets::predecessors(&self.set) {
            or_warn(self.set.fill_from(&old, "GUARDED_NETWORKS"));
            or_warn(self.set.fill_from(&old, "RESTRAINTS"));
            for (id, state) in self.entries_of::<u64, SandboxState>(&old, "SANDBOXES") {
                let SandboxState { first_namespace, first_namespace_id, .. } = state;
                if first_namespace != 0 && self.rules.maps.sandboxes.get(id)?.is_none() {
                    let nested = SandboxState { first_namespace, first_namespace_id, ..SandboxState::NEW };
                    self.rules.maps.sandboxes.insert(id, nested)?;
                }
            }
        }
        self.announce_isolation()
    }

    /// Call it once every sandbox is enrolled: from then on the programs miss nothing that the old ones learn.
    pub(super) fn succeed(&mut self) -> Result<(), Error> {
        let predecessors = sets::predecessors(&self.set);
        if !predecessors.is_empty() {
            self.set.take_census()?;
            self.inherit_notes(&predecessors)?;
        }
        self.lead()?;
        if predecessors.is_empty() {
            return Ok(());
        }
        // gVisor's devices get their new filters only now, so the old set has gone on learning for them.
        self.guard_gvisors()?;
        if !self.guards.is_empty() {
            self.inherit_notes(&predecessors)?;
        }
        for old in &predecessors {
            old.detach_all()?;
        }
        let standing = self.set.standing();
        if standing.has_inherited == 0 {
            self.inherit_counts(&predecessors)?;
            self.rules.maps.standing.set(0, Standing { has_inherited: 1, ..standing })?;
        }
        for old in predecessors {
            let violations = old.leave_to(&mut self.leftovers);
            self.taken.iter().for_each(|taken| _ = taken.fetch_add(violations, Ordering::SeqCst));
            self.untold.extend(self.entries_of::<u64, Untold>(&old, "UNTOLD"));
            gvisor::unguard(&(&old.guarded_networks() - &self.set.guarded_networks()));
            old.remove()?;
        }
        Ok(())
    }

    fn lead(&mut self) -> Result<(), Error> {
        Ok(self.rules.maps.leader.set(0, self.rules.maps.standing.read()?[0].generation)?)
    }

    fn inherit_notes(&mut self, predecessors: &[ProgramSet]) -> Result<(), Error> {
        for old in predecessors {
            NOTES.iter().for_each(|name| or_warn(self.set.fill_from(old, name)));
            for (key, lease) in self.entries_of::<LeaseKey, Lease>(old, "LEASES") {
                // The programs may have put another name in its slot.
                for key in (0..limits::NAMES_PER_ADDRESS).map(|slot| LeaseKey { slot, ..key }) {
                    let leases = &mut self.rules.maps.leases;
                    if leases.insert_new(key, lease)?
                        || leases.get(key)?.is_some_and(|held| held.name == lease.name)
                    {
                        break;
                    }
                }
            }
        }
        Ok(())
    }

    /// Takes the sets newest first, down to the first that has the counts of all before it.
    fn inherit_counts(&mut self, predecessors: &[ProgramSet]) -> Result<(), Error> {
        let (mut totals, mut sandboxes) = (BTreeMap::<u64, Tally>::new(), BTreeMap::<u64, Inherited>::new());
        let mut losses = [0; Loss::COUNT];
        for old in predecessors {
            let is_last = old.standing().has_inherited == 1;
            let maps = |own, past| [Some(own), is_last.then_some(past)].into_iter().flatten();
            for (ledger, tally) in
                maps("TOTALS", "PAST_TOTALS").flat_map(|name| self.entries_of::<u64, Tally>(old, name))
            {
                totals.entry(ledger).and_modify(|sum| *sum = sum.plus(&tally)).or_insert(tally);
            }
            for (index, count) in
                maps("LOSSES", "PAST_LOSSES").flat_map(|name| self.entries_of::<u32, u64>(old, name))
            {
                losses.get_mut(index as usize).into_iter().for_each(|sum| *sum += count);
            }
            let states = self.entries_of::<u64, SandboxState>(old, "SANDBOXES").into_iter();
            let own = states.map(|(id, SandboxState { tally, ran_unconfined, .. })| {
                (id, Inherited { tally, ran_unconfined, found_running: 0 })
            });
            let past = if is_last { self.entries_of(old, "PAST_SANDBOXES") } else { BTreeMap::new() };
            // Only the first set to see a sandbox knows how it started.
            for (id, older) in own.chain(past) {
                let tally = sandboxes.get(&id).map_or(older.tally, |newer| newer.tally.plus(&older.tally));
                sandboxes.insert(id, Inherited { tally, ..older });
            }
            if is_last {
                for (ledger, requests) in self.entries_of::<u64, ProxyTally>(old, "PROXY_TOTALS") {
                    self.rules.maps.proxy_totals.insert(ledger, requests)?;
                }
                break;
            }
        }
        let maps = &mut self.rules.maps;
        for (&id, past) in &mut sandboxes {
            past.found_running = maps.sandboxes.get(id)?.map_or(0, |state| state.ran_unconfined);
        }
        totals.into_iter().try_for_each(|(ledger, tally)| maps.past_totals.insert(ledger, tally))?;
        sandboxes.into_iter().try_for_each(|(id, past)| maps.past_sandboxes.insert(id, past))?;
        Ok((0..).zip(losses).try_for_each(|(index, count)| maps.past_losses.set(index, count))?)
    }

    /// With what earlier sets counted.
    pub(super) fn state(&self, sandbox: u64) -> Result<SandboxState, Error> {
        let state = self.rules.maps.sandboxes.get(sandbox)?.unwrap_or(SandboxState::NEW);
        Ok(self.rules.maps.past_sandboxes.get(sandbox)?.map_or(
            state,
            |Inherited { tally, ran_unconfined, found_running }| SandboxState {
                tally: tally.plus(&state.tally),
                ran_unconfined: if state.ran_unconfined == found_running {
                    ran_unconfined
                } else {
                    state.ran_unconfined
                },
                ..state
            },
        ))
    }

    pub(super) fn totals(&self, ledger: u64) -> Result<Tally, Error> {
        let [own, past] = [self.rules.maps.totals.get(ledger)?, self.rules.maps.past_totals.get(ledger)?];
        Ok(own.unwrap_or(Tally::ZERO).plus(&past.unwrap_or(Tally::ZERO)))
    }

    /// What one sandbox, or each, has done without a record since the last call.
    pub fn take_untold(&mut self, only: Option<u64>) -> Result<Vec<(u64, Untold)>, Error> {
        let mut untold =
            Vec::from_iter(self.untold.extract_if(.., |(id, _)| only.is_none_or(|only| only == *id)));
        let maps = &mut self.rules.maps;
        let (sandboxes, made) = match only {
            Some(sandbox) => (vec![sandbox], self.untold_made),
            None => match maps.untold_made.read()?.pop() {
                made if made == self.untold_made => (Vec::new(), made),
                made => (maps.untold.keys()?, made),
            },
        };
        for sandbox in sandboxes {
            untold.extend(maps.untold.take(sandbox)?.map(|entry| (sandbox, entry)));
        }
        self.untold_made = made;
        Ok(untold)
    }

    pub(super) fn losses(&self) -> Result<BTreeMap<String, u64>, Error> {
        let sums = self.rules.maps.losses.read()?.into_iter().zip(self.rules.maps.past_losses.read()?);
        Ok(Loss::ALL
            .iter()
            .zip(sums)
            .map(|(loss, (own, past))| (loss.name().to_owned(), own + past))
            .collect())
    }
}
