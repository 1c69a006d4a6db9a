//! While the program runs: its streams, the owner's signals, the nodes' health and their fresh evidence.

use std::cell::Cell;
use std::future::pending;
use std::io;
use std::pin::pin;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{select_all, try_join_all};
use secmpi_attest::Verifier;
use secmpi_channel::{Stream, receive};
use secmpi_proto::control::{Output, Program, Request, Status};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::time::{sleep, timeout};

use super::Job;
use super::signals::{ENDING_SIGNALS, Signals};
use crate::console::{self, RawMode, note};

/// How long the program gets to end by itself, after a signal or a rank's fault.
const WIND_DOWN: Duration = Duration::from_secs(10);
/// How long its last output is awaited once the job has failed.
const LAST_OUTPUT: Duration = Duration::from_secs(1);

/// How the program ended, as far as the owner saw.
pub(super) struct Watched {
    pub code: u8,
    pub failure: Option<String>,
    /// Some of the output was not shown.
    pub is_cut_short: bool,
    /// For each node, the number of its faults that were shown.
    pub shown_faults: Vec<Cell<usize>>,
}

impl Watched {
    pub fn new(job: &Job, code: u8) -> Self {
        Self { code, failure: None, is_cut_short: false, shown_faults: vec![Cell::new(0); job.links.len()] }
    }
}

/// Starts the program and stays with it to its end.
pub(super) async fn run(job: &Job, program: Program, verifier: &Verifier, signals: &mut Signals) -> Result<Watched> {
    let terminal = console::window_size().filter(|_| matches!(program, Program::Shell(None)));
    let ((), stream) = job.call_first(&Request::Run { program, terminal }).await?;
    let _raw = terminal.map(|_| RawMode::enter()).transpose()?;
    let (output, mut input) = tokio::io::split(stream);
    let feed = async {
        let _ = tokio::io::copy(&mut tokio::io::stdin(), &mut input).await;
        let _ = input.shutdown().await;
        pending().await
    };
    Ok(tokio::select! {
        watched = watch(job, output, verifier) => watched,
        code = forward_signals(job, signals) => Watched::new(job, code),
        never = feed => never,
    })
}

/// Shows a detached job's output from its beginning, to its end.
pub(super) async fn follow(job: &Job) -> Result<Watched> {
    let ((), stream): ((), Stream) = job.call_first(&Request::Follow).await?;
    let shown = show_output(stream).await;
    Ok(Watched { is_cut_short: shown.is_err(), ..Watched::new(job, shown.unwrap_or_else(|code| code)) })
}

async fn watch(job: &Job, output: impl AsyncRead + Unpin, verifier: &Verifier) -> Watched {
    let Watched { shown_faults, .. } = Watched::new(job, 1);
    let mut shows = pin!(show_output(output));
    let nodes = (0..job.links.len()).map(|node| Box::pin(watch_node(job, node, &shown_faults[node])));
    let first = tokio::select! {
        shown = &mut shows => Ok(shown),
        (failure, ..) = select_all(nodes) => Err(failure),
        failure = attest_again(job, verifier) => Err(failure),
    };

    let (shown, failure) = match first {
        Ok(shown) => (shown, None),
        Err(failure) => (timeout(LAST_OUTPUT, shows).await.unwrap_or(Err(1)).map(|_| 1), Some(failure)),
    };
    Watched { code: shown.unwrap_or_else(|code| code), failure, is_cut_short: shown.is_err(), shown_faults }
}

/// Returns the program's exit status, or as an error the one that stands for a broken stream or a failed write.
async fn show_output(mut output: impl AsyncRead + Unpin) -> Result<u8, u8> {
    async fn write(mut to: impl AsyncWrite + Unpin, data: &[u8]) -> io::Result<()> {
        to.write_all(data).await?;
        to.flush().await
    }
    loop {
        let written = match receive(&mut output).await {
            Ok(Output::Stdout(data)) => write(tokio::io::stdout(), &data.0).await,
            Ok(Output::Stderr(data)) => write(tokio::io::stderr(), &data.0).await,
            Ok(Output::Exit(code)) => return Ok(code),
            Err(_) => return Err(1),
        };
        match written {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Err(128 + libc::SIGPIPE as u8),
            Err(error) => {
                note(format_args!("cannot write the program's output: {error}"));
                return Err(1);
            }
        }
    }
}

/// Shows the faults of `status` beyond those already `shown`.
pub(super) fn show_faults(status: &Status, shown: &Cell<usize>) {
    let new = status.fault_count.saturating_sub(shown.replace(status.fault_count));
    status.faults[status.faults.len().saturating_sub(new)..].iter().for_each(note);
}

/// Returns why the job cannot go on.
async fn watch_node(job: &Job, node: usize, shown: &Cell<usize>) -> String {
    let lost = |why: &dyn std::fmt::Display| format!("lost {}: {why}", job.name(node));
    let mut stream = match job.call::<()>(node, &Request::Watch).await {
        Ok(((), stream)) => stream,
        Err(error) => return lost(&error),
    };
    loop {
        let patience = if job.state.is_mpirun && shown.get() > 0 { WIND_DOWN } else { Duration::MAX };
        match (timeout(patience, receive::<Status>(&mut stream)).await, job.link(node)) {
            (Ok(Ok(status)), _) => {
                show_faults(&status, shown);
                if let Some(failure) = status.failure {
                    return failure;
                }
            }
            (Ok(Err(_)), Ok(link)) => {
                return lost(&timeout(LAST_OUTPUT, link.connection.closed()).await.unwrap_or_default());
            }
            _ => return format!("mpirun did not end after the fault on {}", job.name(node)),
        }
    }
}

/// Returns why a node is no longer admitted.
async fn attest_again(job: &Job, verifier: &Verifier) -> String {
    loop {
        sleep(verifier.interval()).await;
        let each = job.state.nodes.iter().enumerate().map(async |(index, node)| {
            let record = async {
                job.link(index)?.attest(verifier, &node.name, job.state.admission.job, node.route.start()).await
            };
            record.await.map_err(|error| format!("{} failed to attest again: {error:#}", node.name))
        });
        if let Err(failure) = try_join_all(each).await {
            return failure;
        }
    }
}

/// Passes signals on. Returns an exit status only if the program outlasts one that should end it.
async fn forward_signals(job: &Job, signals: &mut Signals) -> u8 {
    let ended = Cell::new(None);
    let mut deadline = pin!(sleep(Duration::MAX));
    loop {
        let number = tokio::select! {
            number = signals.next() => number,
            () = &mut deadline => return ended.get().unwrap_or(1),
        };
        if ENDING_SIGNALS.contains(&number) && ended.get().is_none() {
            ended.set(Some(128 + number as u8));
            deadline.set(sleep(WIND_DOWN));
        }
        let request = match number {
            libc::SIGWINCH => console::window_size().map(Request::Resize),
            libc::SIGTSTP => {
                note("not suspended, since the nodes would end the job; use --detach to leave a job running");
                None
            }
            _ => Some(Request::Signal(number)),
        };
        if let Some(request) = request {
            let _ = job.call::<()>(0, &request).await;
        }
    }
}
