//! The limits on all of a node's policies together.

use std::sync::Arc;

use agent_common::limits;

use super::{Compiled, Error, Policy, Position};

/// A BPF map: what it holds, its capacity, and how many entries a policy adds to it.
type Map = (&'static str, usize, fn(&Compiled) -> usize);

const MAPS: [Map; 6] = [
    ("paths", limits::PATH_TRIE_ENTRIES, |it| it.path_trie.edges.len()),
    ("path components with a `*`", limits::GLOB_ENTRIES, |it| it.path_trie.globs.len()),
    ("prefixes", limits::PREFIX_ENTRIES, |it| with_programs(it, |it| it.routes.prefixes.len())),
    ("ports", limits::PORT_ENTRIES, |it| with_programs(it, |it| it.routes.ports.len())),
    ("host rules", limits::HOST_ENTRIES, |it| with_programs(it, |it| it.hosts.routes.len())),
    ("entries of `programs`", limits::SETTINGS_ENTRIES - limits::POLICY_ENTRIES, |it| it.for_programs.len()),
];

/// Each entry of `programs` has network tables of its own.
fn with_programs(policy: &Compiled, entries: fn(&Compiled) -> usize) -> usize {
    entries(policy) + policy.for_programs.iter().map(|it| entries(it)).sum::<usize>()
}

pub fn check(policies: &[Arc<Compiled>]) -> Result<(), Error> {
    let mut matches = policies.iter().flat_map(|owner| matches_of(&owner.policy).map(move |at| (owner, at)));
    if let Some((owner, position)) = matches.nth(limits::SELECTORS) {
        return Err(owner
            .policy
            .error(position, format_args!("a node takes at most {} matches", limits::SELECTORS)));
    }
    for (what, size, entries) in MAPS {
        // The other half is for the policies that replace these, and for those of `run`.
        let (most, mut total) = (size / 2, 0);
        for owner in policies {
            total += entries(owner);
            if total > most {
                let cause = format!("the policies' {what} together compile to over {most} entries");
                return Err(owner.policy.error(owner.policy.position, cause));
            }
        }
    }
    Ok(())
}

/// The positions of a policy's matches, in file order.
fn matches_of(policy: &Policy) -> impl Iterator<Item = Option<Position>> {
    let mut positions = Vec::from_iter(policy.selectors.iter().map(|it| it.position));
    positions.extend(policy.containers.iter().map(|it| it.position));
    positions.extend(policy.pods.iter().map(|it| it.position));
    positions.sort_by_key(|at| at.map(|at| (at.line, at.column)));
    positions.into_iter()
}
