//! Bindings to the cryptographic libraries: the only unsafe code of this crate.

mod aead;
#[cfg_attr(feature = "wolfssl", path = "wolfcrypt.rs")]
mod gcm;
#[cfg(has_ring)]
mod gcm_avx2;
mod known_answers;
mod libaegis;
mod locked;
pub(crate) mod signing;
mod sizes;
pub(crate) mod sodium;

pub(crate) use aead::Aead;
pub(crate) use known_answers::self_test;
pub use locked::KeyMemoryError;
pub(crate) use locked::Locked;
pub(crate) use sizes::{NONCE, TAG};
pub use sodium::random;

/// The SHA-256 digest of `data`.
pub fn sha256(data: &[u8]) -> [u8; 32] {
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, data);
    digest.as_ref().try_into().expect("SHA-256 gives 32 bytes")
}
