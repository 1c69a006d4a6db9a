//! Appraisal of TPM 2.0 evidence. Section numbers are those of the TPM 2.0 Library specification.

pub(crate) mod credential;
pub(crate) mod event_log;
pub(crate) mod google;
pub(crate) mod quote;
pub(crate) mod trust;

use crate::bytes::{Bytes, Hex};
use crate::error::{Check, Refusal, require};
use crate::evidence::{TpmEvidence, Voucher};
use crate::pcr::PCR_COUNT;
use crate::policy::rules::Rules;
use crate::session::sha256;
use crate::time::Time;
use crate::verify::azure::{self, Launch, Paravisor};
use crate::verify::claims::{Challenge, Claims};
use crate::x509::Certificate;
use quote::QuoteKey;
use trust::TpmKind;

/// What a verified quote says.
#[derive(Debug)]
pub(crate) struct Quoted {
    pub kind: TpmKind,
    /// The SHA-256 of the certified public key, by which a policy can list or deny this TPM.
    pub id: Option<Bytes>,
    pub nonce: Bytes,
    pub pcrs: [Hex<32>; PCR_COUNT],
    /// The Google Cloud project that its certificate names.
    pub project: Option<String>,
    paravisor: Option<Paravisor>,
}

impl Quoted {
    /// Checks that this is a TPM that the policy means. Anyone can buy one of a listed maker, and feed it any PCRs.
    pub fn check(&self, rules: &Rules) -> Result<(), Refusal> {
        let chips = &rules.tpm.chips;
        if let Some(id) = &self.id {
            // A software TPM's authority is its owner's own, and so names it well enough.
            let named = chips.allows(id) || (self.kind == TpmKind::Software && chips.is_unset());
            let in_project = self.project.as_ref().is_some_and(|project| rules.google.projects.allows(project));
            let place = self.project.as_ref().map(|id| format!(" in project {id:?}, which is not in google.projects"));
            let wanted = format_args!("one of tpm.chips; if it is yours, add under [tpm]: chips = [\"{id}\"]");
            require!(named || in_project, Chip, format_args!("TPM {id}{}", place.unwrap_or_default()), wanted);
        }
        self.paravisor.as_ref().map_or(Ok(()), |paravisor| paravisor.check(&rules.azure))
    }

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
    rules: &Rules,
    launch: Option<Launch>,
    at: Time,
) -> Result<Quoted, Refusal> {
    let id = |certificate: &Certificate| Some(Bytes(sha256(certificate.key()).into()));
    let (mut project, mut paravisor) = (None, None);
    let (kind, id, key) = match &evidence.voucher {
        Voucher::Endorsement { certificate, intermediates, key } => {
            let certificate = Certificate::parse(certificate)?;
            let kind = trust::endorsement(&certificate, intermediates, &rules.tpm, at)?;
            (kind, id(&certificate), QuoteKey::restricted(key)?)
        }
        Voucher::Provider { certificate, authorities, .. } => {
            let certificate = Certificate::parse(certificate)?;
            project = google::project(&certificate);
            (
                trust::provider(&certificate, authorities, rules, at)?,
                id(&certificate),
                QuoteKey::certified(&certificate),
            )
        }
        Voucher::Paravisor { claims } => {
            let launch = launch
                .ok_or_else(|| Check::Chain.refusal("a paravisor's vTPM alone", "its SNP report or TDX quote too"))?;
            let (key, said) = azure::open(claims, &launch)?;
            paravisor = Some(said);
            (TpmKind::Paravisor, None, key)
        }
    };
    let (nonce, pcrs) = quote::verify(evidence, &key)?;
    if let Voucher::Provider { event_log, .. } = &evidence.voucher
        && !event_log.is_empty()
    {
        event_log::check(event_log, &pcrs)?;
    }
    Ok(Quoted { kind, id, nonce, pcrs, project, paravisor })
}
