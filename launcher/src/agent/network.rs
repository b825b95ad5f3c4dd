//! Agent requests that set up routes and sockets between the host and the guest.

use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use slipway_guest::protocol::{RangeRoute, Reply, Request};

use super::{Agent, unexpected};

impl Agent {
    async fn have_done(&self, request: Request) -> Result<()> {
        match self.ask(request).await?.0 {
            Reply::Done => Ok(()),
            _ => Err(unexpected()),
        }
    }

    /// Adds the firewall rules that admit the host's clients through the network device.
    pub async fn admit_clients(&self) -> Result<()> {
        self.have_done(Request::AdmitClients).await
    }

    pub async fn route_ranges(&self, routes: Vec<RangeRoute>) -> Result<()> {
        self.have_done(Request::RouteRanges(routes)).await
    }

    async fn is_so(&self, question: Request) -> Result<bool> {
        match self.ask(question).await?.0 {
            Reply::IsSo(answer) => Ok(answer),
            _ => Err(unexpected()),
        }
    }

    /// Whether the guest routes packets for `client` to the host.
    pub async fn leads_to_the_host(&self, client: IpAddr) -> Result<bool> {
        self.is_so(Request::LeadsToTheHost(client)).await
    }

    pub async fn has_bound(&self, socket: PathBuf) -> Result<bool> {
        self.is_so(Request::HasBound(socket)).await
    }

    pub async fn keep_host_in_reach(&self, pid: u32) -> Result<()> {
        self.have_done(Request::KeepHostInReach(pid)).await
    }

    pub async fn listen_for_host_sockets(&self, paths: Vec<PathBuf>) -> Result<()> {
        self.have_done(Request::HostSockets(paths)).await
    }
}
