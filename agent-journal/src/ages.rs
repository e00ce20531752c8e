//! How old the records are. Their own times cannot tell, as the wall clock may have been wrong then, or be wrong now.
//!
//! Age is the host's uptime since a record was stored. Only the wall clock knows how long the host was off, so it is believed
//! for a short downtime alone, and only once it has had time to be corrected.

use std::{collections::VecDeque, time::Duration};

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::{Error, checkpoint::Checkpoint, clock::Now, record::nanoseconds};

/// A longer downtime than this part of the age is taken for a wrong clock.
const DOWNTIME_PARTS: i64 = 4;
/// NTP has corrected a clock by this long after the boot.
const PROBATION: Duration = Duration::from_hours(1);
/// An event outlives its age by at most one such part of it.
const MILESTONES: i64 = 100;

/// All up to these ids had been stored by `at`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Milestone {
    at: i64,
    pub record: u64,
    pub checkpoint: u64,
}

/// All times are in nanoseconds.
#[derive(Default, Serialize, Deserialize)]
pub struct Ages {
    /// When the journal began, which tells it from one that replaces it.
    journal: i64,
    /// The clocks at the last look.
    boot: String,
    wall: i64,
    since_boot: i64,
    /// The time by which records age.
    elapsed: i64,
    /// The part of `elapsed` that is the last downtime, while the clock is on probation.
    unconfirmed: i64,
    /// How far the wall clock has gone back. Catching up is no downtime.
    set_back: i64,
    milestones: VecDeque<Milestone>,
}

fn span(duration: Duration) -> i64 {
    duration.as_nanos().try_into().unwrap_or(i64::MAX)
}

impl Ages {
    /// The saved ones, if they belong to the journal that ends at `latest`.
    pub fn restore(json: &[u8], latest: &Checkpoint) -> Option<Self> {
        let ages: Self = serde_json::from_slice(json).ok()?;
        let is_ahead = ages.milestones.back().is_some_and(|last| last.checkpoint > latest.id);
        (ages.journal == latest.header.began.get() && !is_ahead).then_some(ages)
    }

    /// For a journal that has none saved. The times of its checkpoints are believed as far as a downtime is.
    pub fn estimate(db: &Connection, boot: &str, now: Now, age: Duration) -> Result<Self, Error> {
        let mut ages = Self::default();
        let mut query = db.prepare("SELECT id, hash, header FROM seals ORDER BY id")?;
        for checkpoint in query.query_map([], Checkpoint::from_row)? {
            let checkpoint = checkpoint?;
            ages.pass(checkpoint.header.time.get(), 0, true, age);
            ages.note(&checkpoint, age);
        }
        ages.pass(nanoseconds(now.wall), 0, true, age);
        Ok(Self { boot: boot.to_owned(), since_boot: span(now.since_boot), ..ages })
    }

    pub fn advance(&mut self, boot: &str, now: Now, age: Duration) {
        let (wall, since_boot) = (nanoseconds(now.wall), span(now.since_boot));
        let is_reboot = self.boot != boot;
        let uptime = match is_reboot {
            // A host that gives no boot id seems to reboot at each start.
            true => since_boot.min(wall.saturating_sub(self.wall)),
            false => since_boot.saturating_sub(self.since_boot),
        };
        self.pass(wall, uptime.max(0), is_reboot, age);
        if now.since_boot >= PROBATION {
            self.unconfirmed = 0;
        }
        boot.clone_into(&mut self.boot);
        self.since_boot = since_boot;
    }

    fn pass(&mut self, wall: i64, uptime: i64, is_reboot: bool, age: Duration) {
        let (jump, longest) =
            (wall.saturating_sub(self.wall).saturating_sub(uptime), span(age) / DOWNTIME_PARTS);
        let mut downtime = 0;
        if jump < 0 {
            downtime = jump.max(-self.unconfirmed);
            self.unconfirmed += downtime;
            self.set_back = self.set_back.saturating_sub(jump - downtime).min(longest);
        } else {
            let caught_up = self.set_back.min(jump);
            self.set_back -= caught_up;
            if is_reboot && jump <= longest {
                downtime = jump - caught_up;
                self.unconfirmed = downtime;
            }
        }
        (self.wall, self.elapsed) = (wall, self.elapsed.saturating_add(uptime).saturating_add(downtime));
    }

    /// Takes the latest checkpoint, once it is committed.
    pub fn note(&mut self, latest: &Checkpoint, age: Duration) {
        self.journal = latest.header.began.get();
        if self.milestones.back().is_some_and(|last| last.checkpoint == latest.id) {
            return;
        }
        let (at, grain) = (self.elapsed, (span(age) / MILESTONES).max(1));
        self.milestones.pop_back_if(|last| last.at / grain == at / grain);
        self.milestones.push_back(Milestone {
            at,
            record: latest.header.last_record.get(),
            checkpoint: latest.id,
        });
        let expired = self.older_than(age).checkpoint;
        self.milestones.retain(|milestone| milestone.checkpoint >= expired);
    }

    /// The latest that is surely so old. Its ids are 0 if there is none.
    pub fn older_than(&self, age: Duration) -> Milestone {
        let then = self.elapsed.saturating_sub(self.unconfirmed).saturating_sub(span(age));
        self.milestones.iter().rfind(|milestone| milestone.at <= then).copied().unwrap_or_default()
    }
}
