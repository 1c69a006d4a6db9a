//! The stand-alone service: the embedded one's admission, for many owners and jobs, with every decision logged.

use crate::bytes::{Bytes, Hex};
use crate::error::{Error, Result};
use crate::evidence::{Request, Response};
use crate::policy::rules::Policy;
use crate::service::admission::{Admission, Step};
use crate::service::audit::{AuditLog, Event};
use crate::service::limits::Rate;
use crate::service::lock::lock;
use crate::service::metrics::{Counter, Metrics};
use crate::service::protocol::{Call, Reply};
use crate::service::vendor::Vendor;
use crate::session::{Session, Start, sha256};
use secmpi_config::files;
use secmpi_wire::{Assurance, JobId, PublicKey, SigningKey};
use std::borrow::Cow;
use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

/// A job is forgotten after this long without a call. It needs no memory here to be attested again.
const JOB_LIFETIME: Duration = Duration::from_secs(600);
/// For each owner. Beyond it, the job that has been quiet for longest is forgotten.
const MAX_JOBS: usize = 1024;
/// For each owner, in all of its jobs.
const MAX_NODES: usize = if cfg!(test) { 8 } else { 1 << 17 };

/// What a service reads and writes.
#[derive(Clone, Debug)]
pub struct ServiceFiles {
    pub policy: PathBuf,
    /// One public key on each line.
    pub owners: PathBuf,
    /// The directory of its key, its audit log and its cache.
    pub state: PathBuf,
}

/// An attestation service for a team.
#[derive(Clone)]
pub struct Service(pub(super) Arc<State>);

pub(super) struct State {
    pub key: Arc<SigningKey>,
    pub audit: AuditLog,
    pub metrics: Metrics,
    files: ServiceFiles,
    calls_per_second: u32,
    settings: Mutex<Arc<Settings>>,
    accounts: Mutex<HashMap<PublicKey, Account>>,
}

/// What a reload replaces.
struct Settings {
    policy: Policy,
    digest: Hex<32>,
    vendor: Vendor,
    owners: HashSet<PublicKey>,
}

struct Account {
    rate: Rate,
    jobs: HashMap<JobId, (Arc<Admission>, Instant)>,
}

impl Settings {
    fn load(files: &ServiceFiles) -> Result<Self> {
        let policy = Policy::load(&files.policy)?;
        let vendor = Vendor::new(&policy.0, Some(files.state.join("cache")))?;
        Ok(Self {
            digest: Hex(sha256(policy.to_toml().as_bytes())),
            policy,
            vendor,
            owners: read_owners(&files.owners)?,
        })
    }

    fn event(&self) -> Event<'static> {
        let mut owners: Vec<PublicKey> = self.owners.iter().copied().collect();
        owners.sort_by_key(|owner| owner.0);
        Event::Configured { policy: self.digest, text: self.policy.to_toml(), owners }
    }
}

fn read_owners(path: &Path) -> Result<HashSet<PublicKey>> {
    let text = files::read_text(path)?;
    let mut owners = HashSet::new();
    for (number, line) in (1..).zip(text.lines()) {
        let Some(word) = line.split('#').next().and_then(|line| line.split_whitespace().next()) else { continue };
        let wrong =
            |_| Error::file(path, format_args!("line {number} does not begin with a key from `secmpi attest key`"));
        owners.insert(word.parse().map_err(wrong)?);
    }
    let none = || Error::file(path, "no owner is listed; add the key that `secmpi attest key` prints for each");
    Some(owners).filter(|owners| !owners.is_empty()).ok_or_else(none)
}

impl Service {
    /// Reads the files, and makes the key and the audit log on first use. The rate limit is for each owner.
    pub fn open(files: ServiceFiles, calls_per_second: u32) -> Result<Self> {
        let settings = Settings::load(&files)?;
        let key = Arc::new(secmpi_config::load_or_create_key(&files.state.join("service.key"))?);
        let audit = AuditLog::open(&files.state.join("audit.log"), key.clone())?;
        audit.append(&settings.event())?;
        let (settings, metrics, accounts) = (Mutex::new(Arc::new(settings)), Metrics::default(), Mutex::default());
        Ok(Self(Arc::new(State { key, audit, metrics, files, calls_per_second, settings, accounts })))
    }

    /// The key that clients pin.
    pub fn key(&self) -> PublicKey {
        self.0.key.public()
    }

    /// Reads the policy, the files that it names and the owners again. On an error nothing changes.
    pub fn reload(&self) -> Result<()> {
        let reloaded = Settings::load(&self.0.files).and_then(|settings| {
            self.log(&settings.event())?;
            *lock(&self.0.settings) = Arc::new(settings);
            Ok(())
        });
        self.0.metrics.count(if reloaded.is_ok() { Counter::Reloads } else { Counter::FailedReloads });
        reloaded
    }

    pub(super) fn lists(&self, owner: &PublicKey) -> bool {
        lock(&self.0.settings).owners.contains(owner)
    }

