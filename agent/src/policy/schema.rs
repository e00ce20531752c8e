//! A policy file as it is written. A section with nothing in it is the same as none.

use std::{collections::BTreeMap, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{self, IgnoredAny, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use super::{Lookups, Mount, NetworkDefault, Protocol, Ptrace, presets::Preset};
use crate::model::Mode;

pub type Text = Spanned<String>;
pub type List<T> = Option<Vec<T>>;
/// A list whose absence means "all".
pub type Narrowing = Option<Spanned<List<Text>>>;
/// A key of the format that this version cannot enforce, and so refuses.
pub type Unsupported = Option<Spanned<IgnoredAny>>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Document {
    pub version: Text,
    pub name: Text,
    pub priority: Option<i64>,
    pub mode: Option<Mode>,
    #[serde(rename = "match")]
    pub matches: List<Spanned<Match>>,
    pub files: Option<Files>,
    pub network: Option<Network>,
    pub credentials: List<Spanned<Credential>>,
    pub process: Option<Process>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Match {
    pub cgroup: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    pub container: Option<Spanned<Option<Container>>>,
    pub pod: Unsupported,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Container {
    #[serde(default, deserialize_with = "not_null")]
    pub name: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    pub image: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    pub labels: Option<Spanned<Option<BTreeMap<String, Text>>>>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Files {
    pub mode: Option<Mode>,
    #[serde(rename = "use")]
    pub presets: List<Preset>,
    pub write: List<Text>,
    pub read_only: List<Text>,
    pub secret: List<Text>,
    pub allow_read: List<Text>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub mode: Option<Mode>,
    pub default: Option<Spanned<NetworkDefault>>,
    pub allow: List<Spanned<Destination>>,
    pub deny: List<Spanned<Destination>>,
    pub resolvers: Option<Spanned<Resolvers>>,
    pub search: List<Text>,
    pub lookups: Option<Lookups>,
    pub unix_sockets: List<Text>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    pub cidr: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    pub ports: Narrowing,
    #[serde(default, deserialize_with = "not_null")]
    pub protocol: Option<Protocol>,
    pub host: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    pub within: Narrowing,
    #[serde(default, deserialize_with = "not_null")]
    pub proxy: Option<bool>,
    #[serde(default, deserialize_with = "not_null")]
    pub methods: Narrowing,
    #[serde(default, deserialize_with = "not_null")]
    pub paths: Narrowing,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    pub host: Text,
    #[serde(default, deserialize_with = "not_null")]
    pub ports: Narrowing,
    pub file: Text,
    pub header: Option<Text>,
    pub scheme: Option<Text>,
    pub username: Option<Text>,
    pub env: Option<Text>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Process {
    pub mode: Option<Mode>,
    pub ptrace: Option<Ptrace>,
    pub mount: Option<Mount>,
    pub max_processes: Option<Text>,
    pub forks_per_second: Option<Text>,
}

/// For a key whose absence means "all": one whose items were commented out must not pass for that.
fn not_null<'de, T: Deserialize<'de>, D: Deserializer<'de>>(deserializer: D) -> Result<Option<T>, D::Error> {
    T::deserialize(deserializer).map(Some)
}

pub enum Resolvers {
    Auto,
    Listed(Vec<Text>),
}

// An untagged enum would buffer the values, and lose their positions.
impl<'de> Deserialize<'de> for Resolvers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct AutoOrList;

        impl<'de> Visitor<'de> for AutoOrList {
            type Value = Resolvers;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("`auto` or a list of addresses")
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Resolvers, E> {
                if word == "auto" {
                    Ok(Resolvers::Auto)
                } else {
                    Err(E::invalid_value(de::Unexpected::Str(word), &self))
                }
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Resolvers, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Resolvers::Listed)
            }
        }

        deserializer.deserialize_any(AutoOrList)
    }
}
