//! What a rank and its node's agent say to each other, over the agent's Unix socket.
//!
//! The rank connects and sends [`Report::Hello`]. The agent answers with a [`Grant`], followed by the 32 bytes of the
//! node key's seed and a [`SharedCounter`], in which the rank counts the bytes that it encrypts. The rank then sends
//! further reports until it exits. Each message is one [frame](crate::frame).
//!
//! A rank cannot make a socket on its host's network, so it gets blank ones over a second connection, to [`SOCKETS`].
//! It sends one byte, 4 or 6. The agent answers with one byte: an errno, or 0 with the socket in `SCM_RIGHTS`.

use crate::routes::Address;
use rustix::fs::{MemfdFlags, SealFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use secmpi_wire::{Roster, Suite};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU64;

/// The variable that holds the socket's path.
pub const SOCKET_VARIABLE: &str = "SECMPI_AGENT_SOCKET";
/// `UCX_TLS` in a job. UCX's `cma` aborts between ranks in user namespaces of their own, so it is off, also where no
/// preload reaches; outside containers the guard turns it on again. The repetition tells this from a user's `^cma`.
pub const ALL_TRANSPORTS: &std::ffi::CStr = c"^cma,cma";
/// The name of the socket that hands out blank TCP sockets, in the directory of the first.
pub const SOCKETS: &str = "sockets";
/// Changes whenever a message of this module does.
pub const VERSION: u32 = 4;
/// An agent keeps no more than this of a [`Report`]'s text.
pub const MAX_REPORT: usize = 16 << 10;
/// The longest encoded [`Grant`] that a rank accepts.
pub const MAX_GRANT: usize = 64 << 20;

/// All that a rank needs, but for the key, to reach the other ranks of its job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Grant {
    /// Already verified by the agent.
    pub roster: Roster,
    /// This node's index in the roster.
    pub node: usize,
    pub suite: Suite,
    /// Each node's addresses, in the roster's order. Every rank of the job gets the same lists.
    pub addresses: Vec<Vec<Address>>,
    /// The first and last port on which ranks may listen; `None` leaves it to the transport's settings.
    pub ports: Option<(u16, u16)>,
    /// The seconds for which a peer's machine may be silent.
    pub patience: u32,
    /// Whether the rank's only network is the job's own, which the agents encrypt. UCX's tcp is then safe.
    pub has_private_network: bool,
    /// Whether ranks reach each other through their nodes' carriers, and not by TCP.
    pub has_fabric: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Report {
    /// Only sectcp says this, once a process, so a rank that never does has gone without it.
    Hello {
        version: u32,
        /// In `MPI_COMM_WORLD`, if the launcher tells it.
        rank: Option<u32>,
    },
    /// A link failed, and the job must end. The message is a whole sentence that names both peers.
    /// The rank waits two seconds to be ended, and only then prints it and exits by itself.
    Fault { message: String },
    /// The bytes of records sealed since the last such report. Only Kitten's agent makes it, from its rank's counter.
    Stats { sealed: u64 },
    /// This rank hears nothing from that node of the roster, or hears it again. A rank that exits takes nothing back.
    Silence { node: usize, is_silent: bool },
}

/// A number in memory that a rank and its agent both map. The rank adds to it without a system call, and the agent
/// can read it at any time, also after the rank was killed.
pub struct SharedCounter(*const AtomicU64);

// SAFETY: the mapping belongs to the whole process, and is only used through an atomic.
unsafe impl Send for SharedCounter {}
// SAFETY: as above.
unsafe impl Sync for SharedCounter {}

impl SharedCounter {
    const SIZE: usize = size_of::<AtomicU64>();

    /// Makes a counter that starts at zero, and sends it to the rank at the other end of `stream`. It never waits: if
    /// the stream is full, it fails with `WouldBlock` and has sent nothing.
    pub fn hand_out(stream: BorrowedFd) -> io::Result<Self> {
        let file = rustix::fs::memfd_create(c"secmpi-counter", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::fs::ftruncate(&file, Self::SIZE as u64)?;
        // If the rank could shrink the file, the agent would get SIGBUS when it reads the counter.
        rustix::fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let counter = Self::map(file.as_fd())?;
        send_descriptor(stream, Ok(file))?;
        Ok(counter)
    }

    /// Waits for the counter that the agent hands out.
    pub fn receive(stream: BorrowedFd) -> io::Result<Self> {
        Self::map(receive_descriptor(stream)?.as_fd())
    }

    fn map(file: BorrowedFd) -> io::Result<Self> {
        let cannot_shrink = rustix::fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
        let has_room = rustix::fs::fstat(file)?.st_size >= Self::SIZE as i64;
        if !(cannot_shrink && has_room) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the counter is not in a sealed memory file"));
        }
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the kernel chooses the address, so the new mapping replaces nothing.
        let address =
            unsafe { libc::mmap(std::ptr::null_mut(), Self::SIZE, protection, libc::MAP_SHARED, file.as_raw_fd(), 0) };
        if address == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(address.cast()))
    }

    pub fn value(&self) -> &AtomicU64 {
        // SAFETY: the mapping is aligned to a page and lasts as long as `self`, and its file cannot shrink.
        unsafe { &*self.0 }
    }
}

