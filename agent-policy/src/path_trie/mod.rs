//! The path trie. Compiles path patterns into the two automata of `agent_common::files`, and runs them on a path.

mod anchored;
mod floating;
mod globs;

use std::{
    collections::BTreeMap,
    path::{self, Path},
    sync::Arc,
};

use agent_api::padded;
use agent_common::{
    files::{self, Access, CHUNK_BYTES, Component, Node, PathKey},
    globs::{Glob, GlobKey},
    limits,
    rule::Verdict,
    sandbox::{NO_POLICY, Settings},
};

use self::globs::Globs;
use super::{
    Error, Homes, Mount, PathPattern, Policy,
    compiled::Rules,
    entries::{self, Gathered},
    exec::ExecEntries,
    programs,
};

/// A policy's path trie. The map keys do not contain the policy's key yet, since that is a hash of them.
#[derive(Debug)]
pub struct PathTrie {
    pub root: Node,
    pub edges: BTreeMap<PathKey, Node>,
    pub globs: BTreeMap<GlobKey, Glob>,
    /// The flags of `Settings` that describe the `**/` patterns.
    pub floating_flags: u64,
    last_id: u32,
}

/// The path components that an edge matches.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label<'a> {
    Name(&'a str),
    /// Any other name that matches exactly the globs in this mask.
    Globs(u32),
}

#[derive(Debug, thiserror::Error)]
enum TooLarge {
    #[error("the paths overlap in too many ways; use fewer patterns with `*`")]
    Edges,
    #[error(
        "one directory, or `**/`, takes at most {} different components that contain a `*`",
        limits::GLOBS_PER_STATE
    )]
    Globs,
}

impl PathTrie {
    /// Compiles only a policy's path rules.
    pub fn of(policy: &Policy) -> Result<Self, Error> {
        Self::compile(policy, &mut Rules::default())
    }

    /// Compiles only the rules that can affect these paths, their ancestors or their descendants.
    pub fn around(policy: &Policy, paths: &[impl AsRef<Path>]) -> Result<Self, Error> {
        let matters = |pattern: &PathPattern| {
            pattern.is_floating() || paths.iter().any(|path| pattern.meets(path.as_ref()))
        };
        let mut homes = Arc::unwrap_or_clone(policy.homes());
        homes.patterns.retain(matters);
        let mut gathered = entries::gather(policy, &homes, &mut Rules::default())?;
        gathered.entries.retain(|entry| matters(&entry.pattern));
        Self::build(policy, &homes, gathered, &mut Rules::default())
    }

    pub(super) fn compile(policy: &Policy, rules: &mut Rules) -> Result<Self, Error> {
        let homes = policy.homes();
        Self::build(policy, &homes, entries::gather(policy, &homes, rules)?, rules)
    }

    fn build(policy: &Policy, homes: &Homes, gathered: Gathered, rules: &mut Rules) -> Result<Self, Error> {
        let Gathered { mut entries, probes, protections, exec } = gathered;
        entries.sort_by_key(|entry| entry.effect);
        let (floating, anchored): (Vec<_>, Vec<_>) =
            entries.into_iter().partition(|entry| entry.pattern.is_floating());

        let (root, (edges, globs)) = (Node::plain(Node::ANCHORED_ROOT), Default::default());
        let mut path_trie = Self { root, edges, globs, floating_flags: 0, last_id: Node::PROBES };
        let too_large = |cause: TooLarge| policy.error(policy.position, cause);
        path_trie.root = anchored::add(&mut path_trie, root, &anchored).map_err(too_large)?;
        path_trie.floating_flags = floating::add(&mut path_trie, &floating).map_err(too_large)?;
        for name in &policy.abstract_names {
            let socket_by = rules.add(Some("network.unixSockets"), format_args!("@{name}"));
            let node = Node { socket_by, ..path_trie.new_node() };
            path_trie.add_edge(Node::ABSTRACT_ROOT, Label::Name(name), node).map_err(too_large)?;
        }
        let end = Node::plain(Node::FINAL);
        for (rule, program) in probes {
            path_trie.edges.insert(PathKey::of_probe(NO_POLICY, rule, padded(program)), end);
        }
        for rule in protections.into_iter().filter(|_| policy.process.mount == Mount::Nested) {
            path_trie.edges.insert(PathKey::of_mount_points(NO_POLICY, rule), end);
        }
        for directory in &homes.directories {
            let key = PathKey::of_directory(NO_POLICY, directory.inode, directory.device, directory.name);
            path_trie
                .edges
                .insert(key, Node { flags: if directory.is_home { Node::IN_HOME } else { 0 }, ..end });
        }
        if policy.needs_exec_hooks() {
            path_trie.add_exec(policy, &exec).map_err(too_large)?;
        }
        Ok(path_trie)
    }

    /// Adds the automaton of `agent_common::exec`, and the edges that go with it.
    fn add_exec(&mut self, policy: &Policy, exec: &ExecEntries) -> Result<(), TooLarge> {
        let root = self.new_node();
        let root = anchored::add(self, root, &exec.own)?;
        self.edges.insert(PathKey::of_exec_root(NO_POLICY), root);
        for (number, program) in (1..).zip(policy.programs()) {
            self.edges.insert(PathKey::of_program(NO_POLICY, number), Node::plain(programs::id_of(program)));
        }
        for &(inode, size, secret_by) in &exec.denied_inodes {
            let denied = Node { secret_by, ..Node::plain(Node::FINAL) };
            self.edges.insert(PathKey::of_denied_inode(NO_POLICY, inode, size), denied);
        }
        Ok(())
    }

