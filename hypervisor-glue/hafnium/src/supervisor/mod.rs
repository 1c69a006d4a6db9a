//! A cluster's supervisor: it runs the boards, is their switch, and gives each VM's agent a port on loopback.

mod boards;
mod port;

use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use secmpi_glue::supervisor::{CaptureSummary, Listen, NodeStatus, Refusal, Supervisor, serve};

use crate::spec::ClusterSpec;
use boards::{Boards, StatusTable};

struct HafniumSupervisor {
    spec: Arc<ClusterSpec>,
    statuses: Arc<StatusTable>,
    /// `None` after a reset that has failed.
    running: Option<BoardThread>,
}

/// The thread that boots the boards and moves their frames. They cannot outlive it.
struct BoardThread {
    must_stop: Arc<AtomicBool>,
    thread: JoinHandle<()>,
}

/// Boots the boards whose files are in the working directory, and returns when they have been told to end.
pub fn supervise() -> ExitCode {
    serve(Listen::InWorkingDirectory, HafniumSupervisor::start)
}

impl HafniumSupervisor {
    fn start() -> Result<Self> {
        let argument = std::env::args().nth(1).context("only `secmpi vm up` starts this")?;
        let spec: ClusterSpec = serde_json::from_str(&argument)?;
        let statuses = Arc::new(StatusTable::new(&spec));
        let mut supervisor = Self { spec: Arc::new(spec), statuses, running: None };
        supervisor.power_on()?;
        Ok(supervisor)
    }

    /// Returns when the boards are on and the VMs' ports are open.
    fn power_on(&mut self) -> Result<()> {
        let spec = Arc::clone(&self.spec);
        let statuses = Arc::clone(&self.statuses);
        let must_stop = Arc::new(AtomicBool::new(false));
        let stop_flag = Arc::clone(&must_stop);
        let (tell_outcome, outcome) = sync_channel(1);
        let thread = thread::spawn(move || {
            let tell = |result| tell_outcome.send(result).expect("the caller waits for the outcome");
            let mut boards = match Boards::boot(&spec, &statuses) {
                Ok(boards) => boards,
                Err(error) => {
                    statuses.stop_all(&format!("{error:#}"));
                    return tell(Err(error));
                }
            };
            tell(Ok(()));
            if let Err(error) = boards.run_until(&stop_flag) {
                statuses.stop_all(&format!("its network has failed: {error:#}"));
            }
        });
        outcome.recv().context("the boards' thread has panicked")??;
        self.running = Some(BoardThread { must_stop, thread });
        Ok(())
    }

    fn power_off(&mut self) -> Result<()> {
        let Some(running) = self.running.take() else { return Ok(()) };
        running.must_stop.store(true, Ordering::Relaxed);
        running.thread.join().map_err(|_| anyhow!("the boards' thread has panicked"))
    }
}

impl Supervisor for HafniumSupervisor {
    fn nodes(&self) -> Vec<NodeStatus> {
        self.statuses.all()
    }

    fn reset(&mut self, names: &[String]) -> Result<(), Refusal> {
        let names_all = self.nodes().iter().all(|vm| names.contains(&vm.name));
        if !names_all {
            return Err(Refusal::Unsupported("its nodes are reset all at once: name none".into()));
        }
        let rebooted = self.power_off().and_then(|()| self.power_on());
        rebooted.map_err(|error| Refusal::Failed(format!("{error:#}")))
    }

    /// A policy names each board's attestation key instead.
    fn tpm_authority(&self) -> Option<Vec<u8>> {
        None
    }

    fn stop(mut self) -> Result<Option<CaptureSummary>> {
        self.power_off()?;
        Ok(None)
    }
}
