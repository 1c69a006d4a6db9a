//! Waiting for a submitted job's allocation, and telling the user what Slurm says of it.

use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use secmpi_proto::gateway::TaskState;
use tokio::time::sleep;

use crate::console::note;
use crate::nodes::{Allocation, StartedAllocation, allocation, batch_log};

/// The job's log is looked at more rarely the longer it has waited, within these bounds. That costs Slurm nothing.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_PAUSE: Duration = Duration::from_secs(5);
const PAUSE_WHILE_STARTING: Duration = Duration::from_millis(200);
/// Slurm itself is asked more rarely still, and in the end this often.
const MAX_AGE: Duration = Duration::from_secs(60);

/// Asks for a job's state again and again, and says each change.
pub(super) struct QueueWatch<'a> {
    allocation: &'a Allocation,
    since: Instant,
    last_said: String,
}

impl<'a> QueueWatch<'a> {
    pub fn new(allocation: &'a Allocation) -> Self {
        Self { allocation, since: Instant::now(), last_said: String::new() }
    }

    /// `None` while the login or Slurm fails. That says nothing about the job, so it is waited out.
    pub async fn look(&mut self, is_shown: bool) -> Option<TaskState> {
        let state = self.allocation.state_with_log((self.since.elapsed() / 8).clamp(PAUSE, MAX_AGE)).await;
        let text = match &state {
            // Slurm's last answer may be older than the start.
            Ok(state) if state.is_over || !state.log.is_empty() => None,
            Ok(state) => Some(allocation::describe(state)),
            Err(error) => Some(format!("{error:#}; trying again")),
        };
        if let Some(text) = text.filter(|text| is_shown && *text != self.last_said) {
            note(&text);
            self.last_said = text;
        }
        state.ok()
    }

    pub async fn pause(&self, state: Option<&TaskState>) {
        let is_starting = state.is_some_and(|state| !state.log.is_empty());
        let pause = (self.since.elapsed() / 60).clamp(PAUSE, MAX_PAUSE);
        sleep(if is_starting { PAUSE_WHILE_STARTING } else { pause }).await;
    }
}

/// Returns once an agent listens on every node. Once the allocation runs, they have `patience` seconds for that.
pub(super) async fn await_agents(
    allocation: &Allocation,
    patience: u32,
    is_shown: impl Fn() -> bool,
) -> Result<StartedAllocation> {
    let mut watch = QueueWatch::new(allocation);
    let mut running_since = None;
    loop {
        let state = watch.look(is_shown()).await;
        if let Some(state) = &state {
            if state.is_over {
                bail!(why_it_never_started(allocation, state));
            }
            let with_remarks = |cause: String| [allocation::remarks(state), vec![cause]].concat().join("\n");
            match batch_log::read(allocation, &state.log) {
                Ok(Some(started)) => return Ok(started),
                Ok(None) => {}
                Err(error) => bail!(with_remarks(format!("{error:#}"))),
            }
            if !state.log.is_empty()
                && running_since.get_or_insert_with(Instant::now).elapsed().as_secs() > patience.into()
            {
                bail!(with_remarks(format!(
                    "not every node of the allocation has answered within {patience} s: submit the job again, with a longer --patience if its nodes are slow to start"
                )));
            }
        }
        watch.pause(state.as_ref()).await;
    }
}

pub(in crate::job) fn why_it_never_started(allocation: &Allocation, state: &TaskState) -> String {
    let mut lines = allocation::remarks(state);
    lines.push(format!("{}, and the program has not started", allocation::describe(state)));
    let has_failed = state.queued.as_ref().is_some_and(|queued| queued.state == "FAILED");
    if has_failed && state.log.is_empty() {
        lines.push(format!(
            "its batch script wrote no log, so its node lacks {} or ~/.cache/secmpi: name a directory that all nodes \
             share with --storage, and an agent that they all have with --agent",
            allocation.task.submission.parent().unwrap_or(&allocation.task.submission).display()
        ));
    }
    lines.join("\n")
}
