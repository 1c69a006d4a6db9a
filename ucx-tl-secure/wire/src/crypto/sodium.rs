//! The parts of libsodium that we use: entropy, guarded memory, Ed25519 and ChaCha20-Poly1305.

use std::ffi::{c_int, c_void};
use std::sync::Once;

// Static, since the transport is loaded inside containers that have only a C library.
#[link(name = "sodium", kind = "static", modifiers = "-bundle")]
unsafe extern "C" {
    safe fn sodium_init() -> c_int;
    pub(super) safe fn sodium_malloc(size: usize) -> *mut c_void;
    pub(super) fn sodium_free(memory: *mut c_void);
    pub(super) fn sodium_mlock(memory: *mut c_void, size: usize) -> c_int;
    pub(super) fn sodium_memzero(memory: *mut c_void, size: usize);
    fn randombytes_buf(out: *mut u8, size: usize);
    fn crypto_sign_seed_keypair(public: *mut u8, secret: *mut u8, seed: *const u8) -> c_int;
    fn crypto_sign_verify_detached(sig: *const u8, text: *const u8, len: u64, public: *const u8) -> c_int;
    pub(super) fn crypto_aead_chacha20poly1305_ietf_encrypt_detached(
        out: *mut u8,
        tag: *mut u8,
        tag_len: *mut u64,
        text: *const u8,
        len: u64,
        ad: *const u8,
        ad_len: u64,
        unused: *const u8,
        nonce: *const u8,
        key: *const u8,
    ) -> c_int;
    pub(super) fn crypto_aead_chacha20poly1305_ietf_decrypt_detached(
        out: *mut u8,
        unused: *mut u8,
        text: *const u8,
        len: u64,
        tag: *const u8,
        ad: *const u8,
        ad_len: u64,
        nonce: *const u8,
        key: *const u8,
    ) -> c_int;
}

pub(super) fn init() {
    static INIT: Once = Once::new();
    INIT.call_once(|| assert!(sodium_init() >= 0, "libsodium found no source of entropy"));
}

/// `N` bytes from the kernel's random generator.
pub fn random<const N: usize>() -> [u8; N] {
    init();
    let mut bytes = [0; N];
    // SAFETY: `bytes` has room for N bytes.
    unsafe { randombytes_buf(bytes.as_mut_ptr(), N) };
    bytes
}

/// Fills `secret` with the seed followed by the public key, and returns the public key.
pub(crate) fn expand_seed(seed: &[u8; 32], secret: &mut [u8; 64]) -> [u8; 32] {
    init();
    let mut public = [0; 32];
    // SAFETY: the three arrays have Ed25519's sizes.
    unsafe { crypto_sign_seed_keypair(public.as_mut_ptr(), secret.as_mut_ptr(), seed.as_ptr()) };
    public
}

pub(crate) fn verify(public: &[u8; 32], text: &[u8], signature: &[u8; 64]) -> bool {
    init();
    // SAFETY: the arrays have Ed25519's sizes.
    unsafe { crypto_sign_verify_detached(signature.as_ptr(), text.as_ptr(), text.len() as u64, public.as_ptr()) == 0 }
}