impl Drop for SharedCounter {
    fn drop(&mut self) {
        // SAFETY: `map` made this mapping, and every reference into it has borrowed `self`.
        unsafe { libc::munmap(self.0.cast_mut().cast(), Self::SIZE) };
    }
}

/// Answers the byte `family` on [`SOCKETS`]. It never waits: a rank reads each answer before it asks again.
pub fn hand_out_socket(stream: BorrowedFd, family: u8) -> io::Result<()> {
    let blank =
        |family| net::socket_with(family, SocketType::STREAM, SocketFlags::NONBLOCK | SocketFlags::CLOEXEC, None);
    let socket = match family {
        4 => blank(AddressFamily::INET),
        6 => blank(AddressFamily::INET6),
        _ => Err(Errno::AFNOSUPPORT),
    };
    send_descriptor(stream, socket)
}

/// Gets a blank, non-blocking TCP socket for IPv4 or IPv6 over a blocking connection to [`SOCKETS`].
pub fn ask_for_socket(stream: BorrowedFd, family: u8) -> io::Result<OwnedFd> {
    retry_on_intr(|| net::send(stream, &[family], SendFlags::NOSIGNAL)).map_err(|_| agent_is_gone())?;
    receive_descriptor(stream)
}

fn agent_is_gone() -> io::Error {
    io::Error::other("the node's agent is gone")
}

/// Sends one byte without waiting: an errno, or 0 with the descriptor in `SCM_RIGHTS`.
fn send_descriptor(stream: BorrowedFd, descriptor: Result<OwnedFd, Errno>) -> io::Result<()> {
    let rights = descriptor.as_ref().map(|descriptor| [descriptor.as_fd()]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    let status = match &rights {
        Ok(rights) => {
            control.push(SendAncillaryMessage::ScmRights(rights));
            0
        }
        Err(errno) => errno.raw_os_error() as u8,
    };
    net::sendmsg(stream, &[IoSlice::new(&[status])], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    Ok(())
}

/// Waits for what [`send_descriptor`] sends.
fn receive_descriptor(stream: BorrowedFd) -> io::Result<OwnedFd> {
    let mut status = [0];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = retry_on_intr(|| {
        net::recvmsg(stream, &mut [IoSliceMut::new(&mut status)], &mut control, RecvFlags::CMSG_CLOEXEC)
    });
    if !received.is_ok_and(|message| message.bytes == 1) {
        return Err(agent_is_gone());
    }
    let descriptor = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    match status {
        // The kernel drops a descriptor for which this process has no room.
        [0] => descriptor.ok_or(Errno::MFILE.into()),
        [errno] => Err(io::Error::from_raw_os_error(errno.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::unix::net::UnixStream;
    use std::sync::atomic::Ordering::Relaxed;

    #[test]
    fn the_agent_reads_what_a_rank_that_is_gone_has_counted() {
        let (rank, agent) = UnixStream::pair().unwrap();
        let counter = SharedCounter::hand_out(agent.as_fd()).unwrap();
        SharedCounter::receive(rank.as_fd()).unwrap().value().fetch_add(1234, Relaxed);
        drop(rank);
        assert_eq!(counter.value().load(Relaxed), 1234);
    }

    #[test]
    fn a_rank_cannot_shrink_its_counter() {
        let (rank, agent) = UnixStream::pair().unwrap();
        let counter = SharedCounter::hand_out(agent.as_fd()).unwrap();
        let file = receive_descriptor(rank.as_fd()).unwrap();
        assert_eq!(rustix::fs::ftruncate(file, 0), Err(Errno::PERM));
        assert_eq!(counter.value().load(Relaxed), 0);
    }

    #[test]
    fn a_file_that_could_shrink_is_refused_as_a_counter() {
        let (rank, agent) = UnixStream::pair().unwrap();
        let unsealed = rustix::fs::memfd_create(c"unsealed", MemfdFlags::CLOEXEC).unwrap();
        rustix::fs::ftruncate(&unsealed, 8).unwrap();
        send_descriptor(agent.as_fd(), Ok(unsealed)).unwrap();
        assert_eq!(SharedCounter::receive(rank.as_fd()).err().unwrap().kind(), io::ErrorKind::InvalidData);
    }

    #[test]
    fn one_connection_gives_sockets_and_errors_until_the_agent_is_gone() {
        let (rank, mut agent) = UnixStream::pair().unwrap();
        let agent = std::thread::spawn(move || {
            for _ in 0..2 {
                let mut family = [0];
                agent.read_exact(&mut family).unwrap();
                hand_out_socket(agent.as_fd(), family[0]).unwrap();
            }
        });
        assert_eq!(Errno::from_io_error(&ask_for_socket(rank.as_fd(), 5).unwrap_err()), Some(Errno::AFNOSUPPORT));
        let socket = ask_for_socket(rank.as_fd(), 4).unwrap();
        assert_eq!(net::sockopt::socket_domain(&socket), Ok(AddressFamily::INET));
        assert!(rustix::fs::fcntl_getfl(&socket).unwrap().contains(rustix::fs::OFlags::NONBLOCK));
        agent.join().unwrap();
        assert_eq!(ask_for_socket(rank.as_fd(), 4).unwrap_err().to_string(), "the node's agent is gone");
    }
}
