//! One job on an Arm cluster: packs its program, boots the nodes, admits the VMs and serves them.

use std::io::{self, Write};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use secmpi_attest::{Policy, Verifier};
use secmpi_hafnium::{Images, Machine, Primary, SignedBundle};
use secmpi_kitten::owner::{Job, JobError};
use secmpi_kitten::{Assignment, MARK, Output};
use secmpi_stream::{Stack, frame};
use secmpi_wire::{JobId, SigningKey, random};

use super::port::{self, Machines, Port};
use super::{Cluster, installed};
use crate::console::{counted, note};
use crate::receipt::Admission;

pub(super) struct Request<'a> {
    pub program: Vec<u8>,
    /// By default, one in each VM.
    pub ranks: Option<usize>,
    pub assignment: Assignment,
    pub policy: Option<&'a Path>,
}

/// A job that was admitted, and has ended.
pub(super) struct Finished {
    pub result: Result<(), JobError>,
    pub admission: Admission,
    pub bytes_encrypted: u64,
}

pub(super) fn run(cluster: &Cluster, request: Request) -> Result<Finished> {
    let mut vms = cluster.vms();
    let (slots, ranks) = (vms.len(), request.ranks.unwrap_or(vms.len()));
    ensure!((1..=slots).contains(&ranks), "each of its {slots} VMs holds one rank, so it cannot run {ranks}");
    vms.truncate(ranks);

    let (owner, id) = (Arc::new(secmpi_attest::owner_key()?), JobId::random());
    let bundle = pack(cluster, &request.program, &owner)?;
    let mut policy = Policy::load(request.policy.unwrap_or(&cluster.policy()))?;
    policy.default_arm_bundle(bundle.digest);
    let verifier = Verifier::embedded(policy, owner.clone(), id)?;

    let (loader, nodes) = (installed("secmpi-loader")?, vms[ranks - 1].1.node);
    let boot = |node| Machine::boot(&cluster.machine(node), &loader, &bundle, frame::mac(node));
    let machines = Machines::new((1..=nodes).map(boot).collect::<Result<Vec<_>, _>>()?.into());
    let stack = Stack::new(Port::connect(machines.clone())?, u32::from_ne_bytes(random()));
    let mut job = Job::new(stack, id, owner, &vms)?;
    let records = job.admit(&verifier).map_err(|error| with_console(error, &machines))?;
    let suite = request.assignment.suite;
    let roster = job.start(&verifier, request.assignment)?;
    let admission = Admission::new(&verifier.policy(), roster, verifier.signer(), records, suite)?;
    let (vms, nodes, level) = (counted(ranks, "Kitten VM"), counted(nodes.into(), "emulated node"), admission.level);
    note(format_args!("admitted {vms} on {nodes} at level {level}; this is not confidential"));

    let mut lines = Lines(vec![Default::default(); ranks]);
    let mut print = |rank, output, data: &[u8]| lines.print(rank, output, data);
    let result = job.serve(&mut print);
    let stopped = job.stop(&mut print);
    lines.finish();
    if result.is_err() && !stopped.is_empty() {
        note(format_args!("stopped {}, which still ran", stopped.join(", ")));
    }
    Ok(Finished { result, admission, bytes_encrypted: job.stats.sealed })
}

fn pack(cluster: &Cluster, program: &[u8], owner: &SigningKey) -> Result<SignedBundle> {
    let (hafnium, kitten) = &cluster.binaries()?;
    let (primary_kernel, relay) = &match cluster.node.primary() {
        Primary::Kitten => (kitten.clone(), installed("kitten-relay")?),
        Primary::Linux => (installed("linux")?, installed("linux-initramfs")?),
    };
    let images = Images { hafnium, primary_kernel, relay, secondary_kernel: kitten, program };
    let bundle = secmpi_hafnium::pack(&cluster.node, images, owner)?;
    // Any other program would print on the console, which the host reads.
    let has_agent = program.windows(MARK.len()).any(|text| text == MARK.as_bytes());
    ensure!(has_agent, "the program does not hold this secmpi's agent; link it with `secmpi cc --target kitten`");
    Ok(bundle)
}

/// A VM that ends before it is admitted can tell why only on its console.
fn with_console(error: JobError, machines: &Machines) -> anyhow::Error {
    let consoles: String = port::lock(machines).iter().map(Machine::console).collect();
    let cause = consoles.lines().find_map(|line| line.split_once(MARK));
    match cause {
        Some((_, cause)) if matches!(error, JobError::Crashed(_)) => {
            anyhow!("{error}: {}", cause.trim().replace(char::is_control, " "))
        }
        _ => error.into(),
    }
}

/// Each rank's unfinished line of standard output and of standard error, so that ranks do not cut into each other's.
struct Lines(Vec<[Vec<u8>; 2]>);

impl Lines {
    const LONGEST: usize = 64 << 10;

    fn print(&mut self, rank: usize, output: Output, data: &[u8]) -> io::Result<()> {
        let held = &mut self.0[rank][usize::from(output == Output::Error)];
        held.extend(data);
        let whole = held.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
        let ready = if held.len() > Self::LONGEST { held.len() } else { whole };
        write(output, held.drain(..ready).as_slice())
    }

    fn finish(self) {
        for [standard, error] in self.0 {
            let _ = (write(Output::Standard, &standard), write(Output::Error, &error));
        }
    }
}

fn write(output: Output, data: &[u8]) -> io::Result<()> {
    match output {
        Output::Standard => io::stdout().write_all(data).and_then(|()| io::stdout().flush()),
        Output::Error => io::stderr().write_all(data),
    }
}
