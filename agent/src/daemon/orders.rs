//! An operator's orders for one sandbox.

use agent_api::Printable;
use anyhow::{Result, bail};

use super::Daemon;
use crate::control::{Obeyed, Order};

impl Daemon {
    pub(super) fn carry_out(
        &mut self,
        Order { response, sandbox: wanted, by, note }: Order,
    ) -> Result<Obeyed> {
        let enforcer = &self.supervisor.enforcer;
        let sandboxes =
            enforcer.sandboxes().into_iter().map(|(cgroup, policy)| enforcer.reference(&cgroup, policy));
        let mut found = Vec::from_iter(sandboxes.filter(|sandbox| sandbox.is_called(&wanted)));
        if found.len() > 1 {
            let names = Vec::from_iter(found.iter().map(|sandbox| Printable(&sandbox.name).to_string()));
            bail!(
                "{} sandboxes are called {wanted:?}; give one's whole name: {}",
                names.len(),
                names.join(", ")
            );
        }
        let Some(sandbox) = found.pop() else {
            bail!("no sandbox is called {wanted:?}; `paddock status` lists them")
        };
        // What it did before the order comes before it in the journal.
        self.outlets.publish(self.supervisor.catch_up());
        self.outlets.publish(self.supervisor.take_untold(None));
        let events = self.supervisor.respond(sandbox.clone(), response, by, note)?;
        let is_news = !events.is_empty();
        self.outlets.publish(events);
        Ok(Obeyed { sandbox, is_news, fault: None })
    }
}
