//! The owner's end of a job: admits the VMs, starts them, and serves them until they have ended.

use crate::channel::Channel;
use crate::messages::{ALPN, Assignment, CONTROL_PORT, Order, Output, Report};
use rustls::ClientConnection;
use secmpi_attest::{Record, Start, Step, Verifier};
use secmpi_link::Stats;
use secmpi_stream::{Address, Stack};
use secmpi_wire::{JobId, SignedRoster, SigningKey, tls};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Long enough for an emulated node on a busy machine.
const ADMISSION_TIME: Duration = Duration::from_secs(300);
/// How long a rank gets to answer the order to stop. One that is computing does not.
const STOP_TIME: Duration = Duration::from_secs(10);

#[derive(Debug, thiserror::Error)]
pub enum JobError {
    #[error("{0} was not admitted: {1}")]
    Refused(String, secmpi_attest::Error),
    #[error("{0} did not answer within {ADMISSION_TIME:?}")]
    Silent(String),
    #[error("{0} has crashed")]
    Crashed(String),
    #[error("authentication failed between this machine and {0}: {1}")]
    Tampered(String, io::Error),
    #[error("{0} broke off its channel")]
    Broken(String),
    #[error("{0}")]
    Fault(String),
    #[error("{0} exited with status {1}")]
    Status(String, u8),
    #[error("{0} exited while other ranks wait for it")]
    Deserted(String),
    #[error(transparent)]
    Service(#[from] secmpi_attest::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

struct Vm {
    name: String,
    address: Address,
    channel: Channel,
    entry: Option<Vec<u8>>,
    /// It has made its last report.
    ended: bool,
}

pub struct Job {
    stack: Stack,
    id: JobId,
    owner: Arc<SigningKey>,
    vms: Vec<Vm>,
    /// The traffic of the ranks that have exited.
    pub stats: Stats,
}

/// Takes a rank's output.
pub type Printer<'a> = &'a mut dyn FnMut(usize, Output, &[u8]) -> io::Result<()>;

impl Job {
    /// Begins to call `vms`, which need not be up yet. Their order is that of the ranks.
    pub fn new(stack: Stack, id: JobId, owner: Arc<SigningKey>, vms: &[(String, Address)]) -> io::Result<Self> {
        // Any key will do here: the evidence is bound to the one that answers.
        let config = tls::client_config(owner.clone(), ALPN, |_| true);
        let call = |(name, address): &(String, Address)| {
            let tls = ClientConnection::new(config.clone(), tls::server_name()).map_err(io::Error::other)?;
            let channel = Channel::new(tls, stack.connect(*address, CONTROL_PORT));
            Ok(Vm { name: name.clone(), address: *address, channel, entry: None, ended: false })
        };
        let vms = vms.iter().map(call).collect::<io::Result<_>>()?;
        Ok(Self { stack, id, owner, vms, stats: Stats::default() })
    }

    /// Has every VM appraised. Gives the records, in the ranks' order.
    pub fn admit(&mut self, verifier: &Verifier) -> Result<Vec<Record>, JobError> {
        let (start, mut asked) = (Instant::now(), vec![false; self.vms.len()]);
        let mut records: Vec<Option<Record>> = vec![None; self.vms.len()];
        while let Some(waiting) = records.iter().position(Option::is_none) {
            if start.elapsed() > ADMISSION_TIME {
                return Err(JobError::Silent(self.vms[waiting].name.clone()));
            }
            for ((vm, asked), record) in self.vms.iter_mut().zip(&mut asked).zip(&mut records) {
                let step = match vm.receive()? {
                    None if vm.channel.peer().is_some() && !std::mem::replace(asked, true) => {
                        let session = vm.channel.session(self.id, self.owner.public())?;
                        verifier.begin(&vm.name, &session, Start::AtBoot).map(Step::Ask)
                    }
                    None => continue,
                    Some(Report::Evidence(response)) => verifier.advance(&vm.name, &response),
                    Some(_) => return Err(JobError::Broken(vm.name.clone())),
                };
                match step.map_err(|error| JobError::Refused(vm.name.clone(), error))? {
                    Step::Ask(request) => vm.channel.send(&Order::Attest { job: self.id, request }),
                    Step::Admitted(admitted) => *record = Some(*admitted),
                }
            }
            self.stack.wait()?;
        }
        Ok(records.into_iter().flatten().collect())
    }

    /// Starts the admitted VMs. Only now do the arguments and the environment leave this machine.
    pub fn start(&mut self, verifier: &Verifier, mut assignment: Assignment) -> Result<SignedRoster, JobError> {
        let roster = verifier.roster(&self.vms.iter().map(|vm| &vm.name).collect::<Vec<_>>())?;
        assignment.addresses = self.vms.iter().map(|vm| vm.address.to_bytes()).collect();
        let order = Order::Start { roster: roster.clone(), signer: verifier.signer(), assignment };
        self.vms.iter_mut().for_each(|vm| vm.channel.send(&order));
        Ok(roster)
    }

    /// Serves the ranks until all have exited with status 0, or one has failed.
    pub fn serve(&mut self, print: Printer) -> Result<(), JobError> {
        while !self.vms.iter().all(|vm| vm.ended) {
            self.stack.wait()?;
            for rank in 0..self.vms.len() {
                self.hear(rank, print).inspect_err(|_| self.vms[rank].ended = true)?;
            }
            self.exchange()?;
        }
        Ok(())
    }

    /// Stops the ranks that still run, and takes their last output. Gives the names of those that answered.
    pub fn stop(&mut self, print: Printer) -> Vec<String> {
        self.vms.iter_mut().for_each(|vm| vm.channel.send(&Order::Stop));
        let (start, mut stopped) = (Instant::now(), Vec::new());
        while self.stack.wait().is_ok() && !self.vms.iter().all(|vm| vm.ended) && start.elapsed() < STOP_TIME {
            for (rank, vm) in self.vms.iter_mut().enumerate() {
                while let Some(report) = (!vm.ended).then(|| vm.receive().transpose()).flatten() {
                    match report {
                        Ok(Report::Output(output, data)) => drop(print(rank, output, &data)),
                        Ok(Report::Stopped) => {
                            stopped.push(vm.name.clone());
                            vm.ended = true;
                        }
                        Ok(_) => {}
                        Err(_) => vm.ended = true,
                    }
                }
            }
        }
        stopped.sort();
        stopped
    }

    fn hear(&mut self, rank: usize, print: Printer) -> Result<(), JobError> {
        let vm = &mut self.vms[rank];
        while let Some(report) = vm.receive()? {
            match report {
                Report::Output(output, data) => print(rank, output, &data)?,
                Report::Exchange(entry) => vm.entry = Some(entry),
                Report::Exit { status: 0, sealed, opened } => {
                    vm.ended = true;
                    self.stats.sealed = self.stats.sealed.saturating_add(sealed);
                    self.stats.opened = self.stats.opened.saturating_add(opened);
                }
                Report::Exit { status, .. } => return Err(JobError::Status(vm.name.clone(), status)),
                Report::Fault(message) => return Err(JobError::Fault(message.replace(char::is_control, " "))),
                Report::Evidence(_) | Report::Stopped => return Err(JobError::Broken(vm.name.clone())),
            }
        }
        Ok(())
    }

    fn exchange(&mut self) -> Result<(), JobError> {
        let waiting = self.vms.iter().filter(|vm| vm.entry.is_some()).count();
        if let Some(gone) = self.vms.iter().find(|vm| vm.ended && waiting > 0) {
            return Err(JobError::Deserted(gone.name.clone()));
        }
        if waiting == self.vms.len() {
            let order = Order::Exchanged(self.vms.iter_mut().filter_map(|vm| vm.entry.take()).collect());
            self.vms.iter_mut().for_each(|vm| vm.channel.send(&order));
        }
        Ok(())
    }
}

impl Vm {
    fn receive(&mut self) -> Result<Option<Report>, JobError> {
        self.channel.receive().map_err(|error| match error.kind() {
            ErrorKind::HostUnreachable => JobError::Crashed(self.name.clone()),
            ErrorKind::InvalidData => JobError::Tampered(self.name.clone(), error),
            _ => JobError::Broken(self.name.clone()),
        })
    }
}
