//! The carriers of a job, and its ranks, all driven by the test's own thread.

use std::cell::RefCell;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::time::Duration;

use secmpi_carrier::{Carrier, Failure};
use secmpi_fabric::layout::Address;
use secmpi_fabric::{Fabric, FabricStream};
use secmpi_link::{Network, Token};
use secmpi_proto::fabric::{Endpoint, Peers};

use crate::wire::{Adapter, Wire};

pub const PATIENCE: u32 = 8;

pub fn token_of(node: usize) -> u64 {
    0x7051_0000 + node as u64
}

pub struct Cluster {
    pub wire: Rc<RefCell<Wire>>,
    pub carriers: Vec<Carrier<Adapter>>,
}

pub struct Rank {
    pub fabric: Fabric,
    pub address: Address,
}

impl Rank {
    pub fn attach(socket: UnixStream, node: usize) -> Self {
        let fabric = Fabric::attach(socket, |violation| panic!("{violation}")).unwrap();
        Self { address: Address { node: node as u16, port: fabric.port() }, fabric }
    }

    pub fn poll(&mut self) -> Vec<Token> {
        let mut tokens = Vec::new();
        self.fabric.ready(&mut tokens);
        tokens
    }

    /// All that has arrived on one of its streams.
    pub fn read(&mut self, stream: &mut FabricStream) -> Vec<u8> {
        self.poll();
        let mut bytes = Vec::new();
        if let Err(error) = stream.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
        bytes
    }

    /// Writes as much as the stream takes, in writes of `size`, and returns how much that was.
    pub fn write(&mut self, stream: &mut FabricStream, bytes: &[u8], size: usize) -> usize {
        self.poll();
        let mut written = 0;
        while written < bytes.len() {
            match stream.write(&bytes[written..bytes.len().min(written + size)]) {
                Ok(count) => written += count,
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                Err(error) => panic!("{error}"),
            }
        }
        written
    }
}

impl Cluster {
    pub fn new(nodes: usize) -> Self {
        let wire = Rc::default();
        let endpoint = |node| Endpoint { provider: String::new(), address: Vec::new(), token: token_of(node) };
        let carrier = |node| {
            let peers = Peers { endpoints: (0..nodes).map(endpoint).collect(), node, patience: PATIENCE };
            Carrier::new(Adapter::new(&wire), &peers).unwrap()
        };
        Self { carriers: (0..nodes).map(carrier).collect(), wire }
    }

    /// A connection on which the node's carrier has offered a port.
    pub fn socket(&mut self, node: usize) -> UnixStream {
        let (near, far) = UnixStream::pair().unwrap();
        self.carriers[node].open_port(far);
        near
    }

    pub fn rank(&mut self, node: usize) -> Rank {
        Rank::attach(self.socket(node), node)
    }

    /// Runs the carriers until none has work.
    pub fn try_settle(&mut self) -> Result<(), Failure> {
        let (quiet, _other_end) = UnixStream::pair().unwrap();
        let mut idle_rounds = 0;
        while idle_rounds < 2 {
            idle_rounds += 1;
            for carrier in &mut self.carriers {
                carrier.wait(&quiet, Duration::ZERO)?;
                if carrier.poll()? {
                    idle_rounds = 0;
                }
            }
        }
        Ok(())
    }

    pub fn settle(&mut self) {
        self.try_settle().unwrap();
    }

    /// The two ends of a new stream, each with its full window.
    pub fn connect(&mut self, caller: &mut Rank, answerer: &mut Rank) -> (FabricStream, FabricStream) {
        let mut dialled = caller.fabric.dial(&answerer.address).unwrap();
        dialled.write_all(b"call").unwrap();
        self.settle();
        assert!(answerer.poll().contains(&Token::LISTENER));
        let mut accepted = answerer.fabric.accept().unwrap();
        let mut call = [0; 4];
        accepted.read_exact(&mut call).unwrap();
        assert_eq!(&call, b"call");
        self.settle();
        caller.poll();
        (dialled, accepted)
    }

    /// Sends `bytes` to a rank that reads all the time, in writes of `size`, and checks that they arrive.
    pub fn transfer(
        &mut self,
        (sender, outgoing): (&mut Rank, &mut FabricStream),
        (receiver, incoming): (&mut Rank, &mut FabricStream),
        bytes: &[u8],
        size: usize,
    ) {
        let mut sent = 0;
        let mut received = Vec::new();
        while received.len() < bytes.len() {
            sent += sender.write(outgoing, &bytes[sent..], size);
            self.settle();
            let arrived = receiver.read(incoming);
            assert!(!arrived.is_empty(), "the stream stalls after {} bytes", received.len());
            received.extend(arrived);
            self.settle();
        }
        assert!(received == bytes, "other bytes have arrived");
    }
}

/// Bytes in which a misplaced block shows.
pub fn pattern(length: usize) -> Vec<u8> {
    let period = Vec::from_iter((0..100_003u32).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8));
    let mut bytes = period.repeat(length / period.len() + 1);
    bytes.truncate(length);
    bytes
}
