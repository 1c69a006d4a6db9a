//! Answers the verifier from the devices of a Linux node.

use crate::bytes::{Bytes, is_padded};
use crate::collect::device::{Collected, SnpDevice, TdxDevice, TpmDevice, Vouching};
use crate::collect::{snp, tdx};
use crate::error::{Error, Result, require};
use crate::evidence::{Answer, Evidence, Question, Request, Response, Wanted};
use crate::session::{Session, Start, owners_digest};
use crate::verify::snp::report::Report;
use secmpi_wire::PublicKey;
use std::sync::{Mutex, PoisonError};

/// Collects the evidence of this node.
pub struct Attester {
    owners: Vec<PublicKey>,
    start: Start,
    processor: Option<Processor>,
    /// Without a resource manager, a TPM has room for the keys of one request only.
    tpm: Option<Mutex<Box<dyn TpmDevice>>>,
}

pub(crate) enum Processor {
    Snp(Box<dyn SnpDevice>),
    Tdx(Box<dyn TdxDevice>),
}

impl Processor {
    fn find() -> Option<Self> {
        snp::find().map(Self::Snp).or_else(|| tdx::find().map(Self::Tdx))
    }

    /// What the host has said of the guest at its launch: SNP's host data, or TDX's MRCONFIGID.
    fn host_data(&self) -> Result<Bytes> {
        Ok(match self {
            Self::Snp(device) => {
                Report::parse(&device.report(&[0; 64]).map_err(Error::Collect)?.report)?.host_data().0[..].into()
            }
            Self::Tdx(device) => {
                let quote = device.quote(&[0; 64]).map_err(Error::Collect)?.quote;
                tdx::configuration_id(&quote).ok_or_else(|| Error::Collect("its TDX quote is truncated".into()))?.into()
            }
        })
    }
}

impl Attester {
    /// Finds the devices of an agent that obeys `owners`. `tcti` names a TPM other than the kernel's.
    ///
    /// At boot this measures the owners, or checks that the host did, so it must come before anyone is served. An
    /// agent that starts later leaves the TPM alone until a verifier asks for a quote.
    pub fn new(owners: &[PublicKey], start: Start, tcti: Option<&str>) -> Result<Self> {
        Self::over(Processor::find(), find_tpm(tcti).map_err(Error::Collect)?, owners, start)
    }

    pub(crate) fn over(
        processor: Option<Processor>,
        tpm: Option<Box<dyn TpmDevice>>,
        owners: &[PublicKey],
        start: Start,
    ) -> Result<Self> {
        if let (Some(tpm), Start::AtBoot) = (&tpm, start) {
            tpm.measure_owners(&owners_digest(owners), start).map_err(Error::Collect)?;
        }
        if let (Some(processor), Start::AtBoot) = (&processor, start) {
            let named = processor.host_data()?;
            // Clouds leave it zero, which no policy takes for an owner. There the TPM has just measured them instead.
            if !is_padded(&[], &named) || tpm.is_none() {
                check_names(named, owners)?;
            }
        }
        Ok(Self { owners: owners.to_vec(), start, processor, tpm: tpm.map(Mutex::new) })
    }

    /// Answers a request that arrived on `session`. A failure travels to the verifier in the response.
    pub fn answer(&self, session: &Session, request: &Request) -> Response {
        let answer = match &request.0 {
            _ if !self.owners.contains(&session.owner) => Err(format!("{} is not one of its owners", session.owner)),
            Question::Evidence { nonce, wanted } => {
                let binding = session.binding(&nonce.0, &self.owners, self.start);
                self.collect(&binding, &session.node, *wanted).map(|evidence| Answer::Evidence(Box::new(evidence)))
            }
            Question::Activate(credential) => self
                .with_tpm(|tpm| tpm.activate(credential))
                .and_then(|secret| secret.map(Answer::Activated).ok_or_else(|| "it has no TPM".into())),
        };
        Response(answer.unwrap_or_else(Answer::Failed))
    }

