//! A TCP port of the host that leads to one VM's agent. Only TLS passes here.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};

use crate::frame::Address;
use crate::segment::AGENT_PORT;
use crate::stack::{Stack, Stream};

/// Beyond this many connections the oldest is dropped. An owner's session then makes another.
const MAX_CONNECTIONS: usize = 64;
const BUFFER: usize = 64 << 10;

pub struct Gate {
    listener: TcpListener,
    vm: Address,
    connections: Vec<OwnerConnection>,
}

struct OwnerConnection {
    owner: TcpStream,
    agent: Stream,
    /// What was read from each and not yet written to the other.
    held: [Vec<u8>; 2],
}

impl Gate {
    pub fn open(address: SocketAddr, vm: Address) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true).map(|()| Self { listener, vm, connections: Vec::new() })
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Moves what can be moved without waiting. Tells whether the VM is still up, as far as anyone knows.
    ///
    /// The owner's connections to a VM that is down stay open until the gate is dropped. So the caller can record why
    /// the VM has stopped before the owner asks.
    pub fn turn(&mut self, stack: &Stack) -> bool {
        while let Ok((owner, _)) = self.listener.accept() {
            if owner.set_nonblocking(true).and_then(|()| owner.set_nodelay(true)).is_ok() {
                self.connections.drain(..self.connections.len() / MAX_CONNECTIONS);
                self.connections.push(OwnerConnection {
                    owner,
                    agent: stack.connect(self.vm, AGENT_PORT),
                    held: Default::default(),
                });
            }
        }
        let mut is_up = true;
        self.connections.retain_mut(|OwnerConnection { owner, agent, held: [inward, outward] }| {
            let moved = pass(agent, outward, owner).and(pass(owner, inward, agent));
            let vm_is_down = moved.as_ref().is_err_and(|error| error.kind() == ErrorKind::HostUnreachable);
            is_up &= !vm_is_down;
            moved.is_ok() || vm_is_down
        });
        is_up
    }
}

/// Fails once `from` has ended, and `to` has all that came before.
fn pass(from: &mut impl Read, held: &mut Vec<u8>, to: &mut impl Write) -> io::Result<()> {
    let mut buffer = [0; BUFFER];
    let Err(error) = (|| -> io::Result<std::convert::Infallible> {
        loop {
            if held.is_empty() {
                let length = Some(from.read(&mut buffer)?).filter(|&length| length > 0);
                held.extend(&buffer[..length.ok_or(ErrorKind::UnexpectedEof)?]);
            }
            held.drain(..to.write(held)?);
        }
    })();
    if error.kind() == ErrorKind::WouldBlock { Ok(()) } else { Err(error) }
}
