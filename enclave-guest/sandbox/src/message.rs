//! What the host program and init say to each other.
//!
//! A message is one packet of descriptors. The first is a file in memory with the body, so that a command line of any
//! length fits. Each call brings a socket of its own for the reply, so calls neither wait for nor confuse each other.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read, Seek, Write};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::ops::Deref;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType, recvmsg, sendmsg, socketpair,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most queues that the job's TUN device has.
pub(crate) const MAX_QUEUES: usize = 4;
/// The longest message has its body, the TUN device's queues, and two descriptors for a volume.
const ROOM: usize = rustix::cmsg_space!(ScmRights(1 + MAX_QUEUES + 2));

/// A path that need not be UTF-8, as serde wants a `PathBuf` to be.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RawPath(OsString);

impl RawPath {
    pub fn new(path: impl AsRef<Path>) -> Self {
        Self(path.as_ref().into())
    }
}

impl Deref for RawPath {
    type Target = Path;

    fn deref(&self) -> &Path {
        Path::new(&self.0)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Call {
    Write {
        name: String,
        contents: Vec<u8>,
        mode: u32,
    },
    /// Brings the source.
    Copy {
        name: String,
    },
    Link {
        name: String,
        target: RawPath,
    },
    Listen {
        name: String,
    },
    Connect {
        name: String,
    },
    ListenTcp(SocketAddr),
    WatchConnectionAttempts,
    /// Answered with its name.
    UserNamespace,
    /// Answered with [`Found`].
    Inspect(RawPath),
    /// Brings the streams, and is answered with the process ID. Its socket then takes signals, and gives the status.
    Spawn(Program),
    SignalAll {
        signal: i32,
        except: Vec<i32>,
    },
    KillAll,
    /// Answered with whether the job has no process.
    IsEmpty,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Program {
    pub name: OsString,
    pub arguments: Vec<OsString>,
    pub environment: BTreeMap<OsString, OsString>,
    pub directory: RawPath,
    pub umask: u32,
    pub terminal: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Found {
    pub real: RawPath,
    pub is_enterable: bool,
    pub is_writable: bool,
    pub network: Option<String>,
    pub is_shared: bool,
    pub is_memory: bool,
}

/// On the sandbox's own socket, the first reply ends the start, and says whether the job leaves nothing on the node. Any
/// other says why the sandbox has ended.
pub(crate) type Reply<T> = Result<T, String>;

pub(crate) fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub(crate) fn send(socket: impl AsFd, body: &impl Serialize, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut file = File::from(memfd_create(c"secmpi-message", MemfdFlags::CLOEXEC)?);
    file.write_all(&postcard::to_stdvec(body).map_err(io::Error::other)?)?;
    file.rewind()?;
    let descriptors = [&[file.as_fd()], descriptors].concat();
    let mut room = [MaybeUninit::uninit(); ROOM];
    let mut control = SendAncillaryBuffer::new(&mut room);
    assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)), "no message has more descriptors");
    rustix::io::retry_on_intr(|| sendmsg(&socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

pub(crate) fn send_failure(socket: impl AsFd, error: &anyhow::Error) {
    let _ = send(socket, &Reply::<()>::Err(format!("{error:#}")), &[]);
}

/// Fails with `UnexpectedEof` once the other end has closed.
pub(crate) fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<(T, Vec<OwnedFd>)> {
    let (mut byte, mut room) = ([0], [MaybeUninit::uninit(); ROOM]);
    let mut control = RecvAncillaryBuffer::new(&mut room);
    let received = loop {
        match recvmsg(&socket, &mut [IoSliceMut::new(&mut byte)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A reset only says that the other end left something unread. What it sent is still to come.
            Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
            other => break other?,
        }
    };
    if received.bytes == 0 {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    let mut descriptors: Vec<_> = match control.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    };
    if descriptors.is_empty() || received.flags.contains(rustix::net::ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::MFILE.into());
    }
    let mut body = Vec::new();
    File::from(descriptors.remove(0)).read_to_end(&mut body)?;
    Ok((postcard::from_bytes(&body).map_err(io::Error::other)?, descriptors))
}
