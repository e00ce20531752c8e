//! What the programs send up. Each record begins with a header that tells which it is.

use core::mem::offset_of;

use crate::{
    limits,
    network::Endpoint,
    plain,
    rule::Verdict,
    sandbox::{PolicyKey, PolicyName},
    table,
    violation::Tally,
};

/// Of the records' layouts, and of the positions in the tables that their numbers refer to. Appending to a table keeps it.
pub const VERSION: u16 = 1;

table! {
    Tag, name: &'static str {
        Violation => "violation",
        /// An allowed act: a `Violation` that is cut off behind its last name.
        Activity => "activity",
        Birth => "birth",
        End => "end",
        /// A header alone: gVisor has got its network devices, and can send nothing until they have filters.
        NeedsFilters => "needs filters",
    }
}

plain! {
    /// The same in every version, so that a build can count the records that it cannot read.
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
    /// Names, each ending in a zero byte. For a file they run from its own name up towards `/`.
    pub struct Text {
        pub length: u32,
        /// The names do not reach `/`.
        pub partial: u16,
        /// The last name is gVisor's folder for the container's `/`.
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
    /// `pid` is 0 if no process was behind the act, as for a retransmission.
    pub struct Process {
        /// In nanoseconds since boot.
        pub started: u64,
        pub parent_started: u64,
        pub pid: u32,
        pub parent_pid: u32,
        pub uid: u32,
        pub comm: [u8; 16],
        /// The low half of its cgroup's id, which tells a pod's containers apart.
        pub cgroup: u32,
    }
}

/// The number of a refused query, whose text is its question as it was sent. For any other
/// refusal by the network, the text is the `HostName` that led to the address.
pub const LOOKUP: u64 = 1;

plain! {
    pub struct Violation {
        pub header: Header,
        pub sandbox: u64,
        pub policy: PolicyKey,
        pub policy_name: PolicyName,
        pub verdict: Verdict,
        pub hook: u8,
        pub action: u8,
        pub access: u8,
        /// Of a link or rename: 1 if the verdict is about `texts[1]`, the new name.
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
    /// The size of most in the ring of events: only a link or a rename needs its second text's bytes.
    pub const WITH_ONE_TEXT: usize = Self::TEXTS[1];
}

/// The number of an execution whose arguments did not all fit. They follow its path, each ending in a zero byte.
pub const TRUNCATED: u64 = 1;

plain! {
    /// What a sandbox did between two times, and has no record of.
    pub struct Dropped {
        pub since: u64,
        pub until: u64,
        pub policy_name: PolicyName,
        pub tally: Tally,
        pub activity: u64,
    }
}

plain! {
    /// A sandbox's cgroup was made, or one inside it from outside. It precedes the sandbox's violations, however short its life.
    pub struct Birth {
        pub header: Header,
        pub sandbox: u64,
        /// The sandbox that it is in, or its own id.
        pub within: u64,
        /// `NO_POLICY` for a cgroup inside.
        pub policy: PolicyKey,
        pub policy_name: PolicyName,
        pub path: [u8; 1016],
    }
}

plain! {
    /// A sandbox's cgroup was removed.
    pub struct End {
        pub header: Header,
        pub sandbox: u64,
        pub policy_name: PolicyName,
    }
}
