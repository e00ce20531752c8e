//! Answers the proxy: who is calling, under which policy, and what became of each request.

use std::{
    collections::HashMap,
    sync::{Arc, atomic::Ordering},
};

use agent_api::Event;
use agent_proxy::Caller;

use super::{
    Supervisor,
    responses::{Offence, now},
};
use crate::{
    enforcer::Error,
    gateway::{Ask, Gateway, PolicyRules},
};

/// Finding the sandboxes means listing cgroups, which is too slow for every request.
#[derive(Default)]
pub struct Callers(HashMap<u64, Option<Caller>>);

impl Callers {
    pub fn forget(&mut self) {
        self.0.clear();
    }
}

impl Supervisor {
    pub fn attach(&mut self, gateway: Gateway) -> Result<(), Error> {
        self.enforcer.open_proxy(&gateway.addresses)?;
        self.gateway = Some(gateway);
        Ok(())
    }

    pub(super) fn answer_waiting(&mut self, limit: usize) -> Vec<Event> {
        let asks: Vec<_> = self
            .gateway
            .iter_mut()
            .flat_map(|gateway| std::iter::from_fn(|| gateway.asks.try_recv().ok()))
            .take(limit)
            .collect();
        asks.into_iter().flat_map(|ask| self.answer(ask)).collect()
    }

    pub(super) fn answer(&mut self, ask: Ask) -> Vec<Event> {
        // A client that has left needs no answer.
        match ask {
            Ask::Identify(call, to) => {
                let _ = to.send(
                    self.enforcer
                        .take_call(call)
                        .inspect_err(|error| tracing::error!("{error}"))
                        .ok()
                        .flatten(),
                );
            }
            Ask::Caller(sandbox, to) => drop(to.send(self.caller(sandbox))),
            Ask::Report(report) => {
                if let (Some(_), Some(taken)) = (report.outcome.violation(), self.enforcer.taken) {
                    taken.fetch_add(1, Ordering::SeqCst);
                }
                if let Err(error) = self.enforcer.count_request(&report.sandbox, report.outcome.violation()) {
                    tracing::error!("{error}");
                }
                let (sandbox, violation) = (report.sandbox.clone(), report.outcome.violation());
                let mut events =
                    self.with_pipeline(|pipeline, in_force| pipeline.take_request(*report, in_force));
                if let (Some(id), Some((kind, action))) = (sandbox.id.cgroup(), violation) {
                    let policy = &sandbox.policy;
                    events.extend(self.weigh(&Offence {
                        sandbox: id,
                        policy,
                        kind,
                        action,
                        time: now(),
                        span: 0,
                        count: 1,
                    }));
                }
                return events;
            }
        }
        Vec::new()
    }

    fn caller(&mut self, sandbox: u64) -> Option<Caller> {
        if !self.callers.0.contains_key(&sandbox) {
            for (id, sandbox, policy) in self.enforcer.callers() {
                let rules = PolicyRules { policy, node_addresses: self.enforcer.node_addresses().to_vec() };
                self.callers.0.insert(id, Some(Caller { sandbox, rules: Arc::new(rules) }));
            }
        }
        self.callers.0.entry(sandbox).or_default().clone()
    }
}
