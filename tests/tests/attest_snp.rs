//! Whole jobs on standing agents whose SEV-SNP evidence is synthetic.

use std::process::Command;

use rustix::process::Signal;
use secmpi_attest::Product;
use secmpi_attest::synthetic::{Guest, Maker, VARIABLE, save};
use secmpi_tests::{Job, Lab, PATIENCE, Run, Sandbox, eventually};
use secmpi_wire::PublicKey;

/// Offsets into a report.
const MEASUREMENT: usize = 0x90;
const HOST_DATA: usize = 0xc0;
const ENDLESS: &str = "run --cluster . ./endless";

struct Cloud {
    _agents: Vec<Job>,
    guests: Vec<Guest>,
    maker: Maker,
    lab: Lab,
}

fn install(sandbox: &Sandbox, node: usize, guest: &Guest) {
    save(guest, &sandbox.path(&format!("guest{node}"))).unwrap();
}

impl Cloud {
    fn new() -> Self {
        let (lab, maker) = (Lab::new(Sandbox::synthetic().with_program("alltoall.c"), 2), Maker::new(false));
        let sandbox = &lab.sandbox;
        let owner: PublicKey = sandbox.secmpi("attest key").run().succeeds().stdout.trim().parse().unwrap();
        sandbox.write("owners", owner.to_string());
        sandbox.write("policy.toml", format!("reattest_seconds = 1\n{}", maker.policy()));
        sandbox.write("cluster.toml", "version = 1\nnode = [{ name = 'node0' }, { name = 'node1' }]");
        sandbox.script("endless", "echo under-way; exec sleep 600");
        let guests = [Product::Milan, Product::Turin].map(|product| maker.guest(product, &[owner])).to_vec();
        let agent = |node| {
            lab.serve(node, 7420, &format!("{VARIABLE}=guest{node} secmpi-agent serve --at-boot --owner {owner}"))
        };
        (0..2).for_each(|node| install(sandbox, node, &guests[node]));
        Self { _agents: (0..2).map(agent).collect(), guests, maker, lab }
    }

    /// Gives a node its original reports but for `bytes` at `offset`.
    fn change(&self, node: usize, offset: usize, bytes: &[u8]) {
        let mut guest = self.guests[node].clone();
        guest.set(offset, bytes);
        install(&self.lab.sandbox, node, &guest);
    }

    fn secmpi(&self, words: &str) -> Command {
        let mut command = self.lab.command(0, "secmpi");
        command.words(words);
        command
    }
}

#[test]
fn an_mpi_job_is_confidential_and_its_receipt_verifies_offline() {
    let cloud = Cloud::new();
    cloud.secmpi("run --cluster . --receipt receipt.json -np 2 ./alltoall").run().succeeds().says("level confidential");
    cloud.lab.sandbox.secmpi("receipt verify receipt.json").run().succeeds().prints("confidential");
    cloud.secmpi("attest collect --cluster . --out reports").run().succeeds().prints("saved 2 reports");
    let sandbox = &cloud.lab.sandbox;
    let offline = "attest verify --policy policy.toml --report reports/node1.report --vek reports/node1.pem";
    sandbox.secmpi(offline).run().succeeds().prints("confidential");
    std::fs::copy(sandbox.path("reports/node1.pem"), sandbox.path("amd.pem")).unwrap();
    // Without the policy's stand-in for AMD, the same evidence counts for nothing.
    cloud.secmpi("policy init --node node1 --covers kernel --bundle amd.pem").run().exits(1).says("SEV-Synthetic");

    cloud.change(1, HOST_DATA, &[0; 32]);
    cloud.secmpi(ENDLESS).run().fails().says("node1").says("the owner check failed").lacks("under-way");

    let for_another =
        format!("{VARIABLE}=guest0 secmpi-agent serve --listen [::]:7419 --at-boot --owner {}", PublicKey([7; 32]));
    cloud.lab.command(0, "env").words(&for_another).run().fails().says("the digest of this agent's owners");
}

#[test]
fn a_job_ends_when_a_node_fails_to_attest_again() {
    let cloud = Cloud::new();
    let mut job = cloud.secmpi(ENDLESS).start();
    job.await_line("under-way");
    cloud.change(1, MEASUREMENT, &[0; 48]);
    job.finish().fails().says("node1 failed to attest again").says("the measurement check failed");
}

#[test]
fn a_job_ends_when_the_service_denies_one_of_its_chips() {
    let cloud = Cloud::new();
    let sandbox = &cloud.lab.sandbox;
    std::fs::rename(sandbox.path("policy.toml"), sandbox.path("team.toml")).unwrap();
    let mut service = cloud.secmpi("attest serve --policy team.toml --owners owners --state state").start();
    let address = service.await_line("--attest ").rsplit(' ').next().unwrap().to_owned();
    let mut job = cloud.secmpi(&format!("run --cluster . --attest {address} ./endless")).start();
    job.await_line("under-way");
    sandbox.write("team.toml", format!("{}[deny]\nchips = ['{}']", cloud.maker.policy(), cloud.guests[0].chip()));
    service.signal(Signal::HUP);
    job.finish().fails().says("node0 failed to attest again").says("the deny-list check failed");
}

/// A detached job whose service listens at `listen`, on node0.
fn detached_under_a_service(cloud: &Cloud, listen: &str) -> Job {
    let sandbox = &cloud.lab.sandbox;
    std::fs::rename(sandbox.path("policy.toml"), sandbox.path("team.toml")).unwrap();
    let serve = format!("attest serve --policy team.toml --owners owners --state state --listen {listen}:7410");
    let mut service = cloud.secmpi(&serve).start();
    let address = service.await_line("--attest ").rsplit(' ').next().unwrap().to_owned();
    cloud.secmpi(&format!("run --cluster . --attest {address} --detach ./endless")).run().succeeds();
    service
}

#[track_caller]
fn await_status(cloud: &Cloud, text: &str) {
    eventually(PATIENCE, || cloud.secmpi("status").run().stdout.contains(text));
    cloud.secmpi("status").run().prints(text);
}

#[test]
fn the_service_ends_a_detached_job_while_its_owner_is_away() {
    let cloud = Cloud::new();
    let (sandbox, service) = (&cloud.lab.sandbox, detached_under_a_service(&cloud, "10.77.0.1"));
    let admissions =
        || std::fs::read_to_string(sandbox.path("state/audit.log")).unwrap().matches("\"admitted\"").count();
    assert!(eventually(PATIENCE, || admissions() >= 6));
    await_status(&cloud, "running\n");
    sandbox.write("team.toml", format!("{}[deny]\nchips = ['{}']", cloud.maker.policy(), cloud.guests[0].chip()));
    service.signal(Signal::HUP);
    await_status(&cloud, "failed: node0 failed to attest again");
    cloud.secmpi("attach").run().fails().says("the deny-list check failed").lacks("under-way");
    cloud.secmpi("stop --force").run().succeeds();
}

#[test]
fn a_detached_job_goes_on_and_says_so_if_its_nodes_cannot_reach_the_service() {
    let cloud = Cloud::new();
    let _service = detached_under_a_service(&cloud, "127.0.0.1");
    await_status(&cloud, "running; node1 cannot have node0 attested");
    cloud.secmpi("stop").run().succeeds().prints("under-way");
}
