//! A rank on its own VM: it is loaded, its words go to the launcher, and its end is counted.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use secmpi_node::{Event as JobEvent, Pid, Place, RankEvent};
use secmpi_node_runtime::Input;
use secmpi_proto::frame::{encode, receive, send};
use secmpi_proto::launch::{FromRank, Launch, ToRank};
use secmpi_proto::rank::{Grant, MAX_REPORT, Report};
use secmpi_proto::routes::Address;
use secmpi_proto::status::{Phase, status_of_signal};
use secmpi_proto::stdio::{Bytes, Output};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use crate::files::WORK;
use crate::job::Job;
use crate::rank::{End, Event, Outside, Rank};

/// These come after the owner's own, and so hold. A rank has no `/proc`, `/sys`, signals or shared libraries.
const SETTINGS: [(&str, &str); 14] = [
    ("UCX_TLS", "sectcp,self"),
    ("UCX_MEM_EVENTS", "no"),
    ("UCX_MEM_MMAP_HOOK_MODE", "none"),
    ("UCX_MEM_MALLOC_HOOKS", "no"),
    ("UCX_RCACHE_ENABLE", "no"),
    ("UCX_MEMTYPE_CACHE", "no"),
    ("UCX_HANDLE_ERRORS", "none"),
    ("UCX_ALLOC_PRIO", "heap"),
    ("UCX_ADAPTIVE_PROGRESS", "no"),
    ("UCX_WARN_UNUSED_ENV_VARS", "no"),
    ("HWLOC_SYNTHETIC", "pack:1 core:1 pu:1"),
    ("HWLOC_COMPONENTS", "synthetic,stop"),
    ("PWD", WORK),
    ("TMPDIR", "/tmp"),
];
/// Pieces of output, and of input, that wait in the agent's own memory.
const EVENTS: usize = 8;
const INPUT: usize = 64;

/// The ledger knows processes by their IDs. Here the agent is the only daemon, and has one rank.
const AGENT_PID: Pid = 0;
const RANK_PID: Pid = 1;

/// A rank that was loaded.
pub(crate) struct Started {
    events: mpsc::Receiver<Event>,
    end: oneshot::Receiver<End>,
}

/// Loads the VM's rank, which runs from the event loop's next turn on. Only the first rank has `input`.
pub(crate) fn start(job: &Job, mut launch: Launch, input: Option<Input>) -> Result<Started> {
    job.ensure_not_over()?;
    ensure!(job.phase() == Phase::Running, "the job does not run");
    ensure!(!job.local.has_started_rank.replace(true), "this VM already has its rank");
    let admission = job.admission()?;
    let program = launch.arguments.first().context("there is no program")?.clone();
    launch.environment = environment(job, &launch)?;

    let (event_sender, events) = mpsc::channel(EVENTS);
    let (stdin_sender, stdin) = mpsc::channel(INPUT);
    let outside = Outside {
        name: admission.own_name().into(),
        umask: admission.plan.umask,
        grant: (encode(&grant(job)?), (*job.key.seed()).into()),
        events: event_sender,
        input: stdin,
        exchanged: None,
    };
    let rank = Rank::load(job.local.vm.clone(), job.local.workspace()?.files.clone(), &launch, outside);
    let rank = rank.with_context(|| format!("cannot run {}", program.display()))?;
    let (report_end, end) = oneshot::channel();
    job.local.rank.replace(Some((rank, report_end)));
    if let Some(input) = input {
        job.spawn("rank's input", feed(input, stdin_sender));
    }

    let place = Place { rank: admission.node as u64, size: launch.size as u64 };
    tracing::info!(?place, "the rank has started");
    job.handle(JobEvent::Rank(RankEvent::RankStarted { daemon: AGENT_PID, rank: RANK_PID, place: Some(place) }));
    Ok(Started { events, end })
}

