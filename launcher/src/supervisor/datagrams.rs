//! Carries UDP into the guest, on one stream for each sender.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use slipway_guest::protocol::Target;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UdpSocket;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::descriptors;
use super::sleep::Sleep;
use crate::agent::Agent;
use crate::platform::sockets::Peers;

/// For each port. Datagrams from further senders are dropped.
const MAX_SENDERS: usize = 1024;
const IDLE_LIMIT: Duration = Duration::from_secs(60);

pub async fn serve(socket: UdpSocket, peers: Peers, agent: Agent, target: Target, sleep: Sleep) {
    let socket = Arc::new(socket);
    let mut senders: HashMap<SocketAddr, mpsc::Sender<Vec<u8>>> = HashMap::new();
    // Ends the conversations with this task, so that the port is free again at once.
    let mut conversations = JoinSet::new();
    loop {
        // A range has thousands of ports, so one that waits holds no buffer.
        let _ = socket.readable().await;
        let mut buffer = Vec::with_capacity(u16::MAX.into());
        let Ok((length, sender)) = socket.try_recv_buf_from(&mut buffer) else { continue };
        while conversations.try_join_next().is_some() {
            senders.retain(|_, inbox| !inbox.is_closed());
        }
        if peers.include(sender) && !senders.contains_key(&sender) && senders.len() < MAX_SENDERS {
            let (inbox, datagrams) = mpsc::channel(32);
            conversations.spawn(converse(
                Arc::clone(&socket),
                sender,
                datagrams,
                agent.clone(),
                target.clone(),
                sleep.clone(),
            ));
            senders.insert(sender, inbox);
        }
        if let Some(inbox) = senders.get(&sender) {
            let _ = inbox.try_send([&(length as u16).to_le_bytes(), &buffer[..length]].concat());
        }
    }
}

async fn converse(
    socket: Arc<UdpSocket>,
    sender: SocketAddr,
    mut datagrams: mpsc::Receiver<Vec<u8>>,
    agent: Agent,
    target: Target,
    sleep: Sleep,
) -> Result<()> {
    let _lease = sleep.lease().await;
    let target =
        if sender.ip().is_loopback() { target } else { Target::ForRemoteClient(target.into()) };
    descriptors::check_room()?;
    let (mut from_guest, mut to_guest) = agent.connect(target).await?.into_split();
    let inward = async {
        while let Ok(Some(framed)) = tokio::time::timeout(IDLE_LIMIT, datagrams.recv()).await {
            to_guest.write_all(&framed).await?;
        }
        Ok(())
    };
    let outward = async {
        while let Ok(length) = from_guest.read_u16_le().await {
            let mut reply = vec![0; length.into()];
            from_guest.read_exact(&mut reply).await?;
            let _ = socket.send_to(&reply, sender).await;
        }
        Ok(())
    };
    tokio::select! { ended = inward => ended, ended = outward => ended }
}
