//! The tool call during which an event happened, as the agent's hook reported it.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::{Printable, clip, redact::redact_command};

/// Every event of a call carries a copy, so the texts are short.
const ID_BYTES: usize = 128;
const TOOL_BYTES: usize = 64;
const COMMAND_BYTES: usize = 256;

/// A claim, because any process in the sandbox can report one.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ToolCall {
    pub id: String,
    pub tool: String,
    /// The shell command, or for another tool the file or the URL that it was given.
    pub command: String,
    /// Always true. It tells a reader of the JSON that Paddock did not observe these values.
    claim: bool,
}

impl ToolCall {
    /// Redacts the texts, and then shortens them.
    pub fn new(id: &str, tool: &str, command: &str) -> Self {
        let safe = |text: &str, limit| {
            let mut text = text.to_owned();
            redact_command(&mut text);
            clip(&text, limit).into_owned()
        };
        Self {
            id: safe(id, ID_BYTES),
            tool: safe(tool, TOOL_BYTES),
            command: safe(command, COMMAND_BYTES),
            claim: true,
        }
    }
}

impl fmt::Display for ToolCall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {:?}", Printable(&self.id), Printable(&self.tool), self.command)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_command_is_redacted_before_it_is_shortened() {
        let command = format!("{} --password hunter2hunter2 {}", "a".repeat(235), "é".repeat(99));
        let call = ToolCall::new("1", "Bash", &command);
        assert!(call.command.contains("--password ***") && call.command.ends_with('…'), "{}", call.command);
        assert!(call.command.len() <= COMMAND_BYTES + '…'.len_utf8());
    }
}
