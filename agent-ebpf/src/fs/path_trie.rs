//! Evaluates a path by walking from the file to the root of its mount namespace, and matching the components
//! against the policy's path trie.
//!
//! The walk takes no lock. A sandbox can rename only paths that are writable and not pinned, so it cannot
//! change a component that decides a verdict.

use agent_common::{
    files::{self, Access, CHUNK_BYTES, Component, Node, PathKey},
    globs::{AFFIX_BYTES, GlobKey},
    limits::{self, PATH_COMPONENTS},
    rule::{Fixed, NO_RULE, Verdict},
    sandbox::{NO_POLICY, PolicyKey, Settings},
    shortcuts::{EdgeSlot, ShortEdge, trimmed},
    violation::Kind,
};

use crate::{
    kernel::{self, Dentry, Path, PathCursor, Progress},
    maps::{GLOBS, NAME_BITS, NAMES, SHORT_EDGES, Shared},
    sandbox::Sandbox,
};

/// The state of a walk between iterations of the loop. It is on the stack, because a preempted program's
/// per-CPU memory would be overwritten by the next. With its callers it all but fills the 512 bytes that
/// Linux 6.1 allows.
struct Walk {
    cursor: PathCursor,
    /// The last components seen, which are those nearest to `/`.
    top: [Dentry; PATH_COMPONENTS],
    anchored: Node,
    floating: Node,
    floating_lengths: u32,
    reader: Reader,
}

struct Reader {
    /// `NO_POLICY` once a name could not be read. A field for that would not fit the stack.
    policy: PolicyKey,
    dentry: Dentry,
    found: Node,
}

const ABSENT: u32 = 0;
const FOUND: u32 = 1;
const UNDECIDED: u32 = 2;

global_function! {
    /// As `follow_component`, but only by the arrays in front of the trie. Returns `UNDECIDED` if they do not
    /// settle it.
    fn follow_shortcut(reader: &mut Reader; parent: u32) -> u32 {
        let (name, length) = (reader.dentry.name(), reader.dentry.name_length());
        let start = trimmed(kernel::word_at(name), length);
        // A name that could not be read is left to the search, which refuses it.
        if start == 0 {
            return UNDECIDED;
        }
        let source = PathKey::source(parent, length);
        let slot = EdgeSlot::new(reader.policy, source, start);
        let has_name = |copy: &&ShortEdge| {
            copy.name[0] == start && (length <= 8 || copy.name[1] == trimmed(kernel::word_at(name + 8), length - 8))
        };
        match short_edge(slot, reader.policy, source).filter(has_name) {
            Some(copy) => {
                reader.found = copy.node;
                FOUND
            }
            None if has_no_edge(slot) => ABSENT,
            None => UNDECIDED,
        }
    }
}

global_function! {
    /// Returns `FOUND` if the reader's dentry names a child of `parent`, which is then in `found`.
    fn follow_component(reader: &mut Reader; parent: u32) -> u32 {
        let (name, length) = (reader.dentry.name(), reader.dentry.name_length());
        let found = follow(&mut reader.policy, parent, name, length);
        found.map(|node| reader.found = node).is_some().into()
    }
}

global_function! {
    /// Returns `FOUND` if `parent` has a child for this set of matching globs. It is a function of its own so
    /// that two keys are never on the stack at once.
    fn follow_wildcard(reader: &mut Reader; parent: u32, globs: u32) -> u32 {
        let (source, globs) = (PathKey::source(parent, 0), u64::from(globs));
        let copy = short_edge(EdgeSlot::new(reader.policy, source, globs), reader.policy, source).filter(|copy| copy.name[0] == globs);
        let found = copy.map(|copy| copy.node).or_else(|| lookup(&PathKey::of_words(reader.policy, parent, 0, [globs, 0, 0])));
        found.map(|node| reader.found = node).is_some().into()
    }
}

global_function! {
    /// Returns `FOUND` if the reader's name matches the state's glob of this number, and `UNDECIDED` past the
    /// last.
    fn match_glob(reader: &mut Reader; state: u32, index: u32) -> u32 {
        let Some(glob) = Shared::in_map(&GLOBS, &GlobKey { policy: reader.policy, state, index }) else { return UNDECIDED };
        let (name, length) = (reader.dentry.name(), reader.dentry.name_length());
        let copy = |offset, count: u32, part: &mut _| {
            // The verifier must see the bounds on the very register that the helper gets.
            let count = kernel::opaque(count - 1) as usize % AFFIX_BYTES + 1;
            if !kernel::copy(part, count, name + u64::from(offset)) {
                reader.policy = NO_POLICY;
            }
        };
        glob.view().matches(length, copy).into()
    }
}

