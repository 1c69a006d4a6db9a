//! The owner's way to the nodes.

use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt, stream};
use secmpi_proto::distribution::{CopyFiles, CopyOutcome};
use secmpi_proto::frame::send;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::protocol::StagingRequest;

/// Each exchange holds an open file and a buffer.
pub(crate) const AT_ONCE: usize = 32;

#[allow(async_fn_in_trait, reason = "the futures stay on one thread")]
pub trait Nodes {
    fn count(&self) -> usize;
    fn name(&self, node: usize) -> &str;
    /// A stream with a fresh [`crate::serve`] at its other end.
    async fn open(&self, node: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin>;
    /// Shows the owner a line.
    fn note(&self, message: &str);

    /// Has `node` run [`crate::copy_from_peer`].
    async fn copy(&self, _node: usize, _request: CopyFiles) -> Result<CopyOutcome> {
        Ok(CopyOutcome::Unsupported)
    }

    /// Returns as soon as `node` is out of reach, for now or for good.
    async fn until_silent(&self, _node: usize) {
        std::future::pending().await
    }
}

pub(crate) async fn ask(
    nodes: &impl Nodes,
    node: usize,
    request: StagingRequest,
) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
    let mut stream = nodes.open(node).await?;
    send(&mut stream, &request).await?;
    Ok(stream)
}

/// What `exchange` gives for each of `which`, in their order. The first failure ends them all.
pub(crate) async fn with_each<T, F: Future<Output = Result<T>>>(
    nodes: &impl Nodes,
    which: impl IntoIterator<Item = usize>,
    what: &str,
    exchange: impl Fn(usize) -> F,
) -> Result<Vec<T>> {
    let exchange = &exchange;
    let named = |node| async move { exchange(node).await.with_context(|| format!("{what} {}", nodes.name(node))) };
    stream::iter(which).map(named).buffered(AT_ONCE).try_collect().await
}
