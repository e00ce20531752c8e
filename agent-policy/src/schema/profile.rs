//! The syntax of a profile file. Its rules are written as in a policy.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_saphyr::Spanned;

use super::{Credential, Destination, List, QuietDestination, Text};
use crate::{Mount, Preset, Ptrace};

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Document {
    pub version: Text,
    pub description: String,
    pub tested: Option<String>,
    pub gives_away: String,
    pub state: List<Text>,
    pub files: Option<Files>,
    pub env: Option<BTreeMap<String, Text>>,
    pub network: Option<Network>,
    pub credentials: List<Spanned<Credential>>,
    pub login: Option<Login>,
    pub registry: Option<Registry>,
    pub process: Option<Process>,
    pub install: Option<BTreeMap<String, Text>>,
    /// It is parsed only to be refused clearly.
    pub profiles: List<Text>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Files {
    #[serde(rename = "use")]
    pub presets: List<Preset>,
    pub read: List<Text>,
    pub write: List<Text>,
    pub read_only: List<Text>,
    pub secret: List<Text>,
    pub allow_read: List<Text>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub allow: List<Spanned<Destination>>,
    pub quiet: List<Spanned<QuietDestination>>,
    pub unix_sockets: List<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Login {
    pub notice: String,
    pub allow: List<Spanned<Destination>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Registry {
    pub variables: List<Text>,
    pub settings: List<Setting>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Setting {
    pub file: Text,
    pub key: String,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Process {
    pub ptrace: Option<Ptrace>,
    pub mount: Option<Mount>,
}
