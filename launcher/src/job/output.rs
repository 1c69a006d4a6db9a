//! Showing the output that the job's first node keeps.

use std::io;

use secmpi_proto::control::Follow;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::liveness::Loss;
use secmpi_proto::stdio::LogEntry;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::reach::Job;
use crate::console::note;

#[derive(Debug, thiserror::Error)]
pub(super) enum OutputError {
    #[error("{0}")]
    FirstNodeLost(Loss),
    #[error("cannot write the program's output: {0}")]
    Write(#[from] io::Error),
}

/// Shows the program's output. The first node keeps each piece until the job's driver says that it was written.
pub(super) async fn show(job: &Job, from: Follow) -> Result<(), OutputError> {
    let broke_off = || OutputError::FirstNodeLost(job.loss_after(0, "the output broke off"));
    let mut stream = job.open(0, from).await.map_err(|_| broke_off())?;
    let mut is_at_start = true;
    loop {
        let entry = receive(&mut stream).await.map_err(|_| broke_off())?;
        if let Err(loss @ Loss::Untrusted(_)) = job.link(0) {
            return Err(OutputError::FirstNodeLost(loss));
        }
        let was_at_start = std::mem::take(&mut is_at_start);
        match entry {
            LogEntry::Stdout(data) => write(tokio::io::stdout(), &data.0).await?,
            LogEntry::Stderr(data) => write(tokio::io::stderr(), &data.0).await?,
            LogEntry::Skipped(_) if was_at_start && from == Follow::Unshown => {
                note("the output goes on from what was shown before");
                continue;
            }
            LogEntry::Skipped(bytes) => {
                note(format_args!("{bytes} bytes of output are no longer kept; another command has shown them"));
                continue;
            }
            LogEntry::End => return Ok(()),
        }
        // If this fails the session has ended, and entries that came before its end are still to be read.
        let _ = send(&mut stream, &()).await;
    }
}

pub(super) async fn write(mut to: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
    to.write_all(data).await?;
    to.flush().await
}
