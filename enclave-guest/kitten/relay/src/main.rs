//! The first and only program of a Kitten primary. Its argument lists each secondary's cores, as in `1,1,2`.

use secmpi_relay::{Board, Relay};
use secmpi_stream::device::{Card, Outcome, Vms};
use secmpi_stream::frame::{self, MAILBOX_SIZE};
use std::io;

struct Kitten<'a> {
    vms: Vms,
    card: &'a Card,
}

impl Board for Kitten<'_> {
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

fn relay() -> io::Result<()> {
    let (vms, card) = (Vms::open()?, Card::open()?);
    let list = std::env::args().next_back().unwrap_or_default();
    let cores: Vec<u16> = list.split(',').map(str::parse).collect::<Result<_, _>>().map_err(io::Error::other)?;
    let node = frame::node_of(&card.mac()?).ok_or(io::Error::other("the card's MAC address names no node"))?;
    println!("secmpi-relay: node {node} runs {} VMs", cores.len());
    let mut relay = Relay::new(Kitten { vms, card: &card }, node, &cores);
    loop {
        if !relay.turn()? {
            card.wait()?;
        }
    }
}

fn main() -> std::process::ExitCode {
    let Err(error) = relay() else { unreachable!("the relay runs until it fails") };
    eprintln!("secmpi-relay: failed: {error}");
    std::process::ExitCode::FAILURE
}
