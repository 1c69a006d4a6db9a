//! Whom a standing agent refuses. These speak its protocol to the agent in `build/`, so run them with `make test`.

use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;

use secmpi_proto::control::{self, Claim, Erase, GetAgentLog, Join, Program, Resume, Role};
use secmpi_proto::distribution::GetPlan;
use secmpi_proto::frame;
use secmpi_proto::peer::{Notice, StartDaemon};
use secmpi_proto::plan::{Facts, Placement, Plan, Times, WaysOut};
use secmpi_proto::rank::{Grant, Report, VERSION};
use secmpi_proto::session::SessionKind;
use secmpi_proto::stdio::Bytes;
use secmpi_proto::vm_host::AdmitHost;
use secmpi_session::{CallError, Connection, Sessions};
use secmpi_tests::{Job, Run, Sandbox, is_root, skip};
use secmpi_wire::{Assurance, JobId, Member, PublicKey, Roster, SigningKey, Suite};
use tokio::io::AsyncReadExt;
use tokio::net::{TcpListener, TcpStream, UnixStream};

struct Agent {
    address: String,
    owners: [Arc<SigningKey>; 2],
    _process: Job,
    sandbox: Sandbox,
}

/// A job that the first owner has claimed, with one more node that the test plays.
struct Claimed {
    owner: Connection,
    /// Of the first node.
    port: u16,
    runtime_dir: PathBuf,
    roster: Roster,
    peer: Arc<SigningKey>,
}

fn key() -> Arc<SigningKey> {
    Arc::new(SigningKey::generate().unwrap())
}

#[track_caller]
fn assert_refused<T>(result: Result<T, CallError>, cause: &str) {
    let error = result.err().expect("a refusal").to_string();
    assert!(error.contains(cause), "{error}");
}

impl Agent {
    /// If root runs the tests, the agent is root and its jobs are nobody's.
    fn start() -> Self {
        let (sandbox, owners) = (Sandbox::unprivileged(), [key(), key()]);
        let mut command = sandbox.adopt(std::process::Command::new(sandbox.installed("bin/secmpi-agent")));
        let config = sandbox
            .write("agent.toml", format!("version = 1\nowners = ['{}', '{}']", owners[0].public(), owners[1].public()));
        command.words("serve --runtime-dir").arg(sandbox.path(""));
        command.words("--listen 127.0.0.1:0 --config").arg(config).words(if is_root() { "--user nobody" } else { "" });
        let mut process = command.start();
        let address = process.await_line("listening on").split_whitespace().last().unwrap().to_owned();
        Self { address, owners, _process: process, sandbox }
    }

    /// Also returns the key that the agent proved.
    async fn connect(&self, key: &Arc<SigningKey>) -> (Connection, PublicKey) {
        let stream = TcpStream::connect(&self.address).await.unwrap();
        let carrier = secmpi_session::connect(stream, key.clone(), |_| true).await.unwrap();
        let peer = carrier.peer;
        (Connection::client(secmpi_session::dial_once(SessionKind::Streams, 60, carrier)).0, peer)
    }

    async fn claim(&self) -> Claimed {
        let ((owner, node), job, peer) = (self.connect(&self.owners[0]).await, JobId::random(), key());
        let Facts { port, .. } = owner.call(Claim { job }).await.unwrap();
        let member = |name: &str, key: PublicKey| Member { name: name.into(), key, level: Assurance::Unattested };
        let nodes = vec![member("a", node), member("b", peer.public())];
        Claimed {
            owner,
            port,
            runtime_dir: self.sandbox.path(""),
            roster: Roster { job, owner: self.owners[0].public(), nodes },
            peer,
        }
    }

    async fn joined(&self) -> Claimed {
        let job = self.claim().await;
        job.join(&job.roster, &self.owners[0], self.owners[0].public()).await.unwrap();
        job
    }
}

impl Claimed {
    /// The agent keeps it in its `runtime_dir`, where the test can see it.
    fn directory(&self) -> PathBuf {
        self.runtime_dir.join("job")
    }

    async fn join(&self, roster: &Roster, key: &SigningKey, signer: PublicKey) -> Result<(), CallError> {
        let place = Placement {
            hostname: "h".into(),
            addresses: Vec::new(),
            all_addresses: Vec::new(),
            port: self.port,
            slots: None,
            max_slots: None,
        };
        let plan = Plan {
            roster: roster.sign(key).unwrap(),
            signer,
            suite: Suite::default(),
            nodes: vec![place; self.roster.nodes.len()],
            ports: None,
            made: std::time::SystemTime::now(),
            environment: Vec::new(),
            private_directory: self.directory(),
            directory: None,
            umask: 0o077,
            mpirun: None,
            is_mpirun: false,
            has_private_network: true,
            fabric: None,
            ways_out: WaysOut::default(),
            times: Times::DEFAULT,
            attestation: None,
            volume: None,
            line: Default::default(),
            origin: Default::default(),
        };
        self.owner.call(Join(Box::new(plan))).await.map(drop)
    }

