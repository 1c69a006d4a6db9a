//! Background tasks. None ends with an error that goes unrecorded.

use std::cell::RefCell;
use std::io::{self, ErrorKind};

use anyhow::Result;
use secmpi_proto::request::Refusal;
use secmpi_session::CallError;
use tokio::task::{JoinSet, spawn_local};

/// Runs a task to its end, and logs its error under `name`.
pub fn spawn_logged(name: &'static str, task: impl Future<Output = Result<()>> + 'static) {
    spawn_local(logged(name, task));
}

async fn logged(name: &'static str, task: impl Future<Output = Result<()>>) {
    if let Err(error) = task.await {
        log_failure(name, &error);
    }
}

/// Only the root cause is logged. The context round it is written for the owner, and may name the job's files.
pub(crate) fn log_failure(task: &'static str, error: &anyhow::Error) {
    let cause = error.root_cause();
    let io_error = match error.downcast_ref() {
        Some(CallError::Refused(Refusal::Failed(_) | Refusal::Over(_))) => {
            return tracing::warn!(task, "a request failed, and its sender was told why");
        }
        Some(CallError::Stream(error)) => Some(error),
        _ => cause.downcast_ref::<io::Error>(),
    };
    let closed = [ErrorKind::UnexpectedEof, ErrorKind::WriteZero, ErrorKind::BrokenPipe];
    if io_error.is_some_and(|error| closed.contains(&error.kind())) {
        tracing::debug!(task, "the other end closed the stream");
    } else {
        tracing::warn!(task, %cause, "a task failed");
    }
}

/// Tasks that are cancelled together.
pub(crate) struct Tasks(RefCell<Option<JoinSet<()>>>);

impl Default for Tasks {
    fn default() -> Self {
        Self(RefCell::new(Some(JoinSet::new())))
    }
}

impl Tasks {
    /// After [`Self::cancel`] the task is not started.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = Result<()>> + 'static) {
        let mut tasks = self.0.borrow_mut();
        let Some(tasks) = tasks.as_mut() else { return };
        while let Some(ended) = tasks.try_join_next() {
            if ended.is_err() {
                tracing::error!("a task panicked");
            }
        }
        tasks.spawn_local(logged(name, task));
    }

    pub fn cancel(&self) {
        self.0.take();
    }
}
