//! Tells whether a tool's settings hold a credential.

use crate::model::redact_text;

/// A key that has one of these in its name holds one.
const SECRET_KEYS: [&str; 8] =
    ["apikey", "cookie", "extraheader", "passw", "pwd", "secret", "smtppass", "token"];

/// For lines of `key = value`, as git, Cargo, pip and uv have them.
pub fn holds_credential(text: &str) -> bool {
    let names_one = |line: &str| {
        let Some((key, value)) = line.split_once('=') else { return false };
        let key = key.to_ascii_lowercase().replace(['-', '_'], "");
        !value.trim().is_empty() && SECRET_KEYS.iter().any(|secret| key.contains(secret))
    };
    // A URL with a password, or a token of a known shape.
    let mut redacted = text.to_owned();
    redact_text(&mut redacted);
    redacted != text || text.lines().any(names_one)
}
