//! Keeps the journal within its age and its size, a bounded step in each commit. "Oldest" goes by id, never by time.

use agent_api::Change;
use rusqlite::params;

use super::{
    Error,
    chain::{Chain, ChainId, Class, SandboxKey, Trace},
    record::Record,
    store::{PAGE_BYTES, Store},
};

/// Past every record's id.
const ALL: u64 = u64::MAX;
const ACTS: [Class; 3] = [Class::Activity, Class::Request, Class::Violation];

/// The room that each chain of a sandbox took when a step began.
#[derive(Clone, Copy)]
struct Holding {
    key: SandboxKey,
    bytes: [u64; Class::ALL.len()],
}

impl Holding {
    fn of(&self, classes: &[Class]) -> u64 {
        classes.iter().map(|&class| self.bytes[class as usize]).sum()
    }
}

impl Store {
    /// Returns whether more is due.
    pub fn prune_by_age(&mut self) -> Result<bool, Error> {
        let expired = self.ages.older_than(self.limits.age).record;
        let (wanted, holdings) = (self.limits.step(), self.holdings()?);
        let freed = self.drop_oldest(&holdings, &ACTS, wanted, expired)?;
        self.drop_leftovers()?;
        Ok(freed >= wanted)
    }

    /// Returns whether more is due.
    pub fn prune_by_size(&mut self) -> Result<bool, Error> {
        self.save_chains()?;
        let (room, step) = (self.limits.room_for_database(), self.limits.step());
        let mut freed = 0;
        if let Some(excess) = self.used()?.checked_sub(room) {
            let (wanted, holdings) = (excess.min(2 * step) + step, self.holdings()?);
            // A later one is tried only when those before it have nothing left to give.
            for way in [
                Self::trim_flood,
                Self::trim_activity,
                Self::drop_oldest_activity,
                Self::trim_lifecycles,
                Self::forget_blameless,
                Self::trim_violations,
                Self::forget_oldest,
            ] {
                freed = way(self, &holdings, wanted)?;
                if freed > 0 {
                    break;
                }
            }
            self.drop_leftovers()?;
        }
        let (file, free) = (self.pages("page_count")?, self.pages("freelist_count")?);
        let surplus = file.saturating_sub(room + step).min(free).min(step) / PAGE_BYTES;
        if surplus > 0 {
            self.db.pragma(None, "incremental_vacuum", surplus, |_| Ok(()))?;
        }
        Ok(surplus > 0 || (freed > 0 && file.saturating_sub(free) > room))
    }

    pub fn pages(&self, which: &str) -> Result<u64, Error> {
        Ok(self.db.pragma_query_value(None, which, |row| row.get::<_, u64>(0))? * PAGE_BYTES)
    }

    fn used(&self) -> Result<u64, Error> {
        Ok(self.pages("page_count")?.saturating_sub(self.pages("freelist_count")?))
    }

    /// The oldest come first.
    fn holdings(&mut self) -> Result<Vec<Holding>, Error> {
        self.save_chains()?;
        let mut holdings = Vec::<Holding>::new();
        let mut query = self.db.prepare_cached("SELECT id, bytes FROM chains ORDER BY id")?;
        for row in query.query_map([], |row| Ok((ChainId(row.get(0)?), row.get(1)?)))? {
            let (id, bytes) = row?;
            if id.class() == Class::Description && id.sandbox() != SandboxKey::FORGOTTEN {
                holdings.push(Holding { key: id.sandbox(), bytes: [0; _] });
            }
            if let Some(holding) = holdings.last_mut().filter(|holding| holding.key == id.sandbox()) {
                holding.bytes[id.class() as usize] = bytes;
            }
        }
        Ok(holdings)
    }

    /// One sandbox's violations must not leave the whole node without room for activity.
    fn trim_flood(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        let half = self.limits.room_for_database() / 2;
        let flood = holdings.iter().find(|holding| holding.of(&[Class::Violation]) > half);
        flood.map_or(Ok(0), |flood| self.cut_each(flood, &ACTS, wanted, ALL))
    }

