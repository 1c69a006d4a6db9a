//! The ciphers behind one interface: detached tags, in place or from one buffer to another.

use super::gcm::Gcm;
#[cfg(has_ring)]
use super::gcm_avx2::{Avx2Gcm, in_place};
use super::{KeyMemoryError, Locked, NONCE, TAG, libaegis, sodium};
use crate::Suite;
use std::ptr::{null, null_mut};
use std::sync::Once;

/// A keyed cipher. In a forked child it neither seals nor opens.
pub(crate) enum Aead {
    /// The first 16 bytes are the key.
    Aegis {
        key: Locked<32>,
        is_x4: bool,
    },
    Gcm(Gcm),
    #[cfg(has_ring)]
    Avx2Gcm(Avx2Gcm),
    ChaCha(Locked<32>),
}

impl Aead {
    pub(crate) fn new(suite: Suite, key: &[u8; 32]) -> Result<Self, KeyMemoryError> {
        static CHOOSE_INSTRUCTIONS: Once = Once::new();
        CHOOSE_INSTRUCTIONS.call_once(|| assert_eq!(libaegis::aegis_init(), 0, "libaegis did not start"));
        let mut aead = match suite {
            Suite::Aegis128X2 | Suite::Aegis128X4 => {
                Self::Aegis { key: Locked::new()?, is_x4: suite == Suite::Aegis128X4 }
            }
            #[cfg(has_ring)]
            Suite::Aes256Gcm if Avx2Gcm::is_fastest() => Self::Avx2Gcm(Avx2Gcm::new()?),
            Suite::Aes256Gcm => Self::Gcm(Gcm::new()?),
            Suite::ChaCha20Poly1305 => Self::ChaCha(Locked::new()?),
        };
        aead.set_key(key);
        Ok(aead)
    }

    pub(crate) fn set_key(&mut self, key: &[u8; 32]) {
        match self {
            Self::Aegis { key: stored, .. } | Self::ChaCha(stored) => stored.get_mut().copy_from_slice(key),
            Self::Gcm(gcm) => gcm.set_key(key),
            #[cfg(has_ring)]
            Self::Avx2Gcm(gcm) => gcm.set_key(key),
        }
    }

    /// Encrypts `from`, or `out` itself, into `out` and returns the tag.
    #[inline]
    pub(crate) fn seal(
        &self,
        nonce: &[u8; NONCE],
        ad: &[u8],
        from: Option<&[u8]>,
        out: &mut [u8],
    ) -> Option<[u8; TAG]> {
        let (text, out, len) = buffers(from, out);
        let mut tag = [0; TAG];
        // SAFETY: `text` and `out` are `len` bytes long, and the same or apart; the rest are arrays of enough bytes.
        let sealed = unsafe {
            match self {
                Self::Aegis { key, is_x4 } => {
                    let encrypt = if *is_x4 {
                        libaegis::aegis128x4_encrypt_detached
                    } else {
                        libaegis::aegis128x2_encrypt_detached
                    };
                    let (key, tag) = (key.get()?.as_ptr(), tag.as_mut_ptr());
                    encrypt(out, tag, TAG, text, len, ad.as_ptr(), ad.len(), nonce.as_ptr(), key) == 0
                }
                Self::Gcm(gcm) => gcm.seal(nonce, ad, text, out, len, &mut tag),
                #[cfg(has_ring)]
                Self::Avx2Gcm(gcm) => gcm.seal(nonce, ad, in_place(text, out, len), &mut tag),
                Self::ChaCha(key) => {
                    sodium::crypto_aead_chacha20poly1305_ietf_encrypt_detached(
                        out,
                        tag.as_mut_ptr(),
                        null_mut(),
                        text,
                        len as u64,
                        ad.as_ptr(),
                        ad.len() as u64,
                        null(),
                        nonce.as_ptr(),
                        key.get()?.as_ptr(),
                    ) == 0
                }
            }
        };
        sealed.then_some(tag)
    }

    /// Decrypts `from`, or `out` itself, into `out`. If the tag is wrong, `out` is all zero afterwards.
    #[inline]
    #[must_use]
    pub(crate) fn open(
        &self,
        nonce: &[u8; NONCE],
        ad: &[u8],
        from: Option<&[u8]>,
        out: &mut [u8],
        tag: &[u8; TAG],
    ) -> bool {
        let (text, plain, len) = buffers(from, out);
        // SAFETY: as in `seal`.
        let genuine = unsafe {
            match self {
                Self::Aegis { key, is_x4 } => key.get().is_some_and(|key| {
                    let decrypt = if *is_x4 {
                        libaegis::aegis128x4_decrypt_detached
                    } else {
                        libaegis::aegis128x2_decrypt_detached
                    };
                    let (key, tag) = (key.as_ptr(), tag.as_ptr());
                    decrypt(plain, text, len, tag, TAG, ad.as_ptr(), ad.len(), nonce.as_ptr(), key) == 0
                }),
                Self::Gcm(gcm) => gcm.open(nonce, ad, text, plain, len, tag),
                #[cfg(has_ring)]
                Self::Avx2Gcm(gcm) => gcm.open(nonce, ad, in_place(text, plain, len), tag),
                Self::ChaCha(key) => key.get().is_some_and(|key| {
                    sodium::crypto_aead_chacha20poly1305_ietf_decrypt_detached(
                        plain,
                        null_mut(),
                        text,
                        len as u64,
                        tag.as_ptr(),
                        ad.as_ptr(),
                        ad.len() as u64,
                        nonce.as_ptr(),
                        key.as_ptr(),
                    ) == 0
                }),
            }
        };
        if !genuine {
            out.fill(0);
        }
        genuine
    }
}

#[inline]
fn buffers(from: Option<&[u8]>, out: &mut [u8]) -> (*const u8, *mut u8, usize) {
    let (len, out) = (out.len(), out.as_mut_ptr());
    assert!(from.is_none_or(|from| from.len() == len));
    (from.map_or(out.cast_const(), <[u8]>::as_ptr), out, len)
}
