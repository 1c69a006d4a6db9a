//! What a Linux node keeps for one job, beside the state that every kind of node has.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::FutureExt;
use secmpi_attest::Attester;
use secmpi_proto::request::Refusal;
use secmpi_proto::status::Status;
use secmpi_sandbox::{Isolation, Process};
use secmpi_session::Connection;
use secmpi_stage::sync::Synchroniser;
use tokio::sync::{Mutex, watch};
use tokio::time::timeout;

use super::carrier_process::CarrierProcess;
use super::member::Member;
use super::mounted::Mounted;
use super::terminal::Terminal;
use super::traffic::SectcpTraffic;

/// How long the last reports of killed ranks may take to be read.
const REPORT_LIMIT: Duration = Duration::from_secs(2);

pub(crate) type Job = secmpi_node_runtime::Job<Resources>;

pub(crate) struct Resources {
    pub(super) attester: Arc<Attester>,
    /// The best that this node can do.
    pub(super) isolation: Isolation,
    pub(super) member: OnceCell<Member>,
    /// Those that this node has begun with others than the first, by their index.
    pub(super) sessions: RefCell<HashMap<usize, Connection>>,
    pub(super) volume: Mounted,
    pub(super) carrier: OnceCell<CarrierProcess>,
    /// In the VM of a submitted job, the session with its host.
    pub(super) host: OnceCell<Connection>,
    pub(super) sectcp: SectcpTraffic,
    pub(super) connected_ranks: watch::Sender<usize>,
    /// On the first node, the program while it runs.
    pub(super) program: RefCell<Option<Rc<Process>>>,
    pub(super) terminal: OnceCell<Terminal>,
    /// On the first node of a staged shell.
    pub(super) synchroniser: Mutex<Option<Synchroniser>>,
    pub(super) has_synchronised: Cell<bool>,
}

impl Resources {
    pub fn new(attester: Arc<Attester>, isolation: Isolation) -> Self {
        Self {
            attester,
            isolation,
            member: OnceCell::new(),
            sessions: RefCell::default(),
            volume: Mounted::default(),
            carrier: OnceCell::new(),
            host: OnceCell::new(),
            sectcp: SectcpTraffic::default(),
            connected_ranks: watch::Sender::new(0),
            program: RefCell::new(None),
            terminal: OnceCell::new(),
            synchroniser: Mutex::new(None),
            has_synchronised: Cell::new(false),
        }
    }

    pub fn member(&self) -> Result<&Member> {
        Ok(self.member.get().ok_or(Refusal::NoRoster)?)
    }

    pub fn measure(&self, status: &mut Status) {
        let Some(member) = self.member.get() else { return };
        if let Some(router) = &member.router {
            status.traffic = router.traffic();
        }
        status.traffic.sectcp = self.sectcp.bytes();
        status.has_lost_files = member.sandbox.lost().now_or_never().is_some();
        status.waits_for_store = self.volume.waits_for_store();
    }

    pub async fn kill_all(&self) {
        let Some(member) = self.member.get() else { return };
        member.sandbox.kill_all().await;
        let mut connected_ranks = self.connected_ranks.subscribe();
        if timeout(REPORT_LIMIT, connected_ranks.wait_for(|&count| count == 0)).await.is_err() {
            tracing::warn!("a killed rank's connection to the agent is still open");
        }
    }

    pub async fn erase(&self) {
        self.volume.erase().await;
        // Not sooner: to a node that has not heard of the job's end, this looks like a link that fails.
        if let Some(carrier) = self.carrier.get() {
            carrier.stop().await;
        }
        if let Some(member) = self.member.get() {
            member.sandbox.destroy().await;
        }
    }
}

/// The job's sandbox and settings, if it may still start processes.
pub(super) fn live_member(job: &Job) -> Result<&Member> {
    job.ensure_not_over()?;
    job.local.member()
}
