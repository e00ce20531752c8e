//! A `pod` match as it is written.

use std::collections::BTreeMap;

use schemars::{JsonSchema, Schema};
use serde::Deserialize;
use serde_saphyr::Spanned;

use super::{List, Scalar, Text, not_null};
use crate::pods::Operator;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(transform = add_match_labels)]
pub struct Pod {
    /// The pod's namespace. `*` matches any text. A namespace that starts with `kube-` matches only by its exact name.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Scalar")]
    pub namespace: Option<Text>,
    /// Labels that the pod must have. Values may contain `*` and `?`.
    #[serde(default, alias = "matchLabels", deserialize_with = "not_null")]
    #[schemars(with = "BTreeMap<String, Scalar>")]
    pub labels: Option<Spanned<Option<BTreeMap<String, Text>>>>,
    /// Label requirements, as in a Kubernetes label selector.
    #[serde(default, deserialize_with = "not_null")]
    #[schemars(with = "Vec<Expression>", length(min = 1))]
    pub match_expressions: Option<Spanned<List<Spanned<Expression>>>>,
}

/// schemars leaves out serde's aliases.
fn add_match_labels(pod: &mut Schema) {
    if let Some(keys) = pod.get_mut("properties") {
        keys["matchLabels"] = keys["labels"].clone();
        keys["matchLabels"]["description"] = "Another name for `labels`. Use only one of the two.".into();
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Expression {
    #[schemars(with = "String")]
    pub key: Text,
    pub operator: Operator,
    /// The label values, for the operators `In` and `NotIn`.
    #[schemars(with = "List<Scalar>")]
    pub values: List<Text>,
}
