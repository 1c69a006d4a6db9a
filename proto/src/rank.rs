//! What a rank and its node's agent say to each other, over the agent's Unix socket.
//!
//! The rank connects and sends [`Report::Hello`]. The agent answers with a [`Grant`], followed by the 32 bytes of the
//! node key's seed. The rank then sends further reports until it exits. Each message is one [frame](crate::frame).
//!
//! A rank cannot make a socket on its host's network, so it gets blank ones over a second connection, to [`SOCKETS`].
//! It sends one byte, 4 or 6. The agent answers with one byte: an errno, or 0 with the socket in `SCM_RIGHTS`.

use crate::routes::Address;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage};
use secmpi_wire::{Roster, Suite};
use serde::{Deserialize, Serialize};
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

/// The variable that holds the socket's path.
pub const SOCKET_VARIABLE: &str = "SECMPI_AGENT_SOCKET";
/// `UCX_TLS` in a job. UCX's `cma` aborts between ranks in user namespaces of their own, so it is off, also where no
/// preload reaches; outside containers the guard turns it on again. The repetition tells this from a user's `^cma`.
pub const ALL_TRANSPORTS: &std::ffi::CStr = c"^cma,cma";
/// The name of the socket that hands out blank TCP sockets, in the directory of the first.
pub const SOCKETS: &str = "sockets";
/// Changes whenever a message of this module does.
pub const VERSION: u32 = 2;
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
    /// The bytes of records sealed and opened since this rank's last report.
    Stats { sealed: u64, opened: u64 },
    /// This rank hears nothing from that node of the roster, or hears it again. A rank that exits takes nothing back.
    Silence { node: usize, is_silent: bool },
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
    let rights = socket.as_ref().map(|socket| [socket.as_fd()]);
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if let Ok(rights) = &rights {
        control.push(SendAncillaryMessage::ScmRights(rights));
    }
    let status = [socket.as_ref().map_or_else(|errno| errno.raw_os_error() as u8, |_| 0)];
    net::sendmsg(stream, &[IoSlice::new(&status)], &mut control, SendFlags::NOSIGNAL | SendFlags::DONTWAIT)?;
    Ok(())
}

/// Gets a blank, non-blocking TCP socket for IPv4 or IPv6 over a blocking connection to [`SOCKETS`].
pub fn ask_for_socket(stream: BorrowedFd, family: u8) -> io::Result<OwnedFd> {
    let gone = |_| io::Error::other("the node's agent is gone");
    retry_on_intr(|| net::send(stream, &[family], SendFlags::NOSIGNAL)).map_err(gone)?;
    let (mut status, mut space) = ([0], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut control = RecvAncillaryBuffer::new(&mut space);
    retry_on_intr(|| net::recvmsg(stream, &mut [IoSliceMut::new(&mut status)], &mut control, RecvFlags::CMSG_CLOEXEC))
        .and_then(|answer| if answer.bytes == 0 { Err(Errno::PIPE) } else { Ok(()) })
        .map_err(gone)?;
    let socket = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut rights) => rights.next(),
        _ => None,
    });
    match status {
        // The kernel drops a descriptor for which this process has no room.
        [0] => socket.ok_or(Errno::MFILE.into()),
        [errno] => Err(io::Error::from_raw_os_error(errno.into())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::io::Read;
    use std::os::unix::net::UnixStream;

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
