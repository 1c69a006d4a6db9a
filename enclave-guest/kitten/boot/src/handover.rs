//! The page that the loader leaves in a secondary's memory: its secret key, and the TPM's word for that key.

use crate::bytes::{Reader, concatenate};

pub const SIZE: usize = 4096;
const MAGIC: [u8; 8] = *b"secmpiH1";

/// The loader extends this register with the SHA-256 of the owner's key, of the bundle's body, and of `keys`.
pub const PCR: u8 = 8;

pub struct Handover<'a> {
    /// The Ed25519 seed of this secondary's boot key.
    pub seed: &'a [u8; 32],
    pub owner: [u8; 32],
    /// The SHA-256 of the bundle's body.
    pub bundle: [u8; 32],
    /// The public boot keys of all the node's secondaries, in the bundle's order.
    pub keys: &'a [u8],
    /// The attestation key's TPMT_PUBLIC.
    pub attestation_key: &'a [u8],
    /// The TPMS_ATTEST of the quote, and its TPMT_SIGNATURE.
    pub quote: &'a [u8],
    pub signature: &'a [u8],
}

impl<'a> Handover<'a> {
    pub fn write(&self, page: &mut [u8; SIZE]) -> Option<()> {
        let mut end = concatenate(page, &[&MAGIC, self.seed, &self.owner, &self.bundle])?;
        for field in [self.keys, self.attestation_key, self.quote, self.signature] {
            end += concatenate(&mut page[end..], &[&u16::try_from(field.len()).ok()?.to_be_bytes(), field])?;
        }
        page[end..].fill(0);
        Some(())
    }

    pub fn parse(page: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(page.strip_prefix(&MAGIC)?);
        Some(Self {
            seed: reader.take(32)?.try_into().ok()?,
            owner: reader.array()?,
            bundle: reader.array()?,
            keys: reader.sized()?,
            attestation_key: reader.sized()?,
            quote: reader.sized()?,
            signature: reader.sized()?,
        })
    }
}
