//! Compiles path patterns into the two automata of `agent_common::files`, and runs them on a path.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    path::{self, Path},
};

use agent_common::{
    files::{self, Access, CHUNK_BYTES, Component, NameKey, Node},
    limits,
    rule::{NO_RULE, RuleId, Verdict},
    sandbox::{NO_POLICY, Settings},
};

use super::{
    Error, Policy,
    compiled::Rules,
    entries::{self, Effect, Entry},
    pattern::WILDCARD,
};

/// The keys carry no policy yet: its key is a hash of them.
#[derive(Debug)]
pub struct Names {
    pub root: Node,
    pub edges: BTreeMap<NameKey, Node>,
    /// Flags of `Settings`.
    pub floating_lengths: u64,
    last_id: u32,
}

/// What a folder hands down to all that lies below it.
#[derive(Clone, Copy, Default)]
struct Inherited {
    writable_by: RuleId,
    read_only_by: RuleId,
    secret_by: Option<RuleId>,
    default_secret_by: Option<RuleId>,
    socket_by: RuleId,
    is_lifted: bool,
}

impl Inherited {
    fn apply(&mut self, entry: &Entry) {
        match entry.effect {
            Effect::WriteIfOwn if self.writable_by != NO_RULE => {}
            Effect::WriteIfOwn | Effect::Write => {
                (self.writable_by, self.read_only_by) = (entry.rule, NO_RULE)
            }
            // Lifting a default secret lets it be read, not written.
            Effect::DefaultSecret => {
                (self.default_secret_by, self.read_only_by) = (Some(entry.rule), entry.rule)
            }
            Effect::ReadOnly => self.read_only_by = entry.rule,
            Effect::Secret => self.secret_by = Some(entry.rule),
            Effect::Socket => self.socket_by = entry.rule,
            Effect::LeadToCache => {}
            Effect::AllowRead => self.is_lifted = true,
        }
    }
}

struct TooLarge;

impl Names {
    pub(super) fn compile(policy: &Policy, rules: &mut Rules) -> Result<Self, Error> {
        let mut entries = entries::gather(policy, rules)?;
        entries.sort_by_key(|entry| entry.effect);
        let (floating, anchored): (Vec<_>, Vec<_>) =
            entries.iter().partition(|entry| entry.pattern.is_floating());

        let root = Node::plain(Node::ANCHORED_ROOT);
        let mut names =
            Self { root, edges: BTreeMap::new(), floating_lengths: 0, last_id: Node::ABSTRACT_ROOT };
        let too_large =
            |TooLarge| policy.error(None, "the paths overlap in too many ways; use fewer patterns with `*`");
        names.root = names.add_anchored(root, &anchored, Inherited::default()).map_err(too_large)?;
        names.add_floating(&floating).map_err(too_large)?;
        for name in &policy.abstract_names {
            let socket_by = rules.add(Some("network.unixSockets"), format_args!("@{name}"));
            let node = Node { socket_by, ..names.new_node() };
            names.add_edge(Node::ABSTRACT_ROOT, name, node).map_err(too_large)?;
        }
        Ok(names)
    }

    /// Completes `node`, which the paths of all `entries` pass through, and adds all below it.
    fn add_anchored(
        &mut self,
        mut node: Node,
        entries: &[&Entry],
        mut inherited: Inherited,
    ) -> Result<Node, TooLarge> {
        let depth = usize::from(node.depth);
        let (ending, longer): (Vec<&Entry>, Vec<&Entry>) =
            entries.iter().partition(|entry| entry.pattern.components().len() == depth);
        if ending.iter().any(|entry| entry.effect == Effect::LeadToCache) {
            node.flags |= Node::LEADS_TO_CACHE;
        }
        ending.into_iter().for_each(|entry| inherited.apply(entry));
        let default_secret_by = inherited.default_secret_by.filter(|_| !inherited.is_lifted);
        let protects = |entry: &&&Entry| {
            matches!(entry.effect, Effect::DefaultSecret | Effect::ReadOnly | Effect::Secret)
        };
        node.writable_by = inherited.writable_by;
        node.read_only_by = inherited.read_only_by;
        node.socket_by = inherited.socket_by;
        node.secret_by = inherited.secret_by.or(default_secret_by).unwrap_or(NO_RULE);
        node.pinned_by = longer.iter().find(protects).map_or(NO_RULE, |entry| entry.rule);

        let names: BTreeSet<&str> =
            longer.iter().map(|entry| entry.pattern.components()[depth].as_str()).collect();
        if names.contains(WILDCARD) {
            node.flags |= Node::HAS_WILDCARD;
        }
        for name in names {
            // An exact edge carries the wildcard's patterns too, so a path never needs both.
            let continues =
                |entry: &&Entry| [name, WILDCARD].contains(&entry.pattern.components()[depth].as_str());
            let below: Vec<_> = longer.iter().copied().filter(continues).collect();
            let child = Node { depth: node.depth + 1, ..self.new_node() };
            let child = self.add_anchored(child, &below, inherited)?;
            self.add_edge(node.id, name, child)?;
        }
        Ok(node)
    }

