//! The records that the programs write to the ring buffers. Each begins with a header that gives its type.

use core::mem::offset_of;

use crate::{
    limits,
    network::Endpoint,
    plain,
    rule::Verdict,
    sandbox::{PolicyKey, PolicyName},
    table,
    violation::EventCounts,
};

/// The version of the records' layouts, and of the order of the tables that their numbers index. Appending to
/// a table does not need a new version.
pub const VERSION: u16 = 1;

table! {
    /// The type of a record.
    Tag, name: &'static str {
        Violation => "violation",
        /// An allowed operation. The record is a `Violation` that is truncated after the last text in use.
        Activity => "activity",
        NewCgroup => "new cgroup",
        End => "end",
        /// A header with no body. gVisor has received its network devices, and can send nothing until they
        /// have tc filters.
        NeedsFilters => "needs filters",
        /// A header with no body. A sandbox in `LISTENER_REQUESTS` needs the transparent proxy in one of its network
        /// namespaces.
        NeedsListener => "needs listener",
    }
}

plain! {
    /// The start of every record. Its layout is the same in every version, so that a build can count the
    /// records that it cannot read.
    pub struct Header {
        /// Nanoseconds since boot.
        pub time: u64,
        pub version: u16,
        pub tag: u8,
        pub spare: [u8; 5],
    }
}

impl Header {
    #[inline(always)]
    pub const fn new(tag: Tag, time: u64) -> Self {
        Self { time, version: VERSION, tag: tag as u8, spare: [0; _] }
    }
}

plain! {
    /// A sequence of names, each ending in a zero byte. For a file they are its path components, from the
    /// file up towards `/`.
    pub struct Text {
        pub length: u32,
        /// 1 if the components do not reach `/`.
        pub partial: u16,
        /// 1 if the last component is the directory in which gVisor's gofer has the container's `/`.
        pub served: u16,
        pub bytes: [u8; Text::CAPACITY],
    }
}

impl Text {
    pub const CAPACITY: usize = 1024;
    /// The last offset at which any name still fits.
    pub const LAST_START: usize = Self::CAPACITY - limits::NAME_BYTES - 1;
}

plain! {
    /// The process that performed an operation. `pid` is 0 if there was none, as for a retransmission.
    pub struct Process {
        /// The start time, in nanoseconds since boot.
        pub started: u64,
        pub parent_started: u64,
        pub pid: u32,
        pub parent_pid: u32,
        pub uid: u32,
        pub comm: [u8; 16],
        /// The low 32 bits of its cgroup's id, which distinguish a pod's containers.
        pub cgroup: u32,
    }
}

/// The value of `Violation::number` for a DNS query, whose text is the question as it was sent. In any other
/// network record, the text is the `HostName` that resolved to the address.
pub const LOOKUP: u64 = 1;

plain! {
    /// The record of a violation, or with `Tag::Activity` of an allowed operation.
    pub struct Violation {
        pub header: Header,
        pub sandbox: u64,
        pub policy: PolicyKey,
        pub policy_name: PolicyName,
        pub verdict: Verdict,
        pub hook: u8,
        pub action: u8,
        pub access: u8,
        /// For a link or a rename, 1 if the verdict is about `texts[1]`, the new path.
        pub refused_text: u8,
        /// The other process's id, the bpf(2) command, the limit reached or the status of an exit.
        pub number: u64,
        pub process: Process,
        pub endpoint: Endpoint,
        pub spare: u32,
        pub texts: [Text; 2],
    }
}

impl Violation {
    /// Where the bytes of each text begin.
    pub const TEXTS: [usize; 2] = {
        let first = offset_of!(Self, texts) + offset_of!(Text, bytes);
        [first, first + size_of::<Text>()]
    };
    /// The size of most violation records. Only a link or a rename needs the bytes of the second text.
    pub const WITH_ONE_TEXT: usize = Self::TEXTS[1];
}

/// The value of `Violation::number` for an exec whose arguments did not all fit. The arguments follow the
/// program's path, each ending in a zero byte.
pub const TRUNCATED: u64 = 1;

plain! {
    /// The counts of a sandbox's dropped events between two times.
    pub struct Dropped {
        pub since: u64,
        pub until: u64,
        pub policy_name: PolicyName,
        pub tally: EventCounts,
        pub activity: u64,
    }
}

plain! {
    /// The record that a sandbox's cgroup was created, or that a process outside the sandbox created a cgroup
    /// inside it. It precedes the sandbox's violations, however short-lived the sandbox is.
    pub struct NewCgroup {
        pub header: Header,
        pub sandbox: u64,
        /// The id of the sandbox that contains the cgroup, which is the cgroup's own id for a new sandbox.
        pub within: u64,
        /// `NO_POLICY` for a cgroup inside a sandbox.
        pub policy: PolicyKey,
        pub policy_name: PolicyName,
        pub path: [u8; 1016],
    }
}

plain! {
    /// The record that a sandbox's cgroup was removed.
    pub struct End {
        pub header: Header,
        pub sandbox: u64,
        pub policy_name: PolicyName,
    }
}
