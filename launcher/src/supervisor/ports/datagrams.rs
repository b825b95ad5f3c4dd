//! Forwards UDP into the guest, with one conversation for each sender.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::Result;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UdpSocket, UnixDatagram, UnixStream};
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::task::JoinSet;

use super::carrier::Carrier;
use super::device::Device;
use crate::model::ports::Protocol;
use crate::platform::sockets::Peers;
use crate::supervisor::descriptors;

/// The limit of senders per port. Datagrams from further senders are dropped.
const MAX_SENDERS: usize = 1024;
/// The limit per port of data that is queued for the guest. Further datagrams are dropped.
const MAX_QUEUED_BYTES: usize = 4 << 20;
/// Added to each datagram's length when it is counted against the queue's limit.
const OVERHEAD_BYTES: usize = 128;
const IDLE_LIMIT: Duration = Duration::from_secs(60);
const FIRST_ANSWER_WAIT: Duration = Duration::from_secs(1);

/// A datagram, with the permit for its space in the queue.
type Queued = (Vec<u8>, OwnedSemaphorePermit);

struct Conversation {
    socket: Arc<UdpSocket>,
    sender: SocketAddr,
    /// Notified of each datagram in either direction.
    activity: Notify,
    has_answer: AtomicBool,
}

pub async fn serve(socket: UdpSocket, peers: Peers, carrier: Arc<Carrier>) {
    let socket = Arc::new(socket);
    let room = Arc::new(Semaphore::new(MAX_QUEUED_BYTES));
    let mut senders: HashMap<SocketAddr, mpsc::UnboundedSender<Queued>> = HashMap::new();
    // Aborting this task aborts the conversations too, so that the port is freed at once.
    let mut conversations = JoinSet::new();
    loop {
        // A range can have thousands of ports, so an idle port holds no buffer.
        let _ = socket.readable().await;
        let mut datagram = Vec::with_capacity(u16::MAX.into());
        let Ok((length, sender)) = socket.try_recv_buf_from(&mut datagram) else { continue };
        datagram.shrink_to_fit();
        while conversations.try_join_next().is_some() {
            senders.retain(|_, queue| !queue.is_closed());
        }
        if peers.include(sender) && !senders.contains_key(&sender) && senders.len() < MAX_SENDERS {
            let (queue, queued) = mpsc::unbounded_channel();
            let conversation = Conversation {
                socket: Arc::clone(&socket),
                sender,
                activity: Notify::new(),
                has_answer: false.into(),
            };
            conversations.spawn(conversation.run(queued, Arc::clone(&carrier)));
            senders.insert(sender, queue);
        }
        if let Some(queue) = senders.get(&sender)
            && let Ok(permit) =
                Arc::clone(&room).try_acquire_many_owned((length + OVERHEAD_BYTES) as u32)
        {
            let _ = queue.send((datagram, permit));
        }
        // Yields, so that a flood cannot starve the supervisor's other tasks.
        tokio::task::coop::consume_budget().await;
    }
}

impl Conversation {
    async fn run(
        self,
        queued: mpsc::UnboundedReceiver<Queued>,
        carrier: Arc<Carrier>,
    ) -> Result<()> {
        let _lease = carrier.sleep.lease().await;
        descriptors::check_room()?;
        let exchange = async {
            match carrier.by_device(self.sender).await {
                Some((device, request)) => {
                    let exchange = self.with_device(queued, device.converse(request).await?);
                    tokio::select! {
                        ended = exchange => ended,
                        never = self.restore_rules_if_silent(device) => never,
                    }
                }
                None => {
                    self.with_agent(queued, carrier.by_agent(self.sender, Protocol::Udp).await?)
                        .await
                }
            }
        };
        let until_idle = async {
            while tokio::time::timeout(IDLE_LIMIT, self.activity.notified()).await.is_ok() {}
        };
        tokio::select! { ended = exchange => ended, () = until_idle => Ok(()) }
    }

    /// A flushed firewall drops datagrams, and only the lack of an answer shows that.
    async fn restore_rules_if_silent(&self, device: &Device) -> Result<()> {
        tokio::time::sleep(FIRST_ANSWER_WAIT).await;
        if !self.has_answer.load(Ordering::Relaxed) {
            device.restore_rules().await;
        }
        std::future::pending().await
    }

    async fn answer(&self, datagram: &[u8]) {
        self.has_answer.store(true, Ordering::Relaxed);
        self.activity.notify_one();
        let _ = self.socket.send_to(datagram, self.sender).await;
    }

    async fn with_device(
        &self,
        mut queued: mpsc::UnboundedReceiver<Queued>,
        guest: UnixDatagram,
    ) -> Result<()> {
        let inward = async {
            while let Some((datagram, _room)) = queued.recv().await {
                self.activity.notify_one();
                guest.send(&datagram).await?;
            }
            Ok(())
        };
        let outward = async {
            loop {
                let mut datagram = Vec::with_capacity(u16::MAX.into());
                guest.recv_buf(&mut datagram).await?;
                self.answer(&datagram).await;
            }
        };
        tokio::select! { ended = inward => ended, ended = outward => ended }
    }

    async fn with_agent(
        &self,
        mut queued: mpsc::UnboundedReceiver<Queued>,
        guest: UnixStream,
    ) -> Result<()> {
        let (mut from_guest, mut to_guest) = guest.into_split();
        let inward = async {
            while let Some((datagram, _room)) = queued.recv().await {
                self.activity.notify_one();
                to_guest
                    .write_all(&[&(datagram.len() as u16).to_le_bytes()[..], &datagram].concat())
                    .await?;
            }
            Ok(())
        };
        let outward = async {
            while let Ok(length) = from_guest.read_u16_le().await {
                let mut datagram = vec![0; length.into()];
                from_guest.read_exact(&mut datagram).await?;
                self.answer(&datagram).await;
            }
            Ok(())
        };
        tokio::select! { ended = inward => ended, ended = outward => ended }
    }
}
