//! What `inspect` found about how a sandbox was built.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::SandboxRef;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Gravity {
    Note,
    Warning,
    Critical,
}

impl Gravity {
    pub fn name(self) -> &'static str {
        match self {
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finding {
    /// One of a fixed few, and so fit for a label.
    pub check: String,
    pub severity: Gravity,
    pub detail: String,
    pub remedy: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inspection {
    pub sandbox: SandboxRef,
    /// The gravest come first.
    pub findings: Vec<Finding>,
    /// What could not be looked at, and why. With any of these, no findings does not mean sound.
    pub unchecked: Vec<String>,
}

pub fn parse_age(text: &str) -> Result<Duration, &'static str> {
    let age = text.parse::<jiff::SignedDuration>().ok().and_then(|age| age.try_into().ok());
    age.ok_or("expected an age in s, m or h, such as 36h")
}
