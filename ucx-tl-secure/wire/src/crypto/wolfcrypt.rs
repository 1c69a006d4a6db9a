//! AES-256-GCM from wolfCrypt, in the place of AWS-LC's. The records are the same, so the two builds talk to each other.

use super::{KeyMemoryError, Locked, NONCE, TAG};
use std::ffi::{c_int, c_void};
use std::sync::{Mutex, PoisonError};

/// Room for an `Aes`; `wolfcrypt.c` checks it against the installed headers.
const CONTEXT: usize = 1920;
const GCM_NONCE: u32 = 12;
const NO_DEVICE: c_int = -2;

#[link(name = "wolfssl")]
unsafe extern "C" {
    fn wc_AesInit(aes: *mut u8, heap: *mut c_void, device: c_int) -> c_int;
    fn wc_AesGcmSetKey(aes: *mut u8, key: *const u8, len: u32) -> c_int;
    fn wc_AesGcmEncrypt(
        aes: *mut u8,
        out: *mut u8,
        text: *const u8,
        len: u32,
        nonce: *const u8,
        nonce_len: u32,
        tag: *mut u8,
        tag_len: u32,
        ad: *const u8,
        ad_len: u32,
    ) -> c_int;
    fn wc_AesGcmDecrypt(
        aes: *mut u8,
        out: *mut u8,
        text: *const u8,
        len: u32,
        nonce: *const u8,
        nonce_len: u32,
        tag: *const u8,
        tag_len: u32,
        ad: *const u8,
        ad_len: u32,
    ) -> c_int;
}

/// wolfCrypt may write to its context in any call, so sealing threads take turns.
pub(crate) struct Gcm(Mutex<Locked<CONTEXT>>);

impl Gcm {
    pub(super) fn new() -> Result<Self, KeyMemoryError> {
        let mut context = Locked::new()?;
        // SAFETY: the memory is large enough, aligned, and never moves.
        let status = unsafe { wc_AesInit(context.get_mut().as_mut_ptr(), std::ptr::null_mut(), NO_DEVICE) };
        assert_eq!(status, 0, "wolfCrypt did not start");
        Ok(Self(Mutex::new(context)))
    }

    pub(super) fn set_key(&mut self, key: &[u8; 32]) {
        // SAFETY: the context is set up, and the key has 32 bytes.
        assert!(self.call(|aes| unsafe { wc_AesGcmSetKey(aes, key.as_ptr(), 32) }), "wolfCrypt refused a 256-bit key");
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
        let (nonce, tag) = (nonce.as_ptr(), tag.as_mut_ptr());
        // SAFETY: by this function's contract. Records are far shorter than 4 GiB.
        self.call(|aes| unsafe {
            wc_AesGcmEncrypt(
                aes,
                out,
                text,
                len as u32,
                nonce,
                GCM_NONCE,
                tag,
                TAG as u32,
                ad.as_ptr(),
                ad.len() as u32,
            )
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
        let (nonce, tag) = (nonce.as_ptr(), tag.as_ptr());
        // SAFETY: as in `seal`.
        self.call(|aes| unsafe {
            wc_AesGcmDecrypt(
                aes,
                out,
                text,
                len as u32,
                nonce,
                GCM_NONCE,
                tag,
                TAG as u32,
                ad.as_ptr(),
                ad.len() as u32,
            )
        })
    }

    fn call(&self, function: impl FnOnce(*mut u8) -> c_int) -> bool {
        let mut context = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        context.get().is_some() && function(context.get_mut().as_mut_ptr()) == 0
    }
}
