//! Evidence that was saved to files, by secmpi or by any other tool.

pub(crate) mod inspection;

use crate::bytes::{Bytes, Hex, is_padded};
use crate::error::{Error, Result, require};
use crate::evidence::{Evidence, SnpEvidence, TpmEvidence, Voucher};
use crate::policy::rules::Policy;
use crate::service::vendor::Vendor;
use crate::service::vendor::pool::Pool;
use crate::session::Start;
use crate::time::Time;
use crate::verify::azure;
use crate::verify::claims::{Challenge, Verdict};
use crate::verify::facts::Facts;
use crate::verify::snp::chain::Collateral;
use crate::{files, x509};
use inspection::Inspection;
use secmpi_wire::{Assurance, PublicKey};
use serde::Serialize;
use std::path::{Path, PathBuf};

/// The files of one node's evidence. Each may be binary, hex or base64, and certificates also PEM.
#[derive(Clone, Debug, Default)]
pub struct Saved {
    /// An SNP report, or Azure's HCL report, which holds one.
    pub report: Option<PathBuf>,
    /// The VCEK or VLEK, and any of AMD's chains and revocation lists.
    pub certificates: Vec<PathBuf>,
    pub quote: Option<SavedQuote>,
}

/// A vTPM's quote. That of a TPM chip cannot be checked from files, since credential activation needs the chip.
#[derive(Clone, Debug)]
pub struct SavedQuote {
    pub message: PathBuf,
    /// A TPMT_SIGNATURE, or a bare RSA signature.
    pub signature: PathBuf,
    /// The 24 values of the SHA-256 bank, one after another.
    pub pcrs: PathBuf,
    /// A provider's certificate of the attestation key, and the event log. Azure's key is in its HCL report.
    pub provider: Option<(PathBuf, PathBuf)>,
}

/// The verdict on saved evidence.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Finding {
    #[serde(flatten)]
    verdict: Verdict,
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
        let genuine = self.facts(&Policy::builtin(Assurance::Confidential), at)?.0.snp;
        Ok(Inspection::new(&genuine.ok_or_else(|| Error::Input("there is no report to inspect".into()))?))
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
        let evidence = self.read()?;
        let vendor = Vendor::new(&rules.snp, Vendor::user_cache())?;
        let collateral = evidence.snp.as_ref().map(|snp| vendor.collateral(snp, &rules.snp, at)).transpose()?;
        Ok((Facts::verify(&evidence, collateral.as_ref(), rules, at)?, collateral))
    }

    fn read(&self) -> Result<Evidence> {
        let mut pool = Pool::default();
        self.certificates.iter().try_for_each(|path| pool.add_file(path))?;
        let (report, claims) = self.report.as_deref().map(read_report).transpose()?.unzip();
        let snp = report.map(|report| SnpEvidence { report, host_table: vec![Bytes(pool.to_pem().into())] });
        let tpm = self.quote.as_ref().map(|quote| quote.read(claims.flatten())).transpose()?;
        if snp.is_none() && tpm.is_none() {
            return Err(Error::Input("there is neither a report nor a quote".into()));
        }
        Ok(Evidence { owners: Vec::new(), start: Start::AtBoot, snp, tpm, hafnium: None })
    }
}

impl SavedQuote {
    fn read(&self, claims: Option<Bytes>) -> Result<TpmEvidence> {
        let voucher = match (&self.provider, claims) {
            (Some((key, log)), _) => Voucher::Provider { certificate: binary(key)?, event_log: binary(log)? },
            (None, Some(claims)) => Voucher::Paravisor { claims },
            _ => return Err(Error::Input("a quote needs Azure's HCL report, or a provider's key certificate".into())),
        };
        let signature = binary(&self.signature)?;
        let signature = match signature.len() {
            // RSASSA with SHA-256.
            bare @ (256 | 384 | 512) => {
                Bytes([&[0, 0x14, 0, 0x0b], &(bare as u16).to_be_bytes()[..], &signature].concat())
            }
            _ => signature,
        };
        let values = binary(&self.pcrs)?;
        let (pcrs, []) = values.as_chunks() else {
            return Err(Error::file(&self.pcrs, "these are not SHA-256 values"));
        };
        Ok(TpmEvidence {
            voucher,
            quote: binary(&self.message)?,
            signature,
            pcrs: pcrs.iter().copied().map(Hex).collect(),
        })
    }
}

/// A short nonce stands at the start of the report data, with zeros after it.
fn check_nonce(facts: &Facts, nonce: &[u8]) -> Result<()> {
    for challenge in facts.claims().filter_map(|claims| claims.challenge) {
        let holds = match &challenge {
            Challenge::Quote(quoted) => **quoted == *nonce,
            Challenge::Report(data) => is_padded(nonce, &data.0),
        };
        require!(holds, Binding, challenge, hex::encode(nonce));
    }
    Ok(())
}

/// An SNP report, and the runtime claims if it came inside an HCL report.
pub(crate) fn read_report(path: &Path) -> Result<(Bytes, Option<Bytes>)> {
    let bytes = binary(path)?;
    if !bytes.starts_with(b"HCLA") {
        return Ok((bytes, None));
    }
    let (report, claims) = azure::split(&bytes)?;
    Ok((report.into(), Some(claims.into())))
}

fn binary(path: &Path) -> Result<Bytes> {
    match x509::unarmor(&files::read(path)?).map(<[Vec<u8>; 1]>::try_from) {
        Ok(Ok([bytes])) => Ok(Bytes(bytes)),
        Ok(Err(_)) => Err(Error::file(path, "it holds several PEM blocks, and one is needed")),
        Err(cause) => Err(Error::file(path, cause)),
    }
}
