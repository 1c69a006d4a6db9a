//! What a node tells about itself, and what it is told about its job.

use std::ffi::OsString;
use std::fmt;
use std::net::{IpAddr, Ipv6Addr};
use std::path::PathBuf;
use std::str::FromStr;
use std::time::SystemTime;

use secmpi_wire::{JobId, PublicKey, Roster, Signature, SignedRoster, Suite};
use serde::{Deserialize, Serialize};

use crate::fabric::Endpoint;
use crate::routes::Address;

/// The most nodes in a job: the owner and the first node each have a session with every one.
pub const MAX_NODES: usize = 4096;
/// The most outside services that a job may reach.
pub const MAX_ALLOWED: usize = 250;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub hostname: String,
    pub addresses: Vec<Address>,
    /// Where other agents reach this one.
    pub port: u16,
    /// Equal on nodes that share one kernel, and so its processors.
    pub boot_id: String,
    pub processors: usize,
    pub fastest_suite: Suite,
    /// Why the node cannot give the job a private network, if it cannot.
    pub obstacle: Option<String>,
    /// Where the job's private directory must be, on a node that has no mount namespace to put it anywhere.
    pub parent_directory: Option<PathBuf>,
}

/// The job, as every node gets it once all are admitted.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub roster: SignedRoster,
    /// The key that the owner trusts to sign the roster.
    pub signer: PublicKey,
    pub suite: Suite,
    /// In the roster's order.
    pub nodes: Vec<Placement>,
    pub ports: Option<PortRange>,
    pub environment: Vec<(OsString, OsString)>,
    /// The same on every node, since launchers name their own paths to their daemons.
    pub private_directory: PathBuf,
    /// `None` selects the private working directory.
    pub directory: Option<PathBuf>,
    pub umask: u32,
    pub mpirun: Option<PathBuf>,
    /// The program is one mpirun, so a rank's fault is the end of the job.
    pub is_mpirun: bool,
    pub has_private_network: bool,
    /// Each node's carrier, if the job runs on a fabric.
    pub fabric: Option<Vec<Endpoint>>,
    pub ways_out: WaysOut,
    pub times: Times,
    pub attestation: Option<Attestation>,
    /// The job starts in it, whatever `directory` says.
    pub volume: Option<Volume>,
    pub line: Line,
    pub origin: Origin,
    /// By the owner's clock, for a node that has none.
    pub made: SystemTime,
}

impl Plan {
    /// The roster, and the index of the node with `key`, if the plan is for that job of that owner.
    pub fn check(&self, job: JobId, owner: PublicKey, key: PublicKey) -> Result<(Roster, usize), String> {
        let roster = self.roster.verify(&self.signer).map_err(|error| error.to_string())?;
        let refusal = match roster.position(&key) {
            _ if roster.job != job => "the roster is of another job",
            _ if roster.owner != owner => "the roster is of another owner",
            _ if roster.nodes.len() > MAX_NODES || roster.nodes.len() != self.nodes.len() => {
                "the plan does not fit the roster"
            }
            None => "the roster does not list this node",
            Some(node) => return Ok((roster, node)),
        };
        Err(refusal.into())
    }
}

/// What the nodes must know of the owner's machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    /// Where the owner started the job, and so where its results go.
    pub directory: Option<PathBuf>,
    /// The type of that directory's file system, if it is a network file system that the owner has not shared.
    pub closed_file_system: Option<String>,
    /// The shares that exist on the owner's machine. They may be meant for results alone, so a node may lack them.
    pub shares: Vec<PathBuf>,
    /// Variables that must not reach the job, though an agent may have inherited them from the owner.
    pub withheld: Vec<OsString>,
    /// The owner's soft limits in bytes, with `u64::MAX` for unlimited. `None` leaves the node's.
    pub core_limit: Option<u64>,
    pub stack_limit: Option<u64>,
}

/// What mpirun would have read on the owner's machine.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Line {
    /// The default hostfile, where the command line places the ranks itself. Otherwise it lists every node.
    pub default_hosts: Option<String>,
    /// The files that the command line names, each as [`Line::file_name`] in the private directory.
    pub files: Vec<String>,
    /// The programs that it names by a path, and that the owner has but does not stage in.
    pub unstaged_programs: Vec<PathBuf>,
}

