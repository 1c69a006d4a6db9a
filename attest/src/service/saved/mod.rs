//! Evidence that was saved to files, by secmpi or by any other tool.

pub(crate) mod inspection;
pub(crate) mod quote;
pub(crate) mod report;
mod snp_fields;

use crate::bytes::{Bytes, is_padded};
use crate::error::{Error, Result, require};
use crate::evidence::{Evidence, SnpEvidence, TdxEvidence, Voucher};
use crate::policy::rules::Policy;
use crate::service::vendor::Vendor;
use crate::service::vendor::pool::Pool;
use crate::session::Start;
use crate::time::Time;
use crate::verify::azure;
use crate::verify::claims::{Challenge, Verdict};
use crate::verify::facts::Facts;
use crate::verify::snp::chain::Collateral;
use crate::verify::tdx::collateral::Family;
use crate::x509;
use inspection::Inspection;
use quote::SavedQuote;
use report::{Signed, binary, read_report};
use secmpi_config::files;
use secmpi_wire::{Assurance, PublicKey};
use serde::Serialize;
use std::path::PathBuf;

/// The files of one node's evidence. Each may be binary, hex or base64, and certificates also PEM.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    /// An SNP report or Azure's HCL report of one, a TDX quote, or a NitroTPM document.
    pub report: Option<PathBuf>,
    /// Azure's HCL report, of which `report` is the TDX quote.
    pub hcl_report: Option<PathBuf>,
    /// The log of the provider's vTPM or, without one, of the TDX guest.
    pub event_log: Option<PathBuf>,
    /// The VCEK or VLEK with any of AMD's chains and revocation lists, or Intel's collateral.
    pub certificates: Vec<PathBuf>,
    pub quote: Option<SavedQuote>,
}

/// The verdict on saved evidence.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    #[serde(flatten)]
    pub(crate) verdict: Verdict,
    /// What a job would also check, and files alone could not show.
    pub not_checked: Vec<&'static str>,
}

impl Finding {
    pub fn assurance(&self) -> Assurance {
        self.verdict.assurance
    }
}

impl std::fmt::Display for Finding {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.verdict.fmt(f)
    }
}

impl Saved {
    /// Checks only that the report is genuine: its signature, its chain, and its certificate against it.
    pub fn inspect(&self, at: Time) -> Result<Inspection> {
        let facts = self.facts(&Policy::builtin(Assurance::Confidential), at)?.0;
        Inspection::new(&facts)
            .ok_or_else(|| Error::Input("there is no report to inspect: name one with --report".into()))
    }

    /// Appraises the evidence in full. `nonce` is what the quote, or else the report data, must hold.
    pub fn verify(&self, policy: &Policy, nonce: Option<&[u8]>, owners: &[PublicKey], at: Time) -> Result<Finding> {
        let (facts, collateral) = self.facts(policy, at)?;
        let owners = Some(owners).filter(|owners| !owners.is_empty());
        let verdict = facts.judge(&policy.0, collateral.as_ref(), owners, false, at)?;
        nonce.map(|nonce| check_nonce(&facts, nonce)).transpose()?;
        let skipped = [("freshness", nonce.is_none()), ("owners", owners.is_none())];
        let not_checked = skipped.into_iter().filter_map(|(check, skipped)| skipped.then_some(check)).collect();
        Ok(Finding { verdict, not_checked })
    }

    pub(crate) fn facts(&self, Policy(rules): &Policy, at: Time) -> Result<(Facts, Option<Collateral>)> {
        let mut evidence = self.read()?;
        let collateral = Vendor::new(rules, Vendor::user_cache())?.complete(&mut evidence, rules, at)?;
        Ok((Facts::verify(&evidence, collateral.as_ref(), rules, at)?, collateral))
    }

    fn read(&self) -> Result<Evidence> {
        let (mut pool, mut evidence) = (Pool::default(), Evidence::none(Vec::new(), Start::AtBoot));
        self.certificates.iter().try_for_each(|path| pool.add_file(path))?;
        let hcl_report = self.hcl_report.as_deref().map(binary).transpose()?;
        let mut claims = hcl_report.map(|report| azure::split(&report).map(|(_, claims)| claims.into())).transpose()?;
        let log = self.event_log.as_deref().map(binary).transpose()?.unwrap_or_default();
        match self.report.as_deref().map(read_report).transpose()? {
            Some(Signed::Snp { report, claims: own, mut host_table }) => {
                claims = own.or(claims);
                host_table.insert(0, Bytes(pool.to_pem().into()));
                evidence.snp = Some(SnpEvidence { report, host_table });
            }
            Some(Signed::Tdx(quote)) => {
                let family = Family::of(&quote)?;
                // With another family's, appraisal can say what is wrong.
                let collateral =
                    pool.intel.iter().max_by_key(|set| (set.family() == Some(family), set.recency())).cloned();
                let event_log = if self.quote.is_none() { log.clone() } else { Bytes::default() };
                evidence.tdx = Some(TdxEvidence { quote, event_log, collateral });
            }
            Some(Signed::Nitro(document)) => evidence.nitro = Some(document),
            None if self.quote.is_none() => {
                return Err(Error::Input(
                    "there is neither a report nor a quote: name one with --report or --quote".into(),
                ));
            }
            None => {}
        }
        let Some(quote) = &self.quote else { return Ok(evidence) };
        let voucher = match (&quote.certificate, claims) {
            (Some(path), _) => {
                let chain = x509::certificates(&files::read(path)?).map_err(|cause| Error::file(path, cause))?;
                let mut chain = chain.into_iter().map(|certificate| Bytes(certificate.der));
                Voucher::Provider {
                    certificate: chain.next().unwrap_or_default(),
                    event_log: log,
                    authorities: chain.collect(),
                }
            }
            (None, Some(claims)) => Voucher::Paravisor { claims },
            _ => {
                return Err(Error::Input(
                    "a quote needs Azure's HCL report, or a provider's key certificate (--ak-cert)".into(),
                ));
            }
        };
        Ok(Evidence { tpm: Some(quote.read(voucher)?), ..evidence })
    }
}

/// A short nonce stands at the start of the report data, with zeros after it.
fn check_nonce(facts: &Facts, nonce: &[u8]) -> Result<()> {
    for challenge in facts.claims().filter_map(|claims| claims.challenge) {
        let holds = match &challenge {
            Challenge::Quote(quoted) | Challenge::Document(quoted) => **quoted == *nonce,
            Challenge::Report(data) => is_padded(nonce, &data.0),
        };
        require!(holds, Binding, challenge, hex::encode(nonce));
    }
    Ok(())
}
