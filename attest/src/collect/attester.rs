//! Answers the verifier from the devices of a Linux node.

use crate::bytes::Hex;
use crate::collect::device::{Collected, SnpDevice, TpmDevice};
use crate::collect::snp;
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
    snp: Option<Box<dyn SnpDevice>>,
    /// Without a resource manager, a TPM has room for the keys of one request only.
    tpm: Option<Mutex<Box<dyn TpmDevice>>>,
}

impl Attester {
    /// Finds the devices of an agent that obeys `owners`. `tcti` names a TPM other than the kernel's.
    ///
    /// At boot this measures the owners, or checks that the host did, so it must come before anyone is served. An
    /// agent that starts later leaves the TPM alone until a verifier asks for a quote.
    pub fn new(owners: &[PublicKey], start: Start, tcti: Option<&str>) -> Result<Self> {
        Self::over(snp::find(), find_tpm(tcti).map_err(Error::Collect)?, owners, start)
    }

    pub(crate) fn over(
        snp: Option<Box<dyn SnpDevice>>,
        tpm: Option<Box<dyn TpmDevice>>,
        owners: &[PublicKey],
        start: Start,
    ) -> Result<Self> {
        if let (Some(tpm), Start::AtBoot) = (&tpm, start) {
            tpm.measure_owners(&owners_digest(owners), start).map_err(Error::Collect)?;
        }
        if let (Some(device), Start::AtBoot) = (&snp, start) {
            let named = host_data(&**device)?;
            // Clouds leave it zero, which no policy takes for an owner. There the TPM has just measured them instead.
            if named != Hex([0; 32]) || tpm.is_none() {
                check_names(named, owners)?;
            }
        }
        Ok(Self { owners: owners.to_vec(), start, snp, tpm: tpm.map(Mutex::new) })
    }

    /// Answers a request that arrived on `session`. A failure travels to the verifier in the response.
    pub fn answer(&self, session: &Session, request: &Request) -> Response {
        let answer = match &request.0 {
            _ if !self.owners.contains(&session.owner) => Err(format!("{} is not an owner of it", session.owner)),
            Question::Evidence { nonce, wanted } => {
                let binding = session.binding(&nonce.0, &self.owners, self.start);
                self.collect(&binding, *wanted).map(|evidence| Answer::Evidence(Box::new(evidence)))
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
        Self { owners: owners.to_vec(), start, snp: None, tpm: None }
    }

    #[cfg(feature = "synthetic")]
    pub(crate) fn with_snp(self, device: impl SnpDevice + 'static) -> Self {
        Self { snp: Some(Box::new(device)), ..self }
    }

    #[cfg(all(test, feature = "tpm"))]
    pub(crate) fn with_tpm_at(self, tcti: &str, event_log: std::path::PathBuf) -> Self {
        Self { tpm: Some(Mutex::new(Box::new(super::tpm::Tpm { tcti: tcti.parse().unwrap(), event_log }))), ..self }
    }

    fn collect(&self, binding: &[u8; 64], wanted: Wanted) -> Collected<Evidence> {
        let quote = |tpm: &dyn TpmDevice| {
            tpm.measure_owners(&owners_digest(&self.owners), Start::AfterBoot)?;
            tpm.quote(&binding[..32], wanted)
        };
        let (tpm, paravisor) = if wanted.tpm { self.with_tpm(quote)?.unzip() } else { (None, None) };
        let snp = match (paravisor.flatten(), &self.snp) {
            (None, Some(device)) if wanted.snp => Some(device.report(binding)?),
            (report, _) => report,
        };
        Ok(Evidence { owners: self.owners.clone(), start: self.start, snp, tpm, hafnium: None })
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

/// Checks that this SEV-SNP guest was launched for exactly these owners.
pub fn check_host_data(owners: &[PublicKey]) -> Result<()> {
    let device = snp::find().ok_or_else(|| Error::Collect("it is not an SEV-SNP guest".into()))?;
    check_names(host_data(&*device)?, owners)
}

fn host_data(device: &dyn SnpDevice) -> Result<Hex<32>> {
    Ok(Report::parse(&device.report(&[0; 64]).map_err(Error::Collect)?.report)?.host_data())
}

/// The host chooses both the host data and the keys that reach the agent. Were they to differ, it could run its own
/// job in a guest whose reports name someone else.
fn check_names(found: Hex<32>, owners: &[PublicKey]) -> Result<()> {
    let digest = Hex(owners_digest(owners));
    let wanted = format_args!("{digest}, the digest of this agent's owners (`secmpi attest host-data`)");
    require!(found == digest, Owner, format_args!("host data {found}"), wanted);
    Ok(())
}

#[cfg(feature = "tpm")]
use super::tpm::find as find_tpm;

#[cfg(not(feature = "tpm"))]
fn find_tpm(tcti: Option<&str>) -> Collected<Option<Box<dyn TpmDevice>>> {
    tcti.map_or(Ok(None), |_| Err("this agent was built without the feature `tpm`".into()))
}
