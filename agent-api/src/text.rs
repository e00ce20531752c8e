//! Conversion and escaping of text. A sandbox chooses its own file and process names, which must not be able to control
//! a terminal or forge a log line.

use std::{
    borrow::Cow,
    fmt::{self, Write},
};

use serde::Serialize;

/// Converts bytes to text. Bytes that are not UTF-8 become `\xNN`.
pub fn from_bytes(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// Converts a NUL-terminated string from the kernel.
pub fn from_nul_terminated(bytes: &[u8]) -> String {
    from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default())
}

/// Converts text to a NUL-padded array for the kernel, truncating it if necessary.
pub fn padded<const N: usize>(text: &str) -> [u8; N] {
    let mut bytes = [0; N];
    bytes.iter_mut().zip(text.bytes()).for_each(|(slot, byte)| *slot = byte);
    bytes
}

/// Shortens text to at most `limit` bytes and an ellipsis.
pub fn clip(text: &str, limit: usize) -> Cow<'_, str> {
    if text.len() <= limit {
        text.into()
    } else {
        format!("{}…", &text[..text.floor_char_boundary(limit)]).into()
    }
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Whether the character can move a terminal's cursor, break a line, be invisible, or reorder the text after it.
fn is_unsafe(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{61c}' | '\u{200b}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2060}'..='\u{2069}' | '\u{feff}')
        || ('\u{e0000}'..='\u{e007f}').contains(&c)
}

/// Displays text on one line of a terminal or a log, with unsafe characters escaped.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if is_unsafe(c) { write!(f, "{}", c.escape_default()) } else { f.write_char(c) }
        })
    }
}

/// Serializes to one line of JSON, with unsafe characters escaped so that it can be printed to a terminal.
pub fn json_line(value: &impl Serialize) -> String {
    let json = serde_json::to_string(value).expect("the model's types have only string keys");
    let mut line = String::with_capacity(json.len());
    for c in json.chars() {
        if is_unsafe(c) {
            line.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            line.push(c);
        }
    }
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOSTILE: &str = "a\n\u{1b}[2J\u{9b}\u{202e}é\u{e0041}";

    #[test]
    fn a_terminal_gets_no_control_characters() {
        assert_eq!(Printable(HOSTILE).to_string(), r"a\n\u{1b}[2J\u{9b}\u{202e}é\u{e0041}");
    }

    #[test]
    fn json_escapes_unsafe_characters_and_parses_to_the_same_text() {
        let line = json_line(&HOSTILE);
        assert_eq!(line, r#""a\n\u001b[2J\u009b\u202eé\udb40\udc41""#);
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), HOSTILE);
    }

    #[test]
    fn invalid_bytes_stay_visible() {
        assert_eq!(from_bytes(b"caf\xc3\xa9 \xff\xfe"), r"café \xff\xfe");
    }
}
