//! The keys of a credential that say where its secret comes from. No error quotes a value, in case it is a secret
//! pasted in the wrong place.

use std::time::Duration;

use agent_api::parse_duration;
use serde_saphyr::Spanned;

use super::{Invalid, invalid};
use crate::{
    PathPattern, SecretCommand, SecretKeyRef, SecretSource,
    command::Provenance,
    schema::{self, List, Text},
};

const DEFAULT_REFRESH: Duration = Duration::from_mins(10);
const SHORTEST_REFRESH: Duration = Duration::from_secs(1);
const LONGEST_REFRESH: Duration = Duration::from_hours(24);
/// Kubernetes' limits on a namespace's name, and on a Secret's name and keys.
const LABEL_BYTES: usize = 63;
const SUBDOMAIN_BYTES: usize = 253;

pub fn check(entry: &Spanned<schema::Credential>) -> Result<SecretSource, Invalid> {
    let schema::Credential { file, command, secret_key_ref, refresh, command_env_file, .. } = &entry.value;
    let source = match (file, command, secret_key_ref) {
        (Some(file), None, None) => SecretSource::File(path(file, "file", "the secret")?),
        (None, Some(command), None) => {
            return Ok(SecretSource::Command(SecretCommand {
                arguments: arguments(command)?,
                refresh: refresh.as_ref().map_or(Ok(DEFAULT_REFRESH), interval)?,
                env_file: command_env_file
                    .as_ref()
                    .map(|file| path(file, "commandEnvFile", "the command's variables"))
                    .transpose()?,
                provenance: Provenance::default(),
            }));
        }
        (None, None, Some(reference)) => SecretSource::SecretKeyRef(key_ref(reference)?),
        (None, None, None) => {
            return invalid(entry, "a credential needs `file`, `command` or `secretKeyRef`");
        }
        _ => return invalid(entry, "a credential takes only one of `file`, `command` and `secretKeyRef`"),
    };
    match (refresh, command_env_file) {
        (Some(text), _) => {
            invalid(text, "`refresh` needs `command`; a changed file or Secret is used at once")
        }
        (_, Some(text)) => invalid(text, "`commandEnvFile` needs `command`"),
        (None, None) => Ok(source),
    }
}

fn path(text: &Text, key: &str, content: &str) -> Result<PathPattern, Invalid> {
    if !text.value.starts_with('/') {
        return invalid(
            text,
            format_args!("`{key}` must be the absolute path of the file that holds {content}"),
        );
    }
    PathPattern::literal(&text.value).or_else(|cause| invalid(text, cause))
}

fn arguments(command: &Spanned<List<Text>>) -> Result<Vec<String>, Invalid> {
    let words = command.value.as_deref().unwrap_or_default();
    let Some(program) = words.first() else {
        return invalid(command, "`command` is empty; list the program and then its arguments");
    };
    if let Some(word) = words.iter().find(|word| word.value.contains('\0')) {
        return invalid(word, "an argument cannot contain a zero byte");
    }
    if program.value.starts_with('/') {
        path(program, "command", "the program")?;
    } else if program.value.contains(char::is_whitespace) {
        return invalid(
            program,
            "no shell splits `command`; give each argument an item of its own, as in [op, read, ITEM]",
        );
    } else if program.value.is_empty() || program.value.contains(['/', '$', '=']) {
        return invalid(program, "the program must be a name, such as vault, or an absolute path");
    }
    Ok(words.iter().map(|word| word.value.clone()).collect())
}

fn interval(text: &Text) -> Result<Duration, Invalid> {
    match parse_duration(&text.value) {
        Ok(interval) if (SHORTEST_REFRESH..=LONGEST_REFRESH).contains(&interval) => Ok(interval),
        _ => invalid(text, "`refresh` must be a duration from 1s to 24h, such as 10m"),
    }
}

fn key_ref(
    schema::SecretKeyRef { namespace, name, key }: &schema::SecretKeyRef,
) -> Result<SecretKeyRef, Invalid> {
    let is_label = |text: &str| {
        let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '-';
        !text.is_empty() && text.chars().all(is_allowed) && text.trim_matches('-') == text
    };
    if let Some(text) = namespace.as_ref().filter(|it| it.value.len() > LABEL_BYTES || !is_label(&it.value)) {
        return invalid(text, "a namespace's name must be 1 to 63 lower-case letters, digits or `-`");
    }
    if name.value.len() > SUBDOMAIN_BYTES || !name.value.split('.').all(is_label) {
        return invalid(
            name,
            "a Secret's name must be 1 to 253 lower-case letters, digits, `-` or `.`; its namespace goes in `namespace`",
        );
    }
    let is_in_key = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    if !(1..=SUBDOMAIN_BYTES).contains(&key.value.len()) || !key.value.chars().all(is_in_key) {
        return invalid(key, "a Secret's key must be 1 to 253 letters, digits, `-`, `_` or `.`");
    }
    Ok(SecretKeyRef {
        namespace: namespace.as_ref().map(|text| text.value.clone()),
        name: name.value.clone(),
        key: key.value.clone(),
    })
}
