//! Evaluates a policy for the proxy, which sees a host's name and sometimes the HTTP requests to it.

use std::net::SocketAddr;

use agent_common::{
    dns, hosts,
    network::{Address, Endpoint, TCP},
    rule::{Fixed, RuleId, Verdict},
    violation::Kind,
};

use super::{
    AddressRule, Compiled, Credential, HostRule, Lookups, NodeAddress, PathPattern, PortRange, Protocol,
    SOME_PUBLIC_ADDRESS, host_tables::QUIET, pattern::WILDCARD, programs::OTHER_PROGRAM,
    routes::Reachability,
};

/// How deeply the proxy must inspect the traffic to a host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InspectionLevel {
    /// The sandbox may connect without the proxy.
    None,
    Name,
    Requests,
}

impl Compiled {
    /// The rules that apply to a host and port, for this process.
    pub(super) fn rules_at(&self, name: &str, port: u16) -> Vec<(RuleId, &HostRule)> {
        let mut rules = self.rules_for_any_program(name, port);
        rules.retain(|(_, rule)| self.policy.admits(&rule.programs));
        rules
    }

    /// Rules that need the proxy take precedence over the others, whichever `programs` they have. So that key never
    /// lets another program do more.
    fn rules_for_any_program(&self, name: &str, port: u16) -> Vec<(RuleId, &HostRule)> {
        let all = self.hosts.host(name).into_iter().flat_map(|host| &host.rules);
        let mut rules: Vec<_> =
            all.filter(|(_, rule)| rule.has_tcp_port(port)).map(|(id, rule)| (*id, &**rule)).collect();
        if rules.iter().any(|(_, rule)| rule.needs_proxy) {
            rules.retain(|(_, rule)| rule.needs_proxy);
        }
        rules
    }

    /// Whether two names have the same most specific pattern, and so the same rules and credentials.
    pub fn has_same_rules(&self, name: &str, other: &str) -> bool {
        self.hosts.host(name).zip(self.hosts.host(other)).is_some_and(|(one, two)| std::ptr::eq(one, two))
    }

    pub fn has_rule_at(&self, name: &str, port: u16) -> bool {
        !self.rules_for_any_program(name, port).is_empty()
    }

    pub fn credentials_at(&self, name: &str, port: u16) -> impl Iterator<Item = &Credential> {
        self.credentials_for_any_program(name, port)
            .filter(|credential| self.policy.admits(&credential.programs))
    }

    pub fn credentials_for_any_program(&self, name: &str, port: u16) -> impl Iterator<Item = &Credential> {
        let all = self.hosts.host(name).into_iter().flat_map(|host| &host.credentials);
        all.filter(move |credential| PortRange::include(&credential.ports, port))
    }

    pub fn inspection_level(&self, name: &str, port: u16) -> InspectionLevel {
        let rules = self.rules_for_any_program(name, port);
        if self.credentials_for_any_program(name, port).next().is_some()
            || rules.iter().any(|(_, rule)| rule.inspects_requests())
        {
            InspectionLevel::Requests
        } else if rules.iter().any(|(_, rule)| rule.needs_proxy) {
            InspectionLevel::Name
        } else {
            InspectionLevel::None
        }
    }

    /// The verdict on whether the proxy may resolve the name. It resolves only allowlisted names, since a DNS query can
    /// carry data out.
    pub fn proxy_lookup_verdict(&self, name: &str, port: u16) -> Verdict {
        let verdict = self.hosts.route(name).verdict;
        match (self.hosts.host(name), self.rules_at(name, port).first()) {
            (_, Some(&(id, _))) => Verdict::allow(id),
            _ if self.has_rule_at(name, port) => OTHER_PROGRAM,
            // An address rule may still allow the port, but not for a host that needs the proxy.
            (Some(host), None)
                if !host.credentials.is_empty() || host.rules.iter().any(|(_, rule)| rule.needs_proxy) =>
            {
                Verdict::refuse(Kind::Unlisted, Fixed::DefaultDeny.id())
            }
            (Some(_), None) => verdict,
            (None, _) if verdict.is(Kind::NetworkOther) => verdict,
            (None, _) if self.policy.lookups == Lookups::Any => Verdict::allow(Fixed::AnyLookup.id()),
            (None, _) if verdict == QUIET => verdict,
            (None, _) => Verdict::refuse(Kind::Unlisted, Fixed::UnlistedName.id()),
        }
    }

