//! The SandboxPolicy custom resource for Kubernetes, whose `spec` is a policy.

use std::path::Path;

use agent_common::limits;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Error, Policy, SecretSource, builtin, schema::structural, source};

pub const GROUP: &str = "paddock.internal";
pub const VERSION: &str = "v1";
pub const KIND: &str = "SandboxPolicy";
pub const PLURAL: &str = "sandboxpolicies";

pub struct Spec {
    name: String,
    document: Value,
}

impl Spec {
    pub fn new(name: &str, spec: &Value) -> Self {
        let mut document = if spec.is_null() { json!({}) } else { spec.clone() };
        if let Some(keys) = document.as_object_mut() {
            keys.entry("version").or_insert(1.into());
            keys.entry("name").or_insert(name.into());
        }
        Self { name: name.to_owned(), document }
    }

    pub fn policy(&self) -> Result<Policy, Error> {
        self.without_profiles()?.with_profiles()
    }

    pub fn without_profiles(&self) -> Result<Policy, Error> {
        let source = format!("{KIND}/{}", self.name);
        if self.document.to_string().len() > limits::POLICY_FILE_BYTES {
            return Err(Error::new(&source, None, "a policy may be at most 1 MiB"));
        }
        let policy = source::parse_documents(&format!("{:#}", self.document), &source)?.remove(0);
        if policy.name != self.name {
            return Err(
                policy.error(policy.position, "`name` differs from the resource's name; leave it out")
            );
        }
        // Permission to write policies must not allow running a program on the node, or sending any file there to a host.
        let directory = builtin::SECRETS_DIRECTORY;
        for credential in &policy.credentials {
            let cause = match &credential.value.source {
                SecretSource::File(file) if !Path::new(&file.to_string()).starts_with(directory) => {
                    format!("a resource's secrets must be in {directory}")
                }
                SecretSource::Command(_) => {
                    "a resource cannot have a `command`, which would run as root on every node; use `secretKeyRef`".to_owned()
                }
                SecretSource::File(_) | SecretSource::SecretKeyRef(_) => continue,
            };
            return Err(policy.error(credential.position, cause));
        }
        Ok(policy)
    }

    /// Formats an error with the field's path instead of a line number, which refers to JSON that the user never saw.
    pub fn describe(&self, error: &Error) -> String {
        let mut fields = Vec::new();
        list_lines(&self.document, "spec".to_owned(), &mut fields);
        let field = error.position.and_then(|at| fields.get(at.line.checked_sub(1)? as usize));
        // Remove the line that the parser quotes.
        let cause = match error.cause.split_once(", in \"") {
            Some((before, quote)) => format!("{before}{}", quote.rsplit('"').next().unwrap_or_default()),
            None => error.cause.clone(),
        };
        format!("{}: {cause}", field.map_or("spec", String::as_str))
    }
}

/// Appends, for each line of the pretty-printed JSON, the path of the field that it belongs to.
fn list_lines(value: &Value, field: String, lines: &mut Vec<String>) {
    let parts: Vec<_> = match value {
        Value::Object(keys) => keys.iter().map(|(key, part)| (format!("{field}.{key}"), part)).collect(),
        Value::Array(items) => {
            items.iter().enumerate().map(|(at, item)| (format!("{field}[{at}]"), item)).collect()
        }
        _ => Vec::new(),
    };
    let closing = (!parts.is_empty()).then(|| field.clone());
    lines.push(field);
    parts.into_iter().for_each(|(field, part)| list_lines(part, field, lines));
    lines.extend(closing);
}

/// A file for `kubectl apply`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Manifest {
    api_version: String,
    kind: String,
    metadata: Metadata,
    #[serde(default)]
    spec: Value,
    #[serde(default, rename = "status")]
    _status: Value,
}

/// The part of a document that distinguishes a manifest from a plain policy.
#[derive(Deserialize)]
pub(super) struct Heading {
    #[serde(rename = "apiVersion")]
    pub api_version: Option<String>,
}

#[derive(Deserialize)]
struct Metadata {
    name: String,
}

impl Manifest {
    /// Its policy, whose profiles are not merged yet.
    pub(super) fn policy(&self, file: &str) -> Result<Policy, Error> {
        if self.kind != KIND || self.api_version != format!("{GROUP}/{VERSION}") {
            let cause =
                format!("this is a {} of {}, not a {KIND} of {GROUP}/{VERSION}", self.kind, self.api_version);
            return Err(Error::new(file, None, cause));
        }
        let spec = Spec::new(&self.metadata.name, &self.spec);
        // Positions refer to the generated JSON, not to the file, so report the field instead.
        let checked =
            spec.policy().and_then(super::Compiled::new).and_then(|_| spec.without_profiles()).map_err(
                |error| {
                    Error::new(file, None, format_args!("{KIND}/{}: {}", spec.name, spec.describe(&error)))
                },
            );
        Ok(Policy { source: format!("{file}: {KIND}/{}", spec.name), ..checked? })
    }
}

/// The CustomResourceDefinition.
pub fn definition() -> String {
    let text = |about: &str| json!({ "type": "string", "description": about });
    let condition = json!({
        "type": "object",
        "properties": {
            "type": text("The condition's type, which is always Accepted."),
            "status": text("True or False."),
            "reason": text("Valid or Invalid."),
            "message": text("The error in the policy, or its warnings."),
            "observedGeneration": { "type": "integer" },
            "lastTransitionTime": { "type": "string", "format": "date-time" },
        },
    });
    let status = json!({
        "type": "object",
        "properties": {
            "conditions": { "type": "array", "items": condition },
            "node": text("The node that reported this status."),
            "lastGood": {
                "type": "object",
                "description": "The last valid spec. It stays in force while the current spec is invalid, including on nodes that join in the meantime.",
                "properties": { "generation": { "type": "integer" }, "spec": text("The spec, encoded as JSON.") },
            },
        },
    });
    let column = |name: &str, kind: &str, path: &str| json!({ "name": name, "type": kind, "jsonPath": path });
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        // Deleting the CRD would delete every policy.
        "metadata": { "name": format!("{PLURAL}.{GROUP}"), "annotations": { "helm.sh/resource-policy": "keep" } },
        "spec": {
            "group": GROUP,
            "scope": "Cluster",
            "names": { "kind": KIND, "plural": PLURAL, "singular": KIND.to_lowercase(), "shortNames": ["sbp"] },
            "versions": [{
                "name": VERSION,
                "served": true,
                "storage": true,
                "subresources": { "status": {} },
                "additionalPrinterColumns": [
                    column("Accepted", "string", ".status.conditions[0].status"),
                    column("Message", "string", ".status.conditions[0].message"),
                    column("Age", "date", ".metadata.creationTimestamp"),
                ],
                "schema": { "openAPIV3Schema": {
                    "type": "object",
                    "required": ["spec"],
                    "properties": { "spec": structural::spec(), "status": status },
                } },
            }],
        },
    });
    format!("{definition:#}\n")
}
