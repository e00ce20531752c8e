//! Verdicts on files, by path.
//!
//! A policy's patterns compile to two automata over path components, whose edges are stored in the path trie.
//! The anchored automaton reads the first components of a path, downwards from `/`. The floating automaton,
//! for `**/` patterns, reads the whole path upwards from the file.

use crate::{
    limits, plain,
    rule::{FIRST_POLICY_RULE, Fixed, NO_RULE, RuleId, Verdict},
    sandbox::PolicyKey,
    violation::Kind,
};

/// How many bytes of a path component fit one key of the path trie. A longer component takes one lookup for
/// each chunk, so none is ever truncated.
pub const CHUNK_BYTES: usize = 32;
pub const CHUNKS: usize = limits::NAME_BYTES.div_ceil(CHUNK_BYTES);

plain! {
    /// A key of the path trie, which identifies one edge of an automaton. The map is an LPM trie that is used
    /// only for exact matches, because a hash table's buckets would take 4 MiB.
    pub struct PathKey {
        bits: u32,
        /// The state that the edge leaves, in the high bits, and the length of the whole component, in the
        /// low bits. A length of 0 stands for `*`.
        pub source: u32,
        pub policy: PolicyKey,
        pub chunk: [u8; CHUNK_BYTES],
    }
}

impl PathKey {
    /// The largest length that `source` can hold. Longer components are clamped to it, and no rule has a
    /// component of this length.
    const LONGEST: u32 = 2 * limits::NAME_BYTES as u32 + 1;

    #[inline(always)]
    pub const fn source(parent: u32, length: u32) -> u32 {
        parent * (Self::LONGEST + 1) + if length < Self::LONGEST { length } else { Self::LONGEST }
    }

    #[inline(always)]
    pub const fn new(policy: PolicyKey, parent: u32, length: u32) -> Self {
        let bits = 8 * (size_of::<Self>() - size_of::<u32>()) as u32;
        Self { bits, source: Self::source(parent, length), policy, chunk: [0; CHUNK_BYTES] }
    }

    /// The key of an edge that is labelled with numbers instead of a path component. With a `length` of 0,
    /// the first number is a bit mask of globs.
    #[inline(always)]
    pub const fn of_words(policy: PolicyKey, parent: u32, length: u32, words: [u64; 3]) -> Self {
        Self {
            chunk: zerocopy::transmute!([words[0], words[1], words[2], 0]),
            ..Self::new(policy, parent, length)
        }
    }

    /// The key that identifies a directory of the host by inode and device. btrfs repeats inode numbers in
    /// each subvolume, so the first bytes of the directory's name are part of the key too.
    #[inline(always)]
    pub const fn of_directory(policy: PolicyKey, inode: u64, device: u32, name: u64) -> Self {
        Self::of_words(policy, Node::HOST_DIRECTORIES, CHUNK_BYTES as u32, [inode, device as u64, name])
    }

    /// The key that identifies a program which opens a rule's secret whenever it starts. `comm` is the start
    /// of the program's name.
    #[inline(always)]
    pub fn of_probe(policy: PolicyKey, rule: RuleId, comm: [u8; 8]) -> Self {
        // `python3.13`, `git-remote-http` and `npm install` are identified by their first word.
        let letters = comm.iter().take_while(|byte| byte.is_ascii_alphabetic());
        let word = letters.fold(0, |word, &letter| word << 8 | u64::from(letter));
        Self::of_words(policy, Node::PROBES, CHUNK_BYTES as u32, [word, rule.into(), 0])
    }

    /// The key that marks a rule whose paths may hold an empty mount point.
    #[inline(always)]
    pub const fn of_mount_points(policy: PolicyKey, rule: RuleId) -> Self {
        Self::of_words(policy, Node::PROBES, CHUNK_BYTES as u32, [0, rule as u64, 1])
    }

    #[inline(always)]
    pub const fn length(&self) -> u32 {
        self.source & Self::LONGEST
    }

    pub const fn parent(&self) -> u32 {
        self.source / (Self::LONGEST + 1)
    }

    /// The same key for another policy.
    #[must_use]
    pub const fn under(self, policy: PolicyKey) -> Self {
        Self { policy, ..self }
    }
}

