//! Attributes a sandbox's events to the tool calls that its agent has reported.
//!
//! While one call runs, everything is attributed to it, and a process that it starts stays with it after its end. While
//! several run, a process is attributed by its command line.

use std::{collections::HashMap, sync::Arc};

use agent_api::{Details, Event, Operation, ToolCall};

const MAX_OPEN: usize = 32;
const MAX_PROCESSES: usize = 1024;
const MATCHED_CHARACTERS: usize = 64;

#[derive(Default)]
pub struct ToolCalls {
    open: Vec<OpenCall>,
    /// By PID and start time.
    of_processes: HashMap<(u32, u64), Arc<ToolCall>>,
}

pub struct OpenCall {
    pub call: Arc<ToolCall>,
    /// The number of the sandbox's refusals before it.
    pub since: u64,
    /// The start of the command, as `letters` leaves it.
    letters: String,
}

/// An agent quotes a command for the shell, so only letters and digits are compared.
fn letters(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|c| c.is_alphanumeric())
}

impl ToolCalls {
    pub fn begin(&mut self, id: &str, tool: &str, command: &str, since: u64) {
        self.end(id);
        if self.open.len() == MAX_OPEN {
            self.open.remove(0);
        }
        let letters = letters(command).take(MATCHED_CHARACTERS).collect();
        self.open.push(OpenCall { call: Arc::new(ToolCall::new(id, tool, command)), since, letters });
    }

    pub fn end(&mut self, id: &str) -> Option<OpenCall> {
        let id = ToolCall::new(id, "", "").id;
        Some(self.open.remove(self.open.iter().position(|open| open.call.id == id)?))
    }

    pub fn end_all(&mut self) {
        self.open.clear();
    }

    pub fn attribute(&mut self, event: &mut Event) {
        if self.open.is_empty() && self.of_processes.is_empty() {
            return;
        }
        let Some(process) = &event.process else {
            return event.tool_call = self.by_time();
        };
        let (own, parent) = ((process.pid, process.started), (process.ppid, process.parent_started));
        let inherited = self.of_processes.get(&own).or_else(|| self.of_processes.get(&parent)).cloned();
        let by_command = self.by_command(event);
        let is_started_by_it =
            inherited.is_some() || by_command.is_some() || event.operation == Operation::Fork;
        event.tool_call = inherited.or(by_command).or_else(|| self.by_time());
        if event.operation == Operation::Exit {
            self.of_processes.remove(&own);
        } else if let Some(call) = event.tool_call.as_ref().filter(|_| is_started_by_it) {
            // Without records of exits, nothing would ever be removed.
            if self.of_processes.len() == MAX_PROCESSES && !self.of_processes.contains_key(&own) {
                let oldest = self.of_processes.keys().min_by_key(|(_, started)| started).copied();
                oldest.iter().for_each(|key| _ = self.of_processes.remove(key));
            }
            self.of_processes.insert(own, Arc::clone(call));
        }
    }

    pub fn has_open_call_of(&self, event: &Event) -> bool {
        event
            .tool_call
            .as_ref()
            .is_some_and(|call| self.open.iter().any(|open| Arc::ptr_eq(&open.call, call)))
    }

    fn by_time(&self) -> Option<Arc<ToolCall>> {
        if let [only] = &self.open[..] { Some(Arc::clone(&only.call)) } else { None }
    }

    fn by_command(&self, event: &Event) -> Option<Arc<ToolCall>> {
        let Some(Details::Exec { args, .. }) = event.details.as_ref().filter(|_| self.open.len() > 1) else {
            return None;
        };
        let line = String::from_iter(args.iter().flat_map(|argument| letters(argument)));
        let mut fitting =
            self.open.iter().filter(|open| !open.letters.is_empty() && line.contains(&open.letters));
        fitting.next().filter(|_| fitting.next().is_none()).map(|open| Arc::clone(&open.call))
    }
}

#[cfg(test)]
mod tests {
    use agent_api::ProcessRef;

    use super::{super::deduplicate::tests::event, *};

    const AGENT: u32 = 1;

    fn call_of(calls: &mut ToolCalls, operation: Operation, (pid, ppid): (u32, u32), args: &str) -> String {
        let process = ProcessRef { pid, ppid, uid: 0, comm: String::new(), started: 0, parent_started: 0 };
        let details = (operation == Operation::Exec)
            .then(|| Details::Exec { args: vec![args.into()], truncated: false });
        let mut event = Event { operation, process: Some(process), details, ..event("1", "/x") };
        calls.attribute(&mut event);
        event.tool_call.map_or("-".to_owned(), |call| call.id.clone())
    }

    #[test]
    fn a_background_job_stays_with_its_call_and_the_agent_does_not() {
        let calls = &mut ToolCalls::default();
        calls.begin("a", "Bash", "serve &", 0);
        assert_eq!(call_of(calls, Operation::Fork, (2, AGENT), ""), "a");
        assert_eq!(call_of(calls, Operation::Write, (AGENT, 0), ""), "a");
        calls.end("a");
        assert_eq!(call_of(calls, Operation::Write, (AGENT, 0), ""), "-");
        calls.begin("b", "Bash", "ls", 0);
        assert_eq!(call_of(calls, Operation::Fork, (3, 2), ""), "a");
        assert_eq!(call_of(calls, Operation::Exit, (2, AGENT), ""), "a");
        assert_eq!([3, 2].map(|pid| call_of(calls, Operation::Write, (pid, AGENT), "")), ["a", "b"]);
    }

    #[test]
    fn overlapping_calls_are_told_apart_by_their_commands_or_not_at_all() {
        let calls = &mut ToolCalls::default();
        calls.begin("a", "Bash", "echo 'one'", 0);
        calls.begin("b", "Bash", "cat two", 0);
        assert_eq!(call_of(calls, Operation::Fork, (2, AGENT), ""), "-");
        assert_eq!(call_of(calls, Operation::Exec, (2, AGENT), r#"sh -c eval 'echo '"'"'one'"'"''"#), "a");
        assert_eq!(call_of(calls, Operation::Exec, (3, AGENT), "sh -c other"), "-");
        assert_eq!(call_of(calls, Operation::Read, (4, 2), ""), "a");
    }
}
