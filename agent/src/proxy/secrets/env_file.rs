//! Reads a command's environment variables from a file of `NAME=VALUE` lines. No error quotes a line.

use std::path::Path;

const MAX_BYTES: usize = 64 << 10;

pub fn read(file: &Path) -> Result<Vec<(String, String)>, String> {
    let content = agent_proxy::read_private(file, MAX_BYTES).map_err(|error| error.to_string())?;
    let (text, _, is_damaged) = encoding_rs::UTF_8.decode(&content);
    if is_damaged || text.contains('\0') {
        return Err(format!("cannot use {file:?}: save it as UTF-8"));
    }
    let lines =
        (1..).zip(text.lines().map(str::trim)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let variables = lines.map(|(number, line)| {
        variable(line).map_err(|defect| format!("cannot use {file:?}: line {number} {defect}"))
    });
    variables.collect()
}

/// Accepts `export` and quotes, as in a file that a shell also reads. Nothing is expanded.
fn variable(line: &str) -> Result<(String, String), &'static str> {
    let is_name =
        |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    let parts = line.strip_prefix("export ").unwrap_or(line).split_once('=');
    let (name, value) = parts.filter(|(name, _)| is_name(name.trim())).ok_or("is not NAME=VALUE")?;
    let value = value.trim();
    let (value, rest) = match value.chars().next() {
        Some(quote @ ('"' | '\'')) => value[1..].split_once(quote).ok_or("has no closing quote")?,
        _ => (value.split(" #").next().unwrap_or_default().trim_end(), ""),
    };
    if !(rest.is_empty() || rest.trim_start().starts_with('#')) {
        return Err("has text after its closing quote");
    }
    Ok((name.trim().to_owned(), value.to_owned()))
}
