//! The maps through which the programs send connections to the proxy, and tell it where each comes from.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use agent_common::{
    dns_cache::DnsCacheKey,
    limits,
    network::{Endpoint, TCP},
    programs::ProgramTags,
    proxy::{ProxyConnection, ProxyConnectionKey},
    record::Process,
};
use agent_policy::NodeAddress;

use crate::{Result, maps::Maps};

/// Where the proxy listens. Each sandbox whose policy needs the proxy may connect there.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ProxyListeners {
    /// The addresses for clients that are configured with a proxy.
    pub explicit: Vec<SocketAddr>,
    /// The loopback port that connections are redirected to, in every network namespace.
    pub transparent_port: Option<u16>,
}

/// The origin of a connection to the proxy.
pub struct ProxyCaller {
    pub sandbox: u64,
    pub process: Process,
    pub programs: ProgramTags,
    /// For a redirected connection, the destination that the workload asked for, and the names that a trusted
    /// resolver gave that address for.
    pub original: Option<(SocketAddr, Vec<String>)>,
}

pub const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];

pub fn set_listeners(maps: &Maps, listeners: &ProxyListeners, node: &[NodeAddress]) -> Result<()> {
    let port = listeners.transparent_port;
    let transparent = port.into_iter().flat_map(|port| LOOPBACKS.map(|address| endpoint(address, port)));
    let explicit = listeners.explicit.iter().flat_map(|listener| endpoints(listener, node));
    // The port comes first, as the programs check the owner of a listener only on that port.
    maps.redirect_port.insert(0, port.unwrap_or(0).into())?;
    maps.proxies.set_keys(&transparent.chain(explicit).take(limits::PROXY_ADDRESSES).collect()).map(drop)
}

/// Each address and port at which a listener can be reached.
fn endpoints(listener: &SocketAddr, node: &[NodeAddress]) -> Vec<Endpoint> {
    let own =
        node.iter().filter_map(|address| if let NodeAddress::Own(own) = address { Some(*own) } else { None });
    let every = LOOPBACKS.into_iter().chain(own);
    let addresses = match listener.ip() {
        any if any.is_unspecified() => every.filter(|own| any.is_ipv6() || own.is_ipv4()).collect(),
        address => vec![address],
    };
    addresses.into_iter().map(|address| endpoint(address, listener.port())).collect()
}

fn endpoint(address: IpAddr, port: u16) -> Endpoint {
    Endpoint { address: address.into(), port, protocol: TCP.into() }
}

pub fn take_caller(maps: &Maps, syn: ProxyConnectionKey) -> Result<Option<ProxyCaller>> {
    let Some(ProxyConnection { sandbox, original, process, programs, .. }) = maps.proxy_callers.take(syn)?
    else {
        return Ok(None);
    };
    if original.protocol == 0 {
        return Ok(Some(ProxyCaller { sandbox, process, programs, original: None }));
    }
    let mut names = Vec::new();
    for slot in 0..limits::NAMES_PER_ADDRESS {
        let entry =
            maps.dns_cache.get(DnsCacheKey { sandbox, address: original.address.unwrapped(), slot })?;
        names.extend(entry.filter(|entry| entry.is_doubtful == 0).map(|entry| entry.name.to_string()));
    }
    Ok(Some(ProxyCaller {
        sandbox,
        process,
        programs,
        original: Some((SocketAddr::new(original.address.into(), original.port), names)),
    }))
}

pub fn take_listener_requests(maps: &Maps) -> Result<Vec<u64>> {
    let sandboxes = maps.listener_requests.keys()?;
    sandboxes.iter().try_for_each(|&sandbox| maps.listener_requests.remove(sandbox))?;
    Ok(sandboxes)
}
