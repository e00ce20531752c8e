//! Evaluates a recorded attempt against a policy, with the same verdicts as `explain`.

use std::path::Path;

use agent_api::{Event, Rule};
use agent_common::{
    files::Access,
    rule::{Fixed, Remedy},
    violation::{Kind, Reason},
};

use super::attempt::{Attempt, Inconclusive, is_in_layer};
use crate::{
    Compiled, Explanation, InspectionLevel, Lookups, Mount, NodeAddress, Question, Refused,
    SOME_PUBLIC_ADDRESS,
};

pub const BY_PROGRAM: Inconclusive = "the rule for this destination has `programs`, and which of them the process descended from was not recorded";

const NO_LAYER: Inconclusive = "whether the file was in the container's layer was not recorded";

pub struct Evaluator<'a> {
    pub policy: &'a Compiled,
    pub node_addresses: &'a [NodeAddress],
}

#[derive(Debug)]
pub struct Decision {
    pub allows: bool,
    pub rule: Rule,
    pub remedy: Option<String>,
    /// The kind of refusal. `None` if the attempt is allowed, or if the decision was copied from the event.
    pub kind: Option<Kind>,
}

impl Decision {
    fn as_recorded(event: &Event) -> Self {
        Self {
            allows: !event.is_violation(),
            rule: event.rule.clone(),
            remedy: event.remedy.clone(),
            kind: None,
        }
    }
}

impl From<Explanation> for Decision {
    fn from(answer: Explanation) -> Self {
        Self {
            allows: answer.refusal.is_none(),
            rule: answer.rule,
            remedy: answer.remedy,
            kind: answer.refusal,
        }
    }
}

