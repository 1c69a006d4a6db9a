//! Moving segments between the ports' rings and the device. Nothing here waits.

use std::collections::BTreeMap;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;
use secmpi_fabric::layout::{Address, OUTGOING, PORT_SIZE, Violation};
use secmpi_fabric::shared::SharedMemory;
use secmpi_proto::descriptors::send_descriptors;
use secmpi_proto::fabric::{Peers, Report};
use secmpi_proto::frame;

use crate::device::{Buffer, Completion, Device, SendTicket, Sleep};
use crate::envelope::{Envelope, Kind};
use crate::failure::Failure;
use crate::node::{Liveness, Node, Outgoing};
use crate::pool::{Pool, Segment};
use crate::port::Port;

const MAX_PORTS: usize = 4096;
/// The sends to one node that the device may have at once, so that a node which is cut off leaves room for the others.
const MAX_IN_FLIGHT: usize = 64;
/// The bytes from one node that may wait for an earlier datagram.
const MAX_EARLY: usize = 256 << 20;
/// A datagram for a closed port is answered only while the queue to its sender is shorter than this.
const MAX_QUEUE_FOR_ANSWERS: usize = 1 << 16;
/// The longest sleep while the device must be asked again, as it must while it connects.
const NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug, Default)]
pub struct Statistics {
    /// The bytes that the carrier has copied, because a rank did not keep up.
    pub bytes_copied: u64,
    pub datagrams_of_strangers: u64,
}

/// A port that its rank has yet to be told of.
struct NewPort<R> {
    number: u16,
    memory: Rc<SharedMemory>,
    region: Rc<R>,
    /// The rank maps the memory from this.
    file: OwnedFd,
}

pub struct Carrier<D: Device> {
    device: D,
    pool: Pool<D::Region>,
    ports: BTreeMap<u16, Port<D::Region>>,
    last_port: u16,
    nodes: Vec<Node>,
    /// The nodes for which something waits to be sent.
    listed: Vec<usize>,
    own_node: u16,
    token: u64,
    patience: u32,
    datagrams_of_strangers: u64,
    /// A list that each poll reuses.
    completions: Vec<Completion>,
}

impl<D: Device> Carrier<D> {
    pub fn new(mut device: D, peers: &Peers) -> Result<Self> {
        let mut pool = Pool::new(&mut device)?;
        pool.post_receives(&mut device)?;
        Ok(Self {
            device,
            pool,
            ports: BTreeMap::new(),
            last_port: 0,
            nodes: peers.endpoints.iter().map(|endpoint| Node::new(endpoint.token)).collect(),
            listed: Vec::new(),
            own_node: peers.node.try_into()?,
            token: peers.endpoints[peers.node].token,
            patience: peers.patience,
            datagrams_of_strangers: 0,
            completions: Vec::new(),
        })
    }

    pub fn statistics(&self) -> Statistics {
        Statistics { bytes_copied: self.pool.bytes_copied, datagrams_of_strangers: self.datagrams_of_strangers }
    }

    /// Offers a port to the rank at the other end of `socket`, or tells it why there is none.
    pub fn open_port(&mut self, mut socket: UnixStream) {
        let made = self.make_port();
        let answer = made.as_ref().map(|port| port.number).map_err(|error| format!("{error:#}"));
        // A new socket has room for the answer. So these calls fail only if the rank is gone, and needs no port.
        let is_answered = socket.set_nonblocking(true).is_ok() && socket.write_all(&frame::encode(&answer)).is_ok();
        if let Ok(NewPort { number, memory, region, file }) = made
            && is_answered
            && send_descriptors(&socket, &[file.as_fd(), self.pool.file()]).is_ok()
        {
            self.ports.insert(number, Port::new(memory, region, socket.into()));
        }
    }

    fn make_port(&mut self) -> Result<NewPort<D::Region>> {
        ensure!(self.ports.len() < MAX_PORTS, "the node's ranks have {MAX_PORTS} workers open already");
        // A number is used again as late as possible, since datagrams for its last owner may be under way.
        self.last_port = self.last_port.wrapping_add(1);
        while self.ports.contains_key(&self.last_port) {
            self.last_port = self.last_port.wrapping_add(1);
        }
        let (memory, file) = SharedMemory::create(c"secmpi-rings", PORT_SIZE).context("cannot make shared memory")?;
        let memory = Rc::new(memory);
        let region = self.device.register(&memory, OUTGOING.start..OUTGOING.start + OUTGOING.capacity)?;
        Ok(NewPort { number: self.last_port, memory, region, file })
    }

    /// Does all that can be done at once. Returns whether that was anything.
    pub fn poll(&mut self) -> Result<bool, Failure> {
        let mut has_worked = self.serve_ports()?;
        has_worked |= self.send_all()?;
        has_worked |= self.take_completions()?;
        self.pool.post_receives(&mut self.device)?;
        Ok(has_worked)
    }

