//! The verifier's side of the exchange, for the nodes of one job.

use crate::bytes::Hex;
use crate::error::{Check, Error, Result, printable, require};
use crate::evidence::{Answer, Evidence, Question, Request, Response, TpmEvidence, Voucher};
use crate::policy::rules::Policy;
use crate::service::lock::lock;
use crate::service::vendor::Vendor;
use crate::session::{Session, Start};
use crate::time::Time;
use crate::verify::case::Case;
use crate::verify::record::Record;
use crate::verify::tpm;
use crate::x509::Certificate;
use aws_lc_rs::constant_time::verify_slices_are_equal;
use secmpi_wire::{Assurance, JobId, Member, PublicKey, Roster, random};
use serde::{Deserialize, Serialize};
use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard};
use std::time::{Duration, Instant};

/// How long a node may take over an answer. An emulated guest with an RSA endorsement key needs many seconds.
const NONCE_LIFETIME: Duration = Duration::from_secs(300);
const MAX_NAME: usize = 320;
/// For one node. Several of its owner's processes may attest it at once, each over its own connection.
const MAX_OPEN_QUESTIONS: usize = 8;

/// What follows a node's response.
#[derive(Debug, Serialize, Deserialize)]
pub enum Step {
    /// Send this to the node, and pass its response to `advance`.
    Ask(Request),
    Admitted(Box<Record>),
}

pub(crate) struct Admission {
    job: JobId,
    owner: PublicKey,
    nodes: Mutex<HashMap<String, Candidate>>,
}

struct Candidate {
    key: PublicKey,
    level: Option<Assurance>,
    /// Oldest first, and at most one for each connection. Any answer, right or wrong, uses its question up.
    open: Vec<OpenQuestion>,
}

struct OpenQuestion {
    exporter: [u8; 32],
    pending: Pending,
    asked: Instant,
}

impl Candidate {
    fn ask(&mut self, exporter: [u8; 32], pending: Pending) {
        self.open.retain(|open| open.exporter != exporter);
        if self.open.len() == MAX_OPEN_QUESTIONS {
            self.open.remove(0);
        }
        self.open.push(OpenQuestion { exporter, pending, asked: Instant::now() });
    }

    fn take(&mut self, exporter: Option<[u8; 32]>) -> Option<OpenQuestion> {
        let index = self.open.iter().rposition(|open| exporter.is_none_or(|exporter| exporter == open.exporter))?;
        Some(self.open.remove(index))
    }
}

enum Pending {
    Evidence { session: Session, start: Start, nonce: Hex<32> },
    Activation { secret: [u8; 32], record: Box<Record> },
}

/// A case of evidence that has just arrived, with the certificates that it needs.
pub(super) fn open_case(
    (session, start, nonce): (Session, Start, Hex<32>),
    mut evidence: Evidence,
    policy: &Policy,
    vendor: &Vendor,
) -> Result<Case> {
    // A host must not choose among Intel's verdicts on it.
    evidence.tdx.iter_mut().for_each(|tdx| tdx.collateral = None);
    let collateral = vendor.complete(&mut evidence, &policy.0, Time::now())?;
    if let Some(snp) = &mut evidence.snp {
        // What is of use in it is now in the collateral.
        snp.host_table = Vec::new();
    }
    // The clock is read again, since a certificate may have been issued while it was awaited.
    Ok(Case { at: Time::now(), session, nonce, start, evidence, collateral })
}

/// For an endorsed TPM: a secret, and the request to open it, which it can only if it holds the quote's key.
pub(super) fn activation(evidence: &Evidence) -> Result<Option<([u8; 32], Request)>> {
    let Some(TpmEvidence { voucher: Voucher::Endorsement { certificate, key, .. }, .. }) = &evidence.tpm else {
        return Ok(None);
    };
    let secret = random();
    let credential = tpm::credential::make(&Certificate::parse(certificate)?, key, &secret)?;
    Ok(Some((secret, Request(Question::Activate(credential)))))
}

pub(super) fn check_activated(secret: &[u8; 32], opened: &[u8]) -> Result<()> {
    let same = verify_slices_are_equal(secret, opened).is_ok();
    require!(same, Activation, "a wrong secret", "proof that the quote's key lives in the endorsed TPM");
    Ok(())
}

impl Admission {
    pub fn new(job: JobId, owner: PublicKey) -> Self {
        Self { job, owner, nodes: Mutex::default() }
    }

