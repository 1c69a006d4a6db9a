//! Packets between the sandbox's device and the sessions with other nodes.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, MutexGuard};

use etherparse::{IpNumber, Ipv4HeaderSlice, TcpHeaderSlice};
use rustix::buffer::spare_capacity;
use secmpi_proto::session::MAX_MESSAGE;
use secmpi_proto::status::Traffic;
use secmpi_session::Pipe;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::addresses::Addresses;
use crate::refusal::refuse;

/// The virtio header, which says what checksum and segmentation a packet still lacks. It travels with the packet, so
/// that neither is ever done.
const OFFLOAD_HEADER: usize = 10;
/// The type of service with which MPI's launchers mark their own packets: network control.
pub const LAUNCHER_TOS: u8 = 0xc0;

/// What the router needs of its agent.
pub trait Events {
    /// Begins a session with a node, which the agent then gives to [`Router::serve`].
    fn open(&self, node: usize) -> Pipe;
    /// The job tried to reach this `HOST:PORT`, which is outside it.
    fn blocked(&self, wanted: String);
}

#[derive(Clone)]
pub struct Router(Arc<Shared>);

struct Shared {
    device: AsyncFd<OwnedFd>,
    addresses: Addresses,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Two nodes that call each other at the same moment have two sessions, and each sends on its own.
    routes: HashMap<usize, Pipe>,
    traffic: Traffic,
}

impl Router {
    /// `device` is a TUN device with virtio headers that does not block.
    pub fn new(device: OwnedFd, addresses: Addresses) -> io::Result<Self> {
        // SAFETY: the descriptor is owned, and never closed or replaced while it is registered.
        let device = unsafe { AsyncFd::register_with_interest(device, Interest::READABLE) }?;
        Ok(Self(Arc::new(Shared { device, addresses, state: Mutex::default() })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("nothing panics while it holds the routes")
    }

    pub fn traffic(&self) -> Traffic {
        self.state().traffic
    }

    /// Sends the job's packets on, until the device fails.
    pub async fn run(&self, events: impl Events) -> io::Error {
        loop {
            let read = self.0.device.async_io(Interest::READABLE, |device| {
                let mut message = Vec::with_capacity(MAX_MESSAGE);
                rustix::io::read(device, spare_capacity(&mut message))?;
                message.shrink_to_fit();
                Ok(message)
            });
            match read.await {
                Ok(message) => self.route(message, &events),
                Err(error) => return error,
            }
        }
    }

    fn route(&self, message: Vec<u8>, events: &impl Events) {
        let Some((packet, header)) = parse(&message) else { return };
        let Some(node) = self.0.addresses.node_at(header.destination_addr()) else {
            let Some(refusal) = refuse(packet) else { return };
            refusal.wanted.into_iter().for_each(|wanted| events.blocked(wanted));
            return self.deliver(&[&[0; OFFLOAD_HEADER][..], &refusal.answer].concat());
        };
        let (size, own_data) = (packet.len() as u64, own_data(packet, &header) as u64);
        let mut state = self.state();
        // As in any router, a full queue drops the packet and so slows its sender. Waiting would let one silent node
        // hold up the traffic to all.
        if state.routes.entry(node).or_insert_with(|| events.open(node)).try_send(message.into()) {
            state.traffic.private_network += size;
            state.traffic.slow_path += own_data;
        }
    }

    /// Hands the packets of a session with `node` to the job, until that session ends.
    pub async fn serve(&self, node: usize, pipe: &Pipe) {
        self.state().routes.entry(node).or_insert_with(|| pipe.clone());
        while let Some(message) = pipe.receive().await {
            if parse(&message).is_some_and(|(_, header)| self.0.addresses.node_at(header.source_addr()) == Some(node)) {
                self.deliver(&message);
            }
        }
    }

    /// The kernel takes a packet at once, or drops it.
    fn deliver(&self, message: &[u8]) {
        let _ = rustix::io::write(&self.0.device, message);
    }
}

fn parse(message: &[u8]) -> Option<(&[u8], Ipv4HeaderSlice<'_>)> {
    let packet = message.get(OFFLOAD_HEADER..)?;
    Some((packet, Ipv4HeaderSlice::from_slice(packet).ok()?))
}

/// How much of a packet is data of the program's own.
fn own_data(packet: &[u8], header: &Ipv4HeaderSlice) -> usize {
    let payload = &packet[header.slice().len()..];
    match header.protocol() {
        _ if header.dcp().value() == LAUNCHER_TOS >> 2 => 0,
        IpNumber::TCP => TcpHeaderSlice::from_slice(payload).map_or(0, |tcp| payload.len() - tcp.slice().len()),
        _ => payload.len(),
    }
}
