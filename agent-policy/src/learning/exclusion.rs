//! The reasons why a draft does not grant an attempt.

/// The most serious reasons come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exclusion {
    Metadata,
    Secret,
    PrivateFiles,
    Privilege,
    Socket,
    System,
    Settings,
    Protected,
    Program,
    Private,
    Resolver,
    LookupOnly,
    Inexpressible,
    TooMany,
    WasDenied,
    Isolated,
    NotEvaluated,
}

impl Exclusion {
    pub fn text(self) -> &'static str {
        match self {
            Self::Metadata => "A cloud's metadata service, which hands out the node's credentials",
            Self::Secret => "Secrets",
            Self::PrivateFiles => {
                "Files that may be private. Add one to files.read only if you know that it is not"
            }
            Self::Privilege => "Tracing, bpf, mounting and other ways out of a sandbox",
            Self::Socket => "Unix sockets outside the sandbox, whose servers may have privileges on the host",
            Self::System => "System directories, where a change can run code on the host",
            Self::Settings => {
                "Settings, hooks and programs that a shell, an editor or git would later load or execute"
            }
            Self::Protected => "What the policy in force protects, and Paddock's own files",
            Self::Program => "Programs that the policy in force denies, or that a sandbox could have written",
            Self::Private => "Private addresses. Should a sandbox reach them?",
            Self::Resolver => "Other name servers. Add one to network.resolvers only if it is yours",
            Self::LookupOnly => {
                "DNS lookups that led to no granted connection. A query alone can carry data out"
            }
            Self::Inexpressible => "Paths and destinations that no rule can express exactly",
            Self::TooMany => "More paths or destinations than a draft lists",
            Self::WasDenied => "Denied at the time, so not learned from",
            Self::Isolated => "Stopped by isolation, whatever a policy says",
            Self::NotEvaluated => "Not recorded in enough detail to evaluate",
        }
    }
}
