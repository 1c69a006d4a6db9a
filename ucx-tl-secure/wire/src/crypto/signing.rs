//! Ed25519 signatures by AWS-LC, which is faster at them than libsodium. Each handshake needs one from each side.

/// `secret` is the seed followed by the public key. It is read where it lies, and what is derived from it is wiped.
pub(crate) fn sign(secret: &[u8; 64], text: &[u8]) -> [u8; 64] {
    let mut signature = [0; 64];
    // SAFETY: both arrays have Ed25519's sizes, and `text` has the length that is given.
    let status =
        unsafe { aws_lc_sys::ED25519_sign(signature.as_mut_ptr(), text.as_ptr(), text.len(), secret.as_ptr()) };
    assert_eq!(status, 1, "AWS-LC signs with any key");
    signature
}
