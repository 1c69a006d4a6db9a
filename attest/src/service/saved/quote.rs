//! A vTPM's quote, in the forms that tools write.

use crate::bytes::{Bytes, Hex, Reader};
use crate::error::{Error, Result};
use crate::evidence::{TpmEvidence, Voucher};
use crate::pcr::PCR_COUNT;
use crate::service::saved::report::binary;
use std::path::PathBuf;
use x509_cert::der::{Decode, asn1::UintRef};

/// That of a TPM chip cannot be checked from files, since credential activation needs the chip.
#[derive(Clone, Debug)]
pub struct SavedQuote {
    pub message: PathBuf,
    /// A TPMT_SIGNATURE, a bare RSA signature, or one of ECDSA in DER.
    pub signature: PathBuf,
    /// The 24 values of the SHA-256 bank: one after another, or as `tpm2_quote` writes them.
    pub pcrs: PathBuf,
    /// A provider's certificate of the attestation key, and perhaps its chain. Azure's key is in its HCL report.
    pub certificate: Option<PathBuf>,
}

impl SavedQuote {
    pub(super) fn read(&self, voucher: Voucher) -> Result<TpmEvidence> {
        let values = binary(&self.pcrs)?;
        let pcrs = match values.as_chunks() {
            (pcrs, []) if pcrs.len() <= PCR_COUNT => Some(pcrs.iter().copied().map(Hex).collect()),
            _ => serialized(&values),
        };
        let pcrs = pcrs.ok_or_else(|| Error::file(&self.pcrs, "these are not SHA-256 values"))?;
        Ok(TpmEvidence { voucher, quote: binary(&self.message)?, signature: typed(binary(&self.signature)?), pcrs })
    }
}

/// The TPMT_SIGNATURE of a signature with SHA-256.
fn typed(signature: Bytes) -> Bytes {
    let sized = |number: &[u8]| [&(number.len() as u16).to_be_bytes(), number].concat();
    match <[UintRef; 2]>::from_der(&signature) {
        Ok([r, s]) => Bytes([vec![0, 0x18, 0, 0x0b], sized(r.as_bytes()), sized(s.as_bytes())].concat()),
        _ if [256, 384, 512].contains(&signature.len()) => Bytes([vec![0, 0x14, 0, 0x0b], sized(&signature)].concat()),
        _ => signature.clone(),
    }
}

/// libtss2's structures as they lie in memory: a TPML_PCR_SELECTION, a count, and so many TPML_DIGEST of eight places.
fn serialized(bytes: &[u8]) -> Option<Vec<Hex<32>>> {
    let (mut reader, mut pcrs) = (Reader::new("file of PCRs", bytes), Vec::new());
    // The quote says which were selected.
    reader.take(4 + 16 * 8).ok()?;
    for _ in 0..reader.u32_le().ok()? {
        let count = reader.u32_le().ok()? as usize;
        for place in reader.take(8 * (2 + 64)).ok()?.chunks(2 + 64).take(count) {
            pcrs.push(Hex(*place.strip_prefix(&[32, 0])?.first_chunk()?));
        }
    }
    reader.is_empty().then_some(pcrs)
}
