//! Real relays on stand-in boards, joined by a cable that can lose, repeat, reorder and alter frames.

use secmpi_relay::{Board, Relay};
use secmpi_stream::device::Outcome;
use secmpi_stream::frame::{self, MAILBOX_SIZE, Packet};
use secmpi_stream::{Address, Carrier, Stack};
use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// Takes a frame, and gives what arrives.
type Cable = Box<dyn FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send>;

#[derive(Default)]
struct Vm {
    mailbox: Option<Vec<u8>>,
    sent: VecDeque<Vec<u8>>,
    down: bool,
}

struct Hardware {
    vms: BTreeMap<Address, Vm>,
    cards: BTreeMap<u16, VecDeque<Vec<u8>>>,
    cable: Cable,
}

/// Nodes 1 and 2 have two VMs each. Node 0 stands for the owner's machine.
#[derive(Clone)]
pub struct World {
    hardware: Arc<Mutex<Hardware>>,
    relays: Arc<Mutex<Vec<Relay<StandIn>>>>,
}

struct StandIn(Arc<Mutex<Hardware>>, u16);

impl World {
    pub fn new(cable: impl FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send + 'static) -> Self {
        let hardware =
            Arc::new(Mutex::new(Hardware { vms: BTreeMap::new(), cards: BTreeMap::new(), cable: Box::new(cable) }));
        let relays =
            (0..3).map(|node| Relay::new(StandIn(hardware.clone(), node), node, "a:1:0,b:1:0").unwrap()).collect();
        Self { hardware, relays: Arc::new(Mutex::new(relays)) }
    }

    pub fn stack(&self, address: Address) -> Stack {
        static LIVES: AtomicU32 = AtomicU32::new(0);
        Stack::new(self.mailbox(address), LIVES.fetch_add(1000, Relaxed))
    }

    pub fn mailbox(&self, address: Address) -> impl Carrier + use<> {
        Mailbox { world: self.clone(), address, frame: Vec::new() }
    }

    pub fn crash(&self, address: Address) {
        self.hardware.lock().unwrap().vms.entry(address).or_default().down = true;
    }
}

/// A cable that mistreats about three frames in `one_in`, the same ones in every run.
pub fn lossy(one_in: u64) -> impl FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send {
    let (mut state, mut held) = (1u64, None);
    move |frame| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        match (state >> 33) % one_in {
            0 => vec![],
            1 => vec![frame.clone(), frame],
            2 => held.replace(frame).into_iter().collect(),
            _ => vec![frame],
        }
    }
}

impl Board for StandIn {
    fn run(&mut self, vm: u16, _: [u8; 2], frame: &mut [u8; MAILBOX_SIZE]) -> io::Result<Outcome> {
        let mut hardware = self.0.lock().unwrap();
        let vm = hardware.vms.entry(Address { node: self.1, vm }).or_default();
        let Some(sent) = vm.sent.pop_front() else { return Ok(if vm.down { Outcome::Down } else { Outcome::Asleep }) };
        frame[..sent.len()].copy_from_slice(&sent);
        // Node 1's VMs behave as if they had rings.
        Ok(if self.1 == 1 && !vm.sent.is_empty() { Outcome::SentOfMany(sent.len()) } else { Outcome::Sent(sent.len()) })
    }

    fn pause(&mut self, _: u16, _: bool) -> io::Result<()> {
        Ok(())
    }

    fn deliver(&mut self, vm: u16, frame: &[u8]) -> io::Result<bool> {
        let mut hardware = self.0.lock().unwrap();
        let mailbox = &mut hardware.vms.entry(Address { node: self.1, vm }).or_default().mailbox;
        let had_room = mailbox.is_none();
        mailbox.get_or_insert_with(|| frame.to_vec());
        Ok(had_room)
    }

    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        let hardware = &mut *self.0.lock().unwrap();
        for frame in (hardware.cable)(frame.to_vec()) {
            if let Some(node) = Packet::from_ethernet(&frame).map(|packet| packet.to.node) {
                hardware.cards.entry(node).or_default().push_back(frame);
            }
        }
        Ok(())
    }

    fn receive(&mut self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        let next = self.0.lock().unwrap().cards.entry(self.1).or_default().pop_front();
        Ok(next.inspect(|next| frame[..next.len()].copy_from_slice(next)).map(|next| next.len()))
    }
}

struct Mailbox {
    world: World,
    address: Address,
    frame: Vec<u8>,
}

impl Carrier for Mailbox {
    fn send(&mut self, to: Address, payload: &[u8]) -> io::Result<()> {
        let mut hardware = self.world.hardware.lock().unwrap();
        hardware.vms.entry(self.address).or_default().sent.push_back(frame::to_mailbox(to, payload));
        Ok(())
    }

    /// The relays have no threads: they run when a VM looks in its mailbox.
    fn receive(&mut self) -> io::Result<Option<(Address, &[u8])>> {
        for relay in self.world.relays.lock().unwrap().iter_mut() {
            while relay.turn()? {}
        }
        let held = self.world.hardware.lock().unwrap().vms.entry(self.address).or_default().mailbox.take();
        self.frame = held.unwrap_or_default();
        Ok(frame::from_mailbox(&self.frame))
    }

    fn wait(&mut self) -> io::Result<()> {
        std::thread::sleep(Duration::from_micros(200));
        Ok(())
    }
}
