//! Translates between the hooks of Claude Code, Codex and Gemini CLI and a sandbox's questions.

use agent_api::{
    clip, hex,
    why::{Answer, Question},
};
use agent_sys::Sha256;
use serde::Deserialize;
use serde_json::{Value, json};

use super::text;

/// The daemon redacts the command before it shortens it further, so a secret at that end is still found.
const COMMAND_BYTES: usize = 4096;
const NAME_BYTES: usize = 256;
/// The arguments that say what a tool is to do, in order of preference.
const ARGUMENTS: [&str; 7] = ["command", "cmd", "file_path", "filePath", "path", "url", "pattern"];

/// What an agent writes to a hook's standard input.
#[derive(Deserialize)]
pub struct Input {
    hook_event_name: String,
    tool_use_id: Option<String>,
    #[serde(default)]
    tool_name: String,
    #[serde(default)]
    tool_input: Value,
}

impl Input {
    /// `None` for an event that does not concern tool calls.
    pub fn question(&self) -> Option<Question> {
        Some(match self.hook_event_name.as_str() {
            "PreToolUse" | "BeforeTool" => Question::CallBegan {
                id: self.id(),
                tool: clip(&self.tool_name, NAME_BYTES).into(),
                command: clip(&self.command(), COMMAND_BYTES).into(),
            },
            "PostToolUse" | "AfterTool" => Question::CallEnded { id: self.id(), has_failed: false },
            "PostToolUseFailure" => Question::CallEnded { id: self.id(), has_failed: true },
            "Stop" | "UserPromptSubmit" | "AfterAgent" => Question::TurnEnded,
            _ => return None,
        })
    }

    /// Gemini CLI gives no id, so the call is identified by what it does.
    fn id(&self) -> String {
        match &self.tool_use_id {
            Some(id) => clip(id, NAME_BYTES).into(),
            None => hex(&Sha256::digest(format!("{} {}", self.tool_name, self.command()))[..8]),
        }
    }

    fn command(&self) -> String {
        match ARGUMENTS.iter().find_map(|name| self.tool_input.get(name)) {
            Some(Value::String(text)) => text.clone(),
            Some(Value::Array(words)) => Vec::from_iter(words.iter().filter_map(Value::as_str)).join(" "),
            _ => String::new(),
        }
    }

    /// What the hook prints for the model to be told. Codex rejects any other field.
    pub fn output(&self, answer: &Answer) -> Option<Value> {
        let context =
            || json!({ "hookEventName": self.hook_event_name, "additionalContext": text::for_model(answer) });
        (!answer.refusals.is_empty()).then(|| json!({ "hookSpecificOutput": context() }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn question(input: Value) -> Option<Question> {
        serde_json::from_value::<Input>(input).unwrap().question()
    }

    #[test]
    fn a_call_is_reported_with_its_command_or_its_file_but_never_the_files_content() {
        for (tool_input, command) in [
            (json!({ "command": "make test", "description": "x" }), "make test"),
            (json!({ "command": ["sh", "-c", "ls"] }), "sh -c ls"),
            (json!({ "file_path": "/a", "content": "private" }), "/a"),
            (json!("free text"), ""),
        ] {
            let input = json!({ "hook_event_name": "PreToolUse", "tool_use_id": "1", "tool_name": "T", "tool_input": tool_input });
            assert_eq!(
                question(input),
                Some(Question::CallBegan { id: "1".into(), tool: "T".into(), command: command.into() })
            );
        }
        assert_eq!(question(json!({ "hook_event_name": "SessionStart" })), None);
    }

    #[test]
    fn a_call_without_an_id_has_the_same_one_at_both_ends() {
        let at = |event| {
            question(json!({ "hook_event_name": event, "tool_name": "T", "tool_input": { "command": "ls" } }))
        };
        let Some(Question::CallBegan { id, .. }) = at("BeforeTool") else { panic!() };
        assert_eq!(at("AfterTool"), Some(Question::CallEnded { id, has_failed: false }));
    }
}