    fn serve_ports(&mut self) -> Result<bool, Failure> {
        let mut has_worked = false;
        for (&number, port) in self.ports.iter_mut().filter(|(_, port)| !port.is_closed) {
            has_worked |= port.tend(&mut self.pool)?;
            // Nothing is released meanwhile, so this ends after one ring's worth at the latest.
            while let Some(departure) = port.take_departure()? {
                let index = usize::from(departure.to.node);
                let node = self.nodes.get_mut(index).ok_or(Violation::Frame)?;
                let envelope = node.number(Kind::Segment, self.own_node, number, departure.to.port);
                port.memory.write(departure.offset, &envelope.encode());
                node.queue.push_back(Outgoing::Segment { port: number, departure });
                list(&mut self.listed, index, node);
                has_worked = true;
            }
        }
        Ok(has_worked)
    }

    fn send_all(&mut self) -> Result<bool, Failure> {
        let mut has_worked = false;
        let mut at = 0;
        while let Some(&index) = self.listed.get(at) {
            self.send_signals(index);
            let sent = self.send_queue(index);
            has_worked |= sent.map_err(|error| Failure::Link { node: index, why: format!("{error:#}") })?;
            let node = &mut self.nodes[index];
            node.is_listed = !node.queue.is_empty() || node.owes_probe || node.owes_acknowledgement;
            if node.is_listed {
                at += 1;
            } else {
                self.listed.swap_remove(at);
            }
        }
        Ok(has_worked)
    }

    /// A signal that fails is dropped, since the next probe makes up for it.
    fn send_signals(&mut self, index: usize) {
        let node = &mut self.nodes[index];
        let mut is_busy = |envelope: Envelope| matches!(self.device.inject(index, &envelope.encode()), Ok(false));
        if node.owes_acknowledgement {
            node.owes_acknowledgement = is_busy(node.signal(Kind::Acknowledgement, self.own_node));
        }
        if node.owes_probe {
            node.owes_probe = is_busy(node.signal(Kind::Probe, self.own_node));
        }
    }

    /// Returns whether the device took anything.
    fn send_queue(&mut self, index: usize) -> Result<bool> {
        let node = &mut self.nodes[index];
        let waiting_before = node.queue.len();
        while node.in_flight < MAX_IN_FLIGHT
            && let Some(outgoing) = node.queue.front()
        {
            let is_taken = match outgoing {
                Outgoing::Gone(envelope) => self.device.inject(index, &envelope.encode())?,
                Outgoing::Segment { port, departure } => {
                    let region = &self.ports[port].region;
                    let buffer = Buffer { region, offset: departure.offset, length: departure.length };
                    let ticket = SendTicket { node: index, port: *port, frame: departure.frame };
                    let is_taken = self.device.send(buffer, ticket)?;
                    node.in_flight += usize::from(is_taken);
                    is_taken
                }
            };
            if !is_taken {
                break;
            }
            node.queue.pop_front();
        }
        Ok(node.queue.len() < waiting_before)
    }

    fn take_completions(&mut self) -> Result<bool, Failure> {
        let mut completions = std::mem::take(&mut self.completions);
        self.device.poll(&mut completions)?;
        let has_worked = !completions.is_empty();
        for completion in completions.drain(..) {
            match completion {
                Completion::Received { slot, length } => self.take_datagram(slot, length)?,
                Completion::Sent(ticket) => self.note_sent(ticket),
                Completion::SendFailed(ticket, why) => return Err(Failure::Link { node: ticket.node, why }),
            }
        }
        self.completions = completions;
        Ok(has_worked)
    }

    fn note_sent(&mut self, ticket: SendTicket) {
        self.nodes[ticket.node].in_flight -= 1;
        let port = self.ports.get_mut(&ticket.port).expect("a port stays while it sends");
        port.note_sent(ticket.frame);
        if port.is_closed && !port.is_sending() {
            self.ports.remove(&ticket.port);
        }
    }

    fn take_datagram(&mut self, slot: u16, length: usize) -> Result<(), Failure> {
        let Some((envelope, segment)) = self.pool.open(slot, length) else {
            self.datagrams_of_strangers += 1;
            return Ok(());
        };
        let index = usize::from(envelope.from_node);
        let Some(node) = self.nodes.get_mut(index).filter(|_| envelope.token == self.token) else {
            self.datagrams_of_strangers += 1;
            self.pool.discard(segment);
            return Ok(());
        };
        match envelope.kind {
            Kind::Probe => {
                node.owes_acknowledgement = true;
                list(&mut self.listed, index, node);
            }
            Kind::Acknowledgement => node.acknowledge(envelope.sequence),
            Kind::Segment | Kind::Gone if node.has_seen(envelope.sequence) => {}
            Kind::Segment | Kind::Gone => return self.put_in_order(envelope, segment),
        }
        self.pool.discard(segment);
        Ok(())
    }

