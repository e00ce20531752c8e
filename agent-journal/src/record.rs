//! An event as it is stored. What repeats, its sandbox and a policy's text, is kept once and referred to.

use agent_api::{Details, Event, Note, ProcessRef, Proxied, SandboxRef};
use jiff::Timestamp;
use rusqlite::{Connection, Row, params};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::{
    Error,
    chain::{ChainId, Hash, hash_of},
};

pub struct Record<'a> {
    pub id: u64,
    pub chain: ChainId,
    /// In nanoseconds since 1970.
    pub time: i64,
    /// The record that describes its sandbox.
    pub description: u64,
    pub policy: Option<Hash>,
    pub body: &'a str,
    /// How many events it holds, which is more than one for a burst. They have the ids up to its own.
    pub span: u64,
}

impl<'a> Record<'a> {
    /// What a row and its entry in the index take besides the body.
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

    /// It covers every column.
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
        serde_json::from_str(self.body)
            .map_err(|_| Error::Damaged(format!("record {} is unreadable", self.id)))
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
    /// For what may concern any sandbox.
    pub fn of_node(boot: &str, node: &str) -> Self {
        Self { boot: boot.to_owned(), node: node.to_owned(), sandbox: SandboxRef::default() }
    }

    pub fn gap(&self, stage: &str, count: u64, from: Timestamp, until: Timestamp) -> Event {
        Note::Gap { stage, count, from }.event(self.sandbox.clone(), &self.node, until)
    }
}

/// What tells a sandbox from the others of its boot. It is empty for the node itself.
pub fn identity(sandbox: &SandboxRef) -> &str {
    match &sandbox.container {
        Some(container) if sandbox.id.is_empty() => &container.id,
        _ => &sandbox.id,
    }
}

#[derive(Serialize, Deserialize)]
pub struct Body {
    version: u32,
    seq: u64,
    control: String,
    operation: String,
    action: String,
    reason: String,
    severity: String,
    target: String,
    count: u64,
    #[serde(default, skip_serializing_if = "String::is_empty")]
    rule: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    host: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy: Option<Proxied>,
    #[serde(skip_serializing_if = "Option::is_none")]
    process: Option<ProcessRef>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub details: Option<Details>,
}

impl Body {
    pub fn of(event: Event) -> Self {
        // Every field is named, so that a new one cannot be left out unnoticed.
        let Event {
            version,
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
            details,
        } = event;
        Self {
            version,
            seq,
            control,
            operation,
            action,
            reason,
            severity,
            target,
            count,
            rule,
            remedy,
            host,
            proxy,
            process,
            details,
        }
    }

    pub fn join(self, time: Timestamp, description: &Description) -> Event {
        Event {
            version: self.version,
            seq: self.seq,
            time,
            node: description.node.clone(),
            sandbox: description.sandbox.clone(),
            control: self.control,
            operation: self.operation,
            action: self.action,
            reason: self.reason,
            severity: self.severity,
            target: self.target,
            host: self.host,
            proxy: self.proxy,
            rule: self.rule,
            remedy: self.remedy,
            count: self.count,
            process: self.process,
            details: self.details,
        }
    }
}
