//! The stored form of an event. Data that repeats (the sandbox, and a policy's text) is stored once and referenced.

use std::{borrow::Cow, sync::Arc};

use agent_api::{
    Category, Details, Disposition, Event, GapStage, Lifecycle, Operation, ProcessRef, Proxied, Rule,
    SandboxId, SandboxRef, Target, ToolCall, by_name, v1,
};
use agent_common::violation::{Reason, Severity};
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Error,
    chain::{ChainId, Hash, hash_of},
};

/// The prefix of a body in format version 1. A migration cannot rewrite hashed records, so each keeps its original
/// format.
const START_OF_VERSION_1: &str = r#"{"version":"#;

pub struct Record<'a> {
    pub id: u64,
    pub chain: ChainId,
    /// In nanoseconds since 1970.
    pub time: i64,
    /// The id of the record that describes its sandbox.
    pub description: u64,
    pub policy: Option<Hash>,
    pub body: &'a str,
    /// The number of events in it, which is more than one for a burst. They have consecutive ids that end at `id`.
    pub span: u64,
}

impl<'a> Record<'a> {
    /// The size of a row and its index entry, without the body.
    pub const OVERHEAD: u64 = 90;

    pub fn from_row(row: &'a Row) -> rusqlite::Result<Self> {
        Ok(Self {
            id: row.get(0)?,
            chain: ChainId(row.get(1)?),
            time: row.get(2)?,
            description: row.get(3)?,
            policy: row.get(4)?,
            body: row.get_ref(5)?.as_str()?,
            span: row.get::<_, u16>(7)?.into(),
        })
    }

    pub fn insert(&self, db: &Connection, hash: &Hash) -> rusqlite::Result<()> {
        db.prepare_cached("INSERT INTO records VALUES (?, ?, ?, ?, ?, ?, ?, ?)")?
            .execute(params![
                self.id,
                self.chain.0,
                self.time,
                self.description,
                self.policy,
                self.body,
                hash,
                self.span
            ])
            .map(drop)
    }

    /// The record's hash, chained to `previous`. It covers every column.
    pub fn hash_after(&self, previous: &Hash) -> Hash {
        let numbers = [self.id, self.chain.0, self.time.cast_unsigned(), self.description, self.span]
            .map(u64::to_le_bytes);
        let policy = self.policy.as_ref().map_or(&[][..], |hash| hash);
        hash_of(&[previous, numbers.as_flattened(), policy, self.body.as_bytes()])
    }

    pub fn bytes(&self) -> u64 {
        self.body.len() as u64 + Self::OVERHEAD
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, Error> {
        serde_json::from_str(self.body).map_err(|_| self.unreadable())
    }

    /// Decodes the event, without the text of a policy, which is stored separately.
    pub fn event(&self, description: &Description) -> Result<Event, Error> {
        let time = timestamp(self.time);
        if self.body.starts_with(START_OF_VERSION_1) {
            return Ok(v1::decode(self.parse::<Body<v1::Text, v1::Text>>()?.join(time, description)));
        }
        match serde_json::from_str::<Body>(self.body) {
            Ok(body) => Ok(body.join(time, description)),
            // A build with more controls stored this record. That is not damage, and later records can still be read.
            Err(error) if error.to_string().starts_with("unknown variant") => {
                Ok(description.gap(GapStage::Upgrade, self.span, time, time))
            }
            Err(_) => Err(self.unreadable()),
        }
    }

    fn unreadable(&self) -> Error {
        Error::Damaged(format!("record {} is unreadable", self.id))
    }
}

pub fn nanoseconds(time: Timestamp) -> i64 {
    time.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64
}

pub fn timestamp(nanoseconds: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanoseconds.into()).expect("64 bits of nanoseconds are within its range")
}

pub fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the model's types have only string keys")
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Description {
    pub boot: String,
    pub node: String,
    pub sandbox: SandboxRef,
}

impl Description {
    /// A description for node-wide events, which may concern any sandbox.
    pub fn of_node(boot: &str, node: &str) -> Self {
        Self { boot: boot.to_owned(), node: node.to_owned(), sandbox: SandboxRef::default() }
    }

    pub fn gap(&self, stage: GapStage, count: u64, from: Timestamp, until: Timestamp) -> Event {
        Lifecycle::Gap { stage, count, from }.event(self.sandbox.clone(), &self.node, until)
    }
}

/// The string that identifies a sandbox within its boot. It is empty for the node itself.
pub fn identity(sandbox: &SandboxRef) -> Cow<'_, str> {
    match &sandbox.container {
        Some(container) if sandbox.id == SandboxId::NONE => container.id.as_str().into(),
        _ => sandbox.id.to_string().into(),
    }
}

/// The JSON body of a record. It is generic because format version 1 stored the target and the rule as plain text.
#[derive(Serialize, Deserialize)]
pub struct Body<T = Target, R = Rule> {
    seq: u64,
    #[serde(with = "by_name")]
    control: Category,
    #[serde(with = "by_name")]
    operation: Operation,
    #[serde(with = "by_name")]
    action: Disposition,
    #[serde(with = "by_name")]
    reason: Reason,
    #[serde(with = "by_name")]
    severity: Severity,
    target: T,
    count: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    rule: Option<R>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy: Option<Proxied>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<ProcessRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tool_call: Option<Arc<ToolCall>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

impl Body {
    pub fn of(event: Event) -> Self {
        // Every field is named, so that a new one cannot be left out unnoticed.
        let Event {
            version: _,
            seq,
            time: _,
            node: _,
            sandbox: _,
            control,
            operation,
            action,
            reason,
            severity,
            target,
            host,
            proxy,
            rule,
            remedy,
            count,
            process,
            tool_call,
            details,
        } = event;
        Self {
            seq,
            control,
            operation,
            action,
            reason,
            severity,
            target,
            count,
            rule: (!rule.is_none()).then_some(rule),
            remedy,
            host,
            proxy,
            process,
            tool_call,
            details,
        }
    }
}

impl<T: Into<Target>, R: Into<Rule>> Body<T, R> {
    fn join(self, time: Timestamp, description: &Description) -> Event {
        Event {
            version: Event::VERSION,
            seq: self.seq,
            time,
            node: description.node.clone(),
            sandbox: description.sandbox.clone(),
            control: self.control,
            operation: self.operation,
            action: self.action,
            reason: self.reason,
            severity: self.severity,
            target: self.target.into(),
            host: self.host,
            proxy: self.proxy,
            rule: self.rule.map_or(Rule::None, R::into),
            remedy: self.remedy,
            count: self.count,
            process: self.process,
            tool_call: self.tool_call,
            details: self.details,
        }
    }
}