    fn trim_activity(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        self.trim_largest(holdings, &[Class::Request, Class::Activity], self.limits.modest_activity(), wanted)
    }

    fn drop_oldest_activity(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        self.drop_oldest(holdings, &[Class::Activity, Class::Request], wanted, ALL)
    }

    /// A sandbox can bring on a response with each of its violations.
    fn trim_lifecycles(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        self.trim_largest(holdings, &[Class::Life], self.limits.room_for_lifecycles(), wanted)
    }

    /// Sandboxes whose end was lost seem to run until the next boot, and may be any number.
    fn forget_blameless(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        let blameless = Vec::from_iter(holdings.iter().copied().filter(|holding| holding.of(&ACTS) == 0));
        let bytes: u64 = blameless.iter().map(|holding| holding.of(&Class::ALL)).sum();
        self.forget_oldest(&blameless, wanted.min(bytes.saturating_sub(self.limits.room_for_lifecycles())))
    }

    fn trim_violations(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        self.trim_largest(holdings, &[Class::Violation], 0, wanted)
    }

    /// The last resort, when running sandboxes fill the journal with their starts and policies alone.
    fn forget_oldest(&mut self, holdings: &[Holding], wanted: u64) -> Result<u64, Error> {
        holdings.iter().try_fold(0, |freed, holding| {
            Ok(if freed < wanted { freed + self.forget(holding.key)? } else { freed })
        })
    }

    /// Cuts the largest chains down to one size, which is no less than `floor`.
    fn trim_largest(
        &mut self,
        holdings: &[Holding],
        classes: &[Class],
        floor: u64,
        wanted: u64,
    ) -> Result<u64, Error> {
        let sizes = holdings.iter().flat_map(|holding| {
            classes.iter().map(|&class| (holding.of(&[class]), holding.key.chain(class)))
        });
        let mut sizes = Vec::from_iter(sizes.filter(|&(bytes, _)| bytes > floor));
        sizes.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        let level = level(sizes.iter().map(|&(bytes, _)| bytes), wanted).max(floor);
        let mut freed = 0;
        for (bytes, id) in sizes {
            if bytes <= level || freed >= wanted {
                break;
            }
            freed += self.cut(id, bytes - level, ALL)?;
        }
        Ok(freed)
    }

    /// Cuts these chains from the oldest sandbox on, and forgets one that is over and has no acts left.
    fn drop_oldest(
        &mut self,
        holdings: &[Holding],
        classes: &[Class],
        wanted: u64,
        up_to: u64,
    ) -> Result<u64, Error> {
        let mut freed = 0;
        for holding in holdings {
            let cut = self.cut_each(holding, classes, wanted - freed, up_to)?;
            freed += cut;
            if cut >= holding.of(&ACTS) && self.was_over_by(holding.key, up_to)? {
                freed += self.forget(holding.key)?;
            }
            if freed >= wanted {
                break;
            }
        }
        Ok(freed)
    }

    /// One that still runs will have more events, which need its start and its policy.
    fn was_over_by(&self, key: SandboxKey, id: u64) -> Result<bool, Error> {
        let (last, has_ended): (Option<u64>, Option<bool>) = self
            .db
            .prepare_cached(
                r#"SELECT max(id), max(instr(body, '"operation":"end"') > 0) FROM records WHERE chain = ?"#,
            )?
            .query_row([key.chain(Class::Life).0], |row| row.try_into())?;
        match last {
            None => Ok(true),
            Some(last) if last > id => Ok(false),
            Some(_) => Ok(has_ended == Some(true) || !self.sandbox_index.is_of_this_boot(&self.db, key)?),
        }
    }

