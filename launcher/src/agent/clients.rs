//! Asks the agent for the origin of a connection that has left the guest.

use std::net::SocketAddr;

use anyhow::Result;
use slipway_guest::protocol::{Flow, Reply, Request, Sender};

use super::{Agent, unexpected};

impl Agent {
    /// The source of `flow` before the network namespace of `pid` masqueraded it.
    pub async fn original_source(&self, pid: u32, flow: Flow) -> Result<Option<SocketAddr>> {
        match self.ask(Request::OriginalSource(pid, flow)).await?.0 {
            Reply::OriginalSource(source) => Ok(source),
            _ => Err(unexpected()),
        }
    }

    pub async fn senders(&self, flow: Flow) -> Result<Vec<Sender>> {
        match self.ask(Request::Senders(flow)).await?.0 {
            Reply::Senders(senders) => Ok(senders),
            _ => Err(unexpected()),
        }
    }
}
