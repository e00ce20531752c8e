//! Who first used each token. Names are used again; ids are not.

use std::{
    path::PathBuf,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering::SeqCst},
    },
    time::Duration,
};

use agent_api::SandboxRef;

use super::{
    lock,
    pin_file::{self, Holder, Holders},
    token::{self, Fault, Signer},
};

const RUN_CGROUPS: &str = "/paddock/";

/// In milliseconds since the epoch.
pub type Clock = Box<dyn Fn() -> u64 + Send + Sync>;

pub fn system_clock() -> Clock {
    Box::new(|| token::time_in(Duration::ZERO))
}

pub struct Pins {
    holders: Mutex<Holders>,
    limit: usize,
    clock: Clock,
    /// Locked while the file is written, so that an older state cannot replace a newer.
    folder: Option<Mutex<PathBuf>>,
    changes: AtomicU64,
    saved_changes: AtomicU64,
}

impl Pins {
    /// With no folder, the pins last as long as this process.
    pub fn open(folder: Option<PathBuf>, limit: usize, clock: Clock) -> Self {
        let holders = folder.as_deref().map(|folder| pin_file::read(folder, limit)).transpose();
        let holders = holders.unwrap_or_else(|error| {
            tracing::warn!("{error}; each token now belongs to the next sandbox of its name to use it");
            None
        });
        Self {
            holders: Mutex::new(holders.unwrap_or_default()),
            limit,
            clock,
            folder: folder.map(Mutex::new),
            changes: AtomicU64::new(0),
            saved_changes: AtomicU64::new(0),
        }
    }

    pub fn check(&self, signer: &Signer, token: &str, sandbox: &SandboxRef) -> Result<(), Fault> {
        let terms = signer.verify(token, sandbox).ok_or(Fault::Foreign)?;
        // The cgroup of a run has a name that is never used again, and its token ends with it.
        if sandbox.name.starts_with(RUN_CGROUPS) {
            return Ok(());
        }
        let now = (self.clock)();
        if terms.expiry <= now {
            return Err(Fault::Expired);
        }
        let container = sandbox.container.as_ref().map(|container| container.id.clone());
        let mut holders = lock(&self.holders);
        match holders.get(&terms) {
            // The container decides, as a cgroup's id may come again after a reboot.
            Some(Holder { container: first @ Some(_), .. }) if container.is_some() => {
                return if *first == container { Ok(()) } else { Err(Fault::Pinned) };
            }
            Some(holder) if holder.sandbox != sandbox.id => return Err(Fault::Pinned),
            Some(_) if container.is_none() => return Ok(()),
            // The container became known only after the first use.
            Some(_) => {}
            None => {
                holders.retain(|terms, _| terms.expiry > now);
                if holders.len() >= self.limit {
                    return Err(Fault::TooMany);
                }
            }
        }
        holders.insert(terms, Holder { sandbox: sandbox.id, container });
        self.changes.fetch_add(1, SeqCst);
        Ok(())
    }

    pub fn need_saving(&self) -> bool {
        self.folder.is_some() && self.saved_changes.load(SeqCst) != self.changes.load(SeqCst)
    }

    /// This blocks. After a failure the pins hold in memory, and the next change tries again.
    pub fn save(&self) {
        let Some(folder) = self.folder.as_ref().map(lock).filter(|_| self.need_saving()) else { return };
        let changes = self.changes.load(SeqCst);
        let holders = lock(&self.holders).clone();
        if let Err(error) = pin_file::write(&folder, holders) {
            tracing::warn!("{error}; a restart would forget whose the newest tokens are");
        }
        self.saved_changes.store(changes, SeqCst);
    }
}