    pub(super) fn answer(&self, owner: PublicKey, call: Call) -> Reply {
        if !self.with_account(owner, |account| account.rate.admit(Instant::now())) {
            self.0.metrics.count(Counter::Limited);
            return Reply::Busy;
        }
        let settings = lock(&self.0.settings).clone();
        let reply = match call {
            Call::Policy => Ok(Reply::Policy(settings.policy.to_toml())),
            Call::Begin { name, session, start } => {
                let begun = self.begin(&settings, owner, (&name, &session, start));
                begun.map(|request| Reply::Begun { request, interval: settings.policy.interval() })
            }
            Call::Advance { job, name, exporter, response, simulated_roots } => {
                self.advance(&settings, (owner, job, &name), (exporter, response), &simulated_roots).map(Reply::Step)
            }
            Call::Roster { job, names } => self.roster(owner, job, &names),
        };
        reply.unwrap_or_else(|error| match error {
            Error::Refused(refusal) => Reply::Refused(refusal),
            Error::Service(cause) => Reply::Failed(cause),
            other => Reply::Failed(other.to_string()),
        })
    }

    fn begin(
        &self,
        settings: &Settings,
        owner: PublicKey,
        (name, session, start): (&str, &Session, Start),
    ) -> Result<Request> {
        let admission = self.job(owner, session.job);
        let held: usize =
            self.with_account(owner, |account| account.jobs.values().map(|(job, _)| job.node_count()).sum());
        if held >= MAX_NODES && !admission.knows(name) {
            return Err(Error::Service(format!(
                "this owner's recent jobs already have {MAX_NODES} nodes, which is the limit; try again later"
            )));
        }
        let request = admission.begin(&settings.policy, name, session, start);
        if let Err(error) = &request {
            self.record_refusal(settings, (owner, session.job, name), error)?;
        }
        request
    }

    fn advance(
        &self,
        settings: &Settings,
        (owner, job, node): (PublicKey, JobId, &str),
        (exporter, response): ([u8; 32], Response),
        simulated_roots: &[Bytes],
    ) -> Result<Step> {
        // An owner's own roots can only ever make its own nodes `simulated`.
        let mut policy = Cow::Borrowed(&settings.policy);
        for root in simulated_roots.iter().filter(|_| settings.policy.minimum() <= Assurance::Simulated) {
            policy.to_mut().trust_simulated_root(root)?;
        }
        let admission = self.job(owner, job);
        let step = admission.advance(&policy, &settings.vendor, (node, Some(exporter)), response);
        let (policy, metrics) = (settings.digest, &self.0.metrics);
        match &step {
            Ok(Step::Ask(_)) => {}
            Ok(Step::Admitted(record)) => {
                let (key, chip, verdict) = (record.session().node, record.chip.as_ref(), &record.verdict);
                let event = Event::Admitted { owner, job, node, policy, key, chip, verdict };
                self.log(&event).inspect_err(|_| admission.dismiss(node))?;
                metrics.count(Counter::Admitted);
            }
            Err(error) => self.record_refusal(settings, (owner, job, node), error)?,
        }
        step
    }

    fn record_refusal(
        &self,
        settings: &Settings,
        (owner, job, node): (PublicKey, JobId, &str),
        error: &Error,
    ) -> Result<()> {
        match error {
            Error::Refused(refusal) => self.0.metrics.count_refusal(refusal.check),
            _ => self.0.metrics.count(Counter::Errors),
        }
        let node = &crate::error::printable(node);
        self.log(&Event::Refused { owner, job, node, policy: settings.digest, reason: error.to_string() })
    }

    fn roster(&self, owner: PublicKey, job: JobId, names: &[String]) -> Result<Reply> {
        let roster = self.job(owner, job).roster(names)?;
        let signed = roster.sign(&self.0.key)?;
        self.log(&Event::Roster { owner, job, nodes: roster.nodes.len(), assurance: roster.level() })?;
        self.0.metrics.count(Counter::Rosters);
        Ok(Reply::Roster(signed))
    }

    fn log(&self, event: &Event) -> Result<()> {
        self.0.audit.append(event).inspect_err(|_| self.0.metrics.count(Counter::AuditFailures))
    }

    fn job(&self, owner: PublicKey, job: JobId) -> Arc<Admission> {
        self.with_account(owner, |Account { jobs, .. }| {
            if !jobs.contains_key(&job) {
                jobs.retain(|_, (_, used)| used.elapsed() < JOB_LIFETIME);
                let quietest = jobs.iter().min_by_key(|(_, (_, used))| *used).map(|(job, _)| *job);
                quietest.filter(|_| jobs.len() >= MAX_JOBS).map(|job| jobs.remove(&job));
            }
            let (admission, used) =
                jobs.entry(job).or_insert_with(|| (Arc::new(Admission::new(job, owner)), Instant::now()));
            *used = Instant::now();
            admission.clone()
        })
    }

    fn with_account<T>(&self, owner: PublicKey, work: impl FnOnce(&mut Account) -> T) -> T {
        let new = || Account { rate: Rate::new(self.0.calls_per_second, Instant::now()), jobs: HashMap::new() };
        work(lock(&self.0.accounts).entry(owner).or_insert_with(new))
    }
}
