//! What the relay does as the only program of a primary VM, whichever kernel that has.

use crate::{Board, Relay};
use secmpi_stream::device::{Outcome, Vms};
use secmpi_stream::frame::{self, MAILBOX_SIZE};
use std::io;
use std::process::ExitCode;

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
    fn run(&mut self, vm: u16, core: u16, frame: &mut [u8; MAILBOX_SIZE]) -> io::Result<Outcome> {
        self.vms.run(vm, core, frame)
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

/// Relays until something fails. The program's last argument lists each secondary's cores, as in `1,1,2`.
pub fn main(card: io::Result<impl Ethernet>) -> ExitCode {
    let Err(error) = card.and_then(|card| relay(&card));
    eprintln!("secmpi-relay: failed: {error}");
    ExitCode::FAILURE
}

fn relay(card: &impl Ethernet) -> io::Result<std::convert::Infallible> {
    let list = std::env::args().next_back().unwrap_or_default();
    let cores: Vec<u16> = list.split(',').map(str::parse).collect::<Result<_, _>>().map_err(io::Error::other)?;
    let node = frame::node_of(&card.mac()?).ok_or(io::Error::other("the card's MAC address names no node"))?;
    let mut relay = Relay::new(Devices { vms: Vms::open()?, card }, node, &cores);
    println!("secmpi-relay: node {node} runs {} VMs", cores.len());
    loop {
        if !relay.turn()? {
            card.wait()?;
        }
    }
}
