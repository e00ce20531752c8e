//! Events as OTLP's log records, in its JSON encoding.

use std::collections::BTreeMap;

use agent_api::{Details, Event};
use agent_common::violation::Severity;
use jiff::Timestamp;
use serde_json::{Value, json};

/// The limits of a batch, which are far below what collectors accept by default.
const MAX_RECORDS: u64 = 512;
const MAX_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct Batch {
    /// Encoded records, by node name. A journal can hold several names if the host was renamed.
    records: BTreeMap<String, Vec<String>>,
    pub count: u64,
    bytes: usize,
}

impl Batch {
    /// `uid` is the same each time that the event is sent.
    pub fn add(&mut self, event: &Event, uid: &str) {
        let record = record(event, uid).to_string();
        self.count += 1;
        self.bytes += record.len();
        self.records.entry(event.node.clone()).or_default().push(record);
    }

    pub fn is_full(&self) -> bool {
        self.count >= MAX_RECORDS || self.bytes >= MAX_BYTES
    }

    /// An `ExportLogsServiceRequest`.
    pub fn request(&self) -> String {
        let version = env!("CARGO_PKG_VERSION");
        let scope = json!({ "name": "paddock", "version": version });
        let of_nodes = self.records.iter().map(|(node, records)| {
            let resource =
                json!({ "service.name": "paddock", "service.version": version, "host.name": node });
            let (resource, records) = (json!({ "attributes": attributes("", &resource) }), records.join(","));
            format!(r#"{{"resource":{resource},"scopeLogs":[{{"scope":{scope},"logRecords":[{records}]}}]}}"#)
        });
        format!(r#"{{"resourceLogs":[{}]}}"#, Vec::from_iter(of_nodes).join(","))
    }
}

fn record(event: &Event, uid: &str) -> Value {
    let (number, text) = match &event.details {
        Some(Details::Gap { .. } | Details::Response { .. } | Details::Grant { .. }) => (13, "WARN"),
        _ if !event.is_violation() || event.severity == Severity::Noise => (9, "INFO"),
        _ if event.severity == Severity::Critical => (17, "ERROR"),
        _ => (13, "WARN"),
    };
    let mut fields = json!(event);
    // A policy can be as large as a mebibyte, so only its digest is sent.
    if let Some(policy) = fields.pointer_mut("/details/policy/policy") {
        policy.take();
    }
    for elsewhere in ["time", "node"] {
        fields[elsewhere].take();
    }
    let nanoseconds = |time: Timestamp| time.as_nanosecond().max(0).to_string();
    json!({
        "timeUnixNano": nanoseconds(event.time),
        "observedTimeUnixNano": nanoseconds(Timestamp::now()),
        "severityNumber": number,
        "severityText": text,
        "eventName": format!("paddock.{}.{}", event.control, event.operation),
        "body": { "stringValue": event.to_string() },
        "attributes": attributes("", &json!({ "log.record.uid": uid, "paddock": fields })),
    })
}

/// Flattens objects, as most stores index only plain values.
fn attributes(key: &str, value: &Value) -> Vec<Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Object(fields) => {
            let dot = if key.is_empty() { "" } else { "." };
            fields.iter().flat_map(|(name, value)| attributes(&format!("{key}{dot}{name}"), value)).collect()
        }
        _ => vec![json!({ "key": key, "value": any_value(value) })],
    }
}

fn any_value(value: &Value) -> Value {
    match value {
        Value::String(text) => json!({ "stringValue": text }),
        Value::Bool(truth) => json!({ "boolValue": truth }),
        Value::Number(number) if number.is_i64() => json!({ "intValue": number.to_string() }),
        Value::Array(items) => {
            json!({ "arrayValue": { "values": Vec::from_iter(items.iter().map(any_value)) } })
        }
        other => json!({ "stringValue": other.to_string() }),
    }
}