    fn cut_each(
        &mut self,
        holding: &Holding,
        classes: &[Class],
        wanted: u64,
        up_to: u64,
    ) -> Result<u64, Error> {
        classes.iter().filter(|&&class| holding.of(&[class]) > 0).try_fold(0, |freed, &class| {
            Ok(freed + self.cut(holding.key.chain(class), wanted.saturating_sub(freed), up_to)?)
        })
    }

    /// Removes records from a chain's start, until `wanted` bytes are freed or all up to the id `up_to` are gone.
    fn cut(&mut self, id: ChainId, wanted: u64, up_to: u64) -> Result<u64, Error> {
        let (mut trace, mut freed) = (Trace::default(), 0);
        let mut query = self.db.prepare_cached(
            "SELECT id, time, hash, octet_length(body), span FROM records WHERE chain = ? ORDER BY id",
        )?;
        for row in query.query_map([id.0], |row| <(u64, i64, _, u64, u16)>::try_from(row))? {
            let (id, time, hash, body_bytes, span) = row?;
            if freed >= wanted || id > up_to {
                break;
            }
            let from = time.saturating_sub(if span > 1 { Change::EARLIEST.into() } else { 0 });
            trace.add(Trace { count: span.into(), id, hash, from, until: time });
            freed += body_bytes + Record::OVERHEAD;
        }
        if trace.count > 0
            && let Some(mut chain) = Chain::load(&self.db, id)?
        {
            self.db
                .prepare_cached("DELETE FROM records WHERE chain = ? AND id <= ?")?
                .execute(params![id.0, trace.id])?;
            chain.pruned.add(trace);
            chain.bytes = chain.bytes.saturating_sub(freed);
            chain.save(&self.db, id)?;
            self.pruned_events += if id.class() == Class::Description { 0 } else { trace.count };
            self.cut.insert(id);
            return Ok(freed);
        }
        Ok(0)
    }

    /// Removes all of a sandbox, and adds its records to the count of the forgotten.
    fn forget(&mut self, key: SandboxKey) -> Result<u64, Error> {
        let mut freed = 0;
        for class in Class::ALL {
            let (id, tally_id) = (key.chain(class), SandboxKey::FORGOTTEN.chain(class));
            freed += self.cut(id, u64::MAX, ALL)?;
            let Some(chain) = Chain::load(&self.db, id)? else { continue };
            self.db.prepare_cached("DELETE FROM chains WHERE id = ?")?.execute([id.0])?;
            let mut tally = Chain::load(&self.db, tally_id)?.unwrap_or_default();
            tally.pruned.add(Trace { hash: tally.tip, ..chain.pruned });
            tally.length = tally.pruned.count;
            tally.save(&self.db, tally_id)?;
            self.grown.insert(tally_id);
            self.cut.extend([id, tally_id]);
        }
        self.sandbox_index.remove(&self.db, key).map(|()| freed)
    }

    /// Those of sandboxes that were just forgotten.
    fn drop_leftovers(&mut self) -> Result<(), Error> {
        if self.cut.contains(&SandboxKey::FORGOTTEN.chain(Class::Description)) {
            self.policies.clear();
            self.db.execute_batch(
                "DELETE FROM policies WHERE NOT EXISTS (SELECT 1 FROM records WHERE policy = policies.hash)",
            )?;
        }
        Ok(())
    }
}

/// The size down to which `sizes`, largest first, must be cut to free `wanted`.
fn level(sizes: impl Iterator<Item = u64>, wanted: u64) -> u64 {
    let (mut sum, mut level) = (0_u64, 0);
    for (size, count) in sizes.zip(1..) {
        if size <= level {
            break;
        }
        sum = sum.saturating_add(size);
        level = sum.saturating_sub(wanted) / count;
    }
    level
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_largest_are_cut() {
        let levels = [10, 60, 80, 135, 1000].map(|wanted| super::level([100, 40, 10].into_iter(), wanted));
        assert_eq!(levels, [90, 40, 30, 5, 0]);
    }
}
