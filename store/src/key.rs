//! A volume's master key, and restic's sealing with it: "Keys, Encryption and MAC" in its design document.

use aes256ctr_poly1305aes::Aes256CtrPoly1305Aes;
use aes256ctr_poly1305aes::aead::AeadInPlace;
use serde::{Deserialize, Serialize};
use zeroize::Zeroize;

const NONCE: usize = 16;
const TAG: usize = 16;
/// What sealing adds to a length.
pub(crate) const OVERHEAD: u32 = (NONCE + TAG) as u32;

/// The key of AES-256, then the two halves of Poly1305-AES's.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Key(#[serde(with = "hex")] [u8; 64]);

impl Key {
    #[cfg(any(feature = "create", feature = "fuzzing"))]
    pub(crate) fn from_bytes(bytes: [u8; 64]) -> Self {
        Self(bytes)
    }

    fn cipher(&self) -> Aes256CtrPoly1305Aes {
        Aes256CtrPoly1305Aes::new(self.0[..].into())
    }

    pub(crate) fn seal(&self, clear: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::with_capacity(clear.len() + NONCE + TAG);
        sealed.resize(NONCE, 0);
        aws_lc_rs::rand::fill(&mut sealed).expect("the kernel has random numbers");
        sealed.extend_from_slice(clear);
        let (nonce, text) = sealed.split_at_mut(NONCE);
        let tag = self.cipher().encrypt_in_place_detached(nonce[..].into(), &[], text).expect("the length is small");
        sealed.extend_from_slice(&tag);
        sealed
    }

    pub(crate) fn unseal(&self, mut sealed: Vec<u8>) -> Option<Vec<u8>> {
        let (nonce, rest) = sealed.split_first_chunk_mut::<NONCE>()?;
        let (text, tag) = rest.split_last_chunk_mut::<TAG>()?;
        self.cipher().decrypt_in_place_detached(nonce[..].into(), &[], text, tag[..].into()).ok()?;
        sealed.truncate(sealed.len() - TAG);
        sealed.drain(..NONCE);
        Some(sealed)
    }
}

impl Drop for Key {
    fn drop(&mut self) {
        self.0.zeroize();
    }
}
