//! Why a draft leaves an act out.

/// The gravest come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Objection {
    Metadata,
    Secret,
    PrivateFiles,
    Privilege,
    Socket,
    System,
    Settings,
    Protected,
    Private,
    Resolver,
    LookupOnly,
    Unnameable,
    TooMany,
    WasStopped,
    Isolated,
    Unjudged,
}

impl Objection {
    pub fn text(self) -> &'static str {
        match self {
            Self::Metadata => "A cloud's metadata service, which hands out the node's credentials",
            Self::Secret => "Secrets",
            Self::PrivateFiles => "Closed files that may be private. Add one to files.read only if it is not",
            Self::Privilege => "Tracing, bpf, mounting and other ways out of a sandbox",
            Self::Socket => "Listeners outside the sandbox, which may act with the host's rights",
            Self::System => "The system's folders, where a change can run code on the host",
            Self::Settings => "Settings, hooks and programs that a shell, an editor or git would obey later",
            Self::Protected => "What the policy in force protects, and Paddock's own files",
            Self::Private => "Private addresses. Should a sandbox reach them?",
            Self::Resolver => "Other name servers. Add one to network.resolvers only if it is yours",
            Self::LookupOnly => "Names that led to nothing granted. A query alone can carry data out",
            Self::Unnameable => "Names that no rule can hold exactly",
            Self::TooMany => "More places than a small policy lists",
            Self::WasStopped => "Stopped at the time, and so not learned from",
            Self::Isolated => "Stopped by isolation, whatever a policy says",
            Self::Unjudged => "Not recorded fully enough to judge",
        }
    }
}
