//! The `process` section of a policy, from its keys in a file to its flags in the kernel.
//!
//! The patterns here name every field, so a new key does not compile until each of them handles it.

use agent_api::Mode;
use agent_common::sandbox::Permission;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{
    check::{Invalid, invalid},
    exec,
    schema::{Scalar, Text},
    setting::Setting,
};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(rename = "Process")]
pub struct Section {
    /// Overrides the policy's `mode` for this section.
    pub mode: Option<Mode>,
    /// `inside` allows ptrace between processes of the same sandbox. Defaults to `deny`.
    pub ptrace: Option<Ptrace>,
    /// `nested` allows mounting inside a user namespace that the sandbox creates. Defaults to `deny`.
    pub mount: Option<Mount>,
    /// Which programs and libraries the sandbox may run.
    pub exec: Option<exec::Section>,
    /// The maximum number of live processes, not counting threads. Defaults to 1024.
    #[schemars(with = "Option<Scalar>")]
    max_processes: Option<Text>,
    /// The maximum number of forks per second. Defaults to 2000.
    #[schemars(with = "Option<Scalar>")]
    forks_per_second: Option<Text>,
    /// The maximum number of live threads across all of the sandbox's processes.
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

/// The validated section. It is stored, so a new key must be an `Option`: an older policy must not appear to have set it.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Process {
    pub ptrace: Ptrace,
    pub mount: Mount,
    pub max_processes: u32,
    pub forks_per_second: u32,
    /// `None` means the default that `thread_limit` computes.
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
    pub(crate) fn check(section: Section) -> Result<Self, Invalid> {
        let Section { mode: _, exec: _, ptrace, mount, max_processes, forks_per_second, max_threads } =
            section;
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

    /// The effective limit on threads. The kernel lets a user have half of the host's threads by default, so the
    /// default here is capped at a quarter, which leaves the user as many as one sandbox takes.
    pub fn thread_limit(&self) -> u32 {
        const DEFAULT: u32 = 8192;
        let usual = agent_sys::threads_max().map_or(DEFAULT, |of_host| DEFAULT.min(of_host / 4));
        self.max_threads.unwrap_or(usual.max(self.max_processes.saturating_mul(2)))
    }

    pub(crate) fn settings(&self) -> Vec<Setting> {
        let Self { ptrace, mount, max_processes, forks_per_second, max_threads } = *self;
        vec![
            Setting::switch("process.ptrace", ptrace, self.permits(Permission::PtraceInside))
                .with_blind_spot("denies ptrace, but allowed uses of ptrace"),
            Setting::switch("process.mount", mount, self.permits(Permission::MountNested))
                .with_blind_spot("denies mounting, but allowed mounts"),
            Setting::limit("process.maxProcesses", Some(max_processes), max_processes),
            Setting::limit("process.forksPerSecond", Some(forks_per_second), forks_per_second),
            Setting::limit("process.maxThreads", max_threads, self.thread_limit()),
        ]
    }

    /// Raises the limit named by `key` to `limit`. It never lowers one.
    pub(crate) fn raise(&mut self, key: &str, limit: u32) {
        let current = match key {
            "process.maxProcesses" => &mut self.max_processes,
            "process.forksPerSecond" => &mut self.forks_per_second,
            "process.maxThreads" => self.max_threads.get_or_insert(0),
            _ => return,
        };
        *current = limit.max(*current);
    }

    /// A copy with the same limits, and every permission denied.
    pub(crate) fn limits_only(&self) -> Self {
        let Self { max_processes, forks_per_second, max_threads, ptrace: _, mount: _ } = *self;
        Self { max_processes, forks_per_second, max_threads, ..Self::default() }
    }
}

fn limit(text: Option<Text>) -> Result<Option<u32>, Invalid> {
    let parse = |text: Text| match text.value.parse() {
        Ok(limit @ 1..) => Ok(limit),
        _ => invalid(
            &text,
            format_args!("`{}`: a limit must be a whole number from 1 to {}", text.value, u32::MAX),
        ),
    };
    text.map(parse).transpose()
}
