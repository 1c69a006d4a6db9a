//! A running node's evidence, kept whether or not a policy accepts it, so that it can be appraised again elsewhere.

use crate::error::{Error, Result};
use crate::evidence::{Request, Response, TpmEvidence, Voucher};
use crate::policy::rules::Policy;
use crate::service::fetch;
use crate::service::saved::Finding;
use crate::service::vendor::Vendor;
use crate::session::{Session, Start};
use crate::time::Time;
use crate::verify::case::Case;
use serde::{Deserialize, Serialize};

/// Like a receipt's record, it holds public keys and no secret.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Capture {
    /// Whether the vendors' certificates that the evidence needs were found.
    has_certificates: bool,
    case: Case,
}

impl Capture {
    /// Asks the agent at the other end of `session` for the evidence that `policy` would ask for.
    pub fn take<E: From<Error>>(
        policy: &Policy,
        session: &Session,
        start: Start,
        mut ask: impl FnMut(Request) -> Result<Response, E>,
    ) -> Result<Self, E> {
        let mut wanted = policy.wanted();
        // Asking a processor changes nothing. Asking a TPM would give it to this owner until it reboots.
        if policy.images().is_empty() {
            wanted.snp = true;
            wanted.tdx = true;
        }
        let (nonce, mut evidence) = fetch::evidence(wanted, &mut ask)?;
        // A host must not choose among Intel's verdicts on it.
        if let Some(tdx) = &mut evidence.tdx {
            tdx.collateral = None;
        }
        let case = Case { at: Time::now(), session: *session, nonce, start, evidence, collateral: None };
        Ok(Self { has_certificates: false, case })
    }

    /// Looks for the vendors' certificates where `policy` says, unless they were found before.
    pub fn find_certificates(&mut self, policy: &Policy) -> Result<()> {
        if self.has_certificates {
            return Ok(());
        }
        let vendor = Vendor::new(&policy.0, Vendor::user_cache())?;
        self.case.collateral = vendor.complete(&mut self.case.evidence, &policy.0, Time::now())?;
        // A certificate may have been issued just now.
        self.case.at = Time::now();
        self.has_certificates = true;
        Ok(())
    }

    /// Appraises the evidence offline, as of the time when its certificates were found.
    pub fn appraise(&self, policy: &Policy) -> Result<Finding> {
        let (verdict, _chip) = self.case.appraise(&policy.0)?;
        let mut not_checked = vec!["freshness"];
        if let Some(TpmEvidence { voucher: Voucher::Endorsement { .. }, .. }) = self.case.evidence.tpm {
            not_checked.push("activation");
        }
        Ok(Finding { verdict, not_checked })
    }
}
