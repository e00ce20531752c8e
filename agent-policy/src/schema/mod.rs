//! A policy file as it is written. A section with nothing in it is the same as none.

pub mod forensics;
pub mod pods;
pub mod structural;

use std::{borrow::Cow, collections::BTreeMap, fmt};

use agent_api::Mode;
use schemars::{
    JsonSchema, Schema, SchemaGenerator, json_schema,
    transform::{RecursiveTransform, Transform},
};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use super::{Lookups, NetworkDefault, Protocol, ReadDefault, presets::Preset, process};

pub type Text = Spanned<String>;
pub type List<T> = Option<Vec<T>>;
/// A list whose absence means "all".
pub type Narrowing = Option<Spanned<List<Text>>>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Paddock policy")]
pub struct Document {
    /// Where an editor finds this schema.
    #[serde(rename = "$schema")]
    pub _schema: Option<String>,
    /// The version of this format.
    #[schemars(schema_with = "version")]
    pub version: Text,
    /// 1 to 63 letters, digits, `-`, `_` or `.`.
    #[schemars(with = "Scalar")]
    pub name: Text,
    /// Among the policies that match one cgroup, the highest wins.
    #[schemars(with = "Option<Number>")]
    pub priority: Option<Spanned<Number>>,
    /// `audit` reports what `enforce` would stop.
    pub mode: Option<Mode>,
    /// What it confines: any of these.
    #[serde(rename = "match")]
    #[schemars(with = "List<Match>")]
    pub matches: List<Spanned<Match>>,
    /// The policies that a change of its labels may move a pod to.
    #[serde(rename = "handOverTo")]
    #[schemars(with = "List<Scalar>")]
    pub hand_over_to: List<Text>,
    pub files: Option<Files>,
    pub network: Option<Network>,
    /// Secrets that the proxy adds to requests.
    #[schemars(with = "List<Credential>")]
    pub credentials: List<Spanned<Credential>>,
    pub process: Option<process::Section>,
    /// Which allowed activity the journal keeps. Violations are always recorded.
    pub record: Option<forensics::Record>,
    /// What to do to a sandbox that makes violations.
    #[schemars(with = "List<forensics::Response>")]
    pub respond: List<Spanned<forensics::Response>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Match {
    /// A path below the cgroup v2 root. A final `*` makes each child a sandbox.
    #[schemars(with = "Option<String>")]
    pub cgroup: Option<Text>,
    /// Containers of Docker or Podman for which all the given parts hold.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Container")]
    pub container: Option<Spanned<Option<Container>>>,
    /// Pods of Kubernetes for which all the given parts hold.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "pods::Pod")]
    pub pod: Option<Spanned<Option<pods::Pod>>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Container {
    /// `*` stands for any text, and `?` for one character.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Scalar")]
    pub name: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Scalar")]
    pub image: Option<Text>,
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "BTreeMap<String, Scalar>")]
    pub labels: Option<Spanned<Option<BTreeMap<String, Text>>>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Files {
    pub mode: Option<Mode>,
    /// Ready-made lists.
    #[serde(rename = "use")]
    pub presets: List<Preset>,
    /// What may be read, although it is in a home directory or `readDefault` is `deny`.
    #[schemars(with = "Option<Vec<String>>")]
    pub read: List<Text>,
    /// `deny` closes everything but `read`, `write` and the system's directories.
    pub read_default: Option<ReadDefault>,
    /// What may be read and changed. A component may have one `*`.
    #[schemars(with = "Option<Vec<String>>")]
    pub write: List<Text>,
    /// Exceptions inside those. A leading `**/` matches at any depth.
    #[schemars(with = "Option<Vec<String>>")]
    pub read_only: List<Text>,
    /// Neither readable nor writable.
    #[schemars(with = "Option<Vec<String>>")]
    pub secret: List<Text>,
    /// Makes a default secret readable.
    #[schemars(with = "Option<Vec<String>>")]
    pub allow_read: List<Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub mode: Option<Mode>,
    /// `deny` allows only the list, and `public` also every public address.
    #[schemars(with = "Option<NetworkDefault>")]
    pub default: Option<Spanned<NetworkDefault>>,
    #[schemars(with = "List<Destination>")]
    pub allow: List<Spanned<Destination>>,
    #[schemars(with = "List<Destination>")]
    pub deny: List<Spanned<Destination>>,
    /// The name servers whose answers count.
    #[schemars(default, schema_with = "resolvers")]
    pub resolvers: Option<Spanned<Resolvers>>,
    /// Search suffixes that a listed name may be tried with.
    #[schemars(with = "Option<Vec<String>>")]
    pub search: List<Text>,
    /// Which queries may leave.
    pub lookups: Option<Lookups>,
    /// Listeners outside the sandbox that it may reach, by path or `@name`.
    #[schemars(with = "Option<Vec<String>>")]
    pub unix_sockets: List<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    /// A prefix, or one address.
    #[schemars(with = "Option<String>")]
    pub cidr: Option<Text>,
    /// Numbers, or ranges such as 8000-8100. Left out, all.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<Scalar>", length(min = 1))]
    pub ports: Narrowing,
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Protocol")]
    pub protocol: Option<Protocol>,
    /// A name, or with `*.` before it every name below it.
    #[schemars(with = "Option<String>")]
    pub host: Option<Text>,
    /// The prefixes that the name may lead to. Left out, only public addresses.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub within: Narrowing,
    /// Only through the proxy, which checks the name.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "bool")]
    pub proxy: Option<bool>,
    /// Left out, all.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub methods: Narrowing,
    /// Each covers all below it. Left out, all.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub paths: Narrowing,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Credential {
    /// The one host that gets the secret.
    #[schemars(with = "String")]
    pub host: Text,
    /// Left out, 443.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<Scalar>", length(min = 1))]
    pub ports: Narrowing,
    /// Holds the secret, for root alone.
    #[schemars(with = "String")]
    pub file: Text,
    /// Left out, `Authorization`.
    #[schemars(with = "Option<String>")]
    pub header: Option<Text>,
    /// A word before the secret, such as `Bearer`.
    #[schemars(with = "Option<String>")]
    pub scheme: Option<Text>,
    /// Makes the secret the password of basic authentication.
    #[schemars(with = "Option<Scalar>")]
    pub username: Option<Text>,
    /// A variable to hold the placeholder.
    #[schemars(with = "Option<String>")]
    pub env: Option<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a whole number")]
#[schemars(inline)]
pub enum Number {
    Plain(i64),
    Quoted(String),
}

/// Text, which YAML lets stand without quotes if it looks like a number or a truth value.
pub struct Scalar;

impl JsonSchema for Scalar {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        "Scalar".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": ["string", "number", "boolean"] })
    }
}

fn version(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "enum": [1, "1"] })
}

fn resolvers(_: &mut SchemaGenerator) -> Schema {
    json_schema!({ "anyOf": [{ "enum": ["auto", null] }, { "type": "array", "items": { "type": "string" } }] })
}

/// It knows keys and types. Only `check` knows what can be enforced.
pub fn json_schema() -> String {
    let mut schema = schemars::schema_for!(Document);
    // An editor would fill these in, and a key that narrows a rule must be left out instead.
    RecursiveTransform(|part: &mut Schema| drop(part.remove("default"))).transform(&mut schema);
    format!("{:#}\n", schema.as_value())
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
