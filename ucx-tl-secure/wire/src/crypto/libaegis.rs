//! The functions of libaegis that are used.

use std::ffi::c_int;

// The crate builds and links libaegis, but its Rust interface copies the key and works in place only.
use aegis as _;

macro_rules! declare {
    ($encrypt:ident, $decrypt:ident) => {
        unsafe extern "C" {
            pub(super) fn $encrypt(
                out: *mut u8,
                tag: *mut u8,
                tag_len: usize,
                text: *const u8,
                len: usize,
                ad: *const u8,
                ad_len: usize,
                nonce: *const u8,
                key: *const u8,
            ) -> c_int;
            pub(super) fn $decrypt(
                out: *mut u8,
                text: *const u8,
                len: usize,
                tag: *const u8,
                tag_len: usize,
                ad: *const u8,
                ad_len: usize,
                nonce: *const u8,
                key: *const u8,
            ) -> c_int;
        }
    };
}

declare!(aegis128x2_encrypt_detached, aegis128x2_decrypt_detached);
declare!(aegis128x4_encrypt_detached, aegis128x4_decrypt_detached);

unsafe extern "C" {
    pub(super) safe fn aegis_init() -> c_int;
}
