//! The `network` section.

use agent_common::limits;
use serde_saphyr::Spanned;

use super::{Invalid, add_path, host_pattern, invalid, items, located, parsed, position, programs};
use crate::{
    AddressRule, HostPattern, HostRule, Located, Lookups, NetworkDefault, PathList, PathPattern, Policy,
    PortRange, ProgramAddressRule, Protocol, Resolvers, prefix,
    schema::{self, Destination, QuietDestination, Text},
};

pub const ONLY_UNDER_DENY: &str =
    "under `default: public` a sandbox could reach the host by its address; use `default: deny`";

pub fn add(policy: &mut Policy, network: schema::Network) -> Result<(), Invalid> {
    network
        .unix_sockets
        .iter()
        .flatten()
        .try_for_each(|text| add_path(policy, PathList::UnixSockets, text))?;
    if let Some(default) = network.default.filter(|default| default.value == NetworkDefault::Public) {
        (policy.default, policy.lookups) = (default.value, Lookups::Any);
        policy.resolvers = Resolvers::Auto(Some(position(&default)));
    }
    policy.lookups = network.lookups.unwrap_or(policy.lookups);
    let mut prefixes = 0;
    for (list, is_allowed) in [(network.allow, true), (network.deny, false)] {
        for entry in list.iter().flatten() {
            prefixes += add_rule(policy, entry, is_allowed)?;
            if prefixes > limits::PREFIXES {
                return invalid(entry, format_args!("a policy takes at most {} prefixes", limits::PREFIXES));
            }
            if policy.host_rule_count() > limits::HOSTS {
                return invalid(entry, format_args!("a policy takes at most {} host rules", limits::HOSTS));
            }
        }
    }
    network.quiet.iter().flatten().try_for_each(|entry| add_quiet(policy, entry))?;
    for (profile, urls) in network.registries.iter().flatten() {
        // The error leaves the URL out, in case it has a password.
        let url = |text: &Text| text.value.parse().or_else(|cause| invalid(text, cause));
        let parsed = urls.value.iter().map(url).collect::<Result<_, _>>()?;
        policy.registries.insert(profile.clone(), located(parsed, urls));
    }
    for suffix in network.search.iter().flatten() {
        let name: HostPattern = parsed(suffix)?;
        if name.is_wildcard() || policy.search.len() == limits::SEARCH_SUFFIXES {
            return invalid(
                suffix,
                format_args!(
                    "`search` takes at most {} suffixes, without wildcards",
                    limits::SEARCH_SUFFIXES
                ),
            );
        }
        policy.search.push(name);
    }
    if let Some(first) = policy.hosts.first() {
        policy.resolvers = Resolvers::Auto(first.position);
    }
    if let Some(resolvers) = &network.resolvers {
        match &resolvers.value {
            schema::Resolvers::Auto => policy.resolvers = Resolvers::Auto(Some(position(resolvers))),
            schema::Resolvers::Listed(entries) => set_listed_resolvers(policy, entries)?,
        }
    }
    Ok(())
}

fn set_listed_resolvers(policy: &mut Policy, entries: &[Text]) -> Result<(), Invalid> {
    if let Some(excess) = entries.get(limits::RESOLVERS) {
        return invalid(excess, format_args!("a policy takes at most {} resolvers", limits::RESOLVERS));
    }
    let (auto, addresses): (Vec<_>, Vec<_>) = entries.iter().partition(|text| text.value == "auto");
    let address = |text: &Text| prefix::parse_address(&text.value).or_else(|cause| invalid(text, cause));
    let addresses = addresses.into_iter().map(address).collect::<Result<_, _>>()?;
    (policy.resolvers, policy.more_resolvers) = match auto.first() {
        Some(auto) => (Resolvers::Auto(Some(position(auto))), addresses),
        None => (Resolvers::Listed(addresses), Vec::new()),
    };
    Ok(())
}