    /// Aho and Corasick's construction, over the patterns' components from last to first.
    fn add_floating(&mut self, entries: &[&Entry]) -> Result<(), TooLarge> {
        let mut nodes = vec![Node::plain(Node::FLOATING_ROOT)];
        let mut children = vec![BTreeMap::<&str, usize>::new()];
        for entry in entries {
            let components = entry.pattern.components();
            for length in 1..=components.len() {
                let mut at = 0;
                for name in components[..length].iter().rev() {
                    let depth = nodes[at].depth + 1;
                    at = *children[at].entry(name).or_insert(nodes.len());
                    if at == nodes.len() {
                        nodes.push(Node { depth, ..self.new_node() });
                        children.push(BTreeMap::new());
                    }
                }
                match entry.effect {
                    _ if length < components.len() => nodes[at].pinned_by = entry.rule,
                    Effect::Secret => nodes[at].secret_by = entry.rule,
                    _ => nodes[at].read_only_by = entry.rule,
                }
            }
        }

        self.floating_lengths =
            children[0].keys().fold(0, |all, name| all | Settings::floating_length(name.len() as u32));

        // Each state takes on the matches and edges of the longest state that its names end with.
        let mut queue: VecDeque<(usize, usize)> = children[0].values().map(|&child| (child, 0)).collect();
        while let Some((at, fallback)) = queue.pop_front() {
            nodes[at].secret_by = nodes[at].secret_by.max(nodes[fallback].secret_by);
            nodes[at].read_only_by = nodes[at].read_only_by.max(nodes[fallback].read_only_by);
            for (name, &child) in &children[at] {
                queue.push_back((
                    child,
                    children[fallback].get(name).or(children[0].get(name)).copied().unwrap_or(0),
                ));
            }
            if fallback != 0 {
                for (name, target) in children[fallback].clone() {
                    children[at].entry(name).or_insert(target);
                }
            }
        }
        for (node, edges) in nodes.iter().zip(&children) {
            edges.iter().try_for_each(|(name, &target)| self.add_edge(node.id, name, nodes[target]))?;
        }
        Ok(())
    }

    fn new_node(&mut self) -> Node {
        self.last_id += 1;
        Node::plain(self.last_id)
    }

    fn add_edge(&mut self, parent: u32, name: &str, target: Node) -> Result<(), TooLarge> {
        let name = if name == WILDCARD { b"" } else { name.as_bytes() };
        let mut key = key_for(parent, name);
        fill(name, 0, &mut key.chunk);
        for offset in (CHUNK_BYTES..name.len()).step_by(CHUNK_BYTES) {
            let between = self.new_node();
            key = key_for(self.edges.entry(key).or_insert(between).id, name);
            fill(name, offset, &mut key.chunk);
        }
        self.edges.insert(key, target);
        if self.edges.len() > limits::NAME_ENTRIES_PER_POLICY { Err(TooLarge) } else { Ok(()) }
    }

    /// On a Unix listener's path, or `@` and its abstract name.
    pub(super) fn socket_verdict(&self, name: &str) -> Verdict {
        let Some(name) = name.strip_prefix('@') else { return self.verdict(name.as_ref(), Access::Connect) };
        let found = Reader { names: self, name: name.as_bytes() }.exact_child(Node::ABSTRACT_ROOT);
        let none = Node::plain(Node::SETTLED);
        files::verdict(Access::Connect, &found.unwrap_or(none), &none, 0)
    }

    /// The verdict by name alone, on an absolute path without symlinks or `..`.
    pub fn verdict(&self, path: &Path, access: Access) -> Verdict {
        let normal = path.components().filter(|component| matches!(component, path::Component::Normal(_)));
        let mut components: Vec<_> =
            normal.map(|name| Reader { names: self, name: name.as_os_str().as_encoded_bytes() }).collect();
        let mut floating = Node::plain(Node::FLOATING_ROOT);
        for (below, component) in (0..).zip(components.iter_mut().rev()) {
            files::ascend(&mut floating, below, component);
        }
        let mut anchored = self.root;
        for component in &mut components {
            files::descend(&mut anchored, component);
        }
        files::verdict(access, &anchored, &floating, components.len() as u32)
    }
}

fn key_for(parent: u32, name: &[u8]) -> NameKey {
    NameKey::new(NO_POLICY, parent, name.len() as u32)
}

fn fill(name: &[u8], offset: usize, chunk: &mut [u8; CHUNK_BYTES]) {
    chunk.iter_mut().zip(&name[offset..]).for_each(|(slot, byte)| *slot = *byte);
}

struct Reader<'a> {
    names: &'a Names,
    name: &'a [u8],
}

impl Component for Reader<'_> {
    fn exact_child(&mut self, parent: u32) -> Option<Node> {
        let lookup = |key: &NameKey| self.names.edges.get(key).copied();
        files::follow(&mut key_for(parent, self.name), |offset, chunk| fill(self.name, offset, chunk), lookup)
    }

    fn wildcard_child(&mut self, parent: u32) -> Option<Node> {
        self.names.edges.get(&key_for(parent, b"")).copied()
    }
}
