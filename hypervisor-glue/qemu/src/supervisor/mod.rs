//! The supervisor: a thread for each guest. It runs in the cluster's state directory.

mod cable;
mod command_line;
mod machine;
mod node;
mod ports;
mod qmp;
mod tpm;
mod watchdog;

use std::fs;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use secmpi_glue::supervisor::{CaptureSummary, Listen, NodeStatus, Refusal, Supervisor, serve};
use secmpi_glue::{Authority, Pcap, Switch};

use crate::files;
use crate::spec::{Network, Security, Spec};
use node::{Order, SupervisedGuest};
use ports::Ports;

struct QemuSupervisor {
    guests: Vec<Arc<SupervisedGuest>>,
    threads: Vec<JoinHandle<()>>,
    tpm_authority: Vec<u8>,
    /// No other supervisor takes these ports while this is held.
    _ports: Ports,
}

/// Boots the guests that the working directory describes, and returns when they have been told to end.
pub fn supervise() -> ExitCode {
    serve(Listen::InWorkingDirectory, QemuSupervisor::start)
}

impl QemuSupervisor {
    fn start() -> Result<Self> {
        let spec = fs::read(files::SPEC).with_context(|| format!("cannot read {}", files::SPEC))?;
        let spec: Arc<Spec> = Arc::new(serde_json::from_slice(&spec)?);
        let open_files = getrlimit(Resource::Nofile);
        setrlimit(Resource::Nofile, Rlimit { current: open_files.maximum, ..open_files })?;

        let authority = Authority::new()?;
        prepare_directories(&spec, &authority)?;
        let capture = match &spec.network {
            Network::Switch { capture: Some(path) } => Some(Pcap::create(path)?),
            _ => None,
        };
        let switch = Switch::new(capture);
        let ports = Ports::choose(&spec)?;

        let mut guests = Vec::new();
        let mut threads = Vec::new();
        for (index, &agent) in spec.nodes.clone().zip(&ports.agents) {
            let guest = Arc::new(SupervisedGuest::new(Arc::clone(&spec), index, agent, Arc::clone(&switch)));
            guests.push(Arc::clone(&guest));
            threads.push(thread::spawn(move || guest.run()));
        }
        Ok(Self { guests, threads, tpm_authority: authority.certificate(), _ports: ports })
    }
}

impl Supervisor for QemuSupervisor {
    fn nodes(&self) -> Vec<NodeStatus> {
        self.guests.iter().map(|guest| guest.status()).collect()
    }

    fn reset(&mut self, names: &[String]) -> Result<(), Refusal> {
        for guest in &self.guests {
            if names.contains(&guest.status().name) {
                guest.order(Order::Start);
            }
        }
        Ok(())
    }

    fn tpm_authority(&self) -> Option<Vec<u8>> {
        Some(self.tpm_authority.clone())
    }

    fn stop(self) -> Result<Option<CaptureSummary>> {
        for guest in &self.guests {
            guest.order(Order::Stop);
        }
        for thread in self.threads {
            thread.join().map_err(|_| anyhow!("the thread of a guest has panicked"))?;
        }
        Ok(None)
    }
}

fn prepare_directories(spec: &Spec, authority: &Authority) -> Result<()> {
    for name in spec.nodes.clone().map(|index| spec.name(index)) {
        fs::create_dir(&name)?;
        if spec.security == Security::Tpm {
            tpm::manufacture(&name, authority, spec.from_disk)
                .with_context(|| format!("cannot make the TPM of {name}"))?;
        }
    }
    Ok(())
}
