//! The keys of one direction of a connection, and their ratchet.

use crate::Suite;
use crate::crypto::{Aead, KeyMemoryError, Locked, NONCE, TAG};
use aws_lc_rs::hkdf;
use zeroize::Zeroizing;

pub(crate) const SECRET: usize = 32;

/// Which of a record's two parts a nonce is for.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Head,
    Body,
}

pub(crate) struct Keys {
    aead: Aead,
    /// The next epoch's secret, then this epoch's IV.
    state: Locked<{ SECRET + NONCE }>,
}

impl Keys {
    pub(crate) fn new(suite: Suite, secret: &[u8; SECRET]) -> Result<Self, KeyMemoryError> {
        let mut keys = Self { aead: Aead::new(suite, &[0; 32])?, state: Locked::new()? };
        keys.state.get_mut()[..SECRET].copy_from_slice(secret);
        keys.ratchet();
        Ok(keys)
    }

    /// Moves to the next epoch. Nothing that remains gives the keys of an earlier one.
    pub(crate) fn ratchet(&mut self) {
        struct Length(usize);
        impl hkdf::KeyType for Length {
            fn len(&self) -> usize {
                self.0
            }
        }
        let state = self.state.get_mut();
        let mut output = Zeroizing::new([0; 32 + SECRET + NONCE]);
        hkdf::Prk::new_less_safe(hkdf::HKDF_SHA256, &state[..SECRET])
            .expand(&[b"sectcp 1 epoch"], Length(output.len()))
            .and_then(|material| material.fill(output.as_mut()))
            .expect("HKDF gives up to 8,160 bytes");
        let (key, rest) = output.split_first_chunk().expect("the key leads the output");
        state.copy_from_slice(rest);
        self.aead.set_key(key);
    }

    #[inline]
    pub(crate) fn seal(&self, record: u64, part: Part, from: Option<&[u8]>, out: &mut [u8]) -> Option<[u8; TAG]> {
        self.aead.seal(&self.nonce(record, part)?, &[], from, out)
    }

    #[inline]
    pub(crate) fn open(&self, record: u64, part: Part, from: Option<&[u8]>, out: &mut [u8], tag: &[u8; TAG]) -> bool {
        self.nonce(record, part).is_some_and(|nonce| self.aead.open(&nonce, &[], from, out, tag))
    }

    /// False in a forked child.
    pub(crate) fn exist(&self) -> bool {
        self.state.get().is_some()
    }

    #[inline]
    fn nonce(&self, record: u64, part: Part) -> Option<[u8; NONCE]> {
        let iv = u128::from_le_bytes(*self.state.get()?.last_chunk()?);
        Some((iv ^ u128::from(2 * record + part as u64)).to_le_bytes())
    }
}
