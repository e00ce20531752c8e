//! The host's sockets that the C library tries during a lookup of a host or a user. A sandbox is refused them quietly,
//! because the library then does the lookup by itself, where the policy can see it.

use std::fs;

use agent_api::Mode;
use agent_common::rule::Fixed;

use super::Policy;

const RESOLVED: &str = "/run/systemd/resolve/io.systemd.Resolve";
const NSCD: &str = "/run/nscd/socket";
const USERDB: &str = "/run/systemd/userdb";
const SSSD: &str = "/var/lib/sss/pipes/nss";
/// The sockets that would resolve any DNS name for a sandbox.
pub const FOR_HOSTS: [&str; 2] = [RESOLVED, NSCD];

/// Each socket, with the rule that refuses it.
pub fn sockets(policy: &Policy) -> [(&'static str, Fixed); 4] {
    let nsswitch = || fs::read_to_string("/etc/nsswitch.conf").unwrap_or_default();
    // Audit mode must not make a lookup fail. systemd-resolved gives the same answers by DNS, whereas nscd may be the
    // only source of a user.
    let can_record = policy.modes.network == Mode::Audit && falls_back_on_dns(&nsswitch());
    let for_resolved = if can_record { Fixed::UnseenLookup } else { Fixed::NameService };
    [
        (RESOLVED, for_resolved),
        (NSCD, Fixed::NameService),
        (USERDB, Fixed::NameService),
        (SSSD, Fixed::NameService),
    ]
}

/// Whether glibc goes on to plain DNS when systemd-resolved is unavailable. It does with no `hosts` line.
fn falls_back_on_dns(nsswitch: &str) -> bool {
    let lines =
        nsswitch.lines().filter_map(|line| line.split('#').next()?.trim_start().strip_prefix("hosts:"));
    lines.map(str::to_ascii_lowercase).all(|line| {
        let mut words = line.split([' ', '\t', '[', ']']);
        words.find(|word| ["dns", "unavail=return"].contains(word)) == Some("dns")
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_hosts_line_that_reaches_dns_falls_back() {
        for (nsswitch, expected) in [
            ("", true),
            ("passwd: files\nhosts:\tfiles myhostname resolve [!UNAVAIL=return] dns", true),
            ("hosts: files resolve # dns", false),
            ("hosts: resolve [UNAVAIL=return] dns", false),
        ] {
            assert_eq!(super::falls_back_on_dns(nsswitch), expected, "{nsswitch}");
        }
    }
}
