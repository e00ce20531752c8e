//! What a policy makes of a recorded act. The verdicts are those of `explain`.

use std::{net::IpAddr, path::Path};

use agent_api::{Event, Rule};
use agent_common::{
    files::Access,
    rule::{Fixed, Remedy},
    violation::{Kind, Reason},
};

use super::act::{Act, Doubt};
use crate::{Compiled, Explanation, Lookups, Mount, Question, Refused, SOME_PUBLIC_ADDRESS, Scrutiny};

pub struct Judge<'a> {
    pub policy: &'a Compiled,
    pub node_addresses: &'a [IpAddr],
}

#[derive(Debug)]
pub struct Ruling {
    pub allows: bool,
    pub rule: Rule,
    pub remedy: Option<String>,
    /// Of a refusal, unless it only repeats the event's.
    pub kind: Option<Kind>,
}

impl Ruling {
    fn as_recorded(event: &Event) -> Self {
        Self {
            allows: !event.is_violation(),
            rule: event.rule.clone(),
            remedy: event.remedy.clone(),
            kind: None,
        }
    }
}

impl From<Explanation> for Ruling {
    fn from(answer: Explanation) -> Self {
        Self {
            allows: answer.refusal.is_none(),
            rule: answer.rule,
            remedy: answer.remedy,
            kind: answer.refusal,
        }
    }
}

impl Judge<'_> {
    pub fn ask(&self, question: &Question) -> Ruling {
        self.policy.explain(question, self.node_addresses).into()
    }

    pub fn about_file(&self, path: &str, access: Access) -> Ruling {
        self.ask(&Question::File(Path::new(path).to_owned(), access))
    }

    pub fn rule_on(&self, act: &Act, event: &Event) -> Result<Ruling, Doubt> {
        let policy = &self.policy.policy;
        Ok(match *act {
            Act::File { ref paths, access } => return self.file(paths, access, event),
            Act::Connect { to, protocol, name } => {
                let (address, port) = (to.ip(), to.port());
                self.ask(&match name {
                    Some(name) => Question::ConnectByName { name: name.to_owned(), address, port, protocol },
                    None => Question::Connect { address, port, protocol },
                })
            }
            Act::Lookup(name) => self.ask(&Question::Lookup(name.to_owned())),
            Act::Proxied { name, port, request } => return self.proxied(name, port, request, event),
            Act::Socket(name) => self.ask(&Question::Socket(name.to_owned())),
            Act::Limit(key, reached) => {
                if policy.setting(key).is_none_or(|limit| limit.laxness > reached) {
                    return Err(
                        "this limit is higher, and how far past the old one it went was not recorded",
                    );
                }
                Ruling::as_recorded(event)
            }
            Act::Liftable(Fixed::MountDenied) if policy.process.mount == Mount::Nested => {
                return Err("whether it mounted in a user namespace of its own was not recorded");
            }
            Act::Liftable(Fixed::UnreadableQuery) if policy.lookups == Lookups::Any => {
                return Err("the query could not be read");
            }
            Act::Liftable(rule)
                if let Remedy::Set(key, value) = rule.facts().remedy
                    && policy.setting(key).is_some_and(|setting| setting.value.as_deref() == Some(value)) =>
            {
                Ruling {
                    allows: true,
                    rule: Rule::Entry(key.into(), value.to_owned()),
                    remedy: None,
                    kind: None,
                }
            }
            Act::Liftable(_) | Act::Barred => Ruling::as_recorded(event),
        })
    }

    fn file(&self, paths: &[&str], access: Access, event: &Event) -> Result<Ruling, Doubt> {
        let mut rulings = Vec::from_iter(paths.iter().map(|path| self.about_file(path, access)));
        let ruling = rulings.swap_remove(rulings.iter().position(|ruling| !ruling.allows).unwrap_or(0));
        let is_by = |rule: Fixed| ruling.rule == Rule::Fixed(rule) && !event.is_violation();
        if is_by(Fixed::KernelFileSystem) {
            let rule = Rule::BuiltIn("a process may change a few settings of its own".to_owned());
            return Ok(Ruling { allows: true, rule, remedy: None, kind: None });
        }
        // `explain` looks for the file on this machine, and it was the pod's.
        if is_by(Fixed::OutsideRoots) && event.rule == Rule::Fixed(Fixed::TerminationLog) {
            return Ok(Ruling::as_recorded(event));
        }
        // The kernel knew a home of the host's under another name, and no root covers that.
        if ruling.rule == Rule::Fixed(Fixed::Readable) && event.rule == Rule::Fixed(Fixed::Home) {
            return Ok(Ruling::as_recorded(event));
        }
        if is_by(Fixed::HostSharedMemory) {
            return Err("whether /dev/shm was the sandbox's own was not recorded");
        }
        if ruling.allows
            && paths.len() > 1
            && paths.iter().any(|path| !self.about_file(path, Access::Replace).allows)
        {
            return Err(
                "a file may take or leave that name and a folder may not, and which it was is not recorded",
            );
        }
        Ok(ruling)
    }

    fn proxied(
        &self,
        name: &str,
        port: u16,
        request: Option<(&str, &str)>,
        event: &Event,
    ) -> Result<Ruling, Doubt> {
        const NO_ADDRESS: Doubt = "the address that the proxy found for the name was not recorded";
        let policy = self.policy;
        let ruling = match request {
            Some((method, path)) => {
                let [host, method, path] = [name, method, path].map(str::to_owned);
                self.ask(&Question::Request { host, port, method, path })
            }
            None => {
                policy.explanation(policy.passage_verdict(name, port), Refused::Host(name, Some(port))).into()
            }
        };
        if !ruling.allows {
            return Ok(ruling);
        }
        if request.is_none() && policy.scrutiny(name, port) == Scrutiny::Requests {
            return Err("the requests inside the tunnel were not recorded");
        }
        if matches!(event.reason, Reason::Private | Reason::Metadata) {
            return Err(NO_ADDRESS);
        }
        let onward =
            policy.upstream_verdict(Some(name), (SOME_PUBLIC_ADDRESS, port).into(), self.node_addresses);
        if onward.allows() {
            Ok(ruling)
        } else if policy.has_rule_at(name, port) || !policy.policy.allow.is_empty() {
            Err(NO_ADDRESS)
        } else {
            Ok(policy.explanation(onward, Refused::Host(name, Some(port))).into())
        }
    }
}
