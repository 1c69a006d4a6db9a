//! Carrying out what a job's state machine asks for.

use std::rc::Rc;

use anyhow::Result;
use secmpi_node::output::OutputLog;
use secmpi_node::{Action, Event};
use secmpi_proto::status::Phase;
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout_at;

use crate::job::{Job, PendingStart};
use crate::peers;
use crate::platform::Platform;

/// Runs the job's life. Returns when nothing of the job is left on this node.
pub(crate) async fn run<P: Platform>(platform: Rc<P>, job: Rc<Job<P::Local>>, mut actions: UnboundedReceiver<Action>) {
    job.spawn("timer", keep_time(job.clone()));
    let mut is_program_started = false;
    let mut changes = job.changes();
    loop {
        tokio::select! {
            biased;
            Some(action) = actions.recv() => match action {
                Action::Notify(notice) => peers::notify(&job, &notice),
                Action::StartProgram => {
                    is_program_started = true;
                    job.spawn("start", start(platform.clone(), job.clone()));
                }
                Action::Terminate { is_signalled } => {
                    job.spawn("terminate", terminate(platform.clone(), job.clone(), is_signalled));
                }
                Action::KillAll => job.spawn("kill", kill_all(platform.clone(), job.clone())),
                Action::Erase => return erase(&*platform, &job).await,
            },
            _ = changes.changed() => {
                if !is_program_started && job.phase() >= Phase::Ending {
                    give_up_starting(&job);
                }
            }
        }
    }
}

async fn keep_time<L: 'static>(job: Rc<Job<L>>) -> Result<()> {
    loop {
        let changed = job.deadline_changed.notified();
        let Some(deadline) = job.deadline() else {
            changed.await;
            continue;
        };
        if timeout_at(deadline, changed).await.is_err() {
            job.handle(Event::Timeout);
        }
    }
}

async fn start<P: Platform>(platform: Rc<P>, job: Rc<Job<P::Local>>) -> Result<()> {
    let Some(PendingStart { request, input, started }) = job.pending_start.take() else { return Ok(()) };
    let result = platform.start(&job, request.program, request.terminal, input).await;
    match &result {
        Ok(()) => job.handle(Event::ProgramStarted),
        Err(error) => {
            tracing::warn!("the program could not be started");
            job.fail(format!("{error:#}"));
            job.output.send_modify(OutputLog::complete);
        }
    }
    // An owner who has left finds the failure in the job's status.
    let _ = started.send(result);
    Ok(())
}

/// Nobody must be left waiting for a program that will never start, or for its output.
fn give_up_starting<L: 'static>(job: &Job<L>) {
    job.pending_start.take();
    job.output.send_modify(OutputLog::complete);
}

async fn terminate<P: Platform>(platform: Rc<P>, job: Rc<Job<P::Local>>, is_signalled: bool) -> Result<()> {
    platform.terminate(&job, is_signalled).await?;
    job.handle(Event::AllExited);
    Ok(())
}

async fn kill_all<P: Platform>(platform: Rc<P>, job: Rc<Job<P::Local>>) -> Result<()> {
    platform.kill_all(&job).await;
    job.handle(Event::AllKilled);
    Ok(())
}

async fn erase<P: Platform>(platform: &P, job: &Job<P::Local>) {
    job.tasks.cancel();
    give_up_starting(job);
    let _building = job.building.lock().await;
    platform.erase(job).await;

    job.links.take();
    for pipe in job.peer_pipes.take() {
        pipe.close(peers::ERASED);
    }
    // A command that is there may finish reading the output. One that is silent would only keep it in memory.
    for command in job.commands.take().into_values().filter(|command| !command.pipe.is_up()) {
        command.pipe.close(peers::ERASED);
    }
}
