//! What `inspect` found about how a sandbox was built.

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
