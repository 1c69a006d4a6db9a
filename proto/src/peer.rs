//! What the agents of a job ask of each other.

use std::ffi::OsString;

use serde::{Deserialize, Serialize};

use crate::distribution::{GetPlan, ReadFiles};
use crate::launch::Launch;
use crate::request::requests;
use crate::stdio::Bytes;

requests! {
    /// Between two nodes, of which one is usually the first.
    PeerRequest {
        Notice => (),
        StartDaemon => (),
        RemoteShell => (),
        ConnectToDaemon => (),
        ConnectToAgent => (),
        OpenVolume => (),
        OpenSync => (),
        Launch => (),
        GetPlan => Bytes,
        ReadFiles => (),
    }
}

requests! {
    /// Between a node and the one whose evidence it carries to the attestation service.
    AttestationRequest {
        Evidence => Bytes,
    }
}

/// A step in the job's life that the other nodes must take too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Notice {
    /// The program is about to start. From now on the node must keep the job, whatever becomes of the owner.
    Start,
    /// The grace period begins.
    Stop,
    /// The job is over, perhaps for this failure.
    End(Option<String>),
    /// The sender has sealed its results, and needs the first node no longer.
    Sealed,
}

/// Runs a launcher's shell command for a daemon. After the reply the node sends [`crate::stdio::Output`].
#[derive(Debug, Serialize, Deserialize)]
pub struct StartDaemon(pub OsString);

/// Runs a command of the job's `ssh`. After the reply the caller sends [`crate::stdio::Input`], and the node
/// [`crate::stdio::Output`].
#[derive(Debug, Serialize, Deserialize)]
pub struct RemoteShell {
    /// The first node passes the request on if this is another.
    pub node: usize,
    /// Without one, the shell reads its commands from its input.
    pub line: Option<OsString>,
}

/// After the reply the stream is joined to this port of a daemon, in a job without a private network.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectToDaemon(pub u16);

/// After the reply the stream is a connection to the agent of this node, for a node that cannot reach it directly.
#[derive(Debug, Serialize, Deserialize)]
pub struct ConnectToAgent(pub usize);

/// After the reply the stream leads to the volume's server.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenVolume;

/// After the reply the stream leads to a helper that lists, sends or receives the files of the private directory.
#[derive(Debug, Serialize, Deserialize)]
pub struct OpenSync;

/// One step of attestation, which is opaque here.
#[derive(Debug, Serialize, Deserialize)]
pub struct Evidence(pub Bytes);
