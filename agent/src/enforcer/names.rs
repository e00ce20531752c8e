//! Keeps `NAMES` and its shortcuts in step. An edge's bit comes before it, and its copy after it and goes before it.

use std::collections::BTreeMap;

use agent_common::{
    files::NameKey,
    limits,
    sandbox::{NO_POLICY, PolicyKey},
    shortcuts::{Place, ShortEdge},
};
use agent_policy::Compiled;

use crate::kernel::{Error, Maps};

pub fn add(maps: &mut Maps, policy: &Compiled) -> Result<(), Error> {
    let mut edges =
        Vec::from_iter(policy.names.edges.iter().map(|(edge, &node)| (edge.under(policy.key()), node)));
    let mut children = BTreeMap::<_, usize>::new();
    edges.iter().for_each(|(edge, _)| *children.entry(edge.parent()).or_default() += 1);
    // Those near the top and with few siblings are followed most, and a large policy must leave places for others.
    edges.sort_by_key(|(edge, node)| (node.depth, children[&edge.parent()]));
    for (index, (edge, node)) in edges.into_iter().enumerate() {
        let place = Place::of(&edge);
        maps.name_bits.set(place.word(), maps.name_bits.get(place.word())? | place.mask())?;
        maps.names.insert(edge, node)?;
        if let Some(copy) = ShortEdge::of(&edge, node).filter(|_| index < limits::SHORT_EDGES / 2)
            && maps.short_edges.get(place.copy())?.policy == NO_POLICY
        {
            maps.short_edges.set(place.copy(), copy)?;
        }
    }
    Ok(())
}

/// Its bit may be another's too, so it stays. That only costs a search.
pub fn remove(maps: &mut Maps, edge: NameKey) -> Result<(), Error> {
    let place = Place::of(&edge).copy();
    if maps.short_edges.get(place)?.policy == edge.policy {
        maps.short_edges.set(place, ShortEdge::NONE)?;
    }
    maps.names.remove(edge)
}

/// Also clears the bits that only the others had.
pub fn retain(maps: &mut Maps, is_kept: impl Fn(PolicyKey) -> bool) -> Result<(), Error> {
    let (kept, stale): (Vec<_>, Vec<_>) =
        maps.names.keys()?.into_iter().partition(|edge| is_kept(edge.policy));
    stale.iter().try_for_each(|&edge| remove(maps, edge))?;
    let mut words = BTreeMap::from_iter(stale.iter().map(|edge| (Place::of(edge).word(), 0)));
    for place in kept.iter().map(Place::of) {
        words.entry(place.word()).and_modify(|bits| *bits |= place.mask());
    }
    words.into_iter().try_for_each(|(word, bits)| maps.name_bits.set(word, bits))
}
