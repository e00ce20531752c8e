//! The `credentials` section.

use agent_common::limits;
use serde_saphyr::Spanned;

use super::{Fault, fault, host_pattern, items, network::ONLY_UNDER_DENY, parsed, position};
use crate::{
    Credential, Located, NetworkDefault, PathPattern, Policy, PortRange,
    schema::{self, Text},
};

const HTTPS_PORT: u16 = 443;
/// They say where a request goes or how it is framed, or stop at the first proxy.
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

pub fn add(policy: &mut Policy, entry: &Spanned<schema::Credential>) -> Result<(), Fault> {
    if policy.default == NetworkDefault::Public {
        return fault(entry, ONLY_UNDER_DENY);
    }
    if policy.credentials.len() == limits::CREDENTIALS {
        return fault(entry, format_args!("a policy takes at most {} credentials", limits::CREDENTIALS));
    }
    let credential = credential(&entry.value)?;
    let competes = |other: &Located<Credential>| {
        (&other.value.host, &other.value.header) == (&credential.host, &credential.header)
            && other
                .value
                .ports
                .iter()
                .any(|a| credential.ports.iter().any(|b| a.first <= b.last && b.first <= a.last))
    };
    if policy.credentials.iter().any(competes) {
        return fault(entry, "an earlier credential sets the same header for this host");
    }
    policy.credentials.push(Located { value: credential, position: Some(position(entry)) });
    Ok(())
}

fn credential(entry: &schema::Credential) -> Result<Credential, Fault> {
    let host = host_pattern(&entry.host)?;
    if host.is_wildcard() {
        return fault(&entry.host, "a secret goes to one host, and so needs an exact name");
    }
    if !entry.file.value.starts_with('/') {
        return fault(&entry.file, "`file` is the absolute path of the file that holds the secret");
    }
    let file = PathPattern::literal(&entry.file.value).or_else(|cause| fault(&entry.file, cause))?;
    let mut ports = items(&entry.ports, "ports", parsed)?;
    if ports.is_empty() {
        ports.push(PortRange::single(HTTPS_PORT));
    }

    let is_in_name = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
    let header = word(&entry.header, is_in_name, "a header's name has only letters, digits, `-` and `_`")?;
    let header = header.map_or("authorization".to_owned(), |name| name.to_ascii_lowercase());
    if let Some(text) = entry.header.as_ref().filter(|_| RESERVED_HEADERS.contains(&header.as_str())) {
        return fault(text, "this header cannot carry a secret");
    }
    if let Some(text) = entry.scheme.as_ref().filter(|_| entry.username.is_some()) {
        return fault(text, "`username` already means the scheme Basic");
    }
    let is_in_variable = |c: char| c.is_ascii_alphanumeric() || c == '_';
    Ok(Credential {
        host,
        ports,
        file,
        header,
        scheme: word(&entry.scheme, is_in_name, "a scheme is one word, such as Bearer")?,
        username: word(
            &entry.username,
            |c| c != ':' && !c.is_control(),
            "a username is not empty, and has no `:`",
        )?,
        variable: word(&entry.env, is_in_variable, "`env` is a variable's name alone, such as API_KEY")?,
    })
}

/// The message never repeats the text, in case that is a secret pasted in the wrong place.
fn word(text: &Option<Text>, allows: impl Fn(char) -> bool, rule: &str) -> Result<Option<String>, Fault> {
    match text {
        Some(text) if text.value.is_empty() || !text.value.chars().all(allows) => fault(text, rule),
        text => Ok(text.as_ref().map(|text| text.value.clone())),
    }
}
