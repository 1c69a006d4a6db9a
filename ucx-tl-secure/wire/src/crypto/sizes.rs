//! The sizes that all ciphers share.

pub(crate) const TAG: usize = 16;
/// AEGIS uses all of these bytes, the other ciphers the first twelve.
pub(crate) const NONCE: usize = 16;
