//! What an attester asks of each kind of device.

use crate::bytes::Bytes;
use crate::evidence::{Credential, SnpEvidence, TdxEvidence, TpmEvidence, Wanted};
use crate::session::Start;

/// A failure in a device, in the user's words.
pub(crate) type Collected<T> = Result<T, String>;

/// A source of SNP reports.
pub(crate) trait SnpDevice: Send + Sync {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence>;
}

/// A source of TDX quotes.
pub(crate) trait TdxDevice: Send + Sync {
    fn quote(&self, data: &[u8; 64]) -> Collected<TdxEvidence>;
}

/// What the processor has signed for the paravisor that holds a TPM.
pub(crate) enum Vouching {
    Snp(SnpEvidence),
    Tdx(Box<TdxEvidence>),
}

pub(crate) trait TpmDevice: Send + Sync {
    /// Extends the owners' PCR if it is untouched; for an agent that starts at boot, unless it names just these owners.
    fn measure_owners(&self, digest: &[u8; 32], start: Start) -> Collected<()>;
    /// A quote, and the report of the paravisor that holds this TPM if there is one.
    fn quote(&self, nonce: &[u8], wanted: Wanted) -> Collected<(TpmEvidence, Option<Vouching>)>;
    /// A document of AWS's for this nonce and key, if this is a NitroTPM.
    fn document(&self, nonce: &[u8], key: &[u8]) -> Collected<Option<Bytes>>;
    fn activate(&self, credential: &Credential) -> Collected<Bytes>;
}
