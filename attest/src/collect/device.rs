//! What an attester asks of each kind of device.

use crate::bytes::Bytes;
use crate::evidence::{Credential, SnpEvidence, TpmEvidence, Wanted};
use crate::session::Start;

/// A failure in a device, in the user's words.
pub(crate) type Collected<T> = Result<T, String>;

/// A source of SNP reports.
pub(crate) trait SnpDevice: Send + Sync {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence>;
}

pub(crate) trait TpmDevice: Send + Sync {
    /// Extends the owners' PCR if it is untouched; for an agent that starts at boot, unless it names just these owners.
    fn measure_owners(&self, digest: &[u8; 32], start: Start) -> Collected<()>;
    /// A quote, and the report of the paravisor that holds this TPM if there is one.
    fn quote(&self, nonce: &[u8], wanted: Wanted) -> Collected<(TpmEvidence, Option<SnpEvidence>)>;
    fn activate(&self, credential: &Credential) -> Collected<Bytes>;
}
