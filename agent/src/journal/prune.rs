//! Keeps the journal within its age and its size, a bounded step in each commit.

use std::collections::HashSet;

use jiff::Timestamp;
use rusqlite::params;

use super::{
    Error,
    chain::{ChainId, Class, SandboxKey, Trace},
    record::{Record, nanoseconds},
    store::{PAGE_BYTES, Store},
};

const ACTS: [Class; 3] = [Class::Activity, Class::Request, Class::Violation];

impl Store {
    /// Returns whether more is due.
    pub fn prune_by_age(&mut self, now: Timestamp) -> Result<bool, Error> {
        let oldest = nanoseconds(now).saturating_sub(self.limits.age_in_nanoseconds());
        let (wanted, mut freed) = (self.limits.step(), 0);
        let of_this_boot = self.of_this_boot();
        for key in self.sandbox_keys() {
            for class in ACTS {
                freed += self.cut(key.chain(class), wanted.saturating_sub(freed), oldest)?;
            }
            if self.bytes_of(key, &ACTS) == 0 && self.was_over_by(key, oldest, &of_this_boot)? {
                freed += self.forget(key)?;
            }
            if freed >= wanted {
                break;
            }
        }
        self.drop_leftovers()?;
        Ok(freed >= wanted)
    }

    /// Returns whether more is due.
    pub fn prune_by_size(&mut self) -> Result<bool, Error> {
        let (room, step) = (self.limits.room_for_database(), self.limits.step());
        let mut freed = 0;
        if let Some(excess) = self.used()?.checked_sub(room) {
            let wanted = excess.min(2 * step) + step;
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
                freed = way(self, wanted)?;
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

    fn pages(&self, which: &str) -> Result<u64, Error> {
        Ok(self.db.pragma_query_value(None, which, |row| row.get::<_, u64>(0))? * PAGE_BYTES)
    }

    fn used(&self) -> Result<u64, Error> {
        Ok(self.pages("page_count")?.saturating_sub(self.pages("freelist_count")?))
    }

    /// One sandbox's violations must not leave the whole node without room for activity.
    fn trim_flood(&mut self, wanted: u64) -> Result<u64, Error> {
        let half = self.limits.room_for_database() / 2;
        let flood =
            self.chains.iter().find(|(id, chain)| id.class() == Class::Violation && chain.bytes > half);
        let Some(key) = flood.map(|(id, _)| id.sandbox()) else { return Ok(0) };
        ACTS.iter().try_fold(0, |freed, &class| {
            Ok(freed + self.cut(key.chain(class), wanted.saturating_sub(freed), i64::MAX)?)
        })
    }

    fn trim_activity(&mut self, wanted: u64) -> Result<u64, Error> {
        self.trim_largest(Class::is_allowed_act, self.limits.modest_activity(), wanted)
    }

    /// A sandbox can bring on a response with each of its violations.
    fn trim_lifecycles(&mut self, wanted: u64) -> Result<u64, Error> {
        self.trim_largest(|class| class == Class::Life, self.limits.room_for_lifecycles(), wanted)
    }

    /// Sandboxes whose end was lost seem to run until the next boot, and may be any number.
    fn forget_blameless(&mut self, wanted: u64) -> Result<u64, Error> {
        let mut keys = self.sandbox_keys();
        keys.retain(|&key| self.bytes_of(key, &ACTS) == 0);
        let bytes: u64 = keys.iter().map(|&key| self.bytes_of(key, &Class::ALL)).sum();
        self.forget_first(keys, wanted.min(bytes.saturating_sub(self.limits.room_for_lifecycles())))
    }

    fn trim_violations(&mut self, wanted: u64) -> Result<u64, Error> {
        self.trim_largest(|class| class == Class::Violation, 0, wanted)
    }

    /// Cuts the largest chains down to one size, which is no less than `floor`.
    fn trim_largest(&mut self, is_chosen: fn(Class) -> bool, floor: u64, wanted: u64) -> Result<u64, Error> {
        let large = self.chains.iter().filter(|(id, chain)| is_chosen(id.class()) && chain.bytes > floor);
        let mut sizes: Vec<_> = large.map(|(&id, chain)| (chain.bytes, id)).collect();
        sizes.sort_by_key(|&(bytes, _)| std::cmp::Reverse(bytes));
        let level = level(sizes.iter().map(|&(bytes, _)| bytes), wanted).max(floor);
        let mut freed = 0;
        for (bytes, id) in sizes {
            if bytes <= level || freed >= wanted {
                break;
            }
            freed += self.cut(id, bytes - level, i64::MAX)?;
        }
        Ok(freed)
    }

    fn drop_oldest_activity(&mut self, wanted: u64) -> Result<u64, Error> {
        let (of_this_boot, mut freed) = (self.of_this_boot(), 0);
        for key in self.sandbox_keys() {
            for class in [Class::Activity, Class::Request] {
                freed += self.cut(key.chain(class), wanted.saturating_sub(freed), i64::MAX)?;
            }
            if self.bytes_of(key, &ACTS) == 0 && self.was_over_by(key, i64::MAX, &of_this_boot)? {
                freed += self.forget(key)?;
            }
            if freed >= wanted {
                break;
            }
        }
        Ok(freed)
    }

    /// The last resort, when running sandboxes fill the journal with their starts and policies alone.
    fn forget_oldest(&mut self, wanted: u64) -> Result<u64, Error> {
        self.forget_first(self.sandbox_keys(), wanted)
    }

    fn forget_first(&mut self, keys: Vec<SandboxKey>, wanted: u64) -> Result<u64, Error> {
        keys.into_iter()
            .try_fold(0, |freed, key| Ok(if freed < wanted { freed + self.forget(key)? } else { freed }))
    }

    /// The oldest come first.
    fn sandbox_keys(&self) -> Vec<SandboxKey> {
        let described = self.chains.keys().filter(|id| id.class() == Class::Description);
        described.map(|id| id.sandbox()).filter(|&key| key != SandboxKey::FORGOTTEN).collect()
    }

    fn of_this_boot(&self) -> HashSet<SandboxKey> {
        self.sandboxes.values().map(|known| known.key).collect()
    }

    fn bytes_of(&self, key: SandboxKey, classes: &[Class]) -> u64 {
        classes.iter().filter_map(|&class| self.chains.get(&key.chain(class))).map(|chain| chain.bytes).sum()
    }

    /// One that still runs will have more events, which need its start and its policy.
    fn was_over_by(
        &self,
        key: SandboxKey,
        time: i64,
        of_this_boot: &HashSet<SandboxKey>,
    ) -> Result<bool, Error> {
        let (last, has_ended): (Option<i64>, Option<bool>) = self
            .db
            .prepare_cached(
                r#"SELECT max(time), max(instr(body, '"operation":"end"') > 0) FROM records WHERE chain = ?"#,
            )?
            .query_row([key.chain(Class::Life).0], |row| row.try_into())?;
        Ok(last.is_none_or(|last| last < time && (has_ended == Some(true) || !of_this_boot.contains(&key))))
    }

    /// Removes records from a chain's start, until `wanted` bytes are freed or one is not from `before`.
    fn cut(&mut self, id: ChainId, wanted: u64, before: i64) -> Result<u64, Error> {
        let Some(chain) = self.chains.get_mut(&id).filter(|chain| chain.kept() > 0) else { return Ok(0) };
        let (mut trace, mut freed) = (Trace::default(), 0);
        let mut query = self.db.prepare_cached(
            "SELECT id, time, hash, octet_length(body) FROM records WHERE chain = ? ORDER BY id",
        )?;
        for row in query.query_map([id.0], |row| <(u64, i64, _, u64)>::try_from(row))? {
            let (id, time, hash, body_bytes) = row?;
            if freed >= wanted || time >= before {
                break;
            }
            trace.add(Trace { count: 1, id, hash, from: time, until: time });
            freed += body_bytes + Record::OVERHEAD;
        }
        if trace.count > 0 {
            self.db
                .prepare_cached("DELETE FROM records WHERE chain = ? AND id <= ?")?
                .execute(params![id.0, trace.id])?;
            chain.pruned.add(trace);
            chain.bytes = chain.bytes.saturating_sub(freed);
            self.pruned_events += if id.class() == Class::Description { 0 } else { trace.count };
            self.cut.insert(id);
        }
        Ok(freed)
    }

    /// Removes all of a sandbox, and adds its records to the count of the forgotten.
    fn forget(&mut self, key: SandboxKey) -> Result<u64, Error> {
        let mut freed = 0;
        for class in Class::ALL {
            freed += self.cut(key.chain(class), u64::MAX, i64::MAX)?;
            let Some(chain) = self.chains.remove(&key.chain(class)) else { continue };
            let tally_id = SandboxKey::FORGOTTEN.chain(class);
            let tally = self.chains.entry(tally_id).or_default();
            tally.pruned.add(Trace { hash: tally.tip, ..chain.pruned });
            tally.length = tally.pruned.count;
            self.grown.insert(tally_id);
            self.cut.extend([key.chain(class), tally_id]);
        }
        Ok(freed)
    }

    /// Those of sandboxes that were just forgotten.
    fn drop_leftovers(&mut self) -> Result<(), Error> {
        if self.cut.contains(&SandboxKey::FORGOTTEN.chain(Class::Description)) {
            self.sandboxes.retain(|_, known| self.chains.contains_key(&known.key.chain(Class::Description)));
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
