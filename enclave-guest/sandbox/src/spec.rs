//! What the host program asks for, and is told.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::limits::Limits;
use crate::user::User;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Debug, Serialize, Deserialize)]
pub enum Isolation {
    /// No namespace. Seccomp refuses Internet sockets, and Landlock guards network file systems and RDMA devices.
    Bare,
    /// User, mount, PID and IPC namespaces. Seccomp refuses Internet sockets.
    NoNetwork,
    /// Network and UTS namespaces too, whose only way out is a TUN device.
    Full,
}

#[derive(Clone, Debug)]
pub struct Spec {
    pub user: User,
    pub isolation: Isolation,
    /// The job's private directory, as the job sees it.
    pub directory: PathBuf,
    /// Keeps that directory's contents below this one, and not in memory.
    pub backing: Option<PathBuf>,
    /// Where the job may write to a network file system.
    pub shares: Vec<PathBuf>,
    /// Directories that the job may need. Those that the node mounts on demand must be mounted before it starts.
    pub automounts: Vec<PathBuf>,
    /// `Some` exactly with [`Isolation::Full`].
    pub network: Option<Network>,
    /// Mounts a FUSE file system at [`crate::VOLUME`], which the host program must serve.
    pub volume: Option<Volume>,
    pub workplace: Workplace,
    pub limits: Limits,
}

/// A job either works in place, and writes to the node's files as any process does, or leaves nothing on the node. Then
/// it can write only to its own directories and to its shares.
#[derive(Clone, Debug, Default)]
pub struct Workplace {
    /// The job works in place if it can enter this directory.
    pub in_place: Option<PathBuf>,
    /// Directories, such as `/tmp`, where a job that leaves nothing may write files that are erased with it.
    pub scratch: Vec<PathBuf>,
    /// Directories whose files are expected to last. They are read-only even if they lie in a scratch directory.
    pub lasting: Vec<PathBuf>,
    /// A directory that is made for the job if it lies in a scratch directory.
    pub temporary: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub is_writable: bool,
}

/// What the host program serves for the job, each if the [`Spec`] asks for it.
pub struct Devices {
    /// The queues of the TUN device: one for each processor, up to a limit.
    pub tun: Option<Vec<OwnedFd>>,
    /// With the job's `/proc`.
    pub fuse: Option<[OwnedFd; 2]>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Network {
    pub address: Ipv4Addr,
    pub prefix: u8,
    pub hostname: String,
    /// The lines of `/etc/hosts`, beside localhost's.
    pub hosts: Vec<(IpAddr, String)>,
    /// Further addresses that are this node's own.
    pub aliases: Vec<IpAddr>,
    /// The only name server.
    pub resolver: Ipv4Addr,
    pub interfaces: Vec<Interface>,
}

/// A likeness of one of the node's interfaces. It only bears addresses: every packet takes the private network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub hardware_address: Option<[u8; 6]>,
    /// Each with the length of its prefix.
    pub addresses: Vec<(Ipv4Addr, u8)>,
}

#[derive(Debug)]
pub struct Command {
    /// Searched for in the `PATH` of `environment`.
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub environment: BTreeMap<OsString, OsString>,
    pub directory: PathBuf,
    pub umask: u32,
    pub streams: [OwnedFd; 3],
    /// Makes standard input the controlling terminal.
    pub terminal: bool,
}

/// A path as the job finds it.
#[derive(Clone, Debug)]
pub struct Place {
    /// Without symbolic links, if it exists.
    pub real: PathBuf,
    /// Whether the job can enter this directory, or run this file.
    pub is_enterable: bool,
    pub is_writable: bool,
    /// The type of its file system, unless that is known to be local.
    pub network: Option<String>,
    pub is_shared: bool,
    pub is_memory: bool,
}
