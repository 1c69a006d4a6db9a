//! One job on one node, from its claim until it is erased.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::process::Stdio;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use secmpi_channel::Connection;
use secmpi_proto::control::{MAX_NODES, Plan, Status};
use secmpi_proto::rank::Grant;
use secmpi_wire::{JobId, PublicKey, Roster, SigningKey};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::watch;
use tokio::task::{JoinSet, spawn_local};

use crate::directory::Directory;
use crate::keeper::Keeper;
use crate::open_mpi::OpenMpi;
use crate::process::Launcher;
use crate::program::Program;
use crate::service::ACCEPT_PAUSE;
use crate::settings::Settings;
use crate::user::User;
use crate::{facts, peers, process, ranks};

/// How long the last reports of ended ranks may take to be read.
const REPORT_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct Job {
    pub id: JobId,
    pub owner: PublicKey,
    pub key: Arc<SigningKey>,
    pub user: User,
    pub directory: Directory,
    pub program: Program,
    pub status: watch::Sender<Status>,
    pub sealed: Cell<u64>,
    pub connected_ranks: watch::Sender<usize>,
    pub detached: Cell<bool>,
    /// By the other node's index. The first node has one to each of the others, and they have one to it.
    pub links: RefCell<HashMap<usize, Connection>>,
    member: OnceCell<Member>,
    /// Set once the job's processes are to end; a lost link is then no failure.
    over: Cell<bool>,

    keeper: Keeper,
    listeners: RefCell<JoinSet<()>>,
}

/// What a node knows once it is on the roster.
pub(crate) struct Member {
    pub grant: Arc<Grant>,
    pub open_mpi: OpenMpi,
    pub launcher: Launcher,
}

impl Job {
    pub fn new(id: JobId, owner: PublicKey, key: Arc<SigningKey>, settings: &Settings) -> Result<Rc<Self>> {
        ensure!(std::env::current_exe()?.exists(), "secmpi was replaced on this node: restart secmpi-agent");
        let directory = Directory::choose(settings.runtime_dir.as_deref())?;
        let keeper = Keeper::start(directory.path())?;
        directory.create()?;
        Ok(Rc::new(Self {
            id,
            owner,
            key,
            user: settings.user.clone(),
            directory,
            program: Program::default(),
            status: watch::Sender::default(),
            sealed: Cell::new(0),
            connected_ranks: watch::Sender::new(0),
            detached: Cell::new(false),
            links: RefCell::default(),
            member: OnceCell::new(),
            over: Cell::new(false),
            keeper,
            listeners: RefCell::default(),
        }))
    }

    pub fn member(&self) -> Result<&Member> {
        self.member.get().context("the node has no roster yet")
    }

    /// The member, if the job may still start processes.
    pub fn running(&self) -> Result<&Member> {
        ensure!(!self.over.get(), "{}", self.status.borrow().failure.as_deref().unwrap_or("the job is over"));
        self.member()
    }

    /// Takes the roster, prepares for Open MPI and links to the first node. Returns warnings for the owner.
    pub async fn join(self: &Rc<Self>, plan: Plan, settings: &Settings) -> Result<Vec<String>> {
        ensure!(self.member.get().is_none() && !self.over.get(), "the node already has a roster");
        let (roster, node) = self.check_roster(&plan)?;
        let open_mpi = OpenMpi::new(&plan, &roster, node, &self.directory, settings)?;
        let work = plan.directory.clone().filter(|path| path.is_dir()).unwrap_or_else(|| self.directory.work());

        let launcher = Launcher::new(
            open_mpi.environment(&plan),
            [work, self.directory.work()],
            plan.umask,
            &self.user,
            self.keeper.mark,
        )?;
        let addresses = plan.nodes.into_iter().map(|node| node.addresses).collect();
        let ports = plan.ports.or(settings.ports).map(|ports| (ports.first, ports.last));
        let grant = Arc::new(Grant {
            roster,
            node,
            suite: plan.suite,
            addresses,
            ports,
            patience: 20,
            has_private_network: false,
        });
        self.member.set(Member { grant, open_mpi, launcher }).map_err(|_| anyhow!("the node already has a roster"))?;

        self.listen("agent", ranks::serve)?;
        self.listen(secmpi_proto::rank::SOCKETS, ranks::hand_out_sockets)?;
        self.listen("launch", peers::launch_daemon)?;
        self.listen("channel", peers::carry_channel)?;
        self.directory.hand_to(&self.user)?;
        let work = self.check_preloads().await?;
        let mut warnings = facts::warnings(&work, self.directory.path());
        if let Some(wanted) = plan.directory.filter(|_| work == self.directory.work()) {
            warnings.push(format!(
                "cannot enter {}, so the job runs in a private directory that is erased with it; see --stage-out",
                wanted.display()
            ));
        }
        if node != 0 {
            peers::link_to_first(self, plan.first.port.context("the first node does not listen")?).await?;
        }
        Ok(warnings)
    }

