//! One step down the tree, as the agent of the receiving node takes it: it joins two file servers.

use anyhow::Result;
use secmpi_proto::distribution::{CopyFiles, CopyOutcome};
use secmpi_proto::frame::send;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, copy_buf};

use crate::protocol::{StagingRequest, receive_answer};

const BUFFER: usize = 256 << 10;

/// Feeds this node's [`crate::serve`], which takes `requests` and gives `answers`, from the one that `source` reaches.
///
/// An error means that this node cannot take the files from anybody.
pub async fn copy_from_peer<S: AsyncRead + AsyncWrite + Unpin>(
    request: CopyFiles,
    source: impl Future<Output = Result<S>>,
    mut requests: impl AsyncWrite + Unpin,
    mut answers: impl AsyncRead + Unpin,
) -> Result<CopyOutcome> {
    send(&mut requests, &StagingRequest::Store { bytes: request.room }).await?;
    receive_answer::<()>(&mut answers).await?;

    let feed = async move {
        let fed = feed(request, source, &mut requests).await;
        // The end of its input makes a server answer that has not had everything. One that is gone needs none.
        let _ = requests.shutdown().await;
        drop(requests);
        fed
    };
    // The answer is always awaited: after it the server writes nothing, so another copy can begin.
    let mut answer = std::pin::pin!(receive_answer::<()>(&mut answers));
    let stored = tokio::select! {
        stored = &mut answer => stored,
        fed = feed => answer.await.map_err(|broken_off| fed.err().unwrap_or(broken_off)),
    };
    Ok(match stored {
        Ok(()) => CopyOutcome::Complete,
        Err(error) => CopyOutcome::Failed(format!("{error:#}")),
    })
}

async fn feed<S: AsyncRead + AsyncWrite + Unpin>(
    request: CopyFiles,
    source: impl Future<Output = Result<S>>,
    requests: &mut (impl AsyncWrite + Unpin),
) -> Result<()> {
    let mut source = source.await?;
    send(&mut source, &StagingRequest::PassOn { digest: request.digest }).await?;
    copy_buf(&mut BufReader::with_capacity(BUFFER, source), requests).await?;
    Ok(())
}
