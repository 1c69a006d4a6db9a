//! Staying with a job: its output, and what its nodes report.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::future::pending;
use std::io;

use futures_util::future::select_all;
use secmpi_proto::control::{JobRequest, Output};
use secmpi_proto::frame::{receive, send};
use secmpi_proto::status::{Phase, Status};
use tokio::io::{AsyncWrite, AsyncWriteExt};

use super::reach::{Absence, Job};
use super::volume;
use crate::console::note;

/// Why not all of the output was shown.
pub(super) enum Unshown {
    FirstIsAbsent,
    Write(io::Error),
}

/// Shows the program's output to its end. The first node keeps each piece until it hears that it was written.
pub(super) async fn show_output(job: &Job) -> Result<(), Unshown> {
    async fn write(mut to: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
        to.write_all(data).await?;
        to.flush().await
    }
    let (is_whole, mut stream): (bool, _) =
        job.call(0, JobRequest::Follow).await.map_err(|_| Unshown::FirstIsAbsent)?;
    if !is_whole {
        note("the output goes on from what was shown before");
    }
    loop {
        let written = match receive(&mut stream).await.map_err(|_| Unshown::FirstIsAbsent)? {
            Output::Stdout(data) => write(tokio::io::stdout(), &data.0).await,
            Output::Stderr(data) => write(tokio::io::stderr(), &data.0).await,
            Output::Exit(_) => return Ok(()),
        };
        written.map_err(Unshown::Write)?;
        let _ = send(&mut stream, &()).await;
    }
}

/// What the nodes have reported, so that each thing is said once.
pub(super) struct Reports {
    shown_faults: Vec<Cell<usize>>,
    /// A silent node, and one that waits for it.
    silences: RefCell<BTreeSet<(usize, usize)>>,
    pub is_stopping: Cell<bool>,
}

impl Reports {
    pub fn new(job: &Job) -> Self {
        let shown_faults = job.nodes().map(|_| Cell::new(0)).collect();
        Self { shown_faults, silences: RefCell::default(), is_stopping: Cell::new(false) }
    }

    pub fn show_faults(&self, node: usize, status: &Status) {
        let new = status.fault_count.saturating_sub(self.shown_faults[node].replace(status.fault_count));
        status.faults[status.faults.len().saturating_sub(new)..].iter().for_each(note);
    }

    fn show_silences(&self, job: &Job, node: usize, before: &[usize], now: &[usize]) {
        let mut silences = self.silences.borrow_mut();
        let is_awaited = |silences: &BTreeSet<_>, silent| silences.range((silent, 0)..(silent + 1, 0)).next().is_some();
        for &silent in now.iter().filter(|silent| job.nodes().contains(silent)) {
            if !is_awaited(&silences, silent) {
                let (silent, waiting, patience) = (job.name(silent), job.name(node), job.record.times.patience);
                note(format_args!("{silent} is silent towards {waiting}; waiting up to {patience} s"));
            }
            silences.insert((silent, node));
        }
        for &heard in before.iter().filter(|heard| !now.contains(heard)) {
            if silences.remove(&(heard, node)) && !is_awaited(&silences, heard) {
                note(format_args!("{} no longer waits for {}", job.name(node), job.name(heard)));
            }
        }
    }

    /// Returns when the job cannot go on: with the cause if the owner found it, and without if a node did.
    pub async fn watch(&self, job: &Job) -> Option<String> {
        select_all(job.nodes().map(|node| Box::pin(self.watch_node(job, node)))).await.0
    }

    async fn watch_node(&self, job: &Job, node: usize) -> Option<String> {
        if let Ok(((), mut stream)) = job.call(node, JobRequest::Watch).await {
            let mut before = Status::default();
            while let Ok(status) = receive::<Status>(&mut stream).await {
                self.show_faults(node, &status);
                self.show_silences(job, node, &before.silent, &status.silent);
                if status.was_stopped && !self.is_stopping.replace(true) && status.phase < Phase::Ending {
                    note(format_args!("stopping the job; its program has {} s to end", job.record.times.grace));
                }
                if status.failure.is_some() {
                    return None;
                }
                volume::follow(job, &before.volume, &status.volume).await;
                before = status;
            }
        }
        match job.link(node) {
            Err(absence @ (Absence::Dead(_) | Absence::Distrusted(_))) => Some(absence.describe(job.name(node))),
            // Whether the job can do without it is for the nodes to say.
            _ => pending().await,
        }
    }
}
