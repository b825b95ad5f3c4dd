//! The egress filter. [`Filter::route`] decides on everything that the guest sends.

mod destination;
mod names;
mod policy;
mod proxy;
mod scope;

use std::collections::HashSet;
use std::io;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use smoltcp::wire::IpProtocol;
use socket2::Socket;

pub(crate) use self::destination::is_plain_label;
pub use self::destination::{Destination, Site};
use self::names::ResolvedNames;
use self::policy::Decision;
pub use self::policy::{EgressPolicy, Opening, Restrictions, WEB_PORTS};
pub(crate) use self::proxy::connect as connect_with_message;
pub use self::proxy::{Connection, Event, MAX_EVENTS, ProxyMessage, Verdict};
use self::scope::Scope;
use crate::icmp::Unreachable;
use crate::{Config, DNS_PORT, NAME_PROXY, is_stack_address};

pub(crate) enum Route {
    /// The stack answers by itself: DNS, and pings of the stack's addresses.
    Local,
    /// Connect to this address from the host.
    Dial(SocketAddr),
    /// Hand the connection to the egress proxy. This is used only for TCP.
    Proxy(Connection),
    Refuse(Unreachable),
}

pub(crate) struct Filter {
    policy: EgressPolicy,
    proxy: Option<PathBuf>,
    name_proxy_port: Option<u16>,
    names: Mutex<ResolvedNames>,
    reported: Mutex<HashSet<Event>>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Filter {
    pub fn new(config: &Config) -> Self {
        Self {
            policy: config.egress.clone(),
            proxy: config.egress_proxy.clone(),
            name_proxy_port: config.name_proxy_port,
            names: Mutex::default(),
            reported: Mutex::default(),
        }
    }

    /// Decides where a packet goes. The port is 0 for a protocol without ports, such as ICMP.
    pub fn route(&self, protocol: IpProtocol, dialled: SocketAddr) -> Route {
        if let Some(proxy_port) = self.name_proxy_port
            && (dialled.ip(), protocol) == (NAME_PROXY.into(), IpProtocol::Tcp)
            && [80, 443, proxy_port].contains(&dialled.port())
        {
            return Route::Dial((Ipv4Addr::LOCALHOST, proxy_port).into());
        }
        let has_ports = matches!(protocol, IpProtocol::Tcp | IpProtocol::Udp);
        let is_local = is_stack_address(dialled.ip()) && (!has_ports || dialled.port() == DNS_PORT);
        match (&self.policy, scope::host_address(dialled)) {
            (EgressPolicy::Closed, _) => Route::Refuse(Unreachable::Host),
            _ if is_local => Route::Local,
            (_, None) => Route::Refuse(Unreachable::Host),
            (EgressPolicy::Open, Some(address)) => Route::Dial(address),
            (EgressPolicy::Restricted(restrictions), Some(address)) => {
                let names = lock(&self.names).of(dialled.ip());
                let (decision, events) = restrictions.decide(protocol, dialled, &names);
                events.into_iter().for_each(|event| self.report(event));
                match decision {
                    Decision::Dial => Route::Dial(address),
                    Decision::Proxy { names, is_proxy } => {
                        Route::Proxy(Connection { address, names, is_proxy })
                    }
                    Decision::Refuse => Route::Refuse(Unreachable::Prohibited),
                }
            }
        }
    }

    /// Whether a DNS query may be forwarded whole, rather than reduced to its question.
    pub fn passes_whole_queries(&self) -> bool {
        self.policy.restrictions().is_none_or(|restrictions| restrictions.allowed.is_none())
    }

    /// A DNS query carries its name to the domain's owner, so lookups are filtered as egress too.
    pub fn may_look_up(&self, name: &str) -> bool {
        let may =
            self.policy.restrictions().is_none_or(|restrictions| restrictions.may_look_up(name));
        // Resolvers make reverse lookups automatically, so those are not reported.
        if !may && !name.ends_with(".arpa") {
            let destination = Destination { site: Site::Name(name.into()), port: None };
            self.report(Event { destination, verdict: Verdict::NotListed });
        }
        may
    }

    /// Records that the guest is being told these addresses for `name`.
    pub fn learn(&self, name: &str, addresses: impl FnOnce() -> Vec<IpAddr>) {
        if self.policy.restrictions().is_some() {
            addresses().into_iter().for_each(|address| lock(&self.names).add(address, name));
        }
    }

    /// Connects to the egress proxy, sends `message`, and returns the non-blocking socket.
    pub fn tell_proxy(&self, message: &ProxyMessage) -> io::Result<Socket> {
        proxy::connect(self.proxy.as_ref().ok_or(io::ErrorKind::PermissionDenied)?, message)
    }

    fn report(&self, event: Event) {
        let mut reported = lock(&self.reported);
        if reported.len() < MAX_EVENTS
            && !reported.contains(&event)
            && self.tell_proxy(&ProxyMessage::Event(event.clone())).is_ok()
        {
            reported.insert(event);
        }
    }
}

impl Destination {
    /// Whether the whole range is the host, link-local, private or unroutable.
    pub fn is_private(&self) -> bool {
        self.scopes().is_some_and(|[first, last]| first == last && first != Scope::Public)
    }

    /// Whether it names addresses that only [`Opening::Host`] or [`Opening::LinkLocal`] can open.
    pub fn is_special(&self) -> bool {
        self.is_private() && self.scopes() != Some([Scope::Private; 2])
    }

    /// The scopes of the range's first and last address. A /0 or /1 has none, because it contains
    /// public addresses whatever its ends are.
    fn scopes(&self) -> Option<[Scope; 2]> {
        let Site::Network(network) = self.site else { return None };
        (network.prefix_len() > 1).then(|| [network.network(), network.broadcast()].map(Scope::of))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_policy_reaches_nothing() {
        let config = Config { egress: EgressPolicy::Closed, ..Config::default() };
        let filter = Filter::new(&config);
        for dialled in
            ["192.168.211.1:80", "192.168.211.53:53", "203.0.113.1:80", "[2001:db8::1]:80"]
        {
            for protocol in [IpProtocol::Tcp, IpProtocol::Udp, IpProtocol::Icmp] {
                let route = filter.route(protocol, dialled.parse().unwrap());
                assert!(matches!(route, Route::Refuse(_)), "{protocol} {dialled}");
            }
        }
    }
}