impl Line {
    pub fn file_name(index: usize) -> String {
        format!("line{index}")
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Volume {
    pub is_writable: bool,
    /// The seconds between snapshots.
    pub interval: u32,
    /// `fsync` does not wait for the store.
    pub has_lazy_fsync: bool,
}

/// How the nodes have each other attested while the owner is away, in a job that has an attestation service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attestation {
    /// `KEY@HOST:PORT`.
    pub service: String,
    /// The owner's own, which counts beside the service's.
    pub policy: String,
    /// In seconds.
    pub interval: u64,
    /// For each node, the signature of its mandate, and whether its agent stood ready before the job.
    pub nodes: Vec<(Signature, bool)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Placement {
    pub hostname: String,
    /// Those that the job's traffic may use.
    pub addresses: Vec<Address>,
    /// Every address that the node has. A program may know it by any of them.
    pub all_addresses: Vec<IpAddr>,
    pub port: u16,
    /// `None` leaves it to the launcher, which counts the cores.
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
}

/// Where the owner lets the job's data go in clear.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct WaysOut {
    pub allowed: Vec<Service>,
    /// The nodes have no network of their own, so the owner connects to these services.
    pub through_owner: bool,
    pub shared: Vec<PathBuf>,
}

/// In seconds.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Times {
    /// How long an outage is waited out.
    pub patience: u32,
    /// How long the program gets to end after `SIGTERM`.
    pub grace: u32,
    /// How long results wait for an owner who is away.
    pub keep: u32,
}

impl Times {
    /// The grace leaves a third of Slurm's usual 30 s between `SIGTERM` and `SIGKILL` for fetching.
    pub const DEFAULT: Self = Self { patience: 600, grace: 20, keep: 24 * 60 * 60 };
}

/// A TCP service outside the job.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Service {
    /// A name in lower case, or an address.
    pub host: String,
    pub port: u16,
}

impl FromStr for Service {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_name = |host: &str| {
            host.starts_with(|c: char| c.is_ascii_alphanumeric())
                && host.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
        };
        let parse = || {
            let (host, port) = text.trim().rsplit_once(':')?;
            let host = match host.strip_prefix('[') {
                Some(rest) => rest.strip_suffix(']')?.parse::<Ipv6Addr>().ok()?.to_string(),
                None => is_name(host).then(|| host.to_ascii_lowercase())?,
            };
            Some(Self { host, port: port.parse().ok().filter(|&port| port > 0)? })
        };
        parse().ok_or_else(|| "write HOST:PORT, such as licences.example.org:27000 or [fd00::1]:443".into())
    }
}

impl fmt::Display for Service {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// TCP ports, both ends included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortRange {
    pub first: u16,
    pub last: u16,
}

impl FromStr for PortRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first), Ok(last)) if 0 < first && first <= last => Ok(Self { first, last }),
            _ => Err(format!("{text:?} is not a range of ports: write FIRST-LAST, such as 7421-7676")),
        }
    }
}

impl fmt::Display for PortRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.first, self.last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_range_is_ordered_and_has_no_port_zero() {
        assert_eq!("7421-7676".parse(), Ok(PortRange { first: 7421, last: 7676 }));
        assert_eq!("80".parse(), Ok(PortRange { first: 80, last: 80 }));
        for bad in ["", "0-5", "9-8", "1-65536", "a-b"] {
            assert!(bad.parse::<PortRange>().is_err(), "{bad}");
        }
    }

    #[test]
    fn a_service_is_one_host_and_one_port() {
        for (text, shown) in [("Lic.example:27000", "lic.example:27000"), ("[FD00::1]:443", "[fd00::1]:443")] {
            assert_eq!(text.parse::<Service>().unwrap().to_string(), shown);
        }
        for bad in ["host", ":80", "host:0", "fd00::1:443", "a b:1", "a\nb:1", "https://host:443", "27000@host"] {
            assert!(bad.parse::<Service>().is_err(), "{bad}");
        }
    }
}
