//! One body for every control's table: each act works under no policy, is refused inside a
//! sandbox, and still works outside it.

use serde_json::Value;

use crate::{Daemon, HOST, Scene};

#[derive(Clone)]
pub struct Case {
    pub act: String,
    /// The event's operation, reason and target, with spaces between. A final `*` stands for any
    /// rest. `None` for a routine refusal, which is only counted.
    event: Option<String>,
    /// The control and the errno, where they are not the table's.
    refusal: Option<(&'static str, i32)>,
}

pub fn case(act: impl Into<String>, event: impl Into<String>) -> Case {
    Case { act: act.into(), event: Some(event.into()), refusal: None }
}

pub fn routine(act: impl Into<String>) -> Case {
    Case { act: act.into(), event: None, refusal: None }
}

impl Case {
    pub fn by(self, control: &'static str, errno: i32) -> Self {
        Self { refusal: Some((control, errno)), ..self }
    }

    #[track_caller]
    pub fn check_event(&self, event: &Value, control: &str, action: &str) {
        let text = |field: &str| event[field].as_str().unwrap_or_default();
        let seen = format!("{} {} {}", text("operation"), text("reason"), text("target"));
        let expected = self.event.as_deref().unwrap_or_default();
        let fits = expected.strip_suffix('*').map_or(seen == expected, |start| seen.starts_with(start));
        assert!(fits, "{}: expected the event {expected:?}, and got {event}", self.act);
        assert_eq!((text("control"), text("action")), (control, action), "{event}");
        assert_eq!([&event["sandbox"]["name"], &event["sandbox"]["policy"]], ["/sandboxes/a", "base"]);
        assert_eq!(event["process"]["comm"], "act", "{event}");
    }
}

impl Scene {
    /// `prepare` is a script that makes what the acts need. `observe` sees whatever they would change.
    #[track_caller]
    pub fn check_refusals<T: PartialEq + std::fmt::Debug>(
        &self,
        policy: &str,
        usual_refusal: (&'static str, i32),
        (prepare, observe): (&str, impl Fn() -> T),
        cases: &[Case],
    ) -> Daemon {
        let sandbox = self.sandbox();
        HOST.sh(prepare);
        for case in cases {
            assert_eq!(sandbox.act(&case.act), 0, "under no policy: {}", case.act);
        }

        HOST.sh(prepare);
        let daemon = self.daemon(policy);
        let before = observe();
        let (mut itemised, mut metrics) = (0, daemon.metrics());
        for case in cases {
            let (control, errno) = case.refusal.unwrap_or(usual_refusal);
            assert_eq!(sandbox.act(&case.act), errno, "inside: {}", case.act);
            let series = format!("paddock_violations_total policy=base control={control} action=denied");
            let earlier = std::mem::replace(&mut metrics, daemon.metrics());
            assert_eq!(
                metrics.sum(&series),
                earlier.sum(&series) + 1,
                "{}\n{}",
                case.act,
                daemon.process.stdout()
            );
            if case.event.is_some() {
                itemised += 1;
                case.check_event(
                    daemon.wait_for_events(itemised).last().expect("an event"),
                    control,
                    "denied",
                );
            }
        }
        assert_eq!(observe(), before, "a refused act changed something");

        for case in cases {
            assert_eq!(HOST.act(&case.act), 0, "outside: {}", case.act);
        }
        assert_eq!(daemon.metrics().sum("paddock_violations_total"), metrics.sum("paddock_violations_total"));
        daemon.events(itemised);
        daemon
    }
}