impl Evaluator<'_> {
    pub fn ask(&self, question: &Question) -> Decision {
        self.policy.explain(question, self.node_addresses).into()
    }

    pub fn evaluate_path(&self, path: &str, access: Access) -> Decision {
        self.ask(&Question::File(Path::new(path).to_owned(), access))
    }

    pub fn evaluate(&self, attempt: &Attempt, event: &Event) -> Result<Decision, Inconclusive> {
        match self.for_unlisted_program(attempt, event)? {
            decision if decision.rule == Rule::Fixed(Fixed::OtherProgram) => Err(BY_PROGRAM),
            decision => Ok(decision),
        }
    }

    fn for_unlisted_program(&self, attempt: &Attempt, event: &Event) -> Result<Decision, Inconclusive> {
        let policy = &self.policy.policy;
        Ok(match *attempt {
            Attempt::File { ref paths, access } => return self.file(paths, access, event),
            Attempt::Connect { to, protocol, name } => {
                let (address, port) = (to.ip(), to.port());
                self.ask(&match name {
                    Some(name) => Question::ConnectByName { name: name.to_owned(), address, port, protocol },
                    None => Question::Connect { address, port, protocol },
                })
            }
            Attempt::Lookup(name) => self.ask(&Question::Lookup(name.to_owned())),
            Attempt::Proxied { name, port, request } => return self.proxied(name, port, request, event),
            Attempt::Socket(name) => self.ask(&Question::Socket(name.to_owned())),
            Attempt::Exec(Some(path)) => {
                let decision = self.evaluate_paths(&[path], Access::Execute, false);
                if decision.allows != self.evaluate_paths(&[path], Access::Execute, true).allows {
                    return Err(NO_LAYER);
                }
                decision
            }
            Attempt::Exec(None) => self
                .policy
                .explanation(self.policy.memfd_verdict(), Refused::File(&[], Access::Execute))
                .into(),
            Attempt::Limit(key, reached) => {
                if policy.setting(key).is_none_or(|limit| limit.permissiveness > reached) {
                    return Err(
                        "this limit is higher, and how far the sandbox would have exceeded the old one was not recorded",
                    );
                }
                Decision::as_recorded(event)
            }
            Attempt::Configurable(Fixed::MountDenied) if policy.process.mount == Mount::Nested => {
                return Err("whether it mounted in a user namespace of its own was not recorded");
            }
            Attempt::Configurable(Fixed::UnreadableQuery) if policy.lookups == Lookups::Any => {
                return Err("the DNS query could not be parsed");
            }
            Attempt::Configurable(rule)
                if let Remedy::Set(key, value) = rule.facts().remedy
                    && policy.setting(key).is_some_and(|setting| setting.value.as_deref() == Some(value)) =>
            {
                Decision {
                    allows: true,
                    rule: Rule::Entry(key.into(), value.to_owned()),
                    remedy: None,
                    kind: None,
                }
            }
            Attempt::Configurable(_) | Attempt::AlwaysRefused => Decision::as_recorded(event),
        })
    }

    /// The decision on the first path that is refused, or else on the first.
    fn evaluate_paths(&self, paths: &[&str], access: Access, in_layer: bool) -> Decision {
        let question = if in_layer { Question::LayerFile } else { Question::File };
        let mut decisions = Vec::from_iter(paths.iter().map(|path| self.ask(&question(path.into(), access))));
        decisions.swap_remove(decisions.iter().position(|decision| !decision.allows).unwrap_or(0))
    }

    fn file(&self, paths: &[&str], access: Access, event: &Event) -> Result<Decision, Inconclusive> {
        let in_layer = is_in_layer(event);
        let decision = self.evaluate_paths(paths, access, in_layer == Some(true));
        if in_layer.is_none()
            && !decision.allows
            && self.policy.policy.has_writable_layer()
            && self.evaluate_paths(paths, access, true).allows
        {
            return Err(NO_LAYER);
        }
        let is_by = |rule: Fixed| decision.rule == Rule::Fixed(rule) && !event.is_violation();
        if is_by(Fixed::KernelFileSystem) {
            let rule = Rule::BuiltIn("a process may change a few settings of its own".to_owned());
            return Ok(Decision { allows: true, rule, remedy: None, kind: None });
        }
        // `explain` looks for the file on this machine, but it existed in the pod.
        if is_by(Fixed::OutsideRoots) && event.rule == Rule::Fixed(Fixed::TerminationLog) {
            return Ok(Decision::as_recorded(event));
        }
        // The kernel recognised a host's home directory mounted at another path, and no root covers that path.
        if decision.rule == Rule::Fixed(Fixed::Readable) && event.rule == Rule::Fixed(Fixed::Home) {
            return Ok(Decision::as_recorded(event));
        }
        if is_by(Fixed::HostSharedMemory) {
            return Err("whether /dev/shm was the sandbox's own was not recorded");
        }
        if decision.allows
            && paths.len() > 1
            && !self.evaluate_paths(paths, Access::Replace, in_layer == Some(true)).allows
        {
            return Err(
                "this link or rename is allowed for a file but not for a directory, and the type was not recorded",
            );
        }
        Ok(decision)
    }

    fn proxied(
        &self,
        name: &str,
        port: u16,
        request: Option<(&str, &str)>,
        event: &Event,
    ) -> Result<Decision, Inconclusive> {
        const NO_ADDRESS: Inconclusive = "the address that the proxy resolved the name to was not recorded";
        let policy = self.policy;
        let decision = match request {
            Some((method, path)) => {
                let ask = |method: &str| {
                    let [host, method, path] = [name, method, path].map(str::to_owned);
                    self.ask(&Question::Request { host, port, method, path })
                };
                let is_websocket = event.proxy.as_ref().is_some_and(|proxied| proxied.status == Some(101));
                // The proxy checks a WebSocket as a POST too.
                Some(ask(method))
                    .filter(|decision| !(decision.allows && is_websocket))
                    .unwrap_or_else(|| ask("POST"))
            }
            None => policy
                .explanation(policy.proxy_lookup_verdict(name, port), Refused::Host(name, Some(port)))
                .into(),
        };
        if !decision.allows {
            return Ok(decision);
        }
        if request.is_none() && policy.inspection_level(name, port) == InspectionLevel::Requests {
            return Err("the requests inside the tunnel were not recorded");
        }
        if matches!(event.reason, Reason::Private | Reason::Metadata) {
            return Err(NO_ADDRESS);
        }
        let onward =
            policy.upstream_verdict(Some(name), (SOME_PUBLIC_ADDRESS, port).into(), self.node_addresses);
        if onward.allows() {
            Ok(decision)
        } else if policy.has_rule_at(name, port) || !policy.policy.allow.is_empty() {
            Err(NO_ADDRESS)
        } else {
            Ok(policy.explanation(onward, Refused::Host(name, Some(port))).into())
        }
    }
}