    fn check_roster(&self, plan: &Plan) -> Result<(Roster, usize)> {
        let roster = plan.roster.verify(&plan.signer)?;
        ensure!(roster.job == self.id, "the roster is of another job");
        ensure!(roster.owner == self.owner, "the roster is of another owner");
        ensure!(
            roster.nodes.len() <= MAX_NODES && roster.nodes.len() == plan.nodes.len(),
            "the plan does not fit the roster"
        );
        let node = roster.position(&self.key.public()).context("the roster does not list this node")?;
        Ok((roster, node))
    }

    /// The loader skips a preload that it cannot read, and the job would then run in clear. Also returns the
    /// directory in which the job's processes start.
    async fn check_preloads(&self) -> Result<PathBuf> {
        let mut command = self.member()?.launcher.command(self.directory.agent());
        command.arg("loaded").args(self.directory.preloads()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let child = process::spawn(&mut command).context("install secmpi where the job's user can read it")?;
        let output = child.wait_with_output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(OsString::from_vec(output.stdout).into())
    }

    /// Serves a socket in the job's directory, to the job's user alone.
    fn listen<F>(self: &Rc<Self>, name: &str, serve: fn(Rc<Self>, UnixStream) -> F) -> Result<()>
    where
        F: Future<Output = Result<()>> + 'static,
    {
        let job = self.clone();
        self.accept_on(name, move |stream| {
            if job.user.is_peer(&stream) {
                spawn_local(serve(job.clone(), stream));
            }
        })
    }

    /// Hands over every connection to a socket in the job's directory, until the job is erased.
    pub fn accept_on(&self, name: &str, take: impl Fn(UnixStream) + 'static) -> Result<()> {
        let path = self.directory.path().join(name);
        let listener = UnixListener::bind(&path).with_context(|| format!("cannot listen on {}", path.display()))?;
        self.listeners.borrow_mut().spawn_local(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => take(stream),
                    Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
                }
            }
        });
        Ok(())
    }

    pub fn snapshot(&self, status: &mut watch::Receiver<Status>) -> Status {
        Status { sealed: self.sealed.get(), ..status.borrow_and_update().clone() }
    }

    /// Ends the job's processes because it cannot go on, unless its program has ended. Its files stay for the owner.
    pub async fn fail(&self, why: String) {
        if self.status.borrow().exit.is_none() && !self.over.replace(true) {
            self.status.send_modify(|status| status.failure = Some(why));
            self.keeper.kill_all().await;
        }
    }

    pub async fn finish(&self) -> Status {
        self.over.set(true);
        self.keeper.kill_all().await;
        let _ =
            tokio::time::timeout(REPORT_LIMIT, self.connected_ranks.subscribe().wait_for(|&count| count == 0)).await;
        self.snapshot(&mut self.status.subscribe())
    }

    pub async fn erase(&self) {
        self.over.set(true);
        self.listeners.borrow_mut().abort_all();
        self.keeper.clean_up(self.directory.path()).await;
        self.links.take().values().for_each(|link| link.close("the job is over"));
    }
}
