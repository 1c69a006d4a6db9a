//! What the nodes report while a job runs, and what the user is told of it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;

use secmpi_proto::control::Watch;
use secmpi_proto::frame::receive;
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{DrivenBy, Phase, Status};

use super::reach::Job;
use super::volume;
use crate::console::note;

/// What the nodes have reported, so that each thing is said once.
pub(super) struct Reports {
    /// For each node, how many of its faults were shown.
    shown_faults: Vec<Cell<usize>>,
    /// A silent node, and one that waits for it.
    silences: RefCell<BTreeSet<(usize, usize)>>,
    is_stopping: Cell<bool>,
}

impl Reports {
    pub fn new(job: &Job) -> Self {
        let shown_faults = job.nodes().map(|_| Cell::new(0)).collect();
        Self { shown_faults, silences: RefCell::default(), is_stopping: Cell::new(false) }
    }

    pub fn is_stopping(&self) -> bool {
        self.is_stopping.get()
    }

    /// Tells the user what is new in each status of a node, and passes the status on. Returns when the node is lost.
    pub async fn watch(&self, job: &Job, node: usize, pass_on: impl Fn(Status)) -> Loss {
        let mut stream = match job.open(node, Watch).await {
            Ok(stream) => stream,
            Err(error) => return job.loss_after(node, error),
        };
        let mut before = Status::default();
        loop {
            let status: Status = match receive(&mut stream).await {
                Ok(status) => status,
                Err(_) => return job.loss_after(node, "its reports broke off"),
            };
            if let Err(loss @ Loss::Untrusted(_)) = job.link(node) {
                return loss;
            }
            self.show_faults(node, &status);
            self.show_silences(job, node, &before.silent, &status.silent);
            self.show_stop(job, &status);
            volume::show_trouble(&before.volume, &status.volume);
            if status.driven_by == DrivenBy::You && status.volume.snapshot != before.volume.snapshot {
                volume::pin_or_warn(job, &status.volume).await;
            }
            pass_on(status.clone());
            before = status;
        }
    }

    pub fn show_faults(&self, node: usize, status: &Status) {
        let shown = self.shown_faults[node].get();
        self.shown_faults[node].set(shown.max(status.fault_count));
        let new = status.fault_count.saturating_sub(shown);
        status.faults[status.faults.len().saturating_sub(new)..].iter().for_each(note);
    }

    fn show_stop(&self, job: &Job, status: &Status) {
        if !status.was_stopped {
            return;
        }
        let was_known = self.is_stopping.replace(true);
        if !was_known && status.phase < Phase::Ending {
            note(format_args!("stopping the job; its program has {} s to end", job.record.times.grace));
        }
    }

    /// Many nodes may wait for one, which is said when the first begins to wait and when the last ceases to.
    fn show_silences(&self, job: &Job, node: usize, before: &[usize], now: &[usize]) {
        let mut silences = self.silences.borrow_mut();
        let is_awaited = |silences: &BTreeSet<_>, silent| silences.range((silent, 0)..(silent + 1, 0)).next().is_some();
        for &silent in now.iter().filter(|silent| job.nodes().contains(silent)) {
            if !is_awaited(&silences, silent) {
                let patience = job.record.times.patience;
                note(format_args!(
                    "{} is silent towards {}; waiting up to {patience} s",
                    job.name(silent),
                    job.name(node)
                ));
            }
            silences.insert((silent, node));
        }
        for &heard in before.iter().filter(|heard| !now.contains(heard)) {
            if silences.remove(&(heard, node)) && !is_awaited(&silences, heard) {
                note(format_args!("{} no longer waits for {}", job.name(node), job.name(heard)));
            }
        }
    }
}
