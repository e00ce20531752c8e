//! The environment that makes a sandbox's programs use the explicit proxy.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    time::Duration,
};

use agent_api::PROXY_USER;
use agent_policy::Policy;

use super::{Running, injection::variables_of_profiles};

pub type Variables = Vec<(String, String)>;

/// Both cases are set, because curl reads `http_proxy` only in lower case.
const PROXY: [&str; 4] = ["HTTP_PROXY", "http_proxy", "HTTPS_PROXY", "https_proxy"];
const DIRECT: [&str; 2] = ["NO_PROXY", "no_proxy"];

impl Running {
    /// The address at which a process in the host's network namespace reaches the proxy.
    pub fn local_address(&self) -> SocketAddr {
        let is_local = |address: &&SocketAddr| address.ip().is_loopback() || address.ip().is_unspecified();
        match *self.addresses.iter().find(is_local).unwrap_or(&self.addresses[0]) {
            any if any.ip().is_unspecified() => (Ipv4Addr::LOCALHOST, any.port()).into(),
            address => address,
        }
    }

    /// The address at which a container reaches the proxy: `via`, or else the first listening address that is not
    /// loopback.
    pub fn address_for(&self, via: Option<IpAddr>) -> Result<SocketAddr, String> {
        let mut addresses = self.addresses.iter().copied();
        match via {
            Some(via) => addresses
                .find(|address| address.ip() == via || address.ip().is_unspecified())
                .map(|address| (via, address.port()).into())
                .ok_or(format!("the proxy does not listen on {via}; add it to the daemon's --proxy-listen")),
            None => match addresses.find(|address| !address.ip().is_loopback()) {
                Some(any) if any.ip().is_unspecified() => Err(
                    "the proxy listens on every address; use --via to name one that the sandbox can reach"
                        .to_owned(),
                ),
                found => Ok(found.unwrap_or(self.local_address())),
            },
        }
    }

    /// The variables for a `paddock run` sandbox. Its token is valid for as long as its cgroup exists, whatever
    /// lifetime it is given.
    pub fn variables_of_run(&self, policy: &Policy, cgroup: &str) -> Variables {
        self.variables(policy, cgroup, self.local_address(), Duration::ZERO)
    }

    /// `sandbox` is a cgroup's path or a container's name.
    pub fn variables(
        &self,
        policy: &Policy,
        sandbox: &str,
        proxy: SocketAddr,
        token_life: Duration,
    ) -> Variables {
        let token = self.keys.token(sandbox, token_life);
        let mut variables = Variables::new();
        let mut set = |names: &[&str], value: &str| {
            variables.extend(names.iter().map(|&name| (name.to_owned(), value.to_owned())))
        };
        set(&PROXY, &format!("http://{PROXY_USER}:{token}@{proxy}"));
        set(&DIRECT, "localhost,127.0.0.1,::1");
        set(&["NODE_USE_ENV_PROXY"], "1");
        // git would otherwise send the token only after a 407.
        set(&["GIT_HTTP_PROXY_AUTHMETHOD"], "basic");
        if policy.terminates_tls() {
            variables.extend(self.trust_variables(policy));
        }
        let is_new = |(name, _): &(String, String)| variables.iter().all(|(set, _)| set != name);
        let of_profiles = Vec::from_iter(variables_of_profiles(policy).filter(is_new));
        variables.extend(of_profiles);
        variables
    }
}
