//! The `credentials` section.

use agent_common::limits;
use serde_saphyr::Spanned;

use super::{
    Invalid, host_pattern, invalid, items, network::ONLY_UNDER_DENY, parsed, position, programs,
    secret_source,
};
use crate::{
    Credential, Located, NetworkDefault, Policy, PortRange, SecretSource,
    schema::{self, Text},
};

const HTTPS_PORT: u16 = 443;
/// Headers that cannot carry a secret, because they control routing or framing, or are hop-by-hop.
const RESERVED_HEADERS: [&str; 12] = [
    "accept-encoding",
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "proxy-authorization",
    "range",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];

pub fn add(policy: &mut Policy, entry: &Spanned<schema::Credential>) -> Result<(), Invalid> {
    if policy.default == NetworkDefault::Public {
        return invalid(entry, ONLY_UNDER_DENY);
    }
    if policy.credentials.len() == limits::CREDENTIALS {
        return invalid(entry, format_args!("a policy takes at most {} credentials", limits::CREDENTIALS));
    }
    let credential = credential(&entry.value, secret_source::check(entry)?)?;
    let competes = |other: &Located<Credential>| {
        (&other.value.host, &other.value.header) == (&credential.host, &credential.header)
            && other
                .value
                .ports
                .iter()
                .any(|a| credential.ports.iter().any(|b| a.first <= b.last && b.first <= a.last))
    };
    if policy.credentials.iter().any(competes) {
        return invalid(entry, "an earlier credential sets the same header for this host");
    }
    policy.credentials.push(Located { value: credential, position: Some(position(entry)) });
    Ok(())
}

pub fn credential(entry: &schema::Credential, source: SecretSource) -> Result<Credential, Invalid> {
    let host = host_pattern(&entry.host)?;
    if host.is_wildcard() {
        return invalid(
            &entry.host,
            "a credential is sent to one host only, so `host` must be an exact name",
        );
    }
    let mut ports = items(&entry.ports, "ports", parsed)?;
    if ports.is_empty() {
        ports.push(PortRange::single(HTTPS_PORT));
    }

    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let header =
        word(&entry.header, is_in_name, "a header name may contain only letters, digits, `-` and `_`")?;
    let header = header.map_or("authorization".to_owned(), |name| name.to_ascii_lowercase());
    if let Some(text) = entry.header.as_ref().filter(|_| RESERVED_HEADERS.contains(&header.as_str())) {
        return invalid(text, "this header cannot carry a secret");
    }
    if let Some(text) = entry.scheme.as_ref().filter(|_| entry.username.is_some()) {
        return invalid(text, "`username` already means the Basic scheme; leave `scheme` out");
    }
    let is_in_variable = |c: char| c.is_ascii_alphanumeric() || c == '_';
    Ok(Credential {
        host,
        ports,
        source,
        programs: programs(&entry.programs)?,
        header,
        scheme: word(&entry.scheme, is_in_name, "`scheme` must be one word, such as Bearer")?,
        username: word(
            &entry.username,
            |c| c != ':' && !c.is_control(),
            "`username` must not be empty or contain `:`",
        )?,
        variable: word(
            &entry.env,
            is_in_variable,
            "`env` must be just the name of a variable, such as API_KEY",
        )?,
    })
}

/// Validates an optional word. The error never quotes the text, in case it is a secret pasted in the wrong place.
fn word(text: &Option<Text>, allows: impl Fn(char) -> bool, rule: &str) -> Result<Option<String>, Invalid> {
    match text {
        Some(text) if text.value.is_empty() || !text.value.chars().all(allows) => invalid(text, rule),
        text => Ok(text.as_ref().map(|text| text.value.clone())),
    }
}
