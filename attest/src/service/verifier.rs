//! The launcher's handle on the service that admits its job's nodes.

use crate::error::Result;
use crate::evidence::{Request, Response};
use crate::policy::rules::Policy;
use crate::service::admission::{Admission, Step};
use crate::service::backend::Backend;
use crate::service::client::Remote;
use crate::service::mandate::Mandate;
use crate::service::vendor::Vendor;
use crate::session::{Session, Start};
use secmpi_wire::{JobId, PublicKey, SignedRoster, SigningKey};
use std::sync::Arc;
use std::time::Duration;

/// Admits the nodes of one job. Its methods may block on the network, and may be called from many threads at once.
#[derive(Clone)]
pub struct Verifier(Arc<dyn Backend>);

impl Verifier {
    /// A service within this process, which signs the roster with the owner's key.
    pub fn embedded(policy: Policy, owner: Arc<SigningKey>, job: JobId) -> Result<Self> {
        let vendor = Vendor::new(&policy.0, Vendor::user_cache())?;
        Ok(Self(Arc::new(Embedded { policy, vendor, admission: Admission::new(job, owner.public()), key: owner })))
    }

    /// The service at `address`, which is `KEY@HOST:PORT`.
    ///
    /// Nodes must pass the service's policy and reach the minimum of `policy`. If `policy` lists images, they must pass
    /// all of it as well.
    pub fn remote(address: &str, policy: Policy, owner: Arc<SigningKey>, job: JobId) -> Result<Self> {
        Ok(Self(Arc::new(Remote::connect(address, policy, owner, None, job)?)))
    }

    /// The same service, for the node whose `key` the mandate is for. It signs no roster.
    pub fn deputy(address: &str, policy: Policy, key: Arc<SigningKey>, mandate: Mandate) -> Result<Self> {
        let job = mandate.job;
        Ok(Self(Arc::new(Remote::connect(address, policy, key, Some(mandate), job)?)))
    }

    /// The first request for a node, at the start of its job or to attest it again.
    ///
    /// A later process needs nothing of the first for this, so it must itself pin the node's key from the roster.
    /// `start` is [`Start::AfterBoot`] if the launcher started this agent, whatever the agent may claim.
    pub fn begin(&self, name: &str, session: &Session, start: Start) -> Result<Request> {
        self.0.begin(name, session, start)
    }

    /// Takes the node's response to the last request.
    pub fn advance(&self, name: &str, response: &Response) -> Result<Step> {
        self.0.advance(name, response)
    }

    /// The roster of these nodes, in this order. Each must have been admitted.
    pub fn roster(&self, names: &[impl AsRef<str>]) -> Result<SignedRoster> {
        self.0.roster(&names.iter().map(|name| name.as_ref().to_owned()).collect::<Vec<_>>())
    }

    /// The key that signs the roster.
    pub fn signer(&self) -> PublicKey {
        self.0.signer()
    }

    /// How often the nodes of a running job must be attested again.
    pub fn interval(&self) -> Duration {
        self.0.interval()
    }

    /// The policy under which nodes are admitted: what a receipt needs to appraise their records again.
    pub fn policy(&self) -> Policy {
        self.0.policy()
    }
}

struct Embedded {
    policy: Policy,
    vendor: Vendor,
    admission: Admission,
    key: Arc<SigningKey>,
}

impl Backend for Embedded {
    fn begin(&self, name: &str, session: &Session, start: Start) -> Result<Request> {
        self.admission.begin(&self.policy, name, session, start)
    }

    fn advance(&self, name: &str, response: &Response) -> Result<Step> {
        self.admission.advance(&self.policy, &self.vendor, (name, None), response.clone())
    }

    fn roster(&self, names: &[String]) -> Result<SignedRoster> {
        Ok(self.admission.roster(names)?.sign(&self.key)?)
    }

    fn signer(&self) -> PublicKey {
        self.key.public()
    }

    fn interval(&self) -> Duration {
        self.policy.interval()
    }

    fn policy(&self) -> Policy {
        self.policy.clone()
    }
}
