//! Where a credential's secret comes from. The secret itself is never part of a policy.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{PathPattern, SecretCommand};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum SecretSource {
    File(PathPattern),
    Command(SecretCommand),
    SecretKeyRef(SecretKeyRef),
}

/// One key of a Kubernetes Secret.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SecretKeyRef {
    /// `None` means Paddock's own namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub namespace: Option<String>,
    pub name: String,
    pub key: String,
}

impl SecretSource {
    /// The credential's name in events. A sandbox may see it too.
    pub fn name(&self) -> String {
        match self {
            Self::File(file) => file.components().last().cloned().unwrap_or_default(),
            Self::Command(command) => command.name().to_owned(),
            Self::SecretKeyRef(SecretKeyRef { name, key, .. }) => format!("{name}/{key}"),
        }
    }

    /// The file that no sandbox may read.
    pub fn private_file(&self) -> Option<&PathPattern> {
        match self {
            Self::File(file) => Some(file),
            Self::Command(command) => command.env_file.as_ref(),
            Self::SecretKeyRef(_) => None,
        }
    }

    /// Its keys, as they are written in a policy file. An unused one is null.
    pub(super) fn as_written(&self) -> Value {
        match self {
            Self::Command(SecretCommand { arguments, refresh, env_file, .. }) => json!({
                "command": arguments, "refresh": format!("{}s", refresh.as_secs_f64()), "commandEnvFile": env_file,
            }),
            Self::File(_) | Self::SecretKeyRef(_) => json!(self),
        }
    }
}

/// It leaves out a command's arguments, in case a token is among them.
impl fmt::Display for SecretSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::File(file) => file.fmt(f),
            Self::Command(command) => write!(f, "the command {}", command.program()),
            Self::SecretKeyRef(SecretKeyRef { namespace, name, key }) => {
                let namespace = namespace.as_ref().map(|it| format!("{it}/")).unwrap_or_default();
                write!(f, "the key {key} of the Secret {namespace}{name}")
            }
        }
    }
}