plain! {
    /// A state of an automaton. Each `*_by` field holds the rule that gives a path in this state that
    /// property, or `NO_RULE`.
    pub struct Node {
        pub id: u32,
        pub writable_by: RuleId,
        pub read_only_by: RuleId,
        pub secret_by: RuleId,
        /// The path is an ancestor of a protected one, so it may not be renamed or replaced.
        pub pinned_by: RuleId,
        /// The sandbox may connect to a Unix socket at this path. A `Fixed` rule here refuses it quietly instead.
        pub socket_by: RuleId,
        /// The number of path components that lead to this state.
        pub depth: u8,
        pub flags: u8,
    }
}

impl Node {
    /// The final state, which has no edges: further components cannot change the result.
    pub const FINAL: u32 = 0;
    pub const ANCHORED_ROOT: u32 = 1;
    pub const FLOATING_ROOT: u32 = 2;
    /// The state whose edges are the abstract names of Unix sockets.
    pub const ABSTRACT_ROOT: u32 = 3;
    /// The state whose edges are the host's `/` and, flagged `IN_HOME`, its home directories.
    pub const HOST_DIRECTORIES: u32 = 4;
    /// The state whose edges are keyed by numbers, such as `PathKey::of_probe` and `PathKey::of_exec_root`.
    pub const PROBES: u32 = 5;

    pub const HAS_WILDCARD: u8 = 1;
    /// The directory may be created, though not written to, because a cache lies below it.
    pub const LEADS_TO_CACHE: u8 = 2;
    pub const HAS_GLOBS: u8 = 4;
    /// The path is unreadable if the file is the host's, but not if it is a container's own file at the same
    /// path.
    pub const IN_HOME: u8 = 8;
    /// The path is unreadable because of `files.readDefault: deny`.
    pub const READ_DENIED: u8 = 16;
    /// The path is readable, whichever directory of the host is mounted there.
    pub const READ_ALLOWED: u8 = 32;
    /// A `write` entry overrides the floating automaton's `protected_by`.
    pub const UNPROTECTED: u8 = 64;
    /// The path is a store of CA certificates, which stays readable even if a pattern such as `**/*.pem`
    /// matches it.
    pub const PUBLIC: u8 = 128;

    /// In the floating automaton, the preset that makes the path read-only. It reuses `writable_by`, as no
    /// `**/` pattern makes a path writable.
    #[inline(always)]
    pub const fn protected_by(&self) -> RuleId {
        self.writable_by
    }