    async fn erase(&self) {
        self.owner.call(Erase { outcome: None }).await.unwrap();
        assert!(!self.directory().exists());
    }
}

#[tokio::test]
async fn a_foreign_owner_is_refused_in_the_handshake() {
    let agent = Agent::start();
    let claim = || Claim { job: JobId::random() };
    assert_refused(agent.connect(&key()).await.0.call(claim()).await, "not the key of one of its owners");
    agent.claim().await.erase().await;
}

#[tokio::test]
async fn no_other_connection_can_take_or_touch_a_job() {
    let agent = Agent::start();
    let job = agent.joined().await;
    let claim = || Claim { job: JobId::random() };
    let resume = || Resume { job: job.roster.job, role: Role::Observer };

    let other_owner = agent.connect(&agent.owners[1]).await.0;
    assert_refused(other_owner.call(claim()).await, "busy with a job of another owner");
    assert_refused(other_owner.call(resume()).await, "busy with a job of another owner");
    assert_refused(other_owner.call(Erase { outcome: None }).await, "no job");

    assert_refused(other_owner.call(GetAgentLog).await, "no job");
    let exec = control::Exec { command: vec!["true".into()], terminal: None, terminal_type: None };
    assert_refused(other_owner.call(exec).await, "no job");

    let other_job = agent.connect(&agent.owners[0]).await.0;
    assert_refused(other_job.call(claim()).await, "busy with job");
    let twice = || Claim { job: job.roster.job };
    assert_refused(other_job.call(twice()).await, "list each node once");
    assert_refused(other_job.call(Erase { outcome: None }).await, "no job");
    other_job.call(resume()).await.unwrap();
    job.erase().await;
}

#[tokio::test]
async fn an_owner_gets_no_log_of_the_next_owners_job() {
    let agent = Agent::start();
    let earlier = agent.joined().await;
    assert!(earlier.owner.call(GetAgentLog).await.unwrap().contains("the job is joined"));
    earlier.erase().await;

    let next = agent.connect(&agent.owners[1]).await.0;
    next.call(Claim { job: JobId::random() }).await.unwrap();
    assert_refused(earlier.owner.call(GetAgentLog).await, "no job");
    let log = next.call(GetAgentLog).await.unwrap();
    assert!(log.contains("the node is claimed") && !log.contains("joined"), "{log}");
}

#[tokio::test]
async fn an_agent_that_is_no_vm_admits_no_host() {
    let agent = Agent::start();
    let job = agent.joined().await;
    assert_refused(job.owner.call(AdmitHost { key: key().public(), serves_volume: false }).await, "is no VM");
    job.erase().await;
}

#[tokio::test]
async fn an_agent_that_is_root_seals_into_no_directory() {
    if !is_root() {
        return skip("only root can play a second user");
    }
    let agent = Agent::start();
    let job = agent.joined().await;
    let no_files = frame::encode(&None::<()>);
    let request = control::SealAtEnd { ticket: Bytes(Vec::new()), wanted: Bytes(no_files) };
    assert_refused(job.owner.call(request).await, "cannot seal");
    job.erase().await;
}

#[tokio::test]
async fn nothing_runs_without_the_right_roster() {
    let agent = Agent::start();
    let (job, owner) = (agent.claim().await, &agent.owners[0]);
    let mut without_this_node = job.roster.clone();
    without_this_node.nodes[0].key = key().public();
    for (roster, cause) in [
        (Roster { job: JobId::random(), ..job.roster.clone() }, "of another job"),
        (Roster { owner: agent.owners[1].public(), ..job.roster.clone() }, "of another owner"),
        (Roster { nodes: job.roster.nodes[..1].to_vec(), ..job.roster.clone() }, "does not fit the roster"),
        (without_this_node, "does not list this node"),
    ] {
        assert_refused(job.join(&roster, owner, owner.public()).await, cause);
    }
    assert_refused(job.join(&job.roster, &key(), owner.public()).await, "not signed");
    let run = control::Run { program: Program::Shell(None), terminal: None, is_detached: false };
    assert_refused(job.owner.call(run).await, "no roster");

    job.join(&job.roster, owner, owner.public()).await.unwrap();
    assert_refused(job.join(&job.roster, owner, owner.public()).await, "already has a roster");
    job.erase().await;
}

