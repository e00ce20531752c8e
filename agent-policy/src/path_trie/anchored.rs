//! Builds the automaton of the patterns that start at `/`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use agent_common::{
    files::Node,
    rule::{Fixed, NO_RULE, RuleId},
};

use super::{Label, PathTrie, TooLarge, globs::Globs};
use crate::{
    entries::{Effect, Entry},
    pattern::{WILDCARD, component_matches},
};

/// The rules that a directory passes on to everything below it.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Inherited {
    writable_by: RuleId,
    read_only_by: RuleId,
    secret_by: Option<RuleId>,
    default_secret_by: Option<RuleId>,
    socket_by: RuleId,
    is_read_allowed: bool,
    /// The `Node` flags that control reading, and `UNPROTECTED`.
    flags: u8,
}

impl Inherited {
    fn apply(&mut self, entry: &Entry) {
        match entry.effect {
            Effect::DefaultDeny => self.flags |= Node::READ_DENIED,
            // A writable file can be renamed or linked to a readable path anyway.
            Effect::Home if self.writable_by != NO_RULE => {}
            Effect::Home => self.flags = self.flags & !Node::READ_ALLOWED | Node::IN_HOME,
            Effect::WriteIfOwn if self.writable_by != NO_RULE => {}
            Effect::WriteIfOwn | Effect::Write => {
                (self.writable_by, self.read_only_by) = (entry.rule, NO_RULE)
            }
            // The layer lifts this rule, which must not lift a `readOnly` entry above it too.
            Effect::DefaultSecret
                if entry.rule == Fixed::PasswordFile.id() && self.read_only_by != NO_RULE =>
            {
                self.default_secret_by = Some(entry.rule)
            }
            // `allowRead` makes a default secret readable, but not writable.
            Effect::DefaultSecret => {
                (self.default_secret_by, self.read_only_by) = (Some(entry.rule), entry.rule)
            }
            Effect::Protect if self.read_only_by != NO_RULE => {}
            Effect::Protect | Effect::ReadOnly => self.read_only_by = entry.rule,
            Effect::Unprotect => self.flags |= Node::UNPROTECTED,
            Effect::Public => self.flags |= Node::PUBLIC,
            Effect::Secret => self.secret_by = Some(entry.rule),
            Effect::NameService if self.socket_by != NO_RULE => {}
            Effect::NameService | Effect::Socket => self.socket_by = entry.rule,
            Effect::ExecAllow => self.writable_by = entry.rule,
            Effect::Flag(flag) => self.flags |= flag,
            Effect::AllowRead => self.is_read_allowed = true,
            Effect::CacheAncestor | Effect::PackageDirectory | Effect::Probed | Effect::Read => {}
        }
        if matches!(entry.effect, Effect::Read | Effect::AllowRead | Effect::Write | Effect::WriteIfOwn) {
            self.flags = self.flags & !(Node::READ_DENIED | Node::IN_HOME) | Node::READ_ALLOWED;
        }
    }
}

struct Builder<'a> {
    trie: &'a mut PathTrie,
    entries: &'a [Entry],
    /// A cache of built states. An exact edge repeats the patterns of its sibling wildcard, and most of those lead to
    /// the same states.
    built: HashMap<(u8, Vec<usize>, Inherited), Node>,
}

/// Builds the automaton from `root`, and returns that state for `/`. `entries` must be sorted by effect.
pub fn add(trie: &mut PathTrie, root: Node, entries: &[Entry]) -> Result<Node, TooLarge> {
    let all = Vec::from_iter(0..entries.len());
    Builder { trie, entries, built: HashMap::new() }.complete(root, &all, Inherited::default())
}

impl Builder<'_> {
    /// Fills in `node` and builds the states below it. `passing` has the indices of the entries whose paths pass through it.
    fn complete(
        &mut self,
        mut node: Node,
        passing: &[usize],
        mut inherited: Inherited,
    ) -> Result<Node, TooLarge> {
        let (depth, entries) = (usize::from(node.depth), self.entries);
        let (ending, longer): (Vec<usize>, Vec<usize>) =
            passing.iter().partition(|&&index| entries[index].pattern.components().len() == depth);
        for entry in ending.iter().map(|&index| &entries[index]) {
            inherited.apply(entry);
            if entry.effect == Effect::CacheAncestor {
                node.flags |= Node::LEADS_TO_CACHE;
            }
        }
        let default_secret_by = inherited.default_secret_by.filter(|_| !inherited.is_read_allowed);
        let mut protections =
            longer.iter().map(|&index| &entries[index]).filter(|entry| entry.effect.protects());
        let protection = (ending.iter().map(|&index| &entries[index]))
            .find(|entry| entry.effect == Effect::PackageDirectory)
            .filter(|_| protections.clone().all(|entry| entry.effect == Effect::DefaultSecret))
            .or_else(|| protections.next());
        // A writable directory is never `PUBLIC`, or a directory that holds a secret could be moved into it.
        node.flags |= inherited.flags & !if inherited.writable_by == NO_RULE { 0 } else { Node::PUBLIC };
        node.writable_by = inherited.writable_by;
        node.read_only_by = inherited.read_only_by;
        node.socket_by = inherited.socket_by;
        node.secret_by = inherited.secret_by.or(default_secret_by).unwrap_or(NO_RULE);
        node.pinned_by = protection.map_or(NO_RULE, |entry| entry.rule);

        let next = |index: usize| entries[index].pattern.components()[depth].as_str();
        let (patterned, named): (Vec<usize>, Vec<usize>) =
            longer.iter().partition(|&&index| next(index).contains('*'));
        let mut by_name = BTreeMap::<_, Vec<_>>::new();
        named.into_iter().for_each(|index| by_name.entry(next(index)).or_default().push(index));
        let components = BTreeSet::from_iter(patterned.iter().map(|&index| next(index)));
        let globs = Globs::among(components.iter().copied().filter(|&name| name != WILDCARD));
        if self.trie.add_globs(node.id, &globs)? {
            node.flags |= Node::HAS_GLOBS;
        }
        let mut masks = globs.possible_masks();
        if components.contains(WILDCARD) {
            node.flags |= Node::HAS_WILDCARD;
            masks.insert(0);
        }
        // Each edge carries every pattern that its names match, so a path never needs two.
        let exact = by_name.into_iter().map(|(name, passing)| (Label::Name(name), passing));
        for (label, mut passing) in
            exact.chain(masks.into_iter().map(|mask| (Label::Globs(mask), Vec::new())))
        {
            let continues = |&index: &usize| match label {
                Label::Name(name) => component_matches(next(index), name),
                Label::Globs(mask) => next(index) == WILDCARD || globs.mask_has(mask, next(index)),
            };
            passing.extend(patterned.iter().copied().filter(continues));
            passing.sort_unstable();
            let key = (node.depth + 1, passing, inherited);
            let child = match self.built.get(&key) {
                Some(&child) => child,
                None => {
                    let child = Node { depth: key.0, ..self.trie.new_node() };
                    let child = self.complete(child, &key.1, inherited)?;
                    *self.built.entry(key).or_insert(child)
                }
            };
            self.trie.add_edge(node.id, label, child)?;
        }
        Ok(node)
    }
}
