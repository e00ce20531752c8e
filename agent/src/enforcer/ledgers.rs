//! The policies' counters alone, which cost the same however many sandboxes there are.

use std::collections::BTreeMap;

use agent_common::violation::{ProxyTally, Tally};

use super::{Enforcer, Error};

impl Enforcer {
    pub fn ledgers(&self) -> Result<BTreeMap<u64, Tally>, Error> {
        let read = |ledger| {
            let proxied = self.rules.maps.proxy_totals.get(ledger)?.unwrap_or(ProxyTally::ZERO);
            Ok((ledger, proxied.added_to(self.totals(ledger)?)))
        };
        self.rules.maps.totals.keys()?.into_iter().map(read).collect()
    }
}
