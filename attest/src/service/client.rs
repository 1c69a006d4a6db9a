//! The launcher's side of a stand-alone service.

use crate::error::{Check, Error, Result, printable, require};
use crate::evidence::{Request, Response};
use crate::policy::rules::Policy;
use crate::service::admission::Step;
use crate::service::backend::Backend;
use crate::service::limits::Slots;
use crate::service::lock::lock;
use crate::service::mandate::Mandate;
use crate::service::protocol::{self, ALPN, Call, MAX_REPLY, Reply, Timed};
use crate::service::vendor::Vendor;
use crate::session::{Session, Start};
use crate::verify::record::Record;
use rustls::{AlertDescription, ClientConfig, ClientConnection, StreamOwned};
use secmpi_proto::frame;
use secmpi_wire::{Assurance, JobId, Member, PublicKey, Roster, SignedRoster, SigningKey, tls};
use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{TcpStream, ToSocketAddrs};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

const MAX_CONNECTIONS: usize = 16;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// An appraisal may wait for AMD's key service.
const REPLY_TIMEOUT: Duration = Duration::from_secs(240);
/// How long a job waits for a service that is busy or restarting.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_FRESH_STARTS: u8 = 2;

pub(super) struct Remote {
    link: ServiceEndpoint,
    job: JobId,
    own_policy: Policy,
    /// The revocation lists in the bundle of `own_policy`.
    own_lists: Vendor,
    service_policy: Policy,
    interval: Mutex<Duration>,
    nodes: Mutex<HashMap<String, NodeAdmission>>,
}

#[derive(Clone, Copy)]
struct NodeAdmission {
    session: Session,
    start: Start,
    fresh_starts: u8,
    level: Option<Assurance>,
}

struct ServiceEndpoint {
    address: String,
    key: PublicKey,
    owner: PublicKey,
    mandate: Option<Mandate>,
    config: Arc<ClientConfig>,
    connections: Slots,
}

impl Remote {
    /// `key` is the owner's, or the one that the `mandate` is for.
    pub fn connect(
        address: &str,
        own_policy: Policy,
        key: Arc<SigningKey>,
        mandate: Option<Mandate>,
        job: JobId,
    ) -> Result<Self> {
        if own_policy.images().is_empty() && own_policy.has_rules() {
            let fix = "add an [[image]], or move the rules to the service's policy";
            return Err(Error::Input(format!(
                "this run's policy has rules but no image, so they would not apply; {fix}"
            )));
        }
        let link = ServiceEndpoint::new(address, key, mandate)?;
        let Reply::Policy(text) = link.call(&Call::Policy, Duration::ZERO)? else { return Err(link.confused()) };
        let mut service_policy = Policy::parse(&text)?;
        service_policy.0.tpm.simulated_roots.certificates.extend(own_policy.0.tpm.simulated_roots.certificates.clone());
        let interval = Mutex::new(service_policy.interval());
        let own_lists = Vendor::new(&own_policy.0, None)?;
        Ok(Self { link, job, own_policy, own_lists, service_policy, interval, nodes: Mutex::default() })
    }

    fn start(&self, name: &str, node: NodeAdmission) -> Result<Request> {
        let call = Call::Begin { name: name.into(), session: node.session, start: node.start };
        let Reply::Begun { request, interval } = self.link.call(&call, PATIENCE)? else {
            return Err(self.link.confused());
        };
        *lock(&self.interval) = interval;
        lock(&self.nodes).insert(name.into(), node);
        Ok(request)
    }

    fn accept(&self, name: &str, node: NodeAdmission, record: &Record) -> Result<()> {
        let (level, minimum) = (record.assurance(), self.own_policy.minimum());
        require!(*record.session() == node.session, Binding, "the record of another connection", "this node's");
        let wanted = format_args!("at least {minimum}; to accept less, give this run a --policy that does");
        require!(level >= minimum, Assurance, format_args!("a node that is {}", record.summary()), wanted);
        if !self.own_policy.images().is_empty() {
            let mut record = record.clone();
            if let Some(collateral) = &mut record.case.collateral {
                self.own_lists.add_bundled_crls(collateral, &self.own_policy.0.snp)?;
            }
            record.case.appraise(&self.own_policy.0)?;
        }
        lock(&self.nodes).insert(name.into(), NodeAdmission { level: Some(level), ..node });
        Ok(())
    }
}

impl Backend for Remote {
    fn begin(&self, name: &str, session: &Session, start: Start) -> Result<Request> {
        // The service forgets a job that has been quiet, so it cannot be the one to remember a node's key.
        let known = lock(&self.nodes).get(name).map_or(session.node, |node| node.session.node);
        require!(known == session.node, Binding, format_args!("node key {}", session.node), known);
        require!(session.job == self.job, Binding, format_args!("a node of job {}", session.job), self.job);
        self.start(name, NodeAdmission { session: *session, start, fresh_starts: 0, level: None })
    }

