//! The labels of violations, and their counters.

use crate::{named, plain, table};

named! {
    Control {
        Network => "network",
        File => "file",
        Ptrace => "ptrace",
        Bpf => "bpf",
        Mount => "mount",
        Fork => "fork",
        Socket => "socket",
        Escape => "escape",
        Exec => "exec",
    }
}

/// The part of a policy whose mode a control follows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    Files,
    Network,
    Process,
}

impl Control {
    pub const fn section(self) -> Section {
        match self {
            Self::File => Section::Files,
            Self::Network | Self::Socket => Section::Network,
            Self::Ptrace | Self::Bpf | Self::Mount | Self::Fork | Self::Escape | Self::Exec => {
                Section::Process
            }
        }
    }
}

named! {
    Reason {
        Secret => "secret",
        ReadOnly => "read_only",
        OutsideRoots => "outside_roots",
        Metadata => "metadata",
        Private => "private",
        Unlisted => "unlisted",
        Limit => "limit",
        Other => "other",
        Writable => "writable",
    }
}

named! {
    Severity {
        Noise => "noise",
        Warning => "warning",
        Critical => "critical",
    }
}

named! {
    Action {
        Denied => "denied",
        Audited => "audited",
    }
}

table! {
    /// The combinations of labels that can occur. Each is one metric series per action. An upgrade copies
    /// counters by their index, so new kinds go last.
    Kind, labels: (Control, Reason, Severity) {
        Metadata => (Control::Network, Reason::Metadata, Severity::Critical),
        Private => (Control::Network, Reason::Private, Severity::Warning),
        Unlisted => (Control::Network, Reason::Unlisted, Severity::Warning),
        NetworkOther => (Control::Network, Reason::Other, Severity::Warning),
        Secret => (Control::File, Reason::Secret, Severity::Critical),
        ReadOnly => (Control::File, Reason::ReadOnly, Severity::Warning),
        OutsideRoots => (Control::File, Reason::OutsideRoots, Severity::Warning),
        /// Python tries to cache bytecode beside every module, git tries to link before it copies, and tools
        /// look for their settings.
        Expected => (Control::File, Reason::OutsideRoots, Severity::Noise),
        FileOther => (Control::File, Reason::Other, Severity::Warning),
        Ptrace => (Control::Ptrace, Reason::Other, Severity::Critical),
        /// A read of the `/proc` entries of a process outside the sandbox, as `ps` does for every process.
        ProcessPeek => (Control::Ptrace, Reason::Other, Severity::Noise),
        Bpf => (Control::Bpf, Reason::Other, Severity::Critical),
        Mount => (Control::Mount, Reason::Other, Severity::Critical),
        ForkLimit => (Control::Fork, Reason::Limit, Severity::Warning),
        UnixSocket => (Control::Socket, Reason::Unlisted, Severity::Warning),
        SocketOther => (Control::Socket, Reason::Other, Severity::Critical),
        SocketProbe => (Control::Socket, Reason::Other, Severity::Noise),
        Escape => (Control::Escape, Reason::Other, Severity::Critical),
        /// An operation on a process outside the sandbox, or on what belongs to one: a signal, a System V
        /// object or a key.
        OutsideProcess => (Control::Escape, Reason::Other, Severity::Warning),
        EscapeProbe => (Control::Escape, Reason::Other, Severity::Noise),
        /// A secret that a program opens whenever it starts, as a shell does its history and npm its
        /// settings.
        SecretProbe => (Control::File, Reason::Secret, Severity::Noise),
        /// Traffic that a program can do without, such as telemetry, or the QUIC that browsers try before TCP.
        NetworkNoise => (Control::Network, Reason::Other, Severity::Noise),
        ExecDenied => (Control::Exec, Reason::Other, Severity::Warning),
        ExecUnlisted => (Control::Exec, Reason::Unlisted, Severity::Warning),
        ExecWritable => (Control::Exec, Reason::Writable, Severity::Warning),
    }
}

impl Kind {
    /// The kinds that ordinary programs attempt and can do without. They are counted, but raise no event.
    pub const ROUTINE: [Self; 3] = [Self::ProcessPeek, Self::SocketProbe, Self::EscapeProbe];
}

plain! {
    /// The violation and fork counters of one sandbox, or of all the sandboxes of one policy.
    pub struct EventCounts {
        pub violations: [[u64; Action::COUNT]; Kind::COUNT],
        pub forks: u64,
    }
}

impl EventCounts {
    pub const ZERO: Self = Self { violations: [[0; Action::COUNT]; Kind::COUNT], forks: 0 };

    #[must_use]
    pub fn plus(mut self, other: &Self) -> Self {
        let counts = self.violations.as_flattened_mut().iter_mut();
        counts.zip(other.violations.as_flattened()).for_each(|(count, more)| *count += more);
        Self { forks: self.forks + other.forks, ..self }
    }
}

plain! {
    /// The proxy's request counters for one sandbox, or for all the sandboxes of one policy.
    pub struct ProxyCounts {
        pub violations: [[u64; Action::COUNT]; Kind::COUNT],
        pub allowed: u64,
    }
}

impl ProxyCounts {
    pub const ZERO: Self = Self { violations: EventCounts::ZERO.violations, allowed: 0 };

    pub fn count(&mut self, violation: Option<(Kind, Action)>) {
        match violation {
            Some((kind, action)) => self.violations[kind as usize][action as usize] += 1,
            None => self.allowed += 1,
        }
    }

    pub fn added_to(&self, tally: EventCounts) -> EventCounts {
        tally.plus(&EventCounts { violations: self.violations, forks: 0 })
    }
}

table! {
    /// Why the kernel counted a violation but sent no record of it.
    Loss, name: &'static str {
        Ring => "ring",
        Budget => "budget",
    }
}
