//! AES-256-GCM from ring, for processors with VAES and no AVX-512, such as Zen 3. AWS-LC has only AES-NI for those.

use super::{KeyMemoryError, Locked, NONCE, TAG};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};

/// More than ring's frames take while it expands a key.
const STACK: usize = 16 << 10;

/// A `LessSafeKey`, which is inline and owns nothing else.
pub(crate) struct Avx2Gcm(Locked<{ size_of::<LessSafeKey>() }>);

impl Avx2Gcm {
    pub(super) fn is_fastest() -> bool {
        is_x86_feature_detected!("vaes")
            && is_x86_feature_detected!("vpclmulqdq")
            && !is_x86_feature_detected!("avx512f")
    }

    pub(super) fn new() -> Result<Self, KeyMemoryError> {
        let mut gcm = Self(Locked::new()?);
        gcm.set_key(&[0; 32]);
        Ok(gcm)
    }

    pub(super) fn set_key(&mut self, key: &[u8; 32]) {
        self.expand(key);
        zeroize::zeroize_stack::<STACK>();
    }

    /// ring returns the schedule by value, so copies of it are left in frames below the caller's.
    #[inline(never)]
    fn expand(&mut self, key: &[u8; 32]) {
        const { assert!(align_of::<LessSafeKey>() <= 64 && !std::mem::needs_drop::<LessSafeKey>()) };
        let key = LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key).expect("the key has 256 bits"));
        // SAFETY: the memory has the key's size, and is aligned.
        unsafe { self.0.get_mut().as_mut_ptr().cast::<LessSafeKey>().write(key) };
    }

    pub(super) fn seal(&self, nonce: &[u8; NONCE], ad: &[u8], data: &mut [u8], tag: &mut [u8; TAG]) -> bool {
        let sealed = self.key().and_then(|key| key.seal_in_place_separate_tag(short(nonce), Aad::from(ad), data).ok());
        sealed.map(|made| tag.copy_from_slice(made.as_ref())).is_some()
    }

    pub(super) fn open(&self, nonce: &[u8; NONCE], ad: &[u8], data: &mut [u8], tag: &[u8; TAG]) -> bool {
        self.key().is_some_and(|key| {
            key.open_in_place_separate_tag(short(nonce), Aad::from(ad), (*tag).into(), data, 0..).is_ok()
        })
    }

    fn key(&self) -> Option<&LessSafeKey> {
        // SAFETY: `new` has written a key there, and in a forked child there are no bytes.
        self.0.get().map(|bytes| unsafe { &*bytes.as_ptr().cast() })
    }
}

fn short(nonce: &[u8; NONCE]) -> Nonce {
    Nonce::assume_unique_for_key(*nonce.first_chunk().expect("GCM's nonce is the shorter"))
}

/// The bytes at `out`, after those of `text` have been copied there. ring works in place only.
///
/// # Safety
/// `text` and `out` are `len` bytes long, and the same or apart. Nothing else uses `out` during `'a`.
pub(super) unsafe fn in_place<'a>(text: *const u8, out: *mut u8, len: usize) -> &'a mut [u8] {
    // SAFETY: by this function's contract.
    unsafe {
        if text != out {
            out.copy_from_nonoverlapping(text, len);
        }
        std::slice::from_raw_parts_mut(out, len)
    }
}

#[cfg(test)]
mod tests {
    use super::super::aead::Aead;
    use super::super::gcm::Gcm;
    use super::*;

    /// A machine uses only one of the two, so no other test compares them.
    #[test]
    fn ring_and_aws_lc_agree_and_both_refuse_an_altered_byte() {
        let mut both = [Aead::Avx2Gcm(Avx2Gcm::new().unwrap()), Aead::Gcm(Gcm::new().unwrap())];
        both.iter_mut().for_each(|aead| aead.set_key(&[9; 32]));
        for length in [1, 48, 4097, 128 << 10] {
            let plain: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(length).collect();
            for (sealer, opener) in [(&both[0], &both[1]), (&both[1], &both[0])] {
                let (mut sealed, mut opened) = (vec![0; length], vec![0; length]);
                let tag = sealer.seal(&[3; NONCE], b"ad", Some(&plain), &mut sealed).unwrap();
                assert!(opener.open(&[3; NONCE], b"ad", Some(&sealed), &mut opened, &tag) && opened == plain);
                sealed[length / 2] ^= 1;
                assert!(!opener.open(&[3; NONCE], b"ad", None, &mut sealed, &tag) && sealed == vec![0; length]);
            }
        }
    }
}