#[tokio::test]
async fn a_node_of_an_earlier_job_is_refused_and_each_job_has_a_new_key() {
    let agent = Agent::start();
    let earlier = agent.joined().await;
    let link = agent.connect(&earlier.peer).await.0;
    link.call(Notice::Start).await.unwrap();
    let early_owner = agent.connect(&agent.owners[0]).await.0;
    earlier.erase().await;
    let claim = || Claim { job: JobId::random() };
    assert_refused(early_owner.call(claim()).await, "was busy with another job");
    assert!(link.call(StartDaemon("true".into())).await.is_err());

    let job = agent.joined().await;
    assert_ne!(job.roster.nodes[0].key, earlier.roster.nodes[0].key);
    assert_refused(agent.connect(&earlier.peer).await.0.call(Notice::Start).await, "refused this key");
    job.erase().await;
}

#[tokio::test]
async fn a_node_links_only_to_the_first_nodes_key_and_tries_again_when_it_is_dropped() {
    let agent = Agent::start();
    let (mut job, owner) = (agent.claim().await, &agent.owners[0]);
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    job.port = listener.local_addr().unwrap().port();
    job.roster.nodes.reverse();
    let answer = async |key| secmpi_session::accept(listener.accept().await.unwrap().0, key, |_| true).await;
    let first_node = async {
        assert!(answer(key()).await.is_err(), "the agent shook hands with an impostor");
        drop(answer(job.peer.clone()).await.unwrap());
        let sessions = Sessions::default();
        assert!(matches!(
            sessions.admit(answer(job.peer.clone()).await.unwrap()).await,
            Ok(Some((SessionKind::Streams, _)))
        ));
    };
    let (joined, ()) = tokio::join!(job.join(&job.roster, owner, owner.public()), first_node);
    joined.unwrap();
    job.erase().await;
}

#[tokio::test]
async fn another_local_user_does_not_get_the_nodes_key() {
    let agent = Agent::start();
    let job = agent.joined().await;
    assert_eq!(job.directory().metadata().unwrap().permissions().mode() & 0o777, 0o700);
    // Root passes the directory's permissions, but it is not the job's user.
    let mut rank = UnixStream::connect(job.directory().join("agent")).await.unwrap();
    let _ = frame::send(&mut rank, &Report::Hello { version: VERSION, rank: None }).await;
    assert_eq!(frame::receive::<Grant>(&mut rank).await.is_err(), is_root());
    job.erase().await;
    if !is_root() {
        skip("only root can play a second user");
    }
}

#[tokio::test]
async fn idle_strangers_do_not_lock_the_owner_out() {
    let agent = Agent::start();
    let mut strangers = Vec::new();
    for _ in 0..300 {
        strangers.push(TcpStream::connect(&agent.address).await.unwrap());
    }
    agent.claim().await.erase().await;
    assert_eq!(tokio::io::AsyncReadExt::read(&mut strangers[0], &mut [0]).await.unwrap(), 0);
}

#[tokio::test]
async fn all_nodes_of_a_large_job_may_call_at_once_and_strangers_beyond_that_are_dropped() {
    const PEERS: usize = 300;
    const ROOM_FOR_STRANGERS: usize = 256;
    let agent = Agent::start();
    let mut job = agent.claim().await;
    let peers = Vec::from_iter((0..PEERS).map(|_| key()));
    for (index, peer) in peers.iter().enumerate() {
        job.roster.nodes.push(Member { name: format!("n{index}"), key: peer.public(), level: Assurance::Unattested });
    }
    job.join(&job.roster, &agent.owners[0], agent.owners[0].public()).await.unwrap();
    let connect = async |count| {
        let mut streams = Vec::new();
        for _ in 0..count {
            streams.push(TcpStream::connect(&agent.address).await.unwrap());
        }
        streams
    };

    // Once the last has been answered, the agent has accepted them all.
    for (stream, peer) in connect(PEERS).await.into_iter().zip(peers).rev() {
        let carrier = secmpi_session::connect(stream, peer, |_| true).await.unwrap();
        let (link, _) = Connection::client(secmpi_session::dial_once(SessionKind::Requests, 60, carrier));
        link.call(GetPlan).await.unwrap();
        link.pipe.close("the test is done with it");
    }

    let mut strangers = connect(ROOM_FOR_STRANGERS + job.roster.nodes.len() + 1).await;
    let before_its_time_is_up = secmpi_node_runtime::HANDSHAKE_LIMIT / 2;
    let oldest = tokio::time::timeout(before_its_time_is_up, strangers[0].read(&mut [0])).await.map(Result::unwrap);
    assert_eq!(oldest, Ok(0));
    job.erase().await;
}