    /// An agent without devices, whatever this machine has.
    #[cfg(feature = "synthetic")]
    pub(crate) fn bare(owners: &[PublicKey], start: Start) -> Self {
        Self { owners: owners.to_vec(), start, processor: None, tpm: None }
    }

    #[cfg(feature = "synthetic")]
    pub(crate) fn with_snp(self, device: impl SnpDevice + 'static) -> Self {
        Self { processor: Some(Processor::Snp(Box::new(device))), ..self }
    }

    #[cfg(test)]
    pub(crate) fn with_tpm_device(self, device: impl TpmDevice + 'static) -> Self {
        Self { tpm: Some(Mutex::new(Box::new(device))), ..self }
    }

    fn collect(&self, binding: &[u8; 64], key: &PublicKey, wanted: Wanted) -> Collected<Evidence> {
        let mut evidence = Evidence::none(self.owners.clone(), self.start);
        if wanted.tpm || wanted.nitro {
            self.with_tpm(|tpm| tpm.measure_owners(&owners_digest(&self.owners), Start::AfterBoot))?;
        }
        if wanted.nitro
            && let Some(Some(document)) = self.with_tpm(|tpm| tpm.document(binding, &key.0))?
        {
            return Ok(Evidence { nitro: Some(document), ..evidence });
        }
        let quote = if wanted.tpm { self.with_tpm(|tpm| tpm.quote(&binding[..32], wanted))? } else { None };
        let (tpm, paravisor) = quote.unzip();
        match (paravisor.flatten(), &self.processor) {
            (Some(Vouching::Snp(report)), _) => evidence.snp = Some(report),
            (Some(Vouching::Tdx(quote)), _) => evidence.tdx = Some(*quote),
            (None, Some(Processor::Snp(device))) if wanted.snp => evidence.snp = Some(device.report(binding)?),
            (None, Some(Processor::Tdx(device))) if wanted.tdx => evidence.tdx = Some(device.quote(binding)?),
            (None, _) => {}
        }
        Ok(Evidence { tpm, ..evidence })
    }

    fn with_tpm<T>(&self, work: impl FnOnce(&dyn TpmDevice) -> Collected<T>) -> Collected<Option<T>> {
        self.tpm.as_ref().map(|tpm| work(&**tpm.lock().unwrap_or_else(PoisonError::into_inner))).transpose()
    }
}

#[cfg(feature = "synthetic")]
impl crate::synthetic::Guest {
    /// The agent that this guest starts at boot.
    pub fn attester(self, owners: &[PublicKey]) -> Attester {
        Attester::bare(owners, Start::AtBoot).with_snp(self)
    }
}

/// Checks that this SEV-SNP or TDX guest was launched for exactly these owners.
pub fn check_host_data(owners: &[PublicKey]) -> Result<()> {
    let processor = Processor::find().ok_or_else(|| Error::Collect("it is not a confidential guest".into()))?;
    check_names(processor.host_data()?, owners)
}

/// The host chooses both the host data and the keys that reach the agent. Were they to differ, it could run its own
/// job in a guest whose reports name someone else.
fn check_names(found: Bytes, owners: &[PublicKey]) -> Result<()> {
    let digest = Bytes(owners_digest(owners).into());
    let wanted = format_args!("{digest}, the digest of this agent's owners (`secmpi attest host-data`)");
    require!(is_padded(&digest, &found), Owner, format_args!("host data {found}"), wanted);
    Ok(())
}

#[cfg(feature = "tpm")]
use super::tpm::find as find_tpm;

#[cfg(not(feature = "tpm"))]
fn find_tpm(tcti: Option<&str>) -> Collected<Option<Box<dyn TpmDevice>>> {
    tcti.map_or(Ok(None), |_| Err("this agent was built without the feature `tpm`".into()))
}
