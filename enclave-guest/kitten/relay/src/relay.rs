//! Gives the secondaries their turns, and routes frames between them and the network.

use secmpi_stream::Address;
use secmpi_stream::device::Outcome;
use secmpi_stream::frame::{self, MAILBOX_SIZE, MAX_ETHERNET, Packet};
use std::collections::VecDeque;
use std::io;

/// Frames that wait for one VM's mailbox. More are dropped, and their streams send them again.
const QUEUE: usize = 256;
/// Frames taken from the network, or from one VM's ring, in one turn.
const BATCH: usize = 64;

/// The hypervisor and the network card.
pub trait Board {
    /// `place` is one of the VM's processors, and the core that the VM owns, or 0.
    fn run(&mut self, vm: u16, place: [u8; 2], frame: &mut [u8; MAILBOX_SIZE]) -> io::Result<Outcome>;
    fn pause(&mut self, vm: u16, is_paused: bool) -> io::Result<()>;
    /// Tells whether the VM's mailbox had room.
    fn deliver(&mut self, vm: u16, frame: &[u8]) -> io::Result<bool>;
    fn send(&mut self, frame: &[u8]) -> io::Result<()>;
    fn receive(&mut self, frame: &mut [u8]) -> io::Result<Option<usize>>;
}

struct Vm {
    name: String,
    vcpus: u8,
    /// The one that it has to itself, or 0.
    core: u8,
    queue: VecDeque<Vec<u8>>,
    is_paused: bool,
    down: bool,
}

pub struct Relay<B> {
    board: B,
    node: u16,
    vms: Vec<Vm>,
}

impl<B: Board> Relay<B> {
    /// `list` has `NAME:PROCESSORS:CORE` for each secondary, with commas between.
    pub fn new(board: B, node: u16, list: &str) -> Option<Self> {
        let vm = |text: &str| {
            let [name, vcpus, core] = text.split(':').collect::<Vec<_>>()[..] else { return None };
            let (name, vcpus, core) = (name.into(), vcpus.parse().ok()?, core.parse().ok()?);
            Some(Vm { name, vcpus, core, queue: VecDeque::new(), is_paused: false, down: false })
        };
        Some(Self { board, node, vms: list.split(',').map(vm).collect::<Option<_>>()? })
    }

    /// Whether some VM may send at any time, since it does not wait for its turn.
    pub fn has_own_cores(&self) -> bool {
        self.vms.iter().any(|vm| vm.core != 0)
    }

    /// Gives each VM one turn. Tells whether any has more to do at once.
    pub fn turn(&mut self) -> io::Result<bool> {
        let mut frame = [0; MAX_ETHERNET];
        for _ in 0..BATCH {
            let Some(length) = self.board.receive(&mut frame)? else { break };
            if let Some(packet) = Packet::from_ethernet(&frame[..length]).filter(|packet| packet.to.node == self.node) {
                self.route(packet)?;
            }
        }
        let mut busy = false;
        let frame = frame.first_chunk_mut().expect("an Ethernet frame is the larger");
        for vm in 0..self.vms.len() as u16 {
            for vcpu in 0..self.vms[usize::from(vm)].vcpus {
                busy |= self.run(vm, vcpu, frame)?;
            }
        }
        Ok(busy)
    }

    fn run(&mut self, vm: u16, vcpu: u8, frame: &mut [u8; MAILBOX_SIZE]) -> io::Result<bool> {
        let (state, from) = (&mut self.vms[usize::from(vm)], Address { node: self.node, vm });
        let place = [vcpu, state.core];
        if state.down || state.is_paused {
            return Ok(false);
        }
        let mut delivered = false;
        while state.queue.front().map_or(Ok(false), |next| self.board.deliver(vm, next))? {
            state.queue.pop_front();
            delivered = true;
        }
        for _ in 0..BATCH {
            match self.board.run(vm, place, frame)? {
                Outcome::Runnable => {}
                Outcome::Asleep => return Ok(delivered),
                Outcome::Sent(length) => self.forward(from, &frame[..length])?,
                Outcome::SentOfMany(length) => {
                    self.forward(from, &frame[..length])?;
                    continue;
                }
                // The other processors are off until the VM's kernel starts them.
                Outcome::Down if vcpu > 0 => return Ok(false),
                Outcome::Down => {
                    let state = &mut self.vms[usize::from(vm)];
                    (state.down, state.queue) = (true, VecDeque::new());
                    self.route(Packet { from, to: Address::OWNER, payload: &[] })?;
                }
            }
            break;
        }
        Ok(true)
    }

    fn forward(&mut self, from: Address, frame: &[u8]) -> io::Result<()> {
        frame::from_mailbox(frame).map_or(Ok(()), |(to, payload)| self.route(Packet { from, to, payload }))
    }

    fn route(&mut self, packet: Packet) -> io::Result<()> {
        if packet.to.node != self.node {
            return self.board.send(&packet.to_ethernet());
        }
        match self.vms.get_mut(usize::from(packet.to.vm)).filter(|vm| !vm.down) {
            Some(vm) if vm.queue.len() < QUEUE => vm.queue.push_back(frame::to_mailbox(packet.from, packet.payload)),
            None if !packet.payload.is_empty() => {
                self.route(Packet { from: packet.to, to: packet.from, payload: &[] })?
            }
            _ => {}
        }
        Ok(())
    }
}

/// What the node's operator can do to the secondaries. It needs no trust: the primary could always stop them.
impl<B: Board> Relay<B> {
    /// Obeys `list`, `start NAME` or `stop NAME`.
    pub fn command(&mut self, line: &str) -> Result<String, String> {
        let (name, is_paused) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["list"] => return Ok(self.listing()),
            [verb @ ("start" | "stop"), name] => (name, verb == "stop"),
            _ => return Err("usage: secmpi-vms list | start NAME | stop NAME".into()),
        };
        let found = (0..).zip(&mut self.vms).find(|(_, vm)| vm.name == name);
        let (number, vm) = found.ok_or_else(|| format!("there is no VM {name:?}; `secmpi-vms list` shows them"))?;
        if vm.down {
            return Err(format!("{name} is down, and only `secmpi vm reset` can boot it again"));
        }
        self.board.pause(number, is_paused).map_err(|error| error.to_string())?;
        vm.is_paused = is_paused;
        Ok(String::new())
    }

    fn listing(&self) -> String {
        let line = |vm: &Vm| {
            let state = [(vm.down, "down"), (vm.is_paused, "stopped")].into_iter().find(|(holds, _)| *holds);
            format!("{} {} on core {}\n", vm.name, state.map_or("running", |(_, word)| word), vm.core)
        };
        self.vms.iter().map(line).collect()
    }
}
