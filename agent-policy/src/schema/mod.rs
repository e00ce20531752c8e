//! The syntax of a policy file. An empty section is the same as an omitted one.
//!
//! The doc comments on fields become the descriptions in the JSON Schema and in the CRD.

pub mod forensics;
pub mod pods;
pub mod profile;
pub mod structural;

use std::{borrow::Cow, collections::BTreeMap, fmt};

use agent_api::{Mode, ScopeKind};
use schemars::{
    JsonSchema, Schema, SchemaGenerator, json_schema,
    transform::{RecursiveTransform, Transform},
};
use serde::{
    Deserialize, Deserializer,
    de::{self, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use super::{ContainerLayer, Lookups, NetworkDefault, Protocol, ReadDefault, presets::Preset, process};

pub type Text = Spanned<String>;
pub type List<T> = Option<Vec<T>>;
/// A list that restricts a rule. Omitting it means "all".
pub type Restriction = Option<Spanned<List<Text>>>;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(title = "Paddock policy")]
pub struct Document {
    /// The location of this schema, for editors.
    #[serde(rename = "$schema")]
    pub _schema: Option<String>,
    /// The version of the policy format. Must be 1.
    #[schemars(schema_with = "version")]
    pub version: Text,
    /// The policy's name: 1 to 63 letters, digits, `-`, `_` or `.`.
    #[schemars(with = "Scalar")]
    pub name: Text,
    /// When several policies match the same cgroup, the one with the highest priority applies. Defaults to 0.
    #[schemars(with = "Option<Number>")]
    pub priority: Option<Spanned<Number>>,
    /// `enforce`, the default, stops violations. `audit` only reports them.
    pub mode: Option<Mode>,
    /// The workloads that this policy confines. A workload must match at least one entry.
    #[serde(rename = "match")]
    #[schemars(with = "List<Match>")]
    pub matches: List<Spanned<Match>>,
    /// The names of the policies that a pod may move to when its labels change.
    #[serde(rename = "handOverTo")]
    #[schemars(with = "List<Scalar>")]
    pub hand_over_to: List<Text>,
    /// Profiles, which are named sets of rules for an agent or a tool. `paddock profiles` lists them.
    #[schemars(with = "Option<Vec<String>>")]
    pub profiles: List<Text>,
    /// Which files the sandbox may read and write.
    pub files: Option<Files>,
    /// Which destinations the sandbox may connect to.
    pub network: Option<Network>,
    /// Secrets that the proxy adds to the sandbox's requests, so that the sandbox never sees them.
    #[schemars(with = "List<Credential>")]
    pub credentials: List<Spanned<Credential>>,
    /// Which programs may run, limits on processes, and permission to use ptrace and to mount.
    pub process: Option<process::Section>,
    /// What a sandbox may request from an operator with `paddock ask`. Defaults to nothing.
    pub ask: List<ScopeKind>,
    /// Which allowed activity the journal records: `all` (the default), `none`, or a map. Violations are always recorded.
    pub record: Option<forensics::Record>,
    /// Rules that freeze, isolate or kill a sandbox in response to violations.
    #[schemars(with = "List<forensics::Response>")]
    pub respond: List<Spanned<forensics::Response>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Match {
    /// A cgroup path, relative to the cgroup v2 root. With a final `*`, each child cgroup is a separate sandbox.
    #[schemars(with = "Option<String>")]
    pub cgroup: Option<Text>,
    /// Matches Docker or Podman containers. Every field that is set must match.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Container")]
    pub container: Option<Spanned<Option<Container>>>,
    /// Matches Kubernetes pods. Every field that is set must match.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "pods::Pod")]
    pub pod: Option<Spanned<Option<pods::Pod>>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Container {
    /// The container's name. `*` matches any text, and `?` matches one character.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Scalar")]
    pub name: Option<Text>,
    /// The container's image reference. A registry or a tag that is omitted matches any.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Scalar")]
    pub image: Option<Text>,
    /// Labels that the container must have. Values may contain `*` and `?`.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "BTreeMap<String, Scalar>")]
    pub labels: Option<Spanned<Option<BTreeMap<String, Text>>>>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Files {
    pub mode: Option<Mode>,
    /// Presets, which are built-in lists of paths, such as a language's package caches.
    #[serde(rename = "use")]
    pub presets: List<Preset>,
    /// Paths that may be read even though they are in a home directory or `readDefault` is `deny`.
    #[schemars(with = "Option<Vec<String>>")]
    pub read: List<Text>,
    /// `deny` makes everything unreadable except `read`, `write` and the system directories. Defaults to `allow`.
    pub read_default: Option<ReadDefault>,
    /// Paths that may be read and written, with everything below them. Each component may contain one `*`.
    #[schemars(with = "Option<Vec<String>>")]
    pub write: List<Text>,
    /// `writable` lets a container change its own root file system, but none of its volumes. Defaults to `listed`.
    pub container_layer: Option<ContainerLayer>,
    /// Paths that stay read-only inside the `write` paths. A leading `**/` matches at any depth.
    #[schemars(with = "Option<Vec<String>>")]
    pub read_only: List<Text>,
    /// Paths that can be neither read nor written. A leading `**/` matches at any depth.
    #[schemars(with = "Option<Vec<String>>")]
    pub secret: List<Text>,
    /// Paths that are secret by default, such as those in `.ssh`, but that the sandbox may read.
    #[schemars(with = "Option<Vec<String>>")]
    pub allow_read: List<Text>,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Network {
    pub mode: Option<Mode>,
    /// `deny`, the default, allows only the destinations in `allow`. `public` also allows every public address.
    #[schemars(with = "Option<NetworkDefault>")]
    pub default: Option<Spanned<NetworkDefault>>,
    /// The destinations that are allowed.
    #[schemars(with = "List<Destination>")]
    pub allow: List<Spanned<Destination>>,
    /// The destinations that are refused.
    #[schemars(with = "List<Destination>")]
    pub deny: List<Spanned<Destination>>,
    /// Destinations that a program can do without, such as its telemetry. Their refusals have the severity `noise`.
    #[schemars(with = "List<QuietDestination>")]
    pub quiet: List<Spanned<QuietDestination>>,
    /// For each of a language's profiles, such as `python`, the URLs of the package registries to allow downloads from.
    #[schemars(with = "Option<BTreeMap<String, Vec<String>>>")]
    pub registries: Option<BTreeMap<String, Spanned<Vec<Text>>>>,
    /// The DNS servers whose answers are trusted: `auto` for the host's, or a list of addresses that may include `auto`.
    #[schemars(default, schema_with = "resolvers")]
    pub resolvers: Option<Spanned<Resolvers>>,
    /// DNS search suffixes that may be appended to an allowlisted name in a query.
    #[schemars(with = "Option<Vec<String>>")]
    pub search: List<Text>,
    /// Which DNS queries are allowed: `listed` for only the names in `host` rules, or `any`.
    pub lookups: Option<Lookups>,
    /// Unix sockets outside the sandbox that it may connect to, each as a path or an abstract `@name`.
    #[schemars(with = "Option<Vec<String>>")]
    pub unix_sockets: List<Text>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Destination {
    /// A CIDR prefix, or a single IP address.
    #[schemars(with = "Option<String>")]
    pub cidr: Option<Text>,
    /// Port numbers, or ranges such as 8000-8100. Defaults to all ports.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<Scalar>", length(min = 1))]
    pub ports: Restriction,
    /// The IP protocol. Defaults to TCP and UDP if `ports` is set, and otherwise to all protocols.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Protocol")]
    pub protocol: Option<Protocol>,
    /// A DNS name. With a leading `*.`, it matches every subdomain of the name instead.
    #[schemars(with = "Option<String>")]
    pub host: Option<Text>,
    /// The CIDR prefixes that `host` may resolve to. Defaults to public addresses only.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub within: Restriction,
    /// If true, `host` is reachable only through the proxy, which checks the host name.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "bool")]
    pub proxy: Option<bool>,
    /// The HTTP methods that the proxy allows. Defaults to all methods.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub methods: Restriction,
    /// The URL paths that the proxy allows, each with everything below it. Defaults to all paths.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub paths: Restriction,
    /// The executables that the rule applies to, with their children. The sandbox must not be able to write them. Defaults to all.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub programs: Restriction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct QuietDestination {
    /// A DNS name. With a leading `*.`, it matches every subdomain of the name instead.
    #[schemars(with = "String")]
    pub host: Text,
    /// The URL paths, each with everything below it, if `allow` lists other paths of this host.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub paths: Restriction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Credential {
    /// The exact DNS name of the host that receives the secret.
    #[schemars(with = "String")]
    pub host: Text,
    /// The ports on which the secret is sent. Defaults to 443.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<Scalar>", length(min = 1))]
    pub ports: Restriction,
    /// The absolute path of the file that holds the secret. It must be accessible only to root.
    #[schemars(with = "Option<String>")]
    pub file: Option<Text>,
    /// A program and its arguments, which print the secret. It runs as root with no shell, so only a policy file that
    /// nobody else can change may have one. A SandboxPolicy resource may not.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<Scalar>", length(min = 1))]
    pub command: Option<Spanned<List<Text>>>,
    /// How long the output of `command` is cached before it runs again, from 1s to 24h. Defaults to 10m.
    #[schemars(with = "Option<String>")]
    pub refresh: Option<Text>,
    /// The absolute path of a file of NAME=VALUE lines, which are the environment of `command`. It must be accessible
    /// only to root.
    #[schemars(with = "Option<String>")]
    pub command_env_file: Option<Text>,
    /// The key of a Kubernetes Secret that holds the secret.
    pub secret_key_ref: Option<SecretKeyRef>,
    /// The HTTP header that carries the secret. Defaults to `Authorization`.
    #[schemars(with = "Option<String>")]
    pub header: Option<Text>,
    /// The authentication scheme to put before the secret, such as `Bearer`.
    #[schemars(with = "Option<String>")]
    pub scheme: Option<Text>,
    /// The user name for HTTP Basic authentication, with the secret as the password.
    #[schemars(with = "Option<Scalar>")]
    pub username: Option<Text>,
    /// An environment variable that is set to a placeholder in the sandbox.
    #[schemars(with = "Option<String>")]
    pub env: Option<Text>,
    /// The executables that may use the secret, with their children. The sandbox must not be able to write them. Defaults to all.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<String>", length(min = 1))]
    pub programs: Restriction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SecretKeyRef {
    /// The Secret's namespace. Defaults to the one that Paddock runs in. Any other needs a Role.
    #[schemars(with = "Option<String>")]
    pub namespace: Option<Text>,
    /// The Secret's name.
    #[schemars(with = "String")]
    pub name: Text,
    /// The key in the Secret's `data`.
    #[schemars(with = "String")]
    pub key: Text,
}

#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a whole number")]
#[schemars(inline)]
pub enum Number {
    Plain(i64),
    Quoted(String),
}

/// The schema of a string that YAML would read as a number or a boolean if it is not quoted.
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

/// The JSON Schema of a policy. It covers keys and types; only `check` verifies that a policy can be enforced.
pub fn json_schema() -> String {
    let mut schema = schemars::schema_for!(Document);
    // Remove the defaults: an editor would fill them in, but an unused key that restricts a rule must be omitted.
    RecursiveTransform(|part: &mut Schema| drop(part.remove("default"))).transform(&mut schema);
    format!("{:#}\n", schema.as_value())
}

/// Distinguishes a null from an omitted key. Where omitting a key means "all", a list whose items were commented out
/// must not mean that too.
pub fn not_null<'de, T: Deserialize<'de>, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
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