    /// A state with no rules and no flags.
    pub const fn plain(id: u32) -> Self {
        let none = NO_RULE;
        Self {
            id,
            writable_by: none,
            read_only_by: none,
            secret_by: none,
            pinned_by: none,
            depth: 0,
            socket_by: none,
            flags: 0,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Access {
    Read,
    Write,
    /// Rename a directory, or put a directory or a symlink in its place. These operations change the paths
    /// below it.
    Replace,
    CreateDirectory,
    /// Connect or send to a Unix socket outside the sandbox.
    Connect,
    /// Rename a directory to this path, where nothing exists yet. That is how dpkg creates one.
    MoveDirectoryTo,
    /// Execute a file, or map it as code. `exec::verdict` decides it.
    Execute,
}

impl Access {
    /// Converts a discriminant. An unknown one becomes `Replace`, the strictest access.
    pub const fn from_index(index: u32) -> Self {
        match index {
            0 => Self::Read,
            1 => Self::Write,
            3 => Self::CreateDirectory,
            4 => Self::Connect,
            5 => Self::MoveDirectoryTo,
            _ => Self::Replace,
        }
    }
}

/// One path component, with the lookups that the automata need for it.
pub trait Component {
    /// The state that this component leads to from `parent` by an exact match.
    fn exact_child(&mut self, parent: u32) -> Option<Node>;
    /// The bit mask of the state's globs that this component matches.
    fn matching_globs(&mut self, state: u32) -> u32;
    /// The state for a component that has no exact match, and that matches exactly these globs.
    fn wildcard_child(&mut self, parent: u32, globs: u32) -> Option<Node>;
}

/// Looks up a component one chunk at a time, starting from the key's state. `fill` copies the component's
/// bytes from an offset.
#[inline(always)]
pub fn follow(
    key: &mut PathKey,
    mut fill: impl FnMut(usize, &mut [u8; CHUNK_BYTES]),
    lookup: impl Fn(&PathKey) -> Option<Node>,
) -> Option<Node> {
    for offset in (0..CHUNKS).map(|index| index * CHUNK_BYTES) {
        key.chunk = [0; CHUNK_BYTES];
        fill(offset, &mut key.chunk);
        let node = lookup(key)?;
        if key.length() as usize <= offset + CHUNK_BYTES {
            return Some(node);
        }
        key.source = PathKey::source(node.id, key.length());
    }
    None
}

/// Moves the anchored automaton one component down.
#[inline(always)]
pub fn descend(at: &mut Node, component: &mut impl Component) {
    let mut child = component.exact_child(at.id);
    if child.is_none() {
        let globs = if at.flags & Node::HAS_GLOBS == 0 { 0 } else { component.matching_globs(at.id) };
        if globs != 0 || at.flags & Node::HAS_WILDCARD != 0 {
            child = component.wildcard_child(at.id, globs);
        }
    }
    match child {
        Some(child) => *at = child,
        None => at.id = Node::FINAL,
    }
}

/// Moves the floating automaton one component up, and accumulates in `at` the rules that have matched so far.
#[inline(always)]
pub fn ascend(at: &mut Node, components_below: u32, component: &mut impl Component) {
    let mut next = component.exact_child(at.id);
    // Edges that every state shares are stored once, at the root.
    if next.is_none() && at.id != Node::FLOATING_ROOT {
        next = component.exact_child(Node::FLOATING_ROOT);
    }
    if next.is_none()
        && at.flags & Node::HAS_GLOBS != 0
        && let globs @ 1.. = component.matching_globs(Node::FLOATING_ROOT)
    {
        next = component.wildcard_child(at.id, globs);
        if next.is_none() && at.id != Node::FLOATING_ROOT {
            next = component.wildcard_child(Node::FLOATING_ROOT, globs);
        }
    }
    let Some(next) = next else {
        at.id = Node::FLOATING_ROOT;
        return;
    };
    at.id = next.id;
    at.secret_by = first_of(at.secret_by, next.secret_by);
    at.read_only_by = first_of(at.read_only_by, next.read_only_by);
    at.writable_by = first_of(at.protected_by(), next.protected_by());
    if u32::from(next.depth) == components_below + 1 {
        at.pinned_by = first_of(at.pinned_by, next.pinned_by);
    }
}

#[inline(always)]
const fn first_of(rule: RuleId, other: RuleId) -> RuleId {
    if rule == NO_RULE { other } else { rule }
}

/// The verdict on a path of `depth` components, given the states in which the two automata ended.
///
/// `in_layer` says that the file is in a container's layer, and that the policy makes that writable. The layer then
/// acts as a write root at `/`.
#[inline(always)]
pub fn verdict(access: Access, anchored: &Node, floating: &Node, depth: u32, in_layer: bool) -> Verdict {
    if access == Access::Connect {
        return match anchored.socket_by {
            NO_RULE => Verdict::refuse(Kind::UnixSocket, Fixed::UnixSocket.id()),
            rule @ ..FIRST_POLICY_RULE => Verdict::refuse(Kind::SocketProbe, rule),
            rule => Verdict::allow(rule),
        };
    }
    let unless_in_layer = |rule, lifted: Fixed| if in_layer && rule == lifted.id() { NO_RULE } else { rule };
    let is_public = access == Access::Read && anchored.flags & Node::PUBLIC != 0;
    let secret_by = first_of(
        unless_in_layer(anchored.secret_by, Fixed::PasswordFile),
        if is_public { NO_RULE } else { floating.secret_by },
    );
    if secret_by != NO_RULE {
        return Verdict::refuse(Kind::Secret, secret_by);
    }
    let is_at_node = u32::from(anchored.depth) == depth;
    if access == Access::Read {
        // An unreadable path has a state of its own only if tools probe for it, or if it is an ancestor of a
        // path in a rule. Either way, the refusal is noise.
        let kind = if is_at_node { Kind::Expected } else { Kind::OutsideRoots };
        return match anchored.flags {
            _ if in_layer => Verdict::allow(Fixed::ReadRoot.id()),
            flags if flags & Node::READ_DENIED != 0 => Verdict::refuse(kind, Fixed::ReadDefault.id()),
            flags if flags & Node::IN_HOME != 0 => Verdict::refuse(kind, Fixed::Home.id()),
            flags if flags & Node::READ_ALLOWED != 0 => Verdict::allow(Fixed::ReadRoot.id()),
            _ => Verdict::allow(Fixed::Readable.id()),
        };
    }
    let writable_by =
        first_of(anchored.writable_by, if in_layer { Fixed::ContainerLayer.id() } else { NO_RULE });
    if writable_by == NO_RULE {
        if access == Access::CreateDirectory && is_at_node && anchored.flags & Node::LEADS_TO_CACHE != 0 {
            return Verdict::allow(Fixed::Readable.id());
        }
        return Verdict::refuse(Kind::OutsideRoots, Fixed::OutsideRoots.id());
    }
    let mut read_only_by =
        first_of(unless_in_layer(anchored.read_only_by, Fixed::PasswordFile), floating.read_only_by);
    if anchored.flags & Node::UNPROTECTED == 0 {
        read_only_by = first_of(read_only_by, floating.protected_by());
    }
    if access == Access::Replace || access == Access::MoveDirectoryTo {
        if is_at_node
            && (access == Access::Replace
                || unless_in_layer(anchored.pinned_by, Fixed::AboveHostKeys) != NO_RULE)
        {
            read_only_by = first_of(read_only_by, anchored.pinned_by);
        }
        read_only_by = first_of(read_only_by, floating.pinned_by);
    }
    if read_only_by != NO_RULE {
        return Verdict::refuse(Kind::ReadOnly, read_only_by);
    }
    Verdict::allow(writable_by)
}

/// The mode that identifies a clean copy: the unlinked tmpfs file that `run` mounts over a file which holds a
/// credential. The sticky bit has no other meaning on such a file.
pub const CLEAN_COPY_MODE: u16 = 0o1444;

/// The character devices that any sandbox may write, each with its usual path and its major and minor
/// numbers.
pub const HARMLESS_DEVICES: [(&str, u32, u32); 7] = [
    ("/dev/null", 1, 3),
    ("/dev/zero", 1, 5),
    ("/dev/full", 1, 7),
    ("/dev/random", 1, 8),
    ("/dev/urandom", 1, 9),
    ("/dev/tty", 5, 0),
    ("/dev/ptmx", 5, 2),
];
/// The device number of `/dev/ptmx`, in the kernel's encoding.
pub const TERMINAL_MULTIPLEXER: u32 = 5 << MINOR_BITS | 2;
pub const MINOR_BITS: u32 = 20;
pub const PSEUDO_TERMINAL_MAJOR: u32 = 136;

/// The file systems whose files control the kernel, each with its usual mount point and its magic number.
pub const KERNEL_FILE_SYSTEMS: [(&str, u64); 14] = [
    ("/proc", 0x9fa0),
    ("/proc/sys/fs/binfmt_misc", 0x4249_4e4d),
    ("/sys", 0x6265_6572),
    ("/sys/firmware/efi/efivars", 0xde5e_81e4),
    ("/sys/fs/bpf", 0xcafe_4a11),
    ("/sys/fs/cgroup", 0x6367_7270),
    ("/sys/fs/cgroup", 0x0027_e0eb),
    ("/sys/fs/fuse/connections", 0x6573_5543),
    ("/sys/fs/pstore", 0x6165_676c),
    ("/sys/fs/selinux", 0xf97c_ff8c),
    ("/sys/kernel/config", 0x6265_6570),
    ("/sys/kernel/debug", 0x6462_6720),
    ("/sys/kernel/security", 0x7363_6673),
    ("/sys/kernel/tracing", 0x7472_6163),
];
