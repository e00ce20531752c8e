//! What `inspect` found about how a sandbox was built.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::SandboxRef;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Gravity {
    Note,
    Warning,
    Critical,
}

impl FromStr for Gravity {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL
            .into_iter()
            .find(|gravity| gravity.name() == text)
            .ok_or("expected note, warning or critical")
    }
}

impl Gravity {
    pub const ALL: [Self; 3] = [Self::Note, Self::Warning, Self::Critical];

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
