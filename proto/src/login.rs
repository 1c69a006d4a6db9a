//! What passes over a login before TLS begins, or in its place.

use std::fmt;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::path::Path;

use secmpi_wire::{JobId, PublicKey, sha256};

/// All that a node needs of an installation. `bootstrap.sh` asks for each by this name.
pub const NODE_FILES: [&str; 4] =
    ["bin/secmpi-agent", "lib/secmpi/libsecmpi_guard.so", "lib/secmpi/libuct_sectcp.so", crate::volume::PROGRAM];
/// A line, after which no agent will come.
pub const FAILED: &str = "secmpi-agent failed";
const ANNOUNCEMENT: &str = "secmpi-agent at ";

/// Names one build of [`NODE_FILES`], in hexadecimal.
pub fn digest(prefix: &Path) -> io::Result<String> {
    let each = NODE_FILES.iter().map(|file| Ok(sha256(&std::fs::read(prefix.join(file))?)));
    Ok(sha256(each.collect::<io::Result<Vec<_>>>()?.as_flattened()).map(|byte| format!("{byte:02x}")).concat())
}

/// Begins the line `secmpi-get TICKET FILE`, by which a node without an agent asks another's port for one of
/// [`NODE_FILES`]. No TLS record begins so.
pub const GET_FILE: &str = "secmpi-get";

/// Shows that an owner has sent the caller. It travels in clear, and opens nothing but files that are public.
pub fn ticket_for_files(job: JobId) -> String {
    let digest = sha256(&[&b"secmpi ticket for files"[..], &job.0].concat());
    digest[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The line by which an agent says where it listens, if its login cannot carry a session.
#[derive(Clone, Debug, PartialEq)]
pub struct Announcement {
    /// Slurm's name for the node, or `-`.
    pub node: String,
    /// The login vouches for it, as it would for a handshake over its streams.
    pub key: PublicKey,
    pub addresses: Vec<SocketAddr>,
}

impl Announcement {
    pub fn new(node: Option<String>, key: PublicKey, port: u16, ips: impl Iterator<Item = IpAddr>) -> Self {
        Self { node: node.unwrap_or_else(|| "-".into()), key, addresses: ips.map(|ip| (ip, port).into()).collect() }
    }

    pub fn parse(line: &str) -> Option<Self> {
        let mut words = line.strip_prefix(ANNOUNCEMENT)?.split_whitespace();
        let (node, key) = (words.next()?.into(), words.next()?.parse().ok()?);
        Some(Self { node, key, addresses: words.map(|word| word.parse().ok()).collect::<Option<_>>()? })
    }
}

impl fmt::Display for Announcement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{ANNOUNCEMENT}{} {}", self.node, self.key)?;
        self.addresses.iter().try_for_each(|address| write!(f, " {address}"))
    }
}
