//! Keys, roster, handshake and records of sectcp, without I/O. `docs/internals/wire-protocol.md` specifies them.
#![deny(unsafe_code)]

#[allow(unsafe_code)]
mod crypto;
pub mod handshake;
mod identity;
mod keys;
mod packet_keys;
pub mod record;
mod roster;
mod suite;
pub mod tls;

pub use crypto::{KeyMemoryError, random, sha256};
pub use identity::{BadSignature, InterfaceId, JobId, PublicKey, Signature, SigningKey};
pub use packet_keys::packet_keys;
pub use roster::{Assurance, Member, Roster, RosterError, SignedRoster};
pub use suite::Suite;
