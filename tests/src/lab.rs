//! A guest as a test on the host sees it. Browsers and Prometheus run out here, as they are too slow in there.

use std::{net::SocketAddr, ops::Deref};

use serde_json::json;

use crate::Puppet;

pub struct Lab {
    /// Leads to 127.0.0.1:9744 in the guest.
    pub page: SocketAddr,
    /// Leads to `Lab::EXPOSED`.
    pub exposed: SocketAddr,
    puppet: Puppet,
}

impl Lab {
    /// An address for `--listen` that is not loopback.
    pub const EXPOSED: &str = "10.0.2.15:9746";

    /// As `Scene::warm`, with a `Peer`, and a daemon that is ready.
    pub fn start(policy: &str, flags: &str) -> Self {
        let (puppet, [page, exposed]) = Puppet::find();
        let lab = Self { page, exposed, puppet };
        lab.ask(json!({ "reset": true }));
        lab.start_daemon(policy, flags);
        lab
    }

    pub fn start_daemon(&self, policy: &str, flags: &str) {
        self.ask(json!({ "policy": policy, "flags": flags }));
    }

    /// That of `paddock ui`, for a daemon at its usual address, as it is reached from here.
    pub fn link(&self) -> String {
        self.sh("", "paddock ui").replace("127.0.0.1:9744", &self.page.to_string())
    }

    pub fn kill_daemon(&self) {
        self.ask(json!({ "kill": true }));
    }
}

impl Deref for Lab {
    type Target = Puppet;

    fn deref(&self) -> &Puppet {
        &self.puppet
    }
}