    /// Starts an appraisal. A node that was admitted before is out until it has passed again.
    pub fn begin(&self, policy: &Policy, name: &str, session: &Session, start: Start) -> Result<Request> {
        require!(name.len() <= MAX_NAME, Format, "a long node name", format_args!("at most {MAX_NAME} bytes"));
        require!(session.job == self.job, Binding, format_args!("a node of job {}", session.job), self.job);
        require!(session.owner == self.owner, Owner, format_args!("a connection of {}", session.owner), self.owner);
        let mut nodes = self.nodes();
        let node = nodes.entry(name.into()).or_insert(Candidate { key: session.node, level: None, open: Vec::new() });
        let wanted = format_args!("{}, with which it joined", node.key);
        require!(node.key == session.node, Binding, format_args!("node key {}", session.node), wanted);
        let nonce = Hex(random());
        node.level = None;
        node.ask(session.exporter, Pending::Evidence { session: *session, start, nonce });
        Ok(Request(Question::Evidence { nonce, wanted: policy.wanted() }))
    }

    /// Takes the answer on the connection with this exporter, or without one to the last question.
    pub fn advance(
        &self,
        policy: &Policy,
        vendor: &Vendor,
        (name, exporter): (&str, Option<[u8; 32]>),
        response: Response,
    ) -> Result<Step> {
        let record = match (self.take_pending(name, exporter)?, response.0) {
            (_, Answer::Failed(cause)) => return Err(Error::Collect(printable(&cause))),
            (Pending::Evidence { session, start, nonce }, Answer::Evidence(evidence)) => {
                let case = open_case((session, start, nonce), *evidence, policy, vendor)?;
                let record = Box::new(Record::new(name, case, policy)?);
                if let Some((secret, request)) = activation(&record.case.evidence)? {
                    self.update(name, |node| node.ask(session.exporter, Pending::Activation { secret, record }));
                    return Ok(Step::Ask(request));
                }
                record
            }
            (Pending::Activation { secret, record }, Answer::Activated(opened)) => {
                check_activated(&secret, &opened)?;
                record
            }
            _ => return Err(Check::Format.refusal("the answer to another question", "one to the last request").into()),
        };
        self.update(name, |node| node.level = Some(record.assurance()));
        Ok(Step::Admitted(record))
    }

    pub fn knows(&self, name: &str) -> bool {
        self.nodes().contains_key(name)
    }

    pub fn node_count(&self) -> usize {
        self.nodes().len()
    }

    /// Takes back an admission.
    pub fn dismiss(&self, name: &str) {
        self.update(name, |node| node.level = None);
    }

    pub fn roster(&self, names: &[String]) -> Result<Roster> {
        let nodes = self.nodes();
        let member = |name: &String| match nodes.get(name) {
            Some(&Candidate { key, level: Some(level), .. }) => Ok(Member { name: name.clone(), key, level }),
            _ => Err(Error::Service(format!("node {name:?} has not been admitted"))),
        };
        Ok(Roster { job: self.job, owner: self.owner, nodes: names.iter().map(member).collect::<Result<_>>()? })
    }

    fn take_pending(&self, name: &str, exporter: Option<[u8; 32]>) -> Result<Pending> {
        let open = self.nodes().get_mut(name).and_then(|node| node.take(exporter));
        let unasked = || Check::Nonce.refusal("an answer to no open request", "one answer to each nonce");
        let OpenQuestion { pending, asked, .. } = open.ok_or_else(unasked)?;
        let found = format_args!("an answer after {} s", asked.elapsed().as_secs());
        require!(asked.elapsed() <= NONCE_LIFETIME, Nonce, found, format_args!("one within {NONCE_LIFETIME:?}"));
        Ok(pending)
    }

    fn update(&self, name: &str, change: impl FnOnce(&mut Candidate)) {
        self.nodes().get_mut(name).map(change);
    }

    fn nodes(&self) -> MutexGuard<'_, HashMap<String, Candidate>> {
        lock(&self.nodes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_answer_is_refused() {
        let session =
            Session { job: JobId([1; 16]), owner: PublicKey([2; 32]), node: PublicKey([3; 32]), exporter: [4; 32] };
        let admission = Admission::new(session.job, session.owner);
        let answer_after = |seconds| {
            admission.begin(&Policy::builtin(Assurance::Unattested), "a", &session, Start::AtBoot).unwrap();
            admission.update("a", |node| node.open[0].asked -= Duration::from_secs(seconds));
            admission.take_pending("a", None).map(drop).map_err(|error| error.to_string())
        };
        assert_eq!(answer_after(200), Ok(()));
        assert!(answer_after(301).unwrap_err().contains("one within 300s"));
    }
}
