//! The kernel's part in the proxy: the way to it, who is calling, and its counters.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    sync::Arc,
};

use agent_api::SandboxRef;
use agent_common::{
    hosts::CallKey,
    network::{Endpoint, TCP},
    violation::{Action, Kind, ProxyTally},
};
use agent_policy::Compiled;

use super::{Enforcer, Error};

impl Enforcer {
    /// Opens these to each sandbox whose policy needs the proxy.
    pub fn open_proxy(&mut self, addresses: &[SocketAddr]) -> Result<(), Error> {
        self.proxy_addresses = addresses.to_vec();
        self.refresh_node_addresses()
    }

    pub(super) fn write_proxy_addresses(&mut self) -> Result<(), Error> {
        let every: Vec<IpAddr> =
            [&self.node_addresses[..], &[Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()]].concat();
        let mut wanted = BTreeSet::new();
        for listener in &self.proxy_addresses {
            let addresses = match listener.ip() {
                any if any.is_unspecified() => {
                    every.iter().copied().filter(|own| any.is_ipv6() || own.is_ipv4()).collect()
                }
                address => vec![address],
            };
            let endpoint = |address: IpAddr| Endpoint {
                address: address.into(),
                port: listener.port(),
                protocol: TCP.into(),
            };
            wanted.extend(addresses.into_iter().map(endpoint));
        }
        Ok(self.rules.maps.proxies.set_keys(&wanted).map(drop)?)
    }

    pub fn node_addresses(&self) -> &[IpAddr] {
        &self.node_addresses
    }

    /// The id of the sandbox that sent this SYN. It is told only once.
    pub fn take_call(&mut self, call: CallKey) -> Result<Option<u64>, Error> {
        let sandbox = self.rules.maps.calls.get(call)?;
        self.rules.maps.calls.remove(call)?;
        Ok(sandbox)
    }

    /// The sandboxes that may use the proxy.
    pub fn callers(&self) -> Vec<(u64, SandboxRef, Arc<Compiled>)> {
        let sandboxes = self.sandboxes().into_iter().filter(|(_, policy)| policy.policy.needs_proxy());
        let shared = |policy: &Compiled| self.in_force().find(|held| std::ptr::eq(&***held, policy)).cloned();
        sandboxes
            .filter_map(|(cgroup, policy)| {
                Some((cgroup.id, self.reference(&cgroup, policy), shared(policy)?))
            })
            .collect()
    }

    pub fn count_request(
        &mut self,
        sandbox: &SandboxRef,
        violation: Option<(Kind, Action)>,
    ) -> Result<(), Error> {
        if let (Some(id), Some(_)) = (sandbox.id.cgroup(), violation) {
            self.proxied.entry(id).or_insert(ProxyTally::ZERO).count(violation);
        }
        let ledger = Compiled::ledger_of(&sandbox.policy);
        let mut totals = self.rules.maps.proxy_totals.get(ledger)?.unwrap_or(ProxyTally::ZERO);
        totals.count(violation);
        Ok(self.rules.maps.proxy_totals.insert(ledger, totals)?)
    }

    pub fn forget_requests(&mut self, sandbox: u64) {
        self.proxied.remove(&sandbox);
    }
}
