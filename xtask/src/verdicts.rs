//! What became of the tests. A test that reports nothing has failed.

use std::{collections::BTreeMap, fmt};

use anyhow::{Result, ensure};

use crate::guest::{Died, Emulation};

/// The summary line has said it all.
#[derive(Debug)]
pub struct Failed;

impl fmt::Display for Failed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("tests failed")
    }
}

impl std::error::Error for Failed {}

#[derive(Default)]
pub struct Verdicts {
    /// Whether each passed, for those that came to an end.
    pub of: BTreeMap<String, bool>,
    /// What the failed tests and the dead guests last said.
    pub causes: Vec<String>,
}

impl Verdicts {
    /// If a guest with a thread for each CPU dies, one with a single thread goes on with the tests that have no
    /// verdict. The emulator cannot be blamed for a death there.
    pub fn of_boots(
        tests: &[String],
        mut emulation: Emulation,
        mut boot: impl FnMut(&[String], Emulation, &mut Self) -> Result<()>,
    ) -> Self {
        let mut verdicts = Self::default();
        loop {
            let left = Vec::from_iter(tests.iter().filter(|name| !verdicts.of.contains_key(*name)).cloned());
            let Some(Err(error)) = (!left.is_empty()).then(|| boot(&left, emulation, &mut verdicts)) else {
                return verdicts;
            };
            verdicts.causes.push(format!("{error:#}"));
            if emulation != Emulation::Parallel || !error.is::<Died>() {
                return verdicts;
            }
            emulation = Emulation::Serial;
        }
    }

    /// Takes a line that `guest/scenarios.sh` printed.
    pub fn hear(&mut self, line: &str) {
        if let [verdict @ ("ok" | "FAILED"), name, ..] = Vec::from_iter(line.split(' '))[..] {
            self.of.insert(name.to_owned(), verdict == "ok");
            self.causes.extend((verdict == "FAILED").then(|| line.to_owned()));
        } else if let (Some(said), Some(cause)) = (line.strip_prefix("  | "), self.causes.last_mut()) {
            cause.extend(["\n", said]);
        }
    }
}

#[derive(Default)]
pub struct Tally {
    passed: usize,
    failed: Vec<String>,
    causes: Vec<String>,
}

impl Tally {
    pub fn add(&mut self, place: &str, expected: &[String], verdicts: &Verdicts) {
        for name in expected {
            match verdicts.of.get(name) {
                Some(true) => self.passed += 1,
                Some(false) => self.failed.push(format!("[{place}] {name}")),
                None => self.failed.push(format!("[{place}] {name}, which gave no verdict")),
            }
        }
        self.causes.extend(verdicts.causes.iter().map(|cause| format!("[{place}] {cause}")));
    }

    /// The causes come again, because the end of a long log is often all that is kept.
    pub fn conclude(self, filters: &[String]) -> Result<()> {
        ensure!(self.passed + self.failed.len() > 0, "no test's name contains {filters:?}");
        self.failed.iter().for_each(|name| println!("FAILED {name}"));
        self.causes.iter().for_each(|cause| println!("\n{cause}\n"));
        println!("{} passed, {} failed", self.passed, self.failed.len());
        if self.failed.is_empty() { Ok(()) } else { Err(Failed.into()) }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::guest::Emulation::{Parallel, Serial};

    /// Each boot prints its entry of `lines`, and fails with `end`.
    fn boots(
        first: Emulation,
        lines: &[&str],
        end: fn() -> anyhow::Error,
    ) -> (Vec<(usize, Emulation)>, Tally) {
        let (tests, mut boots, mut tally) =
            (["a", "b", "c"].map(str::to_owned), Vec::new(), Tally::default());
        let verdicts = Verdicts::of_boots(&tests, first, |left, emulation, verdicts| {
            lines[boots.len()].lines().for_each(|line| verdicts.hear(line));
            boots.push((left.len(), emulation));
            Err(end())
        });
        tally.add("k", &tests, &verdicts);
        (boots, tally)
    }

    fn death() -> anyhow::Error {
        Died::with_end_of(Path::new("/dev/null")).into()
    }

    #[test]
    fn after_a_death_one_thread_goes_on_and_no_verdict_is_given_twice() {
        let (boots, tally) = boots(Parallel, &["FAILED a\n  | why", "ok b (1 s)"], death);
        assert_eq!(boots, [(3, Parallel), (2, Serial)]);
        assert_eq!(tally.failed, ["[k] a", "[k] c, which gave no verdict"]);
        assert_eq!((tally.passed, tally.causes.len(), &*tally.causes[0]), (1, 3, "[k] FAILED a\nwhy"));
    }

    #[test]
    fn nothing_else_earns_another_boot() {
        assert_eq!(boots(Serial, &["ok a"], death).0, [(3, Serial)]);
        assert_eq!(boots(Parallel, &["ok a"], || anyhow::anyhow!("exit 1")).0, [(3, Parallel)]);
        assert_eq!(boots(Parallel, &["ok a\nok b\nok c"], death).0, [(3, Parallel)]);
    }
}
