//! A thread that serves one queue of the job's device, and some of the peers.
//!
//! Linux sends a socket's packets to the queue on which that socket last got one. So the worker that receives from a
//! peer soon sends to it too, and workers seldom wait for each other.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::runtime::{Builder, Handle};
use tokio::sync::mpsc;
use tokio::task::yield_now;

use crate::outbox::Outbox;
use crate::packet::{self, MAX_PACKET, Route};
use crate::peers::{Peers, Request};

/// After reading this much from the device, the worker looks after its connections.
const BYTES_IN_A_ROW: usize = 192 << 10;
const PACKETS_IN_A_ROW: usize = 64;

/// The thread ends once this is dropped and its sessions have ended.
pub(crate) struct Worker {
    pub device: Arc<OwnedFd>,
    runtime: Handle,
    /// Nothing is ever sent. The thread runs for as long as there is a sender.
    keep_alive: mpsc::Sender<()>,
}

impl Worker {
    pub fn start(device: OwnedFd, peers: Arc<Peers>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let device = Arc::new(device);
        let (keep_alive, mut users) = mpsc::channel(1);
        let worker = Self { device: device.clone(), runtime: runtime.handle().clone(), keep_alive };
        runtime.spawn(async move {
            let Err(error) = forward(device, &peers).await;
            peers.ask(Request::Fail(error));
        });
        std::thread::Builder::new().name("secmpi-network".into()).spawn(move || runtime.block_on(users.recv()))?;
        Ok(worker)
    }

    pub fn spawn(&self, session: impl Future<Output = ()> + Send + 'static) {
        let keep_alive = self.keep_alive.clone();
        self.runtime.spawn(async move {
            session.await;
            drop(keep_alive);
        });
    }
}

/// Sends the job's packets on, until the device fails.
async fn forward(device: Arc<OwnedFd>, peers: &Peers) -> io::Result<std::convert::Infallible> {
    // SAFETY: the descriptor is owned, and never closed or replaced while it is registered.
    let device = unsafe { AsyncFd::register_with_interest(device, Interest::READABLE) }?;
    let mut buffer = vec![0; MAX_PACKET];
    loop {
        let mut readiness = device.readable().await?;
        match forward_batch(device.get_ref(), &mut buffer, peers) {
            Ok(()) => yield_now().await,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => readiness.clear_ready(),
            Err(error) => return Err(error),
        }
    }
}

/// Fails with `WouldBlock` if it has emptied the device.
fn forward_batch(device: &OwnedFd, buffer: &mut [u8], peers: &Peers) -> io::Result<()> {
    let mut batch = Batch(None);
    let mut bytes = 0;
    for _ in 0..PACKETS_IN_A_ROW {
        let length = rustix::io::read(device, &mut *buffer)?;
        let packet = &buffer[..length];
        match packet::route(packet, &peers.addresses) {
            Route::Node(node) => batch.push(peers.outbox(node), packet),
            Route::Refused { answer, wanted } => {
                if let Some(wanted) = wanted {
                    peers.report_blocked(wanted);
                }
                // The kernel takes a packet at once, or drops it as any network may.
                let _ = rustix::io::write(device, &answer);
            }
            Route::Dropped => {}
        }
        bytes += length;
        if bytes >= BYTES_IN_A_ROW {
            break;
        }
    }
    Ok(())
}

/// Packets in a row for one peer. Dropping it sends them.
struct Batch<'a>(Option<&'a Outbox>);

impl<'a> Batch<'a> {
    fn push(&mut self, outbox: &'a Outbox, packet: &[u8]) {
        let is_same_peer = self.0.is_some_and(|current| std::ptr::eq(current, outbox));
        if !is_same_peer {
            *self = Self(Some(outbox));
        }
        outbox.push(packet);
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        if let Some(outbox) = self.0 {
            outbox.flush();
        }
    }
}