global_function! {
    /// Returns 1 if the policy lets a sandbox reach the Unix socket of this abstract name.
    pub fn allows_abstract_socket(; policy: u64, name: u64, length: u32) -> u32 {
        let mut policy = policy;
        let found = follow(&mut policy, Node::ABSTRACT_ROOT, name, length);
        (policy != NO_POLICY && found.is_some_and(|node| node.socket_by != NO_RULE)).into()
    }
}

#[inline(always)]
fn follow(policy: &mut PolicyKey, parent: u32, name: u64, length: u32) -> Option<Node> {
    // Linux 6.1 takes a key only from the stack.
    let mut key = PathKey::new(*policy, parent, length);
    let fill = |offset: usize, chunk: &mut [u8; CHUNK_BYTES]| {
        if !kernel::copy(chunk, (length as usize).wrapping_sub(offset), name + offset as u64) {
            *policy = NO_POLICY;
        }
    };
    files::follow(&mut key, fill, lookup)
}

#[inline(always)]
pub fn has_no_edge(slot: EdgeSlot) -> bool {
    Shared::in_array(&NAME_BITS, slot.word()).is_some_and(|bits| bits.get() & slot.mask() == 0)
}

#[inline(always)]
pub fn lookup(key: &PathKey) -> Option<Node> {
    // SAFETY: both are the same 48 plain bytes, and the reference is the more aligned.
    NAMES.get(unsafe { &*core::ptr::from_ref(key).cast() }).copied()
}

/// The cached edge in `slot`, whose name the caller must still compare. An empty slot has no policy, and a
/// reader without one is refused anyway.
#[inline(always)]
fn short_edge(slot: EdgeSlot, policy: PolicyKey, source: u32) -> Option<&'static ShortEdge> {
    SHORT_EDGES.get(slot.index()).filter(|copy| copy.policy == policy && copy.source == source.into())
}

impl Component for Reader {
    #[inline(always)]
    fn exact_child(&mut self, parent: u32) -> Option<Node> {
        let outcome = follow_shortcut(self, parent);
        if outcome == FOUND || (outcome != ABSENT && follow_component(self, parent) == FOUND) {
            Some(self.found)
        } else {
            None
        }
    }

    #[inline(always)]
    fn matching_globs(&mut self, state: u32) -> u32 {
        let mut mask = 0;
        for index in 0..limits::GLOBS_PER_STATE {
            match match_glob(self, state, index) {
                UNDECIDED => break,
                outcome => mask |= outcome << index,
            }
        }
        mask
    }

    #[inline(always)]
    fn wildcard_child(&mut self, parent: u32, globs: u32) -> Option<Node> {
        if follow_wildcard(self, parent, globs) == FOUND { Some(self.found) } else { None }
    }
}

global_function! {
    /// Returns 1 if there is further to go.
    fn walk_up(walk: &mut Walk;) -> u32 {
        /// Steps per iteration of `bpf_loop`, as an iteration costs as much as a step.
        const STEPS: u32 = 4;
        for _ in 0..STEPS {
            let Some(component) = walk.cursor.step() else {
                if walk.cursor.progress == Progress::Walking { continue } else { break }
            };
            walk.top[walk.cursor.depth as usize % PATH_COMPONENTS] = component;
            walk.cursor.depth += 1;
            // From its root, only a component with one of these lengths moves the floating automaton.
            if walk.floating.id != Node::FINAL
                && (walk.floating.id != Node::FLOATING_ROOT || walk.floating_lengths >> (component.name_length() % 32) & 1 == 1)
            {
                walk.reader.dentry = component;
                files::ascend(&mut walk.floating, walk.cursor.depth - 1, &mut walk.reader);
                break;
            }
        }
        (walk.cursor.progress == Progress::Walking).into()
    }
}

global_function! {
    /// Returns 1 if there is further to go.
    fn walk_down(walk: &mut Walk;) -> u32 {
        if walk.cursor.depth == 0 {
            return 0;
        }
        walk.cursor.depth -= 1;
        walk.reader.dentry = walk.top[walk.cursor.depth as usize % PATH_COMPONENTS];
        files::descend(&mut walk.anchored, &mut walk.reader);
        (walk.anchored.id != Node::FINAL).into()
    }
}