    fn put_in_order(&mut self, envelope: Envelope, segment: Segment) -> Result<(), Failure> {
        let index = usize::from(envelope.from_node);
        let node = &mut self.nodes[index];
        if envelope.sequence > node.expected {
            if node.early_cost > MAX_EARLY {
                return Err(Failure::Link { node: index, why: "a datagram was lost".into() });
            }
            let segment = if self.pool.has_spare() { segment } else { Segment::Copied(self.pool.copy_out(segment)) };
            node.keep_early(envelope, segment);
            return Ok(());
        }
        let mut next = Some((envelope, segment));
        while let Some((envelope, segment)) = next {
            self.nodes[index].expected += 1;
            self.deliver(envelope, segment)?;
            next = self.nodes[index].take_due();
        }
        Ok(())
    }

    fn deliver(&mut self, envelope: Envelope, segment: Segment) -> Result<(), Failure> {
        let sender = Address { node: envelope.from_node, port: envelope.from_port };
        if envelope.kind == Kind::Gone {
            self.pool.discard(segment);
            return self.ports.values_mut().filter(|port| !port.is_closed).try_for_each(|port| port.tell_gone(sender));
        }
        if let Some(port) = self.ports.get_mut(&envelope.to_port).filter(|port| !port.is_closed) {
            return port.deliver(sender, segment, &mut self.pool);
        }
        self.pool.discard(segment);
        if self.nodes[usize::from(sender.node)].queue.len() < MAX_QUEUE_FOR_ANSWERS {
            self.announce_gone(envelope.to_port, sender.node.into());
        }
        Ok(())
    }

    fn announce_gone(&mut self, port: u16, index: usize) {
        let node = &mut self.nodes[index];
        let envelope = node.number(Kind::Gone, self.own_node, port, 0);
        node.queue.push_back(Outgoing::Gone(envelope));
        list(&mut self.listed, index, node);
    }

    /// What the rank has put into its ring is still sent, and its peers hear of its end after that.
    fn close_port(&mut self, number: u16) -> Result<(), Failure> {
        self.serve_ports()?;
        let port = self.ports.get_mut(&number).expect("it was just polled");
        port.close(&mut self.pool);
        let contacts = std::mem::take(&mut port.contacts);
        if !port.is_sending() {
            self.ports.remove(&number);
        }
        contacts.into_iter().for_each(|node| self.announce_gone(number, node.into()));
        Ok(())
    }

    /// Call this once a second. Returns what the agent must be told.
    pub fn tick(&mut self) -> Result<Vec<Report>, Failure> {
        let mut reports = Vec::new();
        for (index, node) in self.nodes.iter_mut().enumerate() {
            let liveness = node.tick(self.patience);
            if liveness == Liveness::Lost {
                let why = format!("what was sent has not arrived within {} s", self.patience);
                return Err(Failure::Link { node: index, why });
            }
            let is_silent = liveness == Liveness::Silent;
            if is_silent != std::mem::replace(&mut node.is_silent, is_silent) {
                reports.push(Report::Silence { node: index, is_silent });
            }
            if node.owes_probe {
                list(&mut self.listed, index, node);
            }
        }
        Ok(reports)
    }

    /// Sleeps until there may be work or `other` is readable, for at most `limit`, and closes the ports whose ranks
    /// are gone. Returns whether `other` is readable.
    pub fn wait(&mut self, other: impl AsFd, mut limit: Duration) -> Result<bool, Failure> {
        let means_to_sleep = !limit.is_zero();
        if means_to_sleep {
            self.ports.values().for_each(Port::announce_sleep);
            if self.poll()? {
                limit = Duration::ZERO;
            } else if !self.listed.is_empty() {
                limit = limit.min(NAP);
            }
        }

        let open_ports = || self.ports.iter().filter(|(_, port)| !port.is_closed);
        let mut sources = vec![PollFd::new(&other, PollFlags::IN)];
        sources.extend(open_ports().map(|(_, port)| PollFd::new(&port.doorbell, PollFlags::IN)));
        if !limit.is_zero() {
            match self.device.prepare_to_sleep() {
                Sleep::Refused => limit = Duration::ZERO,
                Sleep::Until(descriptor) => sources.push(PollFd::from_borrowed_fd(descriptor, PollFlags::IN)),
                Sleep::Briefly => limit = limit.min(NAP),
            }
        }
        let timeout = Timespec::try_from(limit).context("the sleep is too long")?;
        match rustix::event::poll(&mut sources, Some(&timeout)) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(errno) => return Err(anyhow::Error::new(errno).context("cannot wait for the ranks").into()),
        }

        let is_readable = |source: &PollFd| !source.revents().is_empty();
        let is_other_readable = is_readable(&sources[0]);
        let mut departed = Vec::new();
        for ((&number, port), source) in open_ports().zip(&sources[1..]) {
            if means_to_sleep {
                port.doorbell.announce_waking();
            }
            if is_readable(source) && !port.doorbell.silence() {
                departed.push(number);
            }
        }
        departed.into_iter().try_for_each(|number| self.close_port(number))?;
        Ok(is_other_readable)
    }
}

#[inline]
fn list(listed: &mut Vec<usize>, index: usize, node: &mut Node) {
    if !std::mem::replace(&mut node.is_listed, true) {
        listed.push(index);
    }
}
