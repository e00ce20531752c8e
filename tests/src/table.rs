//! One body for every control's table: each act works without Paddock, is refused inside a
//! sandbox, and still works outside it.

use serde_json::Value;

use crate::{Daemon, HOST, Scene};

pub struct Case {
    pub act: String,
    /// The event's operation, reason and target, with spaces between. A final `*` stands for any rest.
    pub event: String,
}

pub fn case(act: impl Into<String>, event: impl Into<String>) -> Case {
    Case { act: act.into(), event: event.into() }
}

impl Case {
    #[track_caller]
    pub fn check_event(&self, event: &Value, control: &str, action: &str) {
        let text = |field: &str| event[field].as_str().unwrap_or_default();
        let seen = format!("{} {} {}", text("operation"), text("reason"), text("target"));
        let fits = self.event.strip_suffix('*').map_or(seen == self.event, |start| seen.starts_with(start));
        assert!(fits, "{}: expected the event {:?}, and got {event:#}", self.act, self.event);
        assert_eq!((text("control"), text("action")), (control, action), "{event:#}");
        assert_eq!(
            (&event["sandbox"]["name"], &event["sandbox"]["policy"]),
            (&"/sandboxes/a".into(), &"base".into())
        );
        assert_eq!(event["process"]["comm"], "act", "{event:#}");
    }
}

impl Scene {
    /// `prepare` is a script that makes what the acts need. `observe` sees whatever they would change.
    #[track_caller]
    pub fn check_refusals<T: PartialEq + std::fmt::Debug>(
        &self,
        policy: &str,
        (control, errno): (&str, i32),
        (prepare, observe): (&str, impl Fn() -> T),
        cases: &[Case],
    ) -> Daemon {
        let sandbox = self.sandbox();
        HOST.sh(prepare);
        for case in cases {
            assert_eq!(sandbox.act(&case.act), 0, "without Paddock: {}", case.act);
        }

        HOST.sh(prepare);
        let daemon = self.daemon(policy);
        let before = observe();
        for (earlier, case) in (0..).zip(cases) {
            assert_eq!(sandbox.act(&case.act), errno, "inside: {}", case.act);
            let events = daemon.events(earlier + 1);
            case.check_event(&events[events.len() - 1], control, "denied");
        }
        assert_eq!(observe(), before, "a refused act changed something");

        for case in cases {
            assert_eq!(HOST.act(&case.act), 0, "outside: {}", case.act);
        }
        let counted = daemon
            .metrics()
            .sum(&format!("paddock_violations_total policy=base control={control} action=denied"));
        assert_eq!(counted, cases.len() as u64);
        daemon.events(counted);
        daemon
    }
}
