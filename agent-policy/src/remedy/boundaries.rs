//! Refusals for which no rule is suggested, because it would give away more than the one operation.

use std::path::Path;

use agent_common::violation::Kind;

use super::Refused;
use crate::{component_matches, learning::may_reach_host_service};

const KEYRINGS: [&str; 4] = [".gnupg", ".local/share/keyrings", ".local/share/kwalletd", ".password-store"];
/// The files in `.ssh` that hold no private key. A key can have any other name.
const SSH_SETTINGS: [&str; 5] = ["*.pub", "authorized_keys*", "config*", "known_hosts*", "allowed_signers"];

/// What to do instead of changing the policy, if a rule would be unsafe.
pub fn advice(refused: Refused<'_>, kind: Kind) -> Option<&'static str> {
    match (refused, kind) {
        (_, Kind::Metadata) => {
            Some("do that outside the sandbox, as the metadata service hands out the machine's credentials")
        }
        (Refused::File(path, _), Kind::Secret | Kind::SecretProbe) => {
            let path = String::from_utf8_lossy(path);
            let (path, name) = (Path::new(&*path), path.rsplit('/').next()?);
            let is_in = |directory: &&str| path.ancestors().any(|above| above.ends_with(directory));
            if is_in(&".ssh") && !SSH_SETTINGS.iter().any(|pattern| component_matches(pattern, name)) {
                Some(
                    "keep private keys outside: load the key into ssh-agent, and list its socket in network.unixSockets",
                )
            } else {
                (KEYRINGS.iter().any(is_in) || component_matches("ssh_host_*_key", name))
                    .then_some("do that outside the sandbox, as a rule would give away a private key")
            }
        }
        (Refused::Socket(name), Kind::UnixSocket) => may_reach_host_service(&String::from_utf8_lossy(name))
            .then_some("do that outside the sandbox, as that socket's server could run anything on the host"),
        _ => None,
    }
}
