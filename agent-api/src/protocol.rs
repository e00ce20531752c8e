//! The IP protocols that a policy can name.

use std::{fmt, str::FromStr};

use agent_common::network;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(extend("enum" = ["tcp", "udp", "icmp", "TCP", "UDP", "ICMP"]))]
pub enum Protocol {
    #[serde(alias = "TCP")]
    Tcp,
    #[serde(alias = "UDP")]
    Udp,
    #[serde(alias = "ICMP")]
    Icmp,
}

impl Protocol {
    pub const ALL: [Self; 3] = [Self::Tcp, Self::Udp, Self::Icmp];

    pub fn name(self) -> &'static str {
        match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Icmp => "icmp",
        }
    }

    pub fn numbers(self) -> &'static [u8] {
        match self {
            Self::Tcp => &[network::TCP],
            Self::Udp => &[network::UDP],
            Self::Icmp => &[network::ICMP, network::ICMPV6],
        }
    }

    pub fn from_number(number: u16) -> Option<Self> {
        let number = u8::try_from(number).ok()?;
        Self::ALL.into_iter().find(|protocol| protocol.numbers().contains(&number))
    }
}

impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Protocol {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        Self::ALL.into_iter().find(|protocol| protocol.name() == text).ok_or("expected tcp, udp or icmp")
    }
}
