//! Appraisal of TPM 2.0 evidence. Section numbers are those of the TPM 2.0 Library specification.

pub(crate) mod credential;
pub(crate) mod event_log;
pub(crate) mod quote;
pub(crate) mod trust;

use crate::bytes::{Bytes, Hex};
use crate::error::{Check, Refusal};
use crate::evidence::{TpmEvidence, Voucher};
use crate::pcr::PCR_COUNT;
use crate::policy::sections::TpmRules;
use crate::session::sha256;
use crate::time::Time;
use crate::verify::azure;
use crate::verify::claims::{Challenge, Claims};
use crate::verify::snp::report::Report;
use crate::x509::Certificate;
use quote::QuoteKey;
use trust::Kind;

/// What a verified quote says.
#[derive(Debug)]
pub(crate) struct Quoted {
    pub kind: Kind,
    /// The SHA-256 of the certified public key, by which a policy can list or deny this TPM.
    pub id: Option<Bytes>,
    pub nonce: Bytes,
    pub pcrs: [Hex<32>; PCR_COUNT],
}

impl Quoted {
    pub fn claims(&self) -> Claims {
        Claims {
            challenge: Some(Challenge::Quote(self.nonce.clone())),
            chip: self.id.clone(),
            measurements: self.pcrs.iter().map(|pcr| pcr.0[..].into()).collect(),
        }
    }
}

/// Checks that a trusted TPM signed the quote, but for credential activation, which takes another round trip.
pub(crate) fn verify(
    evidence: &TpmEvidence,
    rules: &TpmRules,
    report: Option<&Report>,
    at: Time,
) -> Result<Quoted, Refusal> {
    let id = |certificate: &Certificate| Some(Bytes(sha256(certificate.key()).into()));
    let (kind, id, key) = match &evidence.voucher {
        Voucher::Endorsement { certificate, intermediates, key } => {
            let certificate = Certificate::parse(certificate)?;
            let kind = trust::endorsement(&certificate, intermediates, rules, at)?;
            (kind, id(&certificate), QuoteKey::restricted(key)?)
        }
        Voucher::Provider { certificate, .. } => {
            let certificate = Certificate::parse(certificate)?;
            (trust::provider(&certificate, rules, at)?, id(&certificate), QuoteKey::certified(&certificate))
        }
        Voucher::Paravisor { claims } => {
            let report =
                report.ok_or_else(|| Check::Chain.refusal("a paravisor's vTPM alone", "its SNP report too"))?;
            (Kind::Paravisor, None, azure::attestation_key(claims, report)?)
        }
    };
    let (nonce, pcrs) = quote::verify(evidence, &key)?;
    if let Voucher::Provider { event_log, .. } = &evidence.voucher {
        event_log::check(event_log, &pcrs)?;
    }
    Ok(Quoted { kind, id, nonce, pcrs })
}