/// The owner's environment, then the command line's, then what is forced.
fn environment(job: &Job, launch: &Launch) -> Result<Vec<(OsString, OsString)>> {
    let admission = job.admission()?;
    let mut variables = BTreeMap::from_iter(admission.plan.environment.iter().cloned());
    variables.extend(launch.environment.iter().cloned());
    variables.extend(SETTINGS.map(|(name, value)| (name.into(), value.into())));
    variables.insert("PMI_RANK".into(), admission.node.to_string().into());
    variables.insert("PMI_SIZE".into(), launch.size.to_string().into());
    Ok(variables.into_iter().collect())
}

fn grant(job: &Job) -> Result<Grant> {
    let admission = job.admission()?;
    let address = |vm: &secmpi_stream::Address| vec![Address { device: "mailbox".into(), ip: vm.to_ip(), prefix: 8 }];
    Ok(Grant {
        roster: admission.roster.clone(),
        node: admission.node,
        suite: admission.plan.suite,
        addresses: job.local.workspace()?.addresses.iter().map(address).collect(),
        ports: None,
        patience: admission.plan.times.patience,
        has_private_network: false,
        has_fabric: false,
    })
}

async fn feed(mut input: Input, stdin: mpsc::Sender<Vec<u8>>) -> Result<()> {
    // A rank that has ended takes no more.
    while let Some(data) = input.next().await
        && stdin.send(data).await.is_ok()
    {}
    Ok(())
}

/// Returns when the launcher has all that the rank has said.
pub(crate) async fn attend(job: Rc<Job>, started: Started, launcher: impl AsyncRead + AsyncWrite) -> Result<()> {
    let (from_launcher, to_launcher) = tokio::io::split(launcher);
    tokio::select! {
        result = report(&job, started, to_launcher) => result,
        never = obey(&job, from_launcher) => never,
    }
}

/// This never returns: the rank's last words are still wanted when the launcher has no more orders.
async fn obey(job: &Job, mut from_launcher: impl AsyncRead + Unpin) -> Result<()> {
    while let Ok(order) = receive(&mut from_launcher).await {
        let mut running = job.local.rank.borrow_mut();
        let Some((rank, _)) = running.as_mut() else { continue };
        match order {
            ToRank::Exchanged(entries) => rank.give_entries(encode(&entries)),
            ToRank::Signal(number) => {
                if let Some(end) = rank.signal(number)
                    && let Some((_, report_end)) = running.take()
                {
                    // The receiver is in `report`, which lives as long as this function.
                    let _ = report_end.send(end);
                }
            }
        }
    }
    std::future::pending().await
}

async fn report(job: &Job, mut started: Started, mut to_launcher: impl AsyncWrite + Unpin) -> Result<()> {
    while let Some(event) = started.events.recv().await {
        match event {
            Event::ForLauncher(message) => send(&mut to_launcher, &message).await?,
            Event::Report(report) => record(job, report),
        }
    }
    // Without an end of its own, the rank was killed with the job.
    let Ok(end) = started.end.await else { return Ok(()) };
    let (exit, status, what) = match end {
        End::Exit(status) => (Some(status), status, format!("exited with status {status}")),
        End::Signal(number, what) => (None, status_of_signal(number), what),
    };
    tracing::info!(status, "the rank has ended");
    job.handle(JobEvent::Rank(RankEvent::ChildEnded { daemon: AGENT_PID, child: RANK_PID, exit }));
    if status != 0 {
        let line = format!("secmpi: {} {what}\n", job.admission()?.own_name());
        send(&mut to_launcher, &FromRank::Output(Output::Stderr(Bytes(line.into())))).await?;
    }
    Ok(send(&mut to_launcher, &FromRank::Output(Output::Exit(status))).await?)
}

fn record(job: &Job, report: Report) {
    match report {
        Report::Hello { .. } => job.handle(JobEvent::Rank(RankEvent::RankLoadedSectcp)),
        Report::Stats { sealed } => job.local.sectcp_bytes.update(|sum| sum.saturating_add(sealed)),
        Report::Fault { mut message } => {
            message.truncate(message.floor_char_boundary(MAX_REPORT));
            job.handle(JobEvent::RankFault(message));
            // There is no mpirun here that would end the other ranks.
            job.fail("a link between ranks failed".into());
        }
        Report::Silence { .. } => {}
    }
}
