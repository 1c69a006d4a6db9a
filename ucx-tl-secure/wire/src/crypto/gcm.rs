//! AES-256-GCM from AWS-LC. Its C interface lets the key schedule live in locked memory, which aws-lc-rs's does not.

use super::{KeyMemoryError, Locked, NONCE, TAG};
use aws_lc_sys::{EVP_AEAD_CTX, EVP_AEAD_CTX_init, EVP_AEAD_CTX_open_gather, EVP_AEAD_CTX_seal_scatter};
use std::ptr::{null, null_mut};

const GCM_NONCE: usize = 12;

/// The whole context is inline and owns nothing else, so wiping it is all the clean-up that it needs.
pub(crate) struct Gcm(Locked<{ size_of::<EVP_AEAD_CTX>() }>);

impl Gcm {
    pub(super) fn new() -> Result<Self, KeyMemoryError> {
        aws_lc_rs::init();
        Locked::new().map(Self)
    }

    pub(super) fn set_key(&mut self, key: &[u8; 32]) {
        let context = self.0.get_mut().as_mut_ptr().cast();
        // SAFETY: the memory has the context's size, is aligned, and never moves.
        let done = unsafe {
            EVP_AEAD_CTX_init(context, aws_lc_sys::EVP_aead_aes_256_gcm(), key.as_ptr(), 32, TAG, null_mut())
        };
        assert_eq!(done, 1, "AWS-LC refused a 256-bit key");
    }

    /// # Safety
    /// The key is set. `text` and `out` are `len` bytes long, and the same or apart.
    pub(super) unsafe fn seal(
        &self,
        nonce: &[u8; NONCE],
        ad: &[u8],
        text: *const u8,
        out: *mut u8,
        len: usize,
        tag: &mut [u8; TAG],
    ) -> bool {
        // SAFETY: by this function's contract.
        self.0.get().is_some_and(|context| unsafe {
            EVP_AEAD_CTX_seal_scatter(
                context.as_ptr().cast(),
                out,
                tag.as_mut_ptr(),
                &mut 0,
                TAG,
                nonce.as_ptr(),
                GCM_NONCE,
                text,
                len,
                null(),
                0,
                ad.as_ptr(),
                ad.len(),
            ) == 1
        })
    }

    /// # Safety
    /// As for [`Self::seal`].
    pub(super) unsafe fn open(
        &self,
        nonce: &[u8; NONCE],
        ad: &[u8],
        text: *const u8,
        out: *mut u8,
        len: usize,
        tag: &[u8; TAG],
    ) -> bool {
        // SAFETY: by this function's contract.
        self.0.get().is_some_and(|context| unsafe {
            EVP_AEAD_CTX_open_gather(
                context.as_ptr().cast(),
                out,
                nonce.as_ptr(),
                GCM_NONCE,
                text,
                len,
                tag.as_ptr(),
                TAG,
                ad.as_ptr(),
                ad.len(),
            ) == 1
        })
    }
}
