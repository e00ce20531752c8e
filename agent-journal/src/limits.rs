//! How much the journal keeps, and how that room is shared out.

use std::time::Duration;

use agent_api::{parse_age, parse_size};

const MIB: u64 = 1 << 20;

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(id = "journal")]
pub struct Limits {
    /// The most that the journal may take on disk, with K, M, G or T (powers of 1,024)
    #[arg(id = "journal_size", long = "journal-size", default_value = "1G", value_name = "SIZE", value_parser = size)]
    pub size: u64,
    /// How long the journal keeps an event
    #[arg(id = "journal_age", long = "journal-age", default_value = "30d", value_name = "AGE", value_parser = age)]
    pub age: Duration,
}

fn size(text: &str) -> Result<u64, &'static str> {
    Some(parse_size(text)?).filter(|&size| size >= MIB).ok_or("the journal needs at least 1M")
}

fn age(text: &str) -> Result<Duration, &'static str> {
    Some(parse_age(text)?).filter(|age| age.as_secs() > 0).ok_or("expected an age of at least 1s")
}

impl Default for Limits {
    fn default() -> Self {
        Self { size: 1024 * MIB, age: Duration::from_hours(30 * 24) }
    }
}

impl Limits {
    /// The write-ahead log is emptied once it has this much.
    pub(super) fn room_for_log(&self) -> u64 {
        (self.size / 16).min(16 * MIB)
    }

    /// The rest is for the log, and for the commit that takes both past their room.
    pub(super) fn room_for_database(&self) -> u64 {
        self.size - 4 * self.room_for_log()
    }

    /// A head can be checked until the checkpoints after it take this much.
    pub(super) fn room_for_checkpoints(&self) -> u64 {
        self.size / 8
    }

    /// Past this, starts, policies and responses go before violations do: those of one sandbox, or of all that
    /// have no other events.
    pub(super) fn room_for_lifecycles(&self) -> u64 {
        self.size / 16
    }

    /// About the most that one commit adds, or frees beyond that.
    pub(super) fn step(&self) -> u64 {
        (self.size / 32).min(4 * MIB)
    }

    /// A sandbox with no more activity than this loses it only when its turn comes by age.
    pub(super) fn modest_activity(&self) -> u64 {
        self.size / 1024
    }
}
