//! A job, and how each of its nodes can be reached.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use secmpi_proto::control::{OpenFiles, Snapshot};
use secmpi_proto::distribution::{CopyFiles, CopyOutcome};
use secmpi_proto::liveness::Loss;
use secmpi_proto::request::{Call, Refusal};
use secmpi_proto::status::VolumeStatus;
use secmpi_session::{CallError, Stream};
use secmpi_wire::SigningKey;
use tokio::io::{AsyncRead, AsyncWrite};

use super::record::Record;
use super::sealed::SealedNode;
use crate::console::{self, by_message};
use crate::nodes::Link;

pub(super) struct Job {
    pub record: Record,
    pub owner: Arc<SigningKey>,
    /// In the order of the record's nodes.
    links: RefCell<Vec<Result<Link, Loss>>>,
    /// In the same order. What a node has sealed takes its place.
    sealed: RefCell<Vec<Option<Arc<SealedNode>>>>,
    /// How many bytes of the program's output this command has shown or passed over.
    pub output_position: Cell<u64>,
}

/// A stream to a node's files, or to what it has sealed of them.
trait FileStream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> FileStream for T {}

impl Job {
    pub fn new(record: Record, owner: Arc<SigningKey>, links: Vec<Result<Link, Loss>>) -> Self {
        let sealed = RefCell::new(vec![None; links.len()]);
        Self { record, owner, links: RefCell::new(links), sealed, output_position: Cell::new(0) }
    }

    pub fn nodes(&self) -> std::ops::Range<usize> {
        0..self.record.nodes.len()
    }

    pub fn name(&self, node: usize) -> &str {
        &self.record.nodes[node].name
    }

    pub fn link(&self, node: usize) -> Result<Link, Loss> {
        let link = self.links.borrow()[node].clone()?;
        match link.connection.pipe.loss() {
            None => Ok(link),
            Some(loss) => Err(loss),
        }
    }

    pub fn sealed(&self, node: usize) -> Option<Arc<SealedNode>> {
        self.sealed.borrow()[node].clone()
    }

    pub fn set_sealed(&self, node: usize, sealed: Arc<SealedNode>) {
        self.sealed.borrow_mut()[node] = Some(sealed);
    }

    /// Ends the session with every node.
    pub fn disconnect(&self) {
        for link in self.links.borrow().iter().flatten() {
            link.connection.pipe.close("the owner left");
        }
    }

    /// Has the first node take the volume's last snapshot. One that has sealed its results has done so before.
    pub async fn last_snapshot(&self) -> Result<VolumeStatus, CallError> {
        match self.sealed(0) {
            Some(first) => Ok(first.status.volume.clone()),
            None => self.call(0, Snapshot).await,
        }
    }

    /// From now on nothing is asked of this node, and nothing that it sends is accepted.
    pub fn distrust(&self, node: usize, why: &str) -> Loss {
        let loss = Loss::Untrusted(why.into());
        self.lose(node, loss.clone());
        loss
    }

    /// From now on, whatever needs this node fails with `loss`.
    pub fn lose(&self, node: usize, loss: Loss) {
        self.links.borrow_mut()[node] = Err(loss);
    }

    /// Why a node did not do what it was asked. Whatever went wrong, it is no proof that the node has lost the job.
    pub fn loss_after(&self, node: usize, error: impl std::fmt::Display) -> Loss {
        self.link(node).err().unwrap_or_else(|| Loss::Unreachable(error.to_string()))
    }

    /// Sends a request to one node, and waits out any outage. The caller names the node in an error.
    pub async fn call<R: Call>(&self, node: usize, request: R) -> Result<R::Reply, CallError> {
        self.link(node).map_err(CallError::Lost)?.connection.call(request).await
    }

    /// The same, for a request after whose reply more follows.
    pub async fn open<R: Call<Reply = ()>>(&self, node: usize, request: R) -> Result<Stream, CallError> {
        self.link(node).map_err(CallError::Lost)?.connection.open(request).await
    }

    /// Sends a request to all nodes at once, and returns each one's reply.
    pub async fn call_all<R: Call>(&self, request: impl Fn() -> R) -> Vec<Result<R::Reply, Loss>> {
        let call = async |node| self.call(node, request()).await.map_err(|error| self.loss_after(node, error));
        join_all(self.nodes().map(call)).await
    }

    /// Sends a request without waiting for its reply.
    pub fn tell<R>(&self, node: usize, request: R)
    where
        R: Call<Reply: Send, Message: Send + Sync> + Send + 'static,
    {
        let Ok(link) = self.link(node) else { return };
        let name = self.name(node).to_owned();
        tokio::spawn(async move {
            if let Err(error) = link.connection.call(request).await {
                tracing::debug!(node = name, %error, "a request has failed");
            }
        });
    }

    pub fn tell_all<R>(&self, request: impl Fn() -> R)
    where
        R: Call<Reply: Send, Message: Send + Sync> + Send + 'static,
    {
        self.nodes().for_each(|node| self.tell(node, request()));
    }

    /// A line for each cause of loss among `replies`, with the nodes that it is about.
    pub fn losses<T>(&self, replies: &[Result<T, Loss>]) -> Vec<String> {
        let lost = self.nodes().zip(replies).filter_map(|(node, reply)| Some((node, reply.as_ref().err()?)));
        by_message(lost.map(|(node, loss)| (self.name(node), loss.to_string())))
    }
}

impl secmpi_stage::Nodes for Job {
    /// All of a volume is on the first.
    fn count(&self) -> usize {
        if self.record.volume.is_some() { 1 } else { self.record.nodes.len() }
    }

    fn name(&self, node: usize) -> &str {
        self.name(node)
    }

    async fn open(&self, node: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
        let stream: Box<dyn FileStream> = match self.sealed(node) {
            Some(sealed) => Box::new(sealed.open_files().await?),
            None => Box::new(self.open(node, OpenFiles).await?),
        };
        Ok(stream)
    }

    fn note(&self, message: &str) {
        console::note(message);
    }

    async fn copy(&self, node: usize, request: CopyFiles) -> Result<CopyOutcome> {
        match self.call(node, request).await {
            Err(CallError::Refused(Refusal::Unsupported(_))) => Ok(CopyOutcome::Unsupported),
            outcome => Ok(outcome?),
        }
    }

    async fn until_silent(&self, node: usize) {
        if let Ok(link) = self.link(node) {
            // A session that has ended is as silent as can be.
            let _ = link.connection.pipe.until_silent().await;
        }
    }
}

/// All nodes' results, or an error that names the nodes that failed, with one line for each cause.
pub(super) fn all_nodes<'a, T>(names: impl Iterator<Item = &'a str>, results: Vec<Result<T>>) -> Result<Vec<T>> {
    let mut values = Vec::new();
    let mut failures = Vec::new();
    for (name, result) in names.zip(results) {
        match result {
            Ok(value) => values.push(value),
            Err(error) => failures.push((name, format!("{error:#}"))),
        }
    }
    ensure!(failures.is_empty(), "{}", by_message(failures).join("\n"));
    Ok(values)
}
