//! A job, and how each of its nodes can be reached.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use secmpi_proto::control::{JobRequest, Request};
use secmpi_session::{End, Stream};
use secmpi_wire::SigningKey;
use serde::de::DeserializeOwned;

use super::record::Record;
use crate::console::{self, by_message};
use crate::nodes::Link;

pub(super) struct Job {
    pub record: Record,
    pub owner: Arc<SigningKey>,
    /// In the order of the record's nodes.
    links: RefCell<Vec<Result<Link, Absence>>>,
}

/// Why a node has no part in what the owner does.
#[derive(Clone, Debug, thiserror::Error)]
pub(super) enum Absence {
    /// It may be well, and hold results.
    #[error("{0}")]
    Away(String),
    /// Whatever it held is gone.
    #[error("{0}")]
    Dead(String),
    /// It may hold results, and nothing that it sends is accepted.
    #[error("{0}")]
    Distrusted(String),
}

impl Absence {
    /// As the failure of the job that has this node.
    pub fn describe(&self, name: &str) -> String {
        match self {
            Self::Distrusted(why) if why.starts_with(name) => why.clone(),
            _ => format!("lost {name}: {self}"),
        }
    }
}

impl Job {
    pub fn new(record: Record, owner: Arc<SigningKey>, links: Vec<Result<Link, Absence>>) -> Self {
        Self { record, owner, links: RefCell::new(links) }
    }

    pub fn nodes(&self) -> std::ops::Range<usize> {
        0..self.record.nodes.len()
    }

    pub fn name(&self, node: usize) -> &str {
        &self.record.nodes[node].name
    }

    pub fn link(&self, node: usize) -> Result<Link, Absence> {
        let link = self.links.borrow()[node].clone()?;
        match link.connection.pipe.end() {
            None => Ok(link),
            Some(End::Dead(why)) => Err(Absence::Dead(why)),
            Some(End::Broken(why)) => Err(Absence::Distrusted(why)),
            Some(end) => Err(Absence::Away(end.to_string())),
        }
    }

    pub fn set_absent(&self, node: usize, absence: Absence) {
        self.links.borrow_mut()[node] = Err(absence);
    }

    /// Sends a request to one node, and waits out any outage. The caller names the node in an error.
    pub async fn call<T: DeserializeOwned>(&self, node: usize, request: JobRequest) -> Result<(T, Stream)> {
        Ok(self.link(node)?.connection.call(&Request::Job(request)).await?)
    }

    /// Sends a request to all nodes at once, and returns each one's reply.
    pub async fn call_all<T: DeserializeOwned>(&self, request: impl Fn() -> JobRequest) -> Vec<Result<T, Absence>> {
        let call = async |node| match self.call(node, request()).await {
            Ok((reply, _)) => Ok(reply),
            Err(error) => Err(self.link(node).err().unwrap_or_else(|| Absence::Away(format!("{error:#}")))),
        };
        join_all(self.nodes().map(call)).await
    }

    /// Sends a request without waiting for its reply.
    pub fn tell(&self, node: usize, request: JobRequest) {
        if let Ok(link) = self.link(node) {
            tokio::spawn(async move { link.connection.call::<()>(&Request::Job(request)).await.map(drop) });
        }
    }

    pub fn tell_all(&self, request: impl Fn() -> JobRequest) {
        self.nodes().for_each(|node| self.tell(node, request()));
    }

    /// A line for each cause of absence among `replies`, with the nodes that it is about.
    pub fn absences<T>(&self, replies: &[Result<T, Absence>]) -> Vec<String> {
        let absent =
            |(node, reply): (usize, &Result<T, Absence>)| Some((self.name(node), reply.as_ref().err()?.to_string()));
        by_message(replies.iter().enumerate().filter_map(absent))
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

    async fn open(&self, node: usize) -> Result<impl tokio::io::AsyncRead + tokio::io::AsyncWrite + Unpin> {
        Ok(self.call::<()>(node, JobRequest::Files).await?.1)
    }

    fn note(&self, message: &str) {
        console::note(message);
    }
}

/// All nodes' results, or an error that names the nodes that failed, with one line for each cause.
pub(super) fn all_nodes<'a, T>(names: impl Iterator<Item = &'a str>, results: Vec<Result<T>>) -> Result<Vec<T>> {
    let (mut values, mut failures) = (Vec::new(), Vec::new());
    for (name, result) in names.zip(results) {
        match result {
            Ok(value) => values.push(value),
            Err(error) => failures.push((name, format!("{error:#}"))),
        }
    }
    ensure!(failures.is_empty(), "{}", by_message(failures).join("\n"));
    Ok(values)
}
