//! The `process` section of a policy, from its keys in a file to its flags in the kernel.
//!
//! The patterns here name every field, so a new key does not compile until it has its place in each.

use agent_api::Mode;
use agent_common::sandbox::Permission;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    check::{Fault, fault},
    schema::{Scalar, Text},
    setting::Setting,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Process")]
pub struct Section {
    pub mode: Option<Mode>,
    /// `inside` allows tracing within the sandbox.
    ptrace: Option<Ptrace>,
    /// `nested` allows mounting in a user namespace of its own.
    mount: Option<Mount>,
    /// Live processes; threads do not count.
    #[schemars(with = "Option<Scalar>")]
    max_processes: Option<Text>,
    #[schemars(with = "Option<Scalar>")]
    forks_per_second: Option<Text>,
    /// Live threads of all its processes.
    #[schemars(with = "Option<Scalar>")]
    max_threads: Option<Text>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Ptrace {
    Deny,
    Inside,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Mount {
    Deny,
    Nested,
}

/// The checked section. It is stored, so a new key is an `Option`: an older policy must not seem to have had it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub ptrace: Ptrace,
    pub mount: Mount,
    pub max_processes: u32,
    pub forks_per_second: u32,
    /// `None` leaves it to `thread_limit`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_threads: Option<u32>,
}

impl Default for Process {
    fn default() -> Self {
        Self {
            ptrace: Ptrace::Deny,
            mount: Mount::Deny,
            max_processes: 1024,
            forks_per_second: 2000,
            max_threads: None,
        }
    }
}

impl Process {
    pub(crate) fn check(section: Section) -> Result<Self, Fault> {
        let Section { mode: _, ptrace, mount, max_processes, forks_per_second, max_threads } = section;
        let default = Self::default();
        Ok(Self {
            ptrace: ptrace.unwrap_or(default.ptrace),
            mount: mount.unwrap_or(default.mount),
            max_processes: limit(max_processes)?.unwrap_or(default.max_processes),
            forks_per_second: limit(forks_per_second)?.unwrap_or(default.forks_per_second),
            max_threads: limit(max_threads)?,
        })
    }

    pub fn permits(&self, permission: Permission) -> bool {
        match permission {
            Permission::PtraceInside => self.ptrace == Ptrace::Inside,
            Permission::MountNested => self.mount == Mount::Nested,
        }
    }

    /// By default a user may have half of the host's threads, and one sandbox must leave that user as many as it takes.
    pub fn thread_limit(&self) -> u32 {
        const USUAL: u32 = 8192;
        let usual = agent_sys::most_threads().map_or(USUAL, |of_host| USUAL.min(of_host / 4));
        self.max_threads.unwrap_or(usual.max(self.max_processes.saturating_mul(2)))
    }

    pub(crate) fn settings(&self) -> Vec<Setting> {
        let Self { ptrace, mount, max_processes, forks_per_second, max_threads } = *self;
        vec![
            Setting::switch("process.ptrace", ptrace, self.permits(Permission::PtraceInside))
                .with_blind_spot("denies ptrace, and allowed uses of it"),
            Setting::switch("process.mount", mount, self.permits(Permission::MountNested))
                .with_blind_spot("denies mounting, and allowed mounts"),
            Setting::limit("process.maxProcesses", Some(max_processes), max_processes),
            Setting::limit("process.forksPerSecond", Some(forks_per_second), forks_per_second),
            Setting::limit("process.maxThreads", max_threads, self.thread_limit()),
        ]
    }

    /// It never lowers one.
    pub(crate) fn raise(&mut self, key: &str, limit: u32) {
        let current = match key {
            "process.maxProcesses" => &mut self.max_processes,
            "process.forksPerSecond" => &mut self.forks_per_second,
            "process.maxThreads" => self.max_threads.get_or_insert(0),
            _ => return,
        };
        *current = limit.max(*current);
    }

    /// The same limits, and no permission.
    pub(crate) fn limits_only(&self) -> Self {
        let Self { max_processes, forks_per_second, max_threads, ptrace: _, mount: _ } = *self;
        Self { max_processes, forks_per_second, max_threads, ..Self::default() }
    }
}

fn limit(text: Option<Text>) -> Result<Option<u32>, Fault> {
    let parse = |text: Text| match text.value.parse() {
        Ok(limit @ 1..) => Ok(limit),
        _ => fault(&text, format_args!("`{}`: a limit is a whole number from 1 to {}", text.value, u32::MAX)),
    };
    text.map(parse).transpose()
}
