//! The built-in addresses and paths that every policy starts with.

use std::{net::IpAddr, sync::LazyLock};

use agent_common::violation::Kind;
use ipnet::IpNet;

/// The prefixes that IANA's special-purpose registries mark as not globally reachable, and multicast. The few anycast
/// services inside `192.0.0.0/24` and `2001::/23` are treated like the rest of those blocks.
const PRIVATE: &[(&str, &str)] = &[
    ("0.0.0.0/8", "this network"),
    ("10.0.0.0/8", "private"),
    ("100.64.0.0/10", "carrier-grade NAT"),
    ("127.0.0.0/8", "the host's loopback"),
    ("169.254.0.0/16", "link-local"),
    ("172.16.0.0/12", "private"),
    ("192.0.0.0/24", "protocol assignments"),
    ("192.0.2.0/24", "documentation"),
    ("192.88.99.0/24", "6to4 relays"),
    ("192.168.0.0/16", "private"),
    ("198.18.0.0/15", "benchmarking"),
    ("198.51.100.0/24", "documentation"),
    ("203.0.113.0/24", "documentation"),
    ("224.0.0.0/4", "multicast"),
    ("240.0.0.0/4", "reserved, and broadcast"),
    ("::/96", "IPv4-compatible"),
    ("::1/128", "the host's loopback"),
    ("64:ff9b:1::/48", "local translation"),
    ("100::/64", "discard"),
    ("100:0:0:1::/64", "dummy"),
    ("2001::/23", "protocol assignments"),
    ("2001:db8::/32", "documentation"),
    ("3fff::/20", "documentation"),
    ("5f00::/16", "segment routing"),
    ("fc00::/7", "unique local"),
    ("fe80::/10", "link-local"),
    ("fec0::/10", "site-local"),
    ("ff00::/8", "multicast"),
];

/// Cloud metadata endpoints. They are single addresses, so that only a rule for that exact address allows one.
const METADATA: &[(&str, &str)] = &[
    ("100.100.100.200/32", "Alibaba Cloud metadata"),
    ("168.63.129.16/32", "Azure platform"),
    ("169.254.0.23/32", "Tencent Cloud metadata"),
    ("169.254.42.42/32", "Scaleway metadata"),
    ("169.254.169.252/32", "GKE metadata"),
    ("169.254.169.254/32", "cloud metadata"),
    ("169.254.170.2/32", "ECS task credentials"),
    ("169.254.170.23/32", "EKS pod identity"),
    ("192.0.0.192/32", "Oracle Cloud metadata"),
    ("fd00:42::42/128", "Scaleway metadata"),
    ("fd00:c1::a9fe:a9fe/128", "Oracle Cloud metadata"),
    ("fd00:ec2::23/128", "EKS pod identity"),
    ("fd00:ec2::254/128", "EC2 metadata"),
    ("fd20:ce::254/128", "Google Cloud metadata"),
    ("fe80::a9fe:a9fe/128", "OpenStack metadata"),
];

pub struct Block {
    pub prefix: IpNet,
    pub kind: Kind,
    pub purpose: &'static str,
}

pub static BLOCKS: LazyLock<Vec<Block>> = LazyLock::new(|| {
    let blocks = |list: &'static [(&str, &str)], kind| {
        list.iter().map(move |&(prefix, purpose)| Block {
            prefix: prefix.parse().expect("a valid prefix"),
            kind,
            purpose,
        })
    };
    blocks(METADATA, Kind::Metadata).chain(blocks(PRIVATE, Kind::Private)).collect()
});

pub fn is_metadata(address: IpAddr) -> bool {
    BLOCKS.iter().any(|block| block.kind == Kind::Metadata && block.prefix.contains(&address))
}

/// The directory for credential files.
pub const SECRETS_DIRECTORY: &str = "/etc/paddock/secrets";
/// Where `run` keeps a key from its caller's environment for the proxy.
pub const RUN_SECRETS_DIRECTORY: &str = "/run/paddock/secrets";
/// Paddock's own secrets: those two directories, and the default locations of the daemon's keys and journal.
pub const OWN_SECRETS: [&str; 4] =
    [SECRETS_DIRECTORY, RUN_SECRETS_DIRECTORY, "/var/lib/paddock/proxy", "/var/lib/paddock/journal"];

/// The paths of a pod's credentials, below each of `POD_SECRET_DIRECTORIES`: the path that programs open, and the file that
/// it resolves to, since the kubelet keeps a volume's files in a timestamped directory.
pub const POD_SECRETS: [(&str, &str); 4] = [
    ("kubernetes.io/serviceaccount/token", "kubernetes.io/serviceaccount/*/token"),
    ("eks.amazonaws.com/serviceaccount/token", "eks.amazonaws.com/serviceaccount/*/token"),
    (
        "pods.eks.amazonaws.com/serviceaccount/eks-pod-identity-token",
        "pods.eks.amazonaws.com/serviceaccount/*/eks-pod-identity-token",
    ),
    ("azure/tokens/azure-identity-token", "azure/tokens/*/azure-identity-token"),
];
/// The directories that hold a pod's credentials. In most images the first resolves to the second.
pub const POD_SECRET_DIRECTORIES: [&str; 2] = ["/var/run/secrets", "/run/secrets"];

/// The secrets that a writable container layer lifts for its own files, as packages add users and groups.
pub const PASSWORD_FILES: [&str; 4] = ["/etc/gshadow", "/etc/gshadow-", "/etc/shadow", "/etc/shadow-"];
/// The only directory above a default secret that packages create.
pub const HOST_KEYS_DIRECTORY: &str = "/etc/ssh";

/// Paths that are secret both on the host and in containers.
pub const SYSTEM_SECRETS: &[&str] = &[
    "/etc/gshadow",
    "/etc/gshadow-",
    "/etc/krb5.keytab",
    "/etc/shadow",
    "/etc/shadow-",
    "/etc/ssh/ssh_host_*_key",
    "/proc/keys",
];

/// Generated CA certificate bundles. They never contain a private key, and TLS fails without them.
pub const CERTIFICATE_STORES: &[&str] = &[
    "/etc/ca-certificates/extracted",
    "/etc/pki/ca-trust/extracted",
    "/etc/ssl/cert.pem",
    "/var/lib/ca-certificates",
];
/// The usual names of the files in those.
pub const CERTIFICATE_BUNDLES: [&str; 5] =
    ["ca-bundle.pem", "ca-bundle.trust.crt", "cacerts", "cert.pem", "tls-ca-bundle.pem"];

/// Paths that stay readable under `files.readDefault: deny`. Those in `/run` hold the resolver's configuration and the
/// proxy's certificate.
pub const SYSTEM_DIRECTORIES: &[&str] = &[
    "/bin",
    "/dev",
    "/etc",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/nix/store",
    "/opt",
    "/proc",
    "/run/NetworkManager/resolv.conf",
    agent_sys::TRUST_DIR,
    "/run/resolvconf",
    "/run/systemd/resolve",
    "/sbin",
    "/snap",
    "/sys",
    "/usr",
    "/var/lib/ca-certificates",
];