    fn advance(&self, name: &str, response: &Response) -> Result<Step> {
        let open = lock(&self.nodes).get(name).copied().filter(|node| node.level.is_none());
        let node =
            open.ok_or_else(|| Check::Nonce.refusal("an answer to no open request", "one answer to each nonce"))?;
        let roots = &self.own_policy.0.tpm.simulated_roots.certificates;
        let simulated_roots = roots.iter().map(|root| root.der[..].into()).collect();
        let (exporter, response) = (node.session.exporter, response.clone());
        let call = Call::Advance { job: self.job, name: name.into(), exporter, response, simulated_roots };
        match self.link.call(&call, PATIENCE) {
            Ok(Reply::Step(Step::Admitted(record))) => {
                self.accept(name, node, &record).map(|()| Step::Admitted(record))
            }
            Ok(Reply::Step(step)) => Ok(step),
            Ok(_) => Err(self.link.confused()),
            // A restart, or a lost reply, has taken the nonce with it. That is not the node's fault.
            Err(Error::Refused(refusal)) if refusal.check == Check::Nonce && node.fresh_starts < MAX_FRESH_STARTS => {
                self.start(name, NodeAdmission { fresh_starts: node.fresh_starts + 1, ..node }).map(Step::Ask)
            }
            Err(error) => Err(error),
        }
    }

    fn roster(&self, names: &[String]) -> Result<SignedRoster> {
        let call = Call::Roster { job: self.job, names: names.to_vec() };
        let Reply::Roster(signed) = self.link.call(&call, PATIENCE)? else { return Err(self.link.confused()) };
        let known = lock(&self.nodes);
        let member = |name: &String| {
            let node = known.get(name)?;
            Some(Member { name: name.clone(), key: node.session.node, level: node.level? })
        };
        let nodes = names.iter().map(member).collect::<Option<_>>().ok_or_else(|| self.link.confused())?;
        let as_admitted = signed.verify(&self.link.key)? == Roster { job: self.job, owner: self.link.owner, nodes };
        as_admitted.then_some(signed).ok_or_else(|| self.link.confused())
    }

    fn signer(&self) -> PublicKey {
        self.link.key
    }

    fn interval(&self) -> Duration {
        let theirs = *lock(&self.interval);
        self.own_policy.0.reattest_seconds.map_or(theirs, |_| theirs.min(self.own_policy.interval()))
    }

    fn policy(&self) -> Policy {
        self.service_policy.clone()
    }
}

impl ServiceEndpoint {
    fn new(text: &str, own: Arc<SigningKey>, mandate: Option<Mandate>) -> Result<Self> {
        let has_port = |address: &&str| address.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok());
        let parts =
            text.trim().split_once('@').and_then(|(key, rest)| key.parse().ok().zip(Some(rest).filter(has_port)));
        let (key, address): (PublicKey, _) = parts.ok_or_else(|| {
            Error::Input(format!(
                "{text:?} does not name a service: use KEY@HOST:PORT, as `secmpi attest serve` prints it"
            ))
        })?;
        let owner = mandate.as_ref().map_or(own.public(), |mandate| mandate.owner);
        let config = tls::client_config(own, ALPN, move |offered| *offered == key);
        Ok(Self { address: address.into(), key, owner, mandate, config, connections: Slots::new(MAX_CONNECTIONS) })
    }

    /// Makes a call, again and again while the service is busy, or for `outage` while it cannot be reached.
    fn call(&self, call: &Call, outage: Duration) -> Result<Reply> {
        let (began, mut pause) = (Instant::now(), Duration::from_millis(50));
        loop {
            match self.exchange(call) {
                Ok(Reply::Refused(refusal)) => return Err(refusal.check.refusal(refusal.found, refusal.wanted).into()),
                Ok(Reply::Failed(cause)) => return Err(self.error(printable(&cause))),
                Ok(Reply::Unlisted) => return Err(Error::Unlisted(self.owner)),
                Ok(Reply::Busy) if began.elapsed() < PATIENCE => {}
                Ok(Reply::Busy) => return Err(self.error("it is busy, or this owner is over its rate limit")),
                Ok(reply) => return Ok(reply),
                Err(cause) if cause.kind() != ErrorKind::InvalidData && began.elapsed() < outage => {}
                Err(cause) => return Err(self.explain(cause)),
            }
            std::thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_secs(2));
        }
    }

    fn exchange(&self, call: &Call) -> io::Result<Reply> {
        let _slot = self.connections.wait();
        let mut socket = Err(io::Error::other("the name has no address"));
        for address in self.address.to_socket_addrs()? {
            socket = socket.or_else(|_| TcpStream::connect_timeout(&address, CONNECT_TIMEOUT));
        }
        let connection = ClientConnection::new(self.config.clone(), tls::server_name()).map_err(io::Error::other)?;
        let mut stream = StreamOwned::new(connection, Timed::new(socket?, CONNECT_TIMEOUT)?);
        stream.conn.complete_io(&mut stream.sock)?;
        stream.sock.allow(REPLY_TIMEOUT);
        protocol::send(&mut stream, &self.mandate)?;
        // A service that is busy may close before the call is written. Its reply says more than that error.
        let sent = protocol::send(&mut stream, call);
        match (sent, frame::read(&mut stream, MAX_REPLY)) {
            (Err(cause), Err(other)) if other.kind() != ErrorKind::InvalidData => Err(cause),
            (_, reply) => reply,
        }
    }

    fn explain(&self, cause: io::Error) -> Error {
        match cause.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => {
                self.error(format!("it does not hold the pinned key {}", self.key))
            }
            Some(rustls::Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => {
                self.error("it speaks another version of the protocol; use the same secmpi on both ends")
            }
            _ => self.error(cause),
        }
    }

    fn confused(&self) -> Error {
        self.error("its reply does not fit the request")
    }

    fn error(&self, cause: impl std::fmt::Display) -> Error {
        Error::Service(format!("{}: {cause}", self.address))
    }
}
