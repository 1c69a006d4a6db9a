//! The first and only program of a Kitten primary.

use secmpi_relay::primary::{self, Ethernet};
use secmpi_stream::device::Card;
use std::io;

struct Kitten(Card);

impl Ethernet for Kitten {
    fn mac(&self) -> io::Result<[u8; 6]> {
        self.0.mac()
    }

    fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.0.send(frame)
    }

    fn receive(&self, frame: &mut [u8]) -> io::Result<Option<usize>> {
        self.0.receive(frame)
    }

    fn wait(&self) -> io::Result<()> {
        self.0.wait()
    }
}

fn main() -> std::process::ExitCode {
    primary::main(Card::open().map(Kitten), |_| {})
}