impl Walk {
    #[inline(always)]
    fn new(policy: &Settings, cursor: PathCursor, anchored: Node, floating: Node) -> Self {
        Self {
            cursor,
            top: [Dentry(0); PATH_COMPONENTS],
            anchored,
            floating,
            floating_lengths: policy.floating_lengths(),
            reader: Reader { policy: policy.key, dentry: Dentry(0), found: Node::plain(Node::FINAL) },
        }
    }

    /// Runs both automata on the path without its first `skipped` components. Returns the path's depth, or the rule
    /// that refuses a path which cannot be read.
    #[inline(always)]
    fn run(&mut self, skipped: u32) -> Result<u32, Fixed> {
        kernel::bounded_loop(limits::WALK_STEPS, self, |walk| walk_up(walk) == 1);
        match self.cursor.progress {
            Progress::Walking => return Err(Fixed::TooDeep),
            Progress::Disconnected => return Err(Fixed::Nameless),
            Progress::AtRoot => {}
        }
        self.cursor.depth = self.cursor.depth.saturating_sub(skipped);
        let depth = self.cursor.depth;
        kernel::bounded_loop(PATH_COMPONENTS as u32 - skipped, self, |walk| walk_down(walk) == 1);
        // The skipped component has taken the place of the last one that a rule can have.
        if skipped == 1 && self.anchored.id != Node::FINAL && self.cursor.depth > 0 {
            return Err(Fixed::Nameless);
        }
        if self.reader.policy == NO_POLICY { Err(Fixed::Internal) } else { Ok(depth) }
    }
}

global_function! {
    /// Moves another anchored automaton than that of the file rules along a path, from the state `at`. Returns 0 if the
    /// path cannot be read.
    pub fn follow_path(at: &mut Node, policy: &mut Settings; mount: u64, dentry: u64) -> u32 {
        let walk = &mut Walk::new(policy, PathCursor::from(mount, dentry), *at, Node::plain(Node::FINAL));
        let is_read = walk.run(0).is_ok();
        *at = walk.anchored;
        is_read.into()
    }
}

#[inline(always)]
pub fn evaluate(sandbox: &Sandbox, path: &Path, access: Access) -> Verdict {
    Verdict::from_bits(evaluate_path(sandbox.policy_pointer(), path.mount.0, path.dentry.0, access as u32))
}

/// A flag beside an `Access`: the file is in a container's layer, which the policy makes writable.
const IN_LAYER: u32 = 1 << 9;

#[inline(always)]
pub fn evaluate_named(sandbox: &Sandbox, path: &Path, access: Access, in_layer: bool) -> Verdict {
    let access = access as u32 | if in_layer { IN_LAYER } else { 0 };
    Verdict::from_bits(evaluate_path(sandbox.policy_pointer(), path.mount.0, path.dentry.0, access))
}

/// A flag beside an `Access`: gVisor serves the file, so the path's first component is ignored.
const SERVED: u32 = 1 << 8;

#[inline(always)]
pub fn evaluate_served(sandbox: &Sandbox, path: &Path, access: Access) -> Verdict {
    Verdict::from_bits(evaluate_path(
        sandbox.policy_pointer(),
        path.mount.0,
        path.dentry.0,
        access as u32 | SERVED,
    ))
}

global_function! {
    fn evaluate_path(policy: &mut Settings; mount: u64, dentry: u64, access: u32) -> u32 {
        let floating = if policy.floating_lengths() == 0 { Node::FINAL } else { Node::FLOATING_ROOT };
        let floating =
            Node { flags: if policy.has(Settings::FLOATING_GLOBS) { Node::HAS_GLOBS } else { 0 }, ..Node::plain(floating) };
        let walk = &mut Walk::new(policy, PathCursor::from(mount, dentry), policy.root, floating);
        let depth = match walk.run(access / SERVED % 2) {
            Ok(depth) => depth,
            Err(rule) => return Verdict::refuse(Kind::FileOther, rule.id()).bits(),
        };
        files::verdict(Access::from_index(access % SERVED), &walk.anchored, &walk.floating, depth, access & IN_LAYER != 0).bits()
    }
}
