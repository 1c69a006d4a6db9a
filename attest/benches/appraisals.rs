//! Appraises many nodes at once, each on its own thread and chip, and prints the time and the peak memory.
//!
//! `cargo bench -p secmpi-attest [-- NODES]`.

use secmpi_attest::synthetic::Maker;
use secmpi_attest::{Attester, Policy, Product, Service, ServiceFiles, Session, Start, Step, Verifier};
use secmpi_wire::{Assurance, JobId, PublicKey, SigningKey, random};
use std::error::Error;
use std::net::TcpListener;
use std::sync::{Arc, Barrier};
use std::time::Instant;
use std::{fs, thread};

fn main() -> Result<(), Box<dyn Error>> {
    let count = std::env::args().find_map(|argument| argument.parse().ok()).unwrap_or(1000);
    let (maker, owner, job) = (Maker::new(true), Arc::new(SigningKey::generate()?), JobId::random());
    let owners = [owner.public()];
    let nodes: Vec<Attester> = (0..count).map(|_| maker.guest(Product::Genoa, &owners).attester(&owners)).collect();

    let directory = tempfile::tempdir()?;
    let path = |name| directory.path().join(name);
    let files = ServiceFiles { policy: path("policy.toml"), owners: path("owners"), state: path("state") };
    fs::write(&files.policy, maker.policy())?;
    fs::write(&files.owners, owner.public().to_string())?;
    let (service, socket) = (Service::open(files, 1000)?, TcpListener::bind("127.0.0.1:0")?);
    let address = format!("{}@{}", service.key(), socket.local_addr()?);
    thread::spawn(move || service.serve(&socket));

    println!("{count} nodes; {} cores; {} MiB before", thread::available_parallelism()?, peak_memory()?);
    let embedded = Verifier::embedded(Policy::parse(&maker.policy())?, owner.clone(), job)?;
    let remote = Verifier::remote(&address, Policy::builtin(Assurance::Confidential), owner, job)?;
    for (kind, verifier) in [("embedded", embedded), ("stand-alone", remote)] {
        let before = processor_seconds();
        let seconds = admit_all(&verifier, &nodes, job, owners[0])?;
        let used = processor_seconds() - before;
        println!("{kind:<12} {seconds:.2} s, {used:.2} s of processor time, peak memory {} MiB", peak_memory()?);
    }
    Ok(())
}

/// The time from the first request to the signed roster, the nodes' own signing included.
fn admit_all(verifier: &Verifier, nodes: &[Attester], job: JobId, owner: PublicKey) -> Result<f64, Box<dyn Error>> {
    let names: Vec<String> = (0..nodes.len()).map(|index| format!("node{index}")).collect();
    let start = &Barrier::new(nodes.len() + 1);
    let began = thread::scope(|scope| {
        for (name, node) in names.iter().zip(nodes) {
            scope.spawn(move || {
                let session = Session { job, owner, node: PublicKey(random()), exporter: random() };
                start.wait();
                let request = verifier.begin(name, &session, Start::AtBoot).expect("a request");
                let step = verifier.advance(name, &node.answer(&session, &request)).expect("an admission");
                assert!(matches!(step, Step::Admitted(_)));
            });
        }
        let began = Instant::now();
        start.wait();
        began
    });
    let roster = verifier.roster(&names)?.verify(&verifier.signer())?;
    assert_eq!((roster.nodes.len(), roster.level()), (nodes.len(), Assurance::Confidential));
    Ok(began.elapsed().as_secs_f64())
}

fn processor_seconds() -> f64 {
    let time = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

/// Of the whole process: nodes, launcher and service.
fn peak_memory() -> Result<u64, Box<dyn Error>> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kibibytes = status.split("VmHWM:").nth(1).and_then(|rest| rest.split_whitespace().next());
    Ok(kibibytes.ok_or("no VmHWM")?.parse::<u64>()? / 1024)
}
