//! The host's clocks. Tests bring their own.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

#[derive(Clone, Copy)]
pub struct Now {
    /// It may be anything, and may jump.
    pub wall: Timestamp,
    /// `CLOCK_BOOTTIME`, which nobody can set, and which runs on through a suspend.
    pub since_boot: Duration,
}

pub type Clock = Arc<dyn Fn() -> Now + Send + Sync>;

pub fn of_host() -> Clock {
    Arc::new(|| Now { wall: Timestamp::now(), since_boot: agent_sys::time_since_boot() })
}
