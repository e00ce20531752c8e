//! Drafts a policy from recorded events, and tries a policy on them.
//!
//! A `history` turns events into each `act`, and a `judge` decides on those as `explain` does. For a `draft`,
//! the `bounds` say what an act may be granted, and a `replay` of the result finds all that it leaves out.

mod act;
mod bounds;
mod draft;
mod grants;
mod groups;
mod history;
mod judge;
mod objection;
mod places;
mod render;
mod replay;
#[cfg(test)]
mod tests;

pub use self::{
    draft::draft,
    groups::Group,
    history::{EventSource, History, SourceError},
    replay::{Outcome, Replay, replay},
};
use agent_api::Printable;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Source(#[from] SourceError),
    #[error("the journal holds nothing of such a sandbox in that time; `paddock events` shows what it has")]
    Empty,
    #[error("these sandboxes ran under several policies; choose one with --policy-name: {}", Printable(.0))]
    SeveralPolicies(String),
    #[error("cannot use the policy that was in force: {0}")]
    InForce(crate::Error),
    #[error("cannot draft a valid policy: {0}")]
    Draft(crate::Error),
    #[error("cannot draft a valid policy: with the rules that it must keep, it would be over 1 MiB")]
    TooLong,
}
