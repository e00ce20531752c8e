//! Drafts a policy from recorded events, and replays recorded events against a policy.
//!
//! A `history` turns each event into an `attempt`, which an `evaluator` decides as `explain` does. For a `draft`,
//! `bounds` limits what an attempt may be granted, and a `replay` of the result finds everything that it leaves out.

mod areas;
mod attempt;
mod bounds;
mod draft;
mod evaluator;
mod exclusion;
mod grants;
mod groups;
mod history;
mod render;
mod replay;
#[cfg(test)]
mod tests;

pub(crate) use self::areas::may_reach_host_service;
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
    #[error(
        "the journal has no events for such a sandbox in that time range; `paddock events` shows what it has"
    )]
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
