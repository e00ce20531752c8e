//! What the indexes and the small tables say, found again from the records alone. It reads the whole journal, and so is
//! made only once damage has been met.

use std::collections::BTreeMap;

use agent_api::{SandboxId, SandboxRef, Target};
use rusqlite::Connection;

use super::{
    Error,
    chain::{Class, SandboxKey},
    record::{Description, Record},
    salvage::scan,
};

pub struct Survey {
    pub sandboxes: BTreeMap<SandboxKey, Remains>,
    /// An id from each stretch of records that cannot be read.
    pub lost: Vec<u64>,
    pub last_id: u64,
}

#[derive(Default)]
pub struct Remains {
    /// At least one, which is pieced together if the sandbox's own are lost.
    pub descriptions: Vec<(u64, Description)>,
    /// The times of its first and last records.
    pub times: Option<(i64, i64)>,
    name: Option<String>,
    policy: Option<String>,
}

impl Survey {
    pub fn of(db: &Connection) -> Result<Self, Error> {
        let (mut sandboxes, mut last_id) = (BTreeMap::<_, Remains>::new(), 0);
        let lost = scan(db, "SELECT * FROM records", "id", |row| {
            let record = Record::from_row(row)?;
            last_id = record.id;
            sandboxes.entry(record.chain.sandbox()).or_default().learn(&record)
        })?;
        let mut identities = BTreeMap::new();
        scan(db, "SELECT key, boot, identity FROM sandboxes", "key", |row| {
            let (key, boot, identity): (u64, String, String) = row.try_into()?;
            sandboxes.entry(SandboxKey(key)).or_default();
            identities.insert(SandboxKey(key), (boot, identity));
            Ok(())
        })?;
        for (key, remains) in sandboxes.iter_mut().filter(|(_, remains)| remains.descriptions.is_empty()) {
            let (boot, identity) = identities.remove(key).unzip();
            // Any id that tells it from the others will do where its own is lost.
            let id = identity.and_then(|id| id.parse().ok()).unwrap_or(key.0.into());
            remains.descriptions.push((key.0, remains.stand_in(boot.unwrap_or_default(), id)));
        }
        Ok(Self { sandboxes, lost, last_id })
    }
}

impl Remains {
    fn learn(&mut self, record: &Record) -> Result<(), Error> {
        let (first, last) = self.times.unwrap_or((record.time, record.time));
        self.times = Some((first, last.max(record.time)));
        match record.chain.class() {
            Class::Description => self.descriptions.push((record.id, record.parse()?)),
            Class::Life => match record.event(&Description::of_node("", ""))?.target {
                Target::Cgroup(name) => self.name = Some(name),
                Target::Policy(name) => self.policy = Some(name),
                _ => {}
            },
            Class::Violation | Class::Request | Class::Activity => {}
        }
        Ok(())
    }

    fn stand_in(&self, boot: String, id: SandboxId) -> Description {
        let or_unknown = |text: &Option<String>| text.clone().unwrap_or_else(|| "unknown".to_owned());
        let sandbox = match id == SandboxId::NONE {
            true => SandboxRef::default(),
            false => SandboxRef {
                id,
                name: or_unknown(&self.name),
                policy: or_unknown(&self.policy),
                ..SandboxRef::default()
            },
        };
        Description { boot, node: String::new(), sandbox }
    }
}