    /// The state in which that automaton ends for a path. `None` if the policy needs no such automaton.
    pub(super) fn exec_state(&self, path: &Path) -> Option<Node> {
        let mut at = *self.edges.get(&PathKey::of_exec_root(NO_POLICY))?;
        self.readers(path).iter_mut().for_each(|component| files::descend(&mut at, component));
        Some(at)
    }

    /// The state for a denied program of the host, under any of its names.
    pub(super) fn denied_inode(&self, inode: u64, size: u64) -> Option<Node> {
        self.edges.get(&PathKey::of_denied_inode(NO_POLICY, inode, size)).copied()
    }

    fn readers<'a>(&'a self, path: &'a Path) -> Vec<Reader<'a>> {
        let normal = path.components().filter(|component| matches!(component, path::Component::Normal(_)));
        normal.map(|name| Reader { path_trie: self, name: name.as_os_str().as_encoded_bytes() }).collect()
    }

    /// Adds a state's globs, and returns whether there are any.
    fn add_globs(&mut self, state: u32, globs: &Globs<'_>) -> Result<bool, TooLarge> {
        let globs = globs.compiled();
        if globs.len() > limits::GLOBS_PER_STATE as usize {
            return Err(TooLarge::Globs);
        }
        self.globs.extend(
            (0..).zip(&globs).map(|(index, &glob)| (GlobKey { policy: NO_POLICY, state, index }, glob)),
        );
        Ok(!globs.is_empty())
    }

    fn new_node(&mut self) -> Node {
        self.last_id += 1;
        Node::plain(self.last_id)
    }

    fn add_edge(&mut self, parent: u32, label: Label<'_>, target: Node) -> Result<(), TooLarge> {
        let key = match label {
            Label::Name(name) => self.add_leading_chunks(parent, name.as_bytes()),
            Label::Globs(mask) => key_for_globs(parent, mask),
        };
        self.edges.insert(key, target);
        if self.edges.len() > limits::PATH_TRIE_ENTRIES_PER_POLICY { Err(TooLarge::Edges) } else { Ok(()) }
    }

    /// Adds an edge for each chunk of a long name except the last, and returns the key of the last.
    fn add_leading_chunks(&mut self, parent: u32, name: &[u8]) -> PathKey {
        let mut key = key_for(parent, name);
        fill(name, 0, &mut key.chunk);
        for offset in (CHUNK_BYTES..name.len()).step_by(CHUNK_BYTES) {
            let between = self.new_node();
            key = key_for(self.edges.entry(key).or_insert(between).id, name);
            fill(name, offset, &mut key.chunk);
        }
        key
    }

    /// The verdict on connecting to a Unix socket, given as a path or as `@` and an abstract name.
    pub(super) fn socket_verdict(&self, name: &str) -> Verdict {
        let Some(name) = name.strip_prefix('@') else { return self.verdict(name.as_ref(), Access::Connect) };
        let found = Reader { path_trie: self, name: name.as_bytes() }.exact_child(Node::ABSTRACT_ROOT);
        let none = Node::plain(Node::FINAL);
        files::verdict(Access::Connect, &found.unwrap_or(none), &none, 0, false)
    }

    /// The verdict from the path alone. The path must be absolute, without symlinks or `..`.
    pub fn verdict(&self, path: &Path, access: Access) -> Verdict {
        self.verdict_on_mount(path, access, false)
    }

    /// As `verdict`, for a file in a container's layer that is writable.
    pub fn verdict_in_layer(&self, path: &Path, access: Access) -> Verdict {
        self.verdict_on_mount(path, access, true)
    }

    fn verdict_on_mount(&self, path: &Path, access: Access, in_layer: bool) -> Verdict {
        let mut components = self.readers(path);
        let flags = if self.floating_flags & Settings::FLOATING_GLOBS == 0 { 0 } else { Node::HAS_GLOBS };
        let mut floating = Node { flags, ..Node::plain(Node::FLOATING_ROOT) };
        for (below, component) in (0..).zip(components.iter_mut().rev()) {
            files::ascend(&mut floating, below, component);
        }
        let mut anchored = self.root;
        for component in &mut components {
            files::descend(&mut anchored, component);
        }
        files::verdict(access, &anchored, &floating, components.len() as u32, in_layer)
    }
}

fn key_for(parent: u32, name: &[u8]) -> PathKey {
    PathKey::new(NO_POLICY, parent, name.len() as u32)
}

fn key_for_globs(parent: u32, mask: u32) -> PathKey {
    PathKey::of_words(NO_POLICY, parent, 0, [mask.into(), 0, 0])
}

fn fill(name: &[u8], offset: usize, chunk: &mut [u8; CHUNK_BYTES]) {
    chunk.iter_mut().zip(&name[offset..]).for_each(|(slot, byte)| *slot = *byte);
}

struct Reader<'a> {
    path_trie: &'a PathTrie,
    name: &'a [u8],
}

impl Component for Reader<'_> {
    fn exact_child(&mut self, parent: u32) -> Option<Node> {
        let lookup = |key: &PathKey| self.path_trie.edges.get(key).copied();
        files::follow(&mut key_for(parent, self.name), |offset, chunk| fill(self.name, offset, chunk), lookup)
    }

    fn matching_globs(&mut self, state: u32) -> u32 {
        let globs = (0..).map_while(|index| {
            Some((index, self.path_trie.globs.get(&GlobKey { policy: NO_POLICY, state, index })?))
        });
        let copy = |offset: u32, count: u32, part: &mut _| {
            fill(&self.name[..(offset + count) as usize], offset as usize, part)
        };
        globs.fold(0, |mask, (index, glob)| {
            mask | u32::from(glob.matches(self.name.len() as u32, copy)) << index
        })
    }

    fn wildcard_child(&mut self, parent: u32, globs: u32) -> Option<Node> {
        self.path_trie.edges.get(&key_for_globs(parent, globs)).copied()
    }
}
