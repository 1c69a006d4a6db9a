//! Quotes, and the keys that sign them.

use crate::bytes::{Bytes, Hex, Reader};
use crate::error::{Check, Refusal, require};
use crate::evidence::TpmEvidence;
use crate::pcr::PCR_COUNT;
use crate::session::sha256;
use crate::x509::Certificate;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED, RSA_PKCS1_2048_8192_SHA256};
use aws_lc_rs::signature::{RsaPublicKeyComponents, UnparsedPublicKey};

// Part 2, sections 6.2 to 6.9.
const GENERATED_BY_TPM: u32 = 0xff54_4347;
const ATTEST_QUOTE: u16 = 0x8018;
pub(super) const SHA256: u16 = 0x000b;
const NULL: u16 = 0x0010;
const RSASSA: u16 = 0x0014;
const ECDSA: u16 = 0x0018;
const ECC: u16 = 0x0023;
const NIST_P256: u16 = 0x0003;

/// Part 2, 8.3: fixedTPM, fixedParent, sensitiveDataOrigin, restricted and sign. Such a key never leaves its TPM,
/// and signs nothing that begins with `GENERATED_BY_TPM` unless the TPM made it.
const RESTRICTED_SIGNER: u32 = 1 << 1 | 1 << 4 | 1 << 5 | 1 << 16 | 1 << 18;
const DECRYPT: u32 = 1 << 17;

pub(crate) enum QuoteKey {
    /// An RSAPublicKey in DER, or an uncompressed P-256 point.
    Encoded(Vec<u8>),
    Rsa(RsaPublicKeyComponents<Vec<u8>>),
}

impl QuoteKey {
    pub(super) fn certified(certificate: &Certificate) -> Self {
        Self::Encoded(certificate.key().to_vec())
    }

    /// The key of a TPMT_PUBLIC (part 2, 12.2.4), if it is of the kind that an agent makes.
    pub(crate) fn restricted(public: &[u8]) -> Result<Self, Refusal> {
        let mut reader = Reader::new("attestation key", public);
        let (algorithm, name_hash, attributes) = (reader.u16()?, reader.u16()?, reader.u32()?);
        require!(
            attributes & (RESTRICTED_SIGNER | DECRYPT) == RESTRICTED_SIGNER,
            SigningKey,
            format_args!("an attestation key with attributes {attributes:#x}"),
            "a restricted signing key that is fixed to its TPM",
        );
        let _policy = reader.sized()?;
        let parameters =
            [algorithm, name_hash, reader.u16()?, reader.u16()?, reader.u16()?, reader.u16()?, reader.u16()?];
        let expected = [ECC, SHA256, NULL, ECDSA, SHA256, NIST_P256, NULL];
        require!(parameters == expected, SigningKey, "another type of attestation key", "ECDSA on P-256 with SHA-256");
        let point = [&[4][..], &scalar_pair(&mut reader)?].concat();
        reader.finish().map(|()| Self::Encoded(point))
    }

    /// Checks a TPMT_SIGNATURE (part 2, 11.3.4).
    fn verify(&self, message: &[u8], signature: &[u8]) -> Result<(), Refusal> {
        let mut reader = Reader::new("quote signature", signature);
        let verified = match (reader.u16()?, reader.u16()?, self) {
            (ECDSA, SHA256, Self::Encoded(key)) => {
                UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, key).verify(message, &scalar_pair(&mut reader)?)
            }
            (RSASSA, SHA256, Self::Encoded(key)) => {
                UnparsedPublicKey::new(&RSA_PKCS1_2048_8192_SHA256, key).verify(message, reader.sized()?)
            }
            (RSASSA, SHA256, Self::Rsa(key)) => key.verify(&RSA_PKCS1_2048_8192_SHA256, message, reader.sized()?),
            (scheme, hash, _) => {
                let found = format_args!("a quote signed by scheme {scheme:#x} with hash {hash:#x}");
                return Err(Check::Signature.refusal(found, "ECDSA or RSASSA with SHA-256"));
            }
        };
        require!(verified.is_ok(), Signature, "a quote that its attestation key did not sign", "a valid signature");
        reader.finish()
    }
}

/// Two P-256 numbers, each padded to 32 bytes, since a TPM may drop leading zeros.
fn scalar_pair(reader: &mut Reader) -> Result<[u8; 64], Refusal> {
    let mut pair = [0; 64];
    for half in pair.chunks_mut(32) {
        let number = reader.sized()?;
        require!(number.len() <= 32, Format, format_args!("a P-256 number of {} bytes", number.len()), "at most 32");
        half[32 - number.len()..].copy_from_slice(number);
    }
    Ok(pair)
}

/// The nonce and the PCRs' digest in a TPMS_ATTEST (part 2, 10.12.12) that `key` signed. It must cover the PCRs of the
/// SHA-256 bank that have a bit in `selected`, which `wanted` says in words.
pub(crate) fn open<'a>(
    key: &QuoteKey,
    (quote, signature): (&'a [u8], &[u8]),
    (selected, wanted): (u32, &str),
) -> Result<(&'a [u8], &'a [u8]), Refusal> {
    key.verify(quote, signature)?;
    let mut reader = Reader::new("quote", quote);
    let header = (reader.u32()?, reader.u16()?);
    require!(header == (GENERATED_BY_TPM, ATTEST_QUOTE), Format, "another kind of signed message", "a TPM's quote");
    let (_signer, nonce) = (reader.sized()?, reader.sized()?);
    let _clock_and_firmware = reader.take(17 + 8)?;
    let (selection, [low, middle, high, _]) = ((reader.u32()?, reader.u16()?, reader.array()?), selected.to_le_bytes());
    require!(selection == (1, SHA256, [3, low, middle, high]), Pcr, "a quote of other PCRs", wanted);
    let digest = reader.sized()?;
    reader.finish().map(|()| (nonce, digest))
}

/// The nonce and PCRs that `key` signed.
pub(crate) fn verify(evidence: &TpmEvidence, key: &QuoteKey) -> Result<(Bytes, [Hex<32>; PCR_COUNT]), Refusal> {
    let wanted = "all 24 PCRs of the SHA-256 bank";
    let (nonce, digest) = open(key, (&evidence.quote, &evidence.signature), (0xff_ffff, wanted))?;
    let count = evidence.pcrs.len();
    let pcrs: [Hex<32>; PCR_COUNT] =
        evidence.pcrs[..].try_into().map_err(|_| Check::Pcr.refusal(format_args!("{count} values"), wanted))?;
    let quoted = digest == sha256(pcrs.map(|pcr| pcr.0).as_flattened());
    require!(quoted, Pcr, "PCR values that the quote does not cover", "those that the TPM signed");
    Ok((nonce.into(), pcrs))
}
