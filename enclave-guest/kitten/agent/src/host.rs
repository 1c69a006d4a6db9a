//! A rank on its own VM: it is loaded, its words go to the launcher, and its end is counted.

use std::ffi::OsString;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::{Bytes, Output};
use secmpi_proto::frame::{encode, receive, send};
use secmpi_proto::launch::{FromRank, Launch, ToRank};
use secmpi_proto::rank::{Grant, MAX_REPORT, Report};
use secmpi_proto::routes::Address;
use secmpi_proto::status::Phase;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, oneshot};

use crate::files::WORK;
use crate::job::{Job, Member};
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

/// A rank that was loaded.
pub(crate) struct Started {
    events: mpsc::Receiver<Event>,
    end: oneshot::Receiver<End>,
}

pub(crate) fn start(job: &Job, mut launch: Launch) -> Result<Started> {
    let (member, name) = (job.member()?, launch.arguments.first().context("there is no program")?.clone());
    ensure!(job.phase() == Phase::Running && job.status.borrow().ranks.started == 0, "the job is over");
    let own = [("PMI_RANK", member.node), ("PMI_SIZE", launch.size)].map(|(name, value)| (name, value.to_string()));
    let forced = SETTINGS.map(|(name, value)| (name, value.to_owned())).into_iter().chain(own);
    let given = member.plan.environment.iter().cloned().chain(launch.environment);
    let all: std::collections::BTreeMap<OsString, OsString> =
        given.chain(forced.map(|(name, value)| (name.into(), value.into()))).collect();
    launch.environment = all.into_iter().collect();

    let ((sender, events), (feeder, input)) = (mpsc::channel(EVENTS), mpsc::channel(INPUT));
    let outside = Outside {
        name: member.name(member.node).into(),
        umask: member.plan.umask,
        grant: (encode(&grant(member)), (*job.key.seed()).into()),
        events: sender,
        input,
        exchanged: None,
    };
    let rank = Rank::load(job.vm.clone(), member.files.clone(), &launch, outside);
    let (rank, (ending, end)) = (rank.with_context(|| format!("cannot run {}", name.display()))?, oneshot::channel());
    job.input.replace(Some(feeder).filter(|_| member.node == 0));
    job.rank.replace(Some((rank, ending)));
    job.status.send_modify(|status| status.ranks.started = 1);
    Ok(Started { events, end })
}

fn grant(member: &Member) -> Grant {
    let address = |vm: &secmpi_stream::Address| vec![Address { device: "mailbox".into(), ip: vm.to_ip(), prefix: 8 }];
    Grant {
        roster: member.roster.clone(),
        node: member.node,
        suite: member.plan.suite,
        addresses: member.addresses.iter().map(address).collect(),
        ports: None,
        patience: member.plan.times.patience,
        has_private_network: false,
    }
}

/// Returns when the launcher has all that the rank has said.
pub(crate) async fn attend(job: Rc<Job>, started: Started, launcher: impl AsyncRead + AsyncWrite) -> Result<()> {
    let (Started { mut events, end }, (mut orders, mut words)) = (started, tokio::io::split(launcher));
    let obey = async {
        while let Ok(order) = receive(&mut orders).await {
            let mut running = job.rank.borrow_mut();
            let Some((rank, _)) = running.as_mut() else { continue };
            match order {
                ToRank::Exchanged(entries) => rank.give_entries(encode(&entries)),
                ToRank::Signal(number) => {
                    let _ = rank.signal(number).and_then(|end| running.take()?.1.send(end).ok());
                }
            }
        }
        std::future::pending().await
    };
    let tell = async {
        while let Some(event) = events.recv().await {
            match event {
                Event::ForLauncher(word) => send(&mut words, &word).await?,
                Event::Report(report) => note(&job, report),
            }
        }
        // The job's end has killed it.
        let Ok(end) = end.await else { return Ok(()) };
        let (status, what) = match end {
            End::Exit(status) => {
                job.status.send_modify(|job| (job.ranks.exited, job.ranks.ended_well) = (1, (status == 0).into()));
                (status, format!("exited with status {status}"))
            }
            End::Signal(number, what) => (128 + number as u8, what),
        };
        if status != 0 {
            let line = format!("secmpi: {} {what}\n", job.member()?.name(job.member()?.node));
            send(&mut words, &FromRank::Output(Output::Stderr(Bytes(line.into())))).await?;
        }
        Ok(send(&mut words, &FromRank::Output(Output::Exit(status))).await?)
    };
    tokio::select! {
        told = tell => told,
        never = obey => never,
    }
}

fn note(job: &Job, report: Report) {
    job.status.send_modify(|status| match report {
        Report::Hello { .. } => status.ranks.with_sectcp = 1,
        Report::Stats { sealed, .. } => status.traffic.sectcp = status.traffic.sectcp.saturating_add(sealed),
        Report::Fault { mut message } if status.faults.is_empty() => {
            message.truncate(message.floor_char_boundary(MAX_REPORT));
            (status.faults, status.fault_count) = (vec![message], 1);
            status.end(Some("a link between ranks failed".into()));
        }
        Report::Fault { .. } | Report::Silence { .. } => {}
    });
}
