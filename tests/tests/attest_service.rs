//! `secmpi attest serve` as a process: signals, crashes and a full disk.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::{fs, thread};

use rustix::process::{Pid, Resource, Rlimit, Signal, prlimit};
use secmpi_attest::{Attester, Policy, Session, Start, Verifier};
use secmpi_tests::{Job, PATIENCE, Run, Sandbox, eventually};
use secmpi_wire::{Assurance, JobId, PublicKey, SigningKey, random};

struct Server {
    process: Job,
    pid: Pid,
    /// What `--attest` takes.
    address: String,
    metrics: String,
}

/// A sandbox with a shipped policy, and an owners file that lists its user and `owner`.
fn team(policy: &str, owner: &SigningKey) -> Sandbox {
    let sandbox = Sandbox::new();
    fs::copy(sandbox.installed(&format!("share/secmpi/policies/{policy}.toml")), sandbox.path("policy.toml")).unwrap();
    sandbox.write("owners", format!("{}{}", sandbox.secmpi("attest key").run().succeeds().stdout, owner.public()));
    sandbox
}

fn serve(sandbox: &Sandbox, listen: &str) -> Server {
    let files = "--policy policy.toml --owners owners --state state";
    let script = format!("echo pid $$; exec secmpi attest serve {files} --listen {listen} --metrics 127.0.0.1:0");
    let mut process = sandbox.command("sh").args(["-c", &script]).start();
    let mut after = |text| process.await_line(text).split_once(text).unwrap().1.to_owned();
    let (pid, metrics, address) = (after("pid "), after("http://"), after("--attest "));
    Server { process, pid: Pid::from_raw(pid.parse().unwrap()).unwrap(), address, metrics }
}

impl Server {
    fn health(&self) -> String {
        let (mut stream, mut text) = (TcpStream::connect(&self.metrics).unwrap(), String::new());
        stream.write_all(b"GET /health HTTP/1.0\r\n\r\n").and_then(|()| stream.read_to_string(&mut text)).unwrap();
        text
    }

    /// A way to have one more unattested node admitted.
    fn admitter(&self, owner: SigningKey) -> impl Fn() -> secmpi_attest::Result<()> + Sync + use<> {
        let (job, public) = (JobId::random(), owner.public());
        let verifier =
            Verifier::remote(&self.address, Policy::builtin(Assurance::Unattested), Arc::new(owner), job).unwrap();
        let attester = Attester::new(&[public], Start::AfterBoot, None).unwrap();
        move || {
            let session = Session { job, owner: public, node: PublicKey(random()), exporter: random() };
            let name = session.node.to_string();
            let mut request = verifier.begin(&name, &session, Start::AfterBoot)?;
            while let secmpi_attest::Step::Ask(next) = verifier.advance(&name, &attester.answer(&session, &request))? {
                request = next;
            }
            Ok(())
        }
    }
}

fn logged(sandbox: &Sandbox, event: &str) -> usize {
    fs::read_to_string(sandbox.path("state/audit.log")).unwrap().matches(&format!("\"event\":\"{event}\"")).count()
}

#[test]
fn it_admits_local_nodes_and_their_receipt_verifies() {
    let sandbox = team("simulated", &SigningKey::generate().unwrap()).with_program("alltoall.c");
    let mut server = serve(&sandbox, "127.0.0.1:0");
    let run = format!("run --local 2 --attest {}", server.address);
    sandbox.secmpi(&format!("{run} --receipt receipt.json ./alltoall")).run().succeeds().says("level simulated");
    sandbox.secmpi("receipt verify receipt.json").run().succeeds();
    Sandbox::new().secmpi(&format!("{run} echo ran")).run().fails().says("does not list this owner").lacks("ran\n");
    assert_eq!([logged(&sandbox, "admitted"), logged(&sandbox, "roster")], [2, 1]);

    sandbox.write("policy.toml", "version = 1\nminimum = 'none'");
    server.process.signal(Signal::HUP);
    server.process.await_line("kept the old policy");
    server.process.signal(Signal::TERM);
    server.process.finish().succeeds();
}

#[test]
fn kill_9_under_load_loses_no_admission_and_clients_carry_on() {
    let owner = SigningKey::generate().unwrap();
    let sandbox = team("unattested", &owner);
    let mut server = serve(&sandbox, "127.0.0.1:0");
    let (admit, admitted, address) = (server.admitter(owner), AtomicUsize::new(0), server.address.clone());
    let (key, listen) = address.split_once('@').unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| (0..25).for_each(|_| admit().map(|()| _ = admitted.fetch_add(1, SeqCst)).unwrap()));
        }
        assert!(eventually(PATIENCE, || admitted.load(SeqCst) >= 10));
        server.process.signal(Signal::KILL);
        server.process.finish();
        assert!(logged(&sandbox, "admitted") >= admitted.load(SeqCst));
        sandbox.secmpi("attest log state").run().succeeds();
        server = serve(&sandbox, listen);
    });
    assert!(logged(&sandbox, "admitted") >= 100 && logged(&sandbox, "started") == 2);
    sandbox.secmpi(&format!("attest log state/audit.log --key {key}")).run().succeeds().prints("intact");

    let log = fs::read_to_string(sandbox.path("state/audit.log")).unwrap();
    sandbox.write("edited.log", log.replacen("\"assurance\":\"unattested\"", "\"assurance\":\"measured\"", 1));
    sandbox.secmpi("attest log edited.log").run().exits(1).says("line 4 does not follow");
}

#[test]
fn while_the_disk_is_full_nobody_is_admitted_and_afterwards_the_log_is_whole() {
    let owner = SigningKey::generate().unwrap();
    let sandbox = team("unattested", &owner);
    let server = serve(&sandbox, "127.0.0.1:0");
    let admit = server.admitter(owner);
    let limit = |current| prlimit(Some(server.pid), Resource::Fsize, Rlimit { current, maximum: None }).unwrap();
    admit().unwrap();
    // There is room for part of an entry.
    limit(Some(sandbox.path("state/audit.log").metadata().unwrap().len() + 100));
    for _ in 0..2 {
        assert!(admit().unwrap_err().to_string().contains("its audit log cannot be written"));
    }
    assert!(server.health().contains(" 503 "));
    sandbox.secmpi("attest log state").run().succeeds().says("100 bytes of an unfinished entry");

    limit(None);
    admit().unwrap();
    assert!(server.health().contains(" 200 "));
    sandbox.secmpi("attest log state").run().succeeds().prints("entries  4").lacks("unfinished");
}
