//! Implements the proxy's `Rules` for a compiled policy.

use std::{net::SocketAddr, sync::Arc};

use agent_api::{Mode, Rule};
use agent_common::{
    network::{Endpoint, TCP},
    rule::Verdict,
};
use agent_policy::{
    self, Compiled, Explanation, InspectionLevel, NodeAddress, Policy, Refused, SecretSource,
};
use agent_proxy::{self, Credential, Decision, Host, Inspection, Refusal, Rules, SecretText};

use super::Secrets;

pub struct PolicyRules {
    pub policy: Arc<Compiled>,
    pub node_addresses: Vec<NodeAddress>,
    pub secrets: Arc<Secrets>,
}

impl PolicyRules {
    fn decision(&self, verdict: Verdict, operation: Refused<'_>) -> Decision {
        let Explanation { refusal, rule, remedy, .. } = self.policy.explanation(verdict, operation);
        match refusal {
            Some(kind) => Err(Refusal { kind, rule, remedy }),
            None => Ok(rule),
        }
    }
}

fn name(host: &Host) -> Option<&str> {
    match host {
        Host::Name(name) => Some(name),
        Host::Address(_) => None,
    }
}

impl Rules for PolicyRules {
    fn is_audited(&self) -> bool {
        self.policy.policy.modes.network == Mode::Audit
    }

    fn inspection(&self, host: &Host, port: u16) -> Result<(Inspection, Rule), Refusal> {
        let name = match host {
            Host::Name(name) => name,
            &Host::Address(address) => {
                return Ok((Inspection::Open, self.address(host, (address, port).into())?));
            }
        };
        let rule =
            self.decision(self.policy.proxy_lookup_verdict(name, port), Refused::Host(name, Some(port)))?;
        let inspection = match self.policy.inspection_level(name, port) {
            InspectionLevel::None => Inspection::Open,
            InspectionLevel::Name => Inspection::Checked,
            InspectionLevel::Requests => Inspection::Inspected,
        };
        Ok((inspection, rule))
    }

    fn request(&self, host: &Host, port: u16, method: &str, path: &str) -> Decision {
        let Some(host) = name(host) else { return self.inspection(host, port).map(|(_, rule)| rule) };
        self.decision(
            self.policy.request_verdict(host, port, method, path),
            Refused::Request { host, port, method, path },
        )
    }

    fn address(&self, host: &Host, to: SocketAddr) -> Decision {
        let end = Endpoint { address: to.ip().into(), port: to.port(), protocol: TCP.into() };
        self.decision(
            self.policy.upstream_verdict(name(host), to, &self.node_addresses),
            Refused::Network(end, name(host)),
        )
    }

    fn allows_every_public_address(&self, host: &Host, port: u16) -> bool {
        name(host).is_some_and(|name| self.policy.allows_every_public_address(name, port))
    }

    fn has_same_rules(&self, host: &Host, other: &Host) -> bool {
        name(host).zip(name(other)).is_some_and(|(host, other)| self.policy.has_same_rules(host, other))
    }

    fn credentials(&self, host: &Host, port: u16) -> Vec<Credential> {
        name(host)
            .into_iter()
            .flat_map(|name| self.policy.credentials_at(name, port))
            .map(|bound| credential(bound, self.policy.policy.is_only_key(bound), &self.secrets))
            .collect()
    }
}

fn credential(bound: &agent_policy::Credential, is_only_key: bool, secrets: &Arc<Secrets>) -> Credential {
    Credential {
        name: bound.source.name(),
        source: secrets.for_proxy(&bound.source),
        header: bound.header.clone(),
        prefix: bound.scheme.as_ref().map(|scheme| format!("{scheme} ")).unwrap_or_default(),
        username: bound.username.clone(),
        is_only_key,
    }
}

pub fn unreadable_secrets(policy: &Policy) -> impl Iterator<Item = agent_proxy::Error> {
    policy.credentials.iter().filter_map(|bound| match &bound.value.source {
        SecretSource::File(file) => SecretText::read(file.to_string().as_ref()).err(),
        SecretSource::Command(_) | SecretSource::SecretKeyRef(_) => None,
    })
}
