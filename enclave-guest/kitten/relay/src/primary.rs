//! What the relay does as the only program of a primary VM, whichever kernel that has.

use crate::relay::{Board, Relay};
use secmpi_stream::device::{Outcome, Vms};
use secmpi_stream::frame::{self, MAILBOX_SIZE};
use std::io;
use std::process::ExitCode;
use std::time::{Duration, Instant};

/// Nothing wakes the relay for a frame of a VM that owns a core, so it stays awake this long after the last.
const AWAKE: Duration = Duration::from_millis(3);
const BETWEEN_COMMANDS: Duration = Duration::from_millis(100);

/// Answers an operator's line.
pub type Obey<'a> = &'a mut dyn FnMut(&str) -> Result<String, String>;

/// A network card that never blocks. When it is full, it drops a frame.
pub trait Ethernet {
    fn mac(&self) -> io::Result<[u8; 6]>;
    fn send(&self, frame: &[u8]) -> io::Result<()>;
    fn receive(&self, frame: &mut [u8]) -> io::Result<Option<usize>>;
    /// Sleeps until a frame comes, or for up to 10 ms.
    fn wait(&self) -> io::Result<()>;
}

struct Devices<'a, E> {
    vms: Vms,
    card: &'a E,
}

impl<E: Ethernet> Board for Devices<'_, E> {
    fn run(&mut self, vm: u16, place: [u8; 2], frame: &mut [u8; MAILBOX_SIZE]) -> io::Result<Outcome> {
        self.vms.run(vm, place, frame)
    }

    fn pause(&mut self, vm: u16, is_paused: bool) -> io::Result<()> {
        self.vms.pause(vm, is_paused)
    }

    fn deliver(&mut self, vm: u16, frame: &[u8]) -> io::Result<bool> {
        self.vms.deliver(vm, frame)
    }

    fn send(&mut self, frame: &[u8]) -> io::Result<()> {
        self.card.send(frame)
    }

    fn receive(&mut self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        self.card.receive(frame)
    }
}

/// Relays until something fails. The program's last argument lists the secondaries. `attend` never waits.
pub fn main(card: io::Result<impl Ethernet>, attend: impl FnMut(Obey)) -> ExitCode {
    let Err(error) = card.and_then(|card| relay(&card, attend));
    eprintln!("secmpi-relay: failed: {error}");
    ExitCode::FAILURE
}

fn relay(card: &impl Ethernet, mut attend: impl FnMut(Obey)) -> io::Result<std::convert::Infallible> {
    let list = std::env::args().next_back().unwrap_or_default();
    let node = frame::node_of(&card.mac()?).ok_or(io::Error::other("the card's MAC address names no node"))?;
    let relay = Relay::new(Devices { vms: Vms::open()?, card }, node, &list);
    let mut relay = relay.ok_or(io::Error::other("its argument lists no VMs"))?;
    println!("secmpi-relay: node {node} runs {list}");
    let (mut worked, mut attended) = (Instant::now(), Instant::now());
    loop {
        let (is_busy, now) = (relay.turn()?, Instant::now());
        if is_busy {
            worked = now;
        } else if !relay.has_own_cores() || now > worked + AWAKE {
            card.wait()?;
        }
        if now > attended + BETWEEN_COMMANDS {
            attend(&mut |line| relay.command(line));
            attended = now;
        }
    }
}
