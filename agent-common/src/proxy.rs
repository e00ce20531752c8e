//! What the programs and the proxy tell each other.

use crate::{network::Endpoint, plain, programs::ProgramTags, record::Process};

/// The packet mark of a frame of gVisor's that is for the proxy. Policy routing delivers it locally.
pub const TO_PROXY_MARK: u32 = 0xadc1;

plain! {
    /// Identifies a connection to the proxy by its SYN. The source alone is not enough, as addresses repeat
    /// between network namespaces, but no workload can guess another's sequence number.
    pub struct ProxyConnectionKey {
        pub from: Endpoint,
        pub sequence: u32,
    }
}

plain! {
    /// The origin of a connection to the proxy.
    pub struct ProxyConnection {
        pub sandbox: u64,
        /// The destination that the workload asked for. It is all zeroes unless the connection was redirected.
        pub original: Endpoint,
        pub spare: u32,
        pub process: Process,
        /// Those of the process that called `connect`.
        pub programs: ProgramTags,
    }
}

impl ProxyConnection {
    pub const NONE: Self = zerocopy::transmute!([0_u8; size_of::<ProxyConnection>()]);
}
