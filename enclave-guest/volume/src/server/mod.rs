//! The volume's server. It runs on one thread, and does each request in one step or not at all.

mod blocks;
mod bounds;
mod confinement;
mod connection;
mod content;
mod cut;
mod delegations;
mod evictions;
mod files;
mod grants;
mod listings;
mod locks;
mod mappings;
mod names;
mod patches;
mod report;
mod saver;
mod stall;
mod state;
mod storage;
mod tree;
mod unfinished;

use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use secmpi_proto::plan;
use secmpi_proto::status::VolumeStatus;
use secmpi_store::Store;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::watch;

use self::connection::Connection;
use self::saver::Saver;
use self::state::State;

pub struct Server {
    state: Rc<State>,
    saver: Rc<Saver>,
}

impl Server {
    pub fn new(store: Store, plan: plan::Volume, nodes: usize) -> Rc<Self> {
        let is_staged = store.is_staged();
        let confined_to = store.confined_to().map(Into::into);
        let state = Rc::new(State::new(store, plan.is_writable, nodes));
        state.files.borrow_mut().tree.confined_to = confined_to;
        let saver = Rc::new(Saver::new(state.clone(), is_staged, plan.has_lazy_fsync));
        Rc::new(Self { state, saver })
    }

    pub fn status(&self) -> watch::Receiver<VolumeStatus> {
        self.state.storage.report.subscribe()
    }

    /// Stores what is written, so that there is room for more, answers `fsync`, and keeps the job's lock fresh. It
    /// never returns.
    pub async fn drain(&self) {
        let storage = &self.state.storage;
        tokio::join!(storage.drain(), storage.keep_lock_fresh(), self.saver.make_commits());
    }

    /// It never returns; failures show in [`Self::status`].
    pub async fn take_snapshots(&self, interval: Duration) {
        self.saver.take_snapshots(interval).await
    }

    /// Takes a snapshot once every node has ended the job's processes, or is lost. After an error it may be tried again.
    pub async fn finish(&self) -> Result<()> {
        self.state.wait_until(|| self.state.nodes.borrow().values().all(|node| !node.is_working)).await;
        self.saver.finish().await
    }

    /// Answers a node's [`crate::Mount`] until its stream ends.
    pub async fn serve(self: Rc<Self>, node: usize, stream: impl AsyncRead + AsyncWrite) {
        Connection::new(node, self.state.clone(), self.saver.clone()).serve(stream).await
    }
}
