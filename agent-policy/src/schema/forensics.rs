//! The `record` and `respond` sections as they are written.

use std::fmt;

use agent_common::{
    Named,
    violation::{Action, Control, Reason, Severity},
};
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{
    Deserialize, Deserializer,
    de::{self, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use super::{Scalar, Text, not_null};
use crate::ResponseAction;

#[derive(JsonSchema)]
#[schemars(rename_all = "lowercase")]
pub enum Record {
    All,
    None,
    #[schemars(untagged)]
    Parts(RecordParts),
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RecordParts {
    /// Forks, executions and exits.
    pub processes: Option<bool>,
    /// The arguments of executions.
    #[schemars(with = "Option<bool>")]
    pub arguments: Option<Spanned<bool>>,
    /// Changes to files.
    pub files: Option<bool>,
    /// Look-ups and connections.
    pub network: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Response {
    /// Which violations count. Left out, all that were stopped, but for noise.
    // Not `on`, which YAML 1.1 tools turn into `true`.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "When")]
    pub when: Option<Spanned<Option<When>>>,
    /// How many of them it takes. Left out, 1.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Scalar")]
    pub count: Option<Text>,
    /// In how short a time, such as 30s. Left out, 1m.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "String")]
    pub within: Option<Text>,
    #[serde(rename = "do")]
    pub action: ResponseAction,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct When {
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(schema_with = "words::<Control>")]
    pub control: Option<Spanned<Words>>,
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(schema_with = "words::<Reason>")]
    pub reason: Option<Spanned<Words>>,
    /// Left out, all but noise.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(schema_with = "words::<Severity>")]
    pub severity: Option<Spanned<Words>>,
    /// Left out, denied.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(schema_with = "words::<Action>")]
    pub action: Option<Spanned<Words>>,
}

/// One word, or a list.
pub struct Words(pub Vec<String>);

fn words<L: Named>(_: &mut SchemaGenerator) -> Schema {
    let word = json_schema!({ "enum": Vec::from_iter(L::all().map(L::name)) });
    json_schema!({ "anyOf": [word, { "type": "array", "items": word, "minItems": 1 }] })
}

impl<'de> Deserialize<'de> for Words {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct WordOrList;

        impl<'de> Visitor<'de> for WordOrList {
            type Value = Words;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("a word or a list of words")
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Words, E> {
                Ok(Words(vec![word.to_owned()]))
            }

            fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Words, A::Error> {
                Vec::deserialize(de::value::SeqAccessDeserializer::new(list)).map(Words)
            }
        }

        deserializer.deserialize_any(WordOrList)
    }
}

// An untagged enum would buffer the values, and lose their positions.
impl<'de> Deserialize<'de> for Record {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct WordOrParts;

        impl<'de> Visitor<'de> for WordOrParts {
            type Value = Record;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("`all`, `none` or parts such as { files: false }")
            }

            fn visit_str<E: de::Error>(self, word: &str) -> Result<Record, E> {
                match word {
                    "all" => Ok(Record::All),
                    "none" => Ok(Record::None),
                    _ => Err(E::invalid_value(de::Unexpected::Str(word), &self)),
                }
            }

            fn visit_map<A: MapAccess<'de>>(self, parts: A) -> Result<Record, A::Error> {
                RecordParts::deserialize(de::value::MapAccessDeserializer::new(parts)).map(Record::Parts)
            }
        }

        deserializer.deserialize_any(WordOrParts)
    }
}
