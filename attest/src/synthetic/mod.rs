//! Stand-ins for the vendors and their hardware, for tests. No other build has them, or a way to trust their roots.

pub(crate) mod authority;
pub(crate) mod der;
pub mod fuzzing;
pub mod nitro;
mod snp;
pub mod tdx;
pub mod vtpm;

use crate::bytes::Bytes;
use crate::collect::device::{Collected, SnpDevice, TdxDevice, TpmDevice, Vouching};
use crate::evidence::{Credential, SnpEvidence, TdxEvidence, TpmEvidence, Wanted};
pub use crate::policy::rules::STAND_INS_VARIABLE;
use crate::session::Start;
#[cfg(test)]
pub(crate) use der::{Issuer, in_days};
use serde::Serialize;
use serde::de::DeserializeOwned;
pub use snp::{Guest, MEASUREMENT, Maker, VARIABLE};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

/// Names a file of roots that `secmpi policy init` takes for those of Intel, AWS and Google.
pub const VENDORS_VARIABLE: &str = "SECMPI_SYNTHETIC_VENDORS";

/// Writes a guest of any kind for an agent to find, whichever user runs it.
pub fn save(guest: &impl Serialize, path: &Path) -> std::io::Result<()> {
    let staged = secmpi_config::files::stage(path, &serde_json::to_vec(guest)?)?;
    staged.as_file().set_permissions(PermissionsExt::from_mode(0o644))?;
    staged.persist(path).map(drop).map_err(|failed| failed.error)
}

/// A saved guest. It is read for each report, so that a test can change a running node.
pub(crate) struct Saved(pub PathBuf);

impl Saved {
    fn read<T: DeserializeOwned>(&self) -> Collected<T> {
        let bytes = secmpi_config::files::read(&self.0).map_err(|error| error.to_string())?;
        serde_json::from_slice(&bytes).map_err(|error| error.to_string())
    }
}

impl SnpDevice for Saved {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence> {
        self.read::<Guest>()?.report(data)
    }
}

impl TdxDevice for Saved {
    fn quote(&self, data: &[u8; 64]) -> Collected<TdxEvidence> {
        TdxDevice::quote(&self.read::<tdx::Domain>()?, data)
    }
}

/// A NitroTPM or another cloud's vTPM, which has measured its owners already.
impl TpmDevice for Saved {
    fn measure_owners(&self, _: &[u8; 32], _: Start) -> Collected<()> {
        Ok(())
    }

    fn quote(&self, nonce: &[u8], _: Wanted) -> Collected<(TpmEvidence, Option<Vouching>)> {
        self.read::<vtpm::Vtpm>().map_err(|_| "its TPM holds no endorsement certificate")?.quote(nonce)
    }

    fn document(&self, nonce: &[u8], key: &[u8]) -> Collected<Option<Bytes>> {
        if self.read::<vtpm::Vtpm>().is_ok() {
            return Ok(None);
        }
        Ok(Some(self.read::<nitro::Instance>()?.document(nonce, key)))
    }

    fn activate(&self, _: &Credential) -> Collected<Bytes> {
        Err("its TPM holds no endorsement certificate".into())
    }
}
