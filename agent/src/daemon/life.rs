//! One container's runs, and which of them ended without ever being confined.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::Instant;

pub struct Life {
    pub told_at: Instant,
    pub removed_at: Option<Instant>,
    pub started: Option<Timestamp>,
    /// `None` once no run can have come before its registration.
    pub registration: Option<Registration>,
    /// Runs that the kernel saw begin confined, and whose end has not been told.
    pub births: u32,
}

#[derive(Clone, Copy)]
pub struct Registration {
    time: Timestamp,
    /// It confined a run that was going on, whose gap the kernel has measured.
    has_caught_run: bool,
}

impl Life {
    pub fn new() -> Self {
        Self { told_at: Instant::now(), removed_at: None, started: None, registration: None, births: 0 }
    }

    pub fn note_birth(&mut self) {
        self.births += 1;
    }

    pub fn note_registration(&mut self, time: Timestamp, has_caught_run: bool) {
        self.registration = Some(Registration { time, has_caught_run });
    }

    pub fn note_start(&mut self, time: Timestamp) {
        self.started = Some(time);
    }

    /// Gives how long the run took, if nothing confined it. An engine tells of an end a little late.
    pub fn note_end(&mut self, time: Timestamp) -> Option<Duration> {
        let (started, was_born_confined) = (self.started.take(), self.births > 0);
        self.births = self.births.saturating_sub(1);
        let registration = self.registration?;
        let is_last_in_doubt = time >= registration.time;
        if is_last_in_doubt {
            self.registration = None;
        }
        let was_confined = was_born_confined || (is_last_in_doubt && registration.has_caught_run);
        (!was_confined).then(|| time.duration_since(started.unwrap_or(time)).unsigned_abs())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Registers at second 10, and gives the unguarded seconds of each run.
    fn gaps(has_caught_run: bool, births: u32, runs: &[(i64, i64)]) -> Vec<Option<u64>> {
        let at = |second| Timestamp::from_second(second).unwrap();
        let mut life = Life { births, ..Life::new() };
        life.note_registration(at(10), has_caught_run);
        let run = |&(start, end): &(i64, i64)| {
            life.note_start(at(start));
            life.note_end(at(end)).map(|gap| gap.as_secs())
        };
        runs.iter().map(run).collect()
    }

    #[test]
    fn each_run_that_ended_before_the_registration_is_reported() {
        assert_eq!(gaps(true, 0, &[(1, 3), (4, 7), (8, 20), (21, 22)]), [Some(2), Some(3), None, None]);
        assert_eq!(gaps(false, 0, &[(9, 11), (21, 22)]), [Some(2), None]);
    }

    #[test]
    fn none_is_that_was_born_confined() {
        assert_eq!(gaps(false, 1, &[(11, 12)]), [None]);
        assert_eq!(gaps(false, 2, &[(1, 3), (4, 7)]), [None, None]);
    }
}
