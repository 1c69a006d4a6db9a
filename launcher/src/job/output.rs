//! Showing the output that the job's first node keeps, or has sealed.

use std::io;

use secmpi_proto::control::Follow;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::liveness::Loss;
use secmpi_proto::stdio::LogEntry;
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::reach::Job;
use super::sealed::SealedNode;
use crate::console::{note, size};

/// The position after the output's end.
const ALL_SHOWN: u64 = u64::MAX;

#[derive(Debug, thiserror::Error)]
pub(super) enum OutputError {
    #[error("{0}")]
    FirstNodeLost(Loss),
    #[error("cannot write the program's output: {0}")]
    Write(#[from] io::Error),
    #[error("cannot read the sealed output: {0:#}")]
    Sealed(anyhow::Error),
}

/// Shows the program's output. The first node keeps each piece until the job's driver says that it was written.
pub(super) async fn show(job: &Job, from: Follow) -> Result<(), OutputError> {
    if let Some(first) = job.sealed(0) {
        return show_sealed(job, &first, from).await;
    }
    // A submitted job comes here again at its end, and may then have nothing sealed.
    if job.output_position.get() == ALL_SHOWN {
        return Ok(());
    }
    let broke_off = || OutputError::FirstNodeLost(job.loss_after(0, "the output broke off"));
    let mut stream = job.open(0, from).await.map_err(|_| broke_off())?;
    loop {
        let entry = receive(&mut stream).await.map_err(|_| broke_off())?;
        if let Err(loss @ Loss::Untrusted(_)) = job.link(0) {
            return Err(OutputError::FirstNodeLost(loss));
        }
        show_entry(job, &entry, from).await?;
        match entry {
            LogEntry::End => return Ok(()),
            LogEntry::Skipped(_) => {}
            // If this fails the session has ended, and entries that came before its end are still to be read.
            LogEntry::Stdout(_) | LogEntry::Stderr(_) => _ = send(&mut stream, &()).await,
        }
    }
}

/// Goes on from what this command had from the node itself.
async fn show_sealed(job: &Job, first: &SealedNode, from: Follow) -> Result<(), OutputError> {
    let mut output = first.output().map_err(OutputError::Sealed)?;
    let mut position = 0;
    while job.output_position.get() != ALL_SHOWN {
        let entry = output.next().await.map_err(OutputError::Sealed)?;
        position += length(&entry);
        let shown = job.output_position.get();
        match entry {
            LogEntry::End => break,
            _ if position <= shown => {}
            LogEntry::Skipped(_) => show_entry(job, &LogEntry::Skipped(position - shown), from).await?,
            entry => show_entry(job, &entry, from).await?,
        }
    }
    Ok(())
}

async fn show_entry(job: &Job, entry: &LogEntry, from: Follow) -> io::Result<()> {
    let position = job.output_position.get();
    match entry {
        LogEntry::Stdout(data) => write(tokio::io::stdout(), &data.0).await?,
        LogEntry::Stderr(data) => write(tokio::io::stderr(), &data.0).await?,
        LogEntry::Skipped(_) if position == 0 && from == Follow::Unshown => {
            note("the output goes on from where an earlier command left it");
        }
        LogEntry::Skipped(bytes) => {
            note(format_args!(
                "{} of output could not be shown: another command has shown that part, and the node no longer keeps \
                 it",
                size(*bytes)
            ));
        }
        LogEntry::End => {}
    }
    let is_last = matches!(entry, LogEntry::End);
    job.output_position.set(if is_last { ALL_SHOWN } else { position.saturating_add(length(entry)) });
    Ok(())
}

/// How many bytes of the output an entry stands for.
fn length(entry: &LogEntry) -> u64 {
    match entry {
        LogEntry::Stdout(data) | LogEntry::Stderr(data) => data.0.len() as u64,
        LogEntry::Skipped(bytes) => *bytes,
        LogEntry::End => 0,
    }
}

pub(super) async fn write(mut to: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
    to.write_all(data).await?;
    to.flush().await
}