/// Adds an entry of `allow` or `deny`, and returns how many prefixes it has.
fn add_rule(policy: &mut Policy, entry: &Spanned<Destination>, is_allowed: bool) -> Result<usize, Invalid> {
    let Destination { cidr, host, protocol, within, proxy, methods, paths, .. } = &entry.value;
    let ports: Vec<PortRange> = items(&entry.value.ports, "ports", parsed)?;
    if let Some(list) = entry.value.ports.as_ref().filter(|_| *protocol == Some(Protocol::Icmp)) {
        return invalid(list, "icmp has no ports");
    }
    let programs = programs(&entry.value.programs)?;
    match &entry.value.programs {
        Some(list) if !is_allowed => {
            return invalid(list, "`deny` applies to every program; put `programs` on a rule in `allow`");
        }
        Some(list) if *protocol == Some(Protocol::Icmp) => {
            return invalid(list, "`programs` works only for TCP and UDP");
        }
        _ => {}
    }
    let is_about_host = within.is_some() || proxy.is_some() || methods.is_some() || paths.is_some();
    let located = Some(position(entry));
    match (cidr, host) {
        (None, None) => invalid(entry, "a rule needs `cidr` or `host`"),
        (Some(_), Some(_)) => {
            invalid(entry, "a rule has `cidr` or `host`, not both; `within` limits a host's addresses")
        }
        (Some(_), None) if is_about_host => {
            invalid(entry, "`within`, `proxy`, `methods` and `paths` need `host`")
        }
        (Some(cidr), None) => {
            let rule = AddressRule { prefix: checked_prefix(cidr)?, ports, protocol: *protocol };
            match (is_allowed, programs.is_empty()) {
                (false, _) => policy.deny.push(rule),
                (true, true) => policy.allow.push(rule),
                (true, false) => policy
                    .allow_for_programs
                    .push(Located { value: ProgramAddressRule { rule, programs }, position: located }),
            }
            Ok(1)
        }
        (None, Some(host)) if is_allowed => {
            let rule = host_rule(
                entry,
                HostRule { protocol: *protocol, programs, ..HostRule::new(host_pattern(host)?, ports) },
            )?;
            if rule.needs_proxy && policy.default == NetworkDefault::Public {
                return invalid(entry, ONLY_UNDER_DENY);
            }
            let prefixes = rule.within.len();
            policy.hosts.push(Located { value: rule, position: located });
            Ok(prefixes)
        }
        (None, Some(_)) if policy.default == NetworkDefault::Public => invalid(entry, ONLY_UNDER_DENY),
        (None, Some(_)) if is_about_host || protocol.is_some() || !ports.is_empty() => {
            invalid(entry, "in `deny`, a host is refused as a whole; give `host` alone")
        }
        (None, Some(host)) => {
            policy.denied_hosts.push(host_pattern(host)?);
            Ok(0)
        }
    }
}

fn add_quiet(policy: &mut Policy, entry: &Spanned<QuietDestination>) -> Result<(), Invalid> {
    if policy.host_rule_count() == limits::HOSTS {
        return invalid(entry, format_args!("a policy takes at most {} host rules", limits::HOSTS));
    }
    let paths = items(&entry.value.paths, "paths", request_path)?;
    policy.quiet.push(HostRule { paths, ..HostRule::new(host_pattern(&entry.value.host)?, Vec::new()) });
    Ok(())
}

fn request_path(text: &Text) -> Result<PathPattern, Invalid> {
    match text.value.as_str() {
        path if !path.starts_with('/') => invalid(text, "a request's path must start with `/`"),
        path if path.contains(['?', '#']) => {
            invalid(text, "a rule matches only a request's path, not its query")
        }
        path if !path.bytes().all(|byte| byte.is_ascii_graphic()) => {
            invalid(text, "write the path as it is sent, percent-encoded")
        }
        path if path.split('/').any(|segment| segment.contains('*') && !["*", "**"].contains(&segment)) => {
            invalid(text, "in a request's path, `*` stands for one whole component")
        }
        _ => parsed(text),
    }
}

fn checked_prefix(text: &Text) -> Result<ipnet::IpNet, Invalid> {
    prefix::parse(&text.value).or_else(|cause| invalid(text, cause))
}

fn host_rule(entry: &Spanned<Destination>, mut rule: HostRule) -> Result<HostRule, Invalid> {
    let method = |text: &Text| match text.value.as_str() {
        name if name.is_empty() || !name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') => {
            invalid(text, "a method must be one word, such as GET; leave `methods` out to match all")
        }
        name => Ok(name.to_ascii_uppercase()),
    };
    if rule.ports.len() > limits::PORTS_PER_HOST_RULE {
        return invalid(
            entry,
            format_args!("a host rule takes at most {} ports; use ranges", limits::PORTS_PER_HOST_RULE),
        );
    }
    rule.within = items(&entry.value.within, "within", checked_prefix)?;
    rule.methods = items(&entry.value.methods, "methods", method)?;
    rule.paths = items(&entry.value.paths, "paths", request_path)?;
    rule.needs_proxy = entry.value.proxy.unwrap_or(rule.inspects_requests());
    if rule.inspects_requests() && !rule.needs_proxy {
        return invalid(entry, "only the proxy sees `methods` and `paths`; leave `proxy: false` out");
    }
    if rule.needs_proxy && rule.protocol.is_some_and(|protocol| protocol != Protocol::Tcp) {
        return invalid(entry, "the proxy carries only tcp");
    }
    Ok(rule)
}
