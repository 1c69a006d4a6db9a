//! What evidence is bound to: one connection of one job, and the node's owners.

use aws_lc_rs::digest::{SHA256, SHA384, SHA512, digest};
use secmpi_wire::{JobId, PublicKey};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

/// The connection between launcher and agent. Each end fills this in from its own view, never from a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Session {
    pub job: JobId,
    /// The key of the TLS client.
    pub owner: PublicKey,
    /// The key of the TLS server.
    pub node: PublicKey,
    /// The value of [`secmpi_wire::tls::channel_binding`].
    #[serde(with = "hex")]
    pub exporter: [u8; 32],
}

/// When an agent was started, which decides whether a boot measurement covers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Start {
    AtBoot,
    AfterBoot,
}

impl Session {
    /// The 64 bytes that evidence must sign. A TPM quote has room for only the first 32.
    pub(crate) fn binding(&self, nonce: &[u8; 32], owners: &[PublicKey], start: Start) -> [u8; 64] {
        let late = [u8::from(start == Start::AfterBoot)];
        let (job, owner, node, owners) = (&self.job.0, &self.owner.0, &self.node.0, &owners_digest(owners));
        let text = [&b"secmpi evidence v1\0"[..], nonce, &self.exporter, node, job, owner, owners, &late].concat();
        digest(&SHA512, &text).as_ref().try_into().expect("SHA-512 has 64 bytes")
    }
}

/// The value that names a node's owners in SNP host data, and with which its agent extends PCR 15.
pub fn owners_digest(owners: &[PublicKey]) -> [u8; 32] {
    let sorted: BTreeSet<[u8; 32]> = owners.iter().map(|owner| owner.0).collect();
    let text: Vec<u8> = b"secmpi owners v1\0".iter().chain(sorted.iter().flatten()).copied().collect();
    sha256(&text)
}

pub(crate) fn sha256(bytes: &[u8]) -> [u8; 32] {
    digest(&SHA256, bytes).as_ref().try_into().expect("SHA-256 has 32 bytes")
}

pub(crate) fn sha384(bytes: &[u8]) -> [u8; 48] {
    digest(&SHA384, bytes).as_ref().try_into().expect("SHA-384 has 48 bytes")
}
