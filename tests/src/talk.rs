//! One socket that stays open, and sends a byte to an echo server at each turn.

use crate::{Background, Place, wait_for};

pub struct Talk {
    process: Background,
    turns: usize,
}

impl Talk {
    /// Takes `tcp` or `udp`, and an address. The first turn must succeed.
    #[track_caller]
    pub fn open(place: Place<'_>, to: &str) -> Self {
        Self::by(place, "", to)
    }

    /// `launcher` is a command that runs another somewhere else.
    #[track_caller]
    pub fn by(place: Place<'_>, launcher: &str, to: &str) -> Self {
        let mut talk = Self { process: place.spawn(&format!("exec {launcher} act net talk {to}")), turns: 0 };
        assert_eq!(Self::turn([&mut talk]), [0], "{to}");
        talk
    }

    /// Does not wait for the echo.
    pub fn say(&mut self) {
        self.process.proceed();
        self.turns += 1;
    }

    /// Gives each one's errno. They wait side by side, as TCP takes seconds to give up.
    #[track_caller]
    pub fn turn<const N: usize>(mut talks: [&mut Self; N]) -> [i32; N] {
        talks.iter_mut().for_each(|talk| talk.say());
        talks.map(|talk| {
            wait_for("an echo", || {
                talk.process
                    .stdout()
                    .split_inclusive('\n')
                    .nth(talk.turns - 1)?
                    .strip_suffix('\n')?
                    .parse()
                    .ok()
            })
        })
    }
}