    /// The verdict on an HTTP request. `path` has been normalised by the proxy.
    pub fn request_verdict(&self, name: &str, port: u16, method: &str, path: &str) -> Verdict {
        let rules = self.rules_at(name, port);
        let matches = |rule: &HostRule| {
            (rule.methods.is_empty() || rule.methods.iter().any(|listed| listed == method))
                && (rule.paths.is_empty() || rule.paths.iter().any(|pattern| covers(pattern, path)))
        };
        let is_quiet = |rule: &HostRule| rule.host.matches(name) && matches(rule);
        match rules.iter().find(|(_, rule)| matches(rule)) {
            Some(&(id, _)) => Verdict::allow(id),
            None if rules.is_empty() => self.proxy_lookup_verdict(name, port),
            None if self.rules_for_any_program(name, port).iter().any(|(_, rule)| matches(rule)) => {
                OTHER_PROGRAM
            }
            None if self.policy.quiet.iter().any(is_quiet) => QUIET,
            None => Verdict::refuse(Kind::Unlisted, Fixed::UnlistedRequest.id()),
        }
    }

    /// Whether a rule names the host, and no rule restricts which public address it may have. Otherwise an upstream proxy
    /// must not be left to resolve it.
    pub fn allows_every_public_address(&self, name: &str, port: u16) -> bool {
        let ports = [PortRange { first: port, last: port }];
        let may_deny = |rule: &AddressRule| {
            rule.protocol.is_none_or(|protocol| protocol == Protocol::Tcp) && rule.may_open_any(&ports)
        };
        self.rules_at(name, port).iter().any(|(_, rule)| rule.within.is_empty())
            && !self.policy.deny.iter().any(may_deny)
            && self.upstream_verdict(Some(name), (SOME_PUBLIC_ADDRESS, port).into(), &[]).allows()
    }

    /// The verdict on the proxy's own upstream connection, to an address that `name` resolved to.
    pub fn upstream_verdict(
        &self,
        name: Option<&str>,
        to: SocketAddr,
        node_addresses: &[NodeAddress],
    ) -> Verdict {
        let to = Endpoint { address: Address::from(to.ip()).routed(), port: to.port(), protocol: TCP.into() };
        if to.port == dns::PORT && self.policy.lookups == Lookups::Listed {
            return Verdict::refuse(Kind::NetworkOther, Fixed::UnreadableQuery.id());
        }
        let by_address = match self.routes.verdict(&to, node_addresses) {
            // A loopback rule means the container's own loopback, but the proxy would reach the host's.
            verdict if verdict.allows() && to.address.is_loopback() => {
                Verdict::refuse(Kind::Private, Fixed::ProxyLoopback.id())
            }
            // The address of a name in /etc/hosts is open only to that name.
            verdict if verdict.rule() == Fixed::ByName.id() => {
                Verdict::refuse(Kind::Unlisted, Fixed::DefaultDeny.id())
            }
            verdict => verdict,
        };
        let opens = |(_, rule): &(RuleId, &HostRule)| {
            let (routes, table) = self
                .routes
                .with_only(Reachability { open: rule.reach().collect(), only_by_proxy: Vec::new() });
            let verdict_in_table = |key| {
                if key == u64::from(table) { &routes } else { &self.routes }.verdict_in(
                    key,
                    &to,
                    node_addresses,
                )
            };
            hosts::verdict(0, table, verdict_in_table).is_some_and(Verdict::allows)
        };
        let rules = name.map(|name| self.rules_at(name, to.port)).unwrap_or_default();
        rules.into_iter().find(opens).map_or(by_address, |(id, _)| Verdict::allow(id))
    }
}

/// Whether the pattern covers a request's path. A server may treat an encoded slash as a separator, so `*` matches a
/// segment that contains one only at the end of the pattern.
fn covers(pattern: &PathPattern, path: &str) -> bool {
    let mut segments = path.split('/').skip(1);
    let components = pattern.components();
    components.iter().enumerate().all(|(index, component)| match segments.next() {
        Some(segment) if component == WILDCARD => {
            // An escaped `%` may be decoded into any of the others.
            let is_one = !["%2F", "%5C", "%3F", "%23", "%25"].iter().any(|escape| segment.contains(escape));
            !segment.is_empty() && (is_one || index + 1 == components.len())
        }
        segment => segment == Some(component),
    })
}
