//! Tells whether a tool's settings hold a credential.

use agent_api::redact_text;

/// A key that has one of these in its name holds one.
const SECRET_KEYS: [&str; 8] =
    ["apikey", "cookie", "extraheader", "passw", "pwd", "secret", "smtppass", "token"];

/// For lines of `key = value`, as git, Cargo, pip and uv have them, and Yarn's `key "value"`.
pub fn holds_credential(text: &str) -> bool {
    let names_one = |line: &str| {
        let Some((key, value)) = line.split_once('=').or_else(|| line.split_once(" \"")) else {
            return false;
        };
        let key = key.to_ascii_lowercase().replace(['-', '_'], "");
        !value.trim().is_empty() && SECRET_KEYS.iter().any(|secret| key.contains(secret))
    };
    // A URL with a password, or a token of a known shape.
    let plain = Vec::from_iter(text.split("://").map(without_user_name)).join("://");
    let mut redacted = plain.clone();
    redact_text(&mut redacted);
    redacted != plain || text.lines().any(names_one)
}

/// Takes what follows a URL's scheme. The `git` of `ssh://git@host` is no credential, while a long name may be a token.
fn without_user_name(rest: &str) -> &str {
    const SHORTEST_TOKEN: usize = 20;
    let is_name = |user: &str| user.len() < SHORTEST_TOKEN && !user.contains([':', '/', ' ', '\n']);
    rest.split_once('@').filter(|(user, _)| is_name(user)).map_or(rest, |(_, host)| host)
}

/// The files that a git configuration includes, from the home or from its own directory. Git stops at one that it cannot read.
pub fn includes(text: &str) -> impl Iterator<Item = &str> {
    let sections = text.split("\n[").map(|section| section.trim_start_matches('['));
    let including = sections.filter(|section| section.starts_with("include"));
    let entries = including.flat_map(str::lines).filter_map(|line| line.split_once('='));
    entries.filter(|(key, _)| key.trim() == "path").map(|(_, path)| path.trim().trim_matches('"'))
}
