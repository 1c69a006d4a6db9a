//! The record of one appraisal, which a receipt keeps.

use crate::bytes::Bytes;
use crate::error::{Error, Result};
use crate::policy::rules::Policy;
use crate::session::Session;
use crate::time::Time;
use crate::verify::case::Case;
use crate::verify::claims::Verdict;
use secmpi_wire::Assurance;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 2;

/// A node's evidence, all that was used to check it, and the verdict. It holds no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    version: u32,
    name: String,
    pub(crate) verdict: Verdict,
    /// What a policy's deny-list would call the node's processor or TPM.
    pub(crate) chip: Option<Bytes>,
    pub(crate) case: Case,
}

impl Record {
    pub(crate) fn new(name: &str, case: Case, policy: &Policy) -> Result<Self> {
        let (verdict, chip) = case.appraise(&policy.0)?;
        Ok(Self { version: VERSION, name: name.into(), verdict, chip, case })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn assurance(&self) -> Assurance {
        self.verdict.assurance
    }

    pub fn session(&self) -> &Session {
        &self.case.session
    }

    pub fn time(&self) -> Time {
        self.case.at
    }

    /// One line, such as `confidential: SEV-SNP, image "solver"`.
    pub fn summary(&self) -> String {
        crate::error::printable(&self.verdict.to_string())
    }

    /// Appraises the evidence again, offline and as of the recorded time. Only `policy` decides what is checked: the
    /// record's own version says how to read it, and nothing more.
    ///
    /// That the nonce was fresh, and that a TPM passed credential activation, only the verifier saw: for those, and for
    /// the time, trust the record as far as the signature of whatever holds it.
    pub fn reappraise(&self, policy: &Policy) -> Result<Assurance> {
        if !(1..=VERSION).contains(&self.version) {
            let found = self.version;
            return Err(Error::Input(format!(
                "an attestation record has version {found}, not {VERSION}; upgrade secmpi"
            )));
        }
        let (verdict, _chip) = self.case.appraise(&policy.0)?;
        Ok(verdict.assurance)
    }
}
