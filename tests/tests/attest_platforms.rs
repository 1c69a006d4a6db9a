//! Whole jobs on standing agents whose TDX or NitroTPM evidence is synthetic.

use secmpi_attest::Product;
use secmpi_attest::synthetic::nitro::{self, Aws};
use secmpi_attest::synthetic::tdx::{self, Intel};
use secmpi_attest::synthetic::{self, Maker, VENDORS_VARIABLE, save};
use secmpi_tests::{Job, Lab, Outcome, Run, Sandbox};
use secmpi_wire::PublicKey;

const JOB: &str = "run --cluster . --receipt receipt.json -np 2 ./alltoall";

fn lab() -> (Lab, PublicKey) {
    let lab = Lab::new(Sandbox::synthetic().with_program("alltoall.c"), 2);
    lab.sandbox.write("cluster.toml", "version = 1\nnode = [{ name = 'node0' }, { name = 'node1' }]");
    let owner = lab.sandbox.secmpi("attest key").run().succeeds().stdout.trim().parse().unwrap();
    (lab, owner)
}

/// Starts each node's agent, which finds its saved guest by that node's variable.
fn agents(lab: &Lab, owner: PublicKey, variables: [&str; 2]) -> [Job; 2] {
    [0, 1].map(|node| {
        lab.serve(node, 7420, &format!("{}=guest{node} secmpi-agent serve --at-boot --owner {owner}", variables[node]))
    })
}

fn secmpi(lab: &Lab, words: &str) -> Outcome {
    lab.command(0, "secmpi").words(words).env(VENDORS_VARIABLE, "root.pem").run()
}

/// Drafts a policy from all nodes, and runs a job by it.
fn draft_and_run(lab: &Lab, options: &str, level: &str) {
    let draft = secmpi(lab, &format!("policy init --cluster . {options}"));
    draft.succeeds().lacks("warning");
    lab.sandbox.write("policy.toml", format!("synthetic_vendors = ['root.pem']\n{}", draft.stdout));
    secmpi(lab, JOB).succeeds().says("level measured").prints("alltoall ok");
    secmpi(lab, "receipt verify receipt.json").succeeds().prints(level);
}

/// Adds to the policy's list `key` the entry that a refusal offers.
fn add_as_advised(lab: &Lab, refusal: &Outcome, key: &str) {
    let start = format!("{key} = [");
    let offer = refusal.says("if it is yours").stderr.rsplit_once(&start).unwrap().1;
    let entry = offer.split(']').next().unwrap();
    let policy = std::fs::read_to_string(lab.sandbox.path("policy.toml")).unwrap();
    lab.sandbox.write("policy.toml", policy.replace(&start, &format!("{start}{entry}, ")));
}

#[test]
fn a_job_runs_on_tdx_by_a_drafted_policy_until_intel_rates_the_firmware_out_of_date() {
    let ((lab, owner), intel) = (lab(), Intel::default());
    (0..2).for_each(|node| save(&intel.guest(&[owner]), &lab.sandbox.path(&format!("guest{node}"))).unwrap());
    lab.sandbox.write("root.pem", intel.root());
    lab.sandbox.write("intel.pem", intel.bundle("UpToDate"));
    let _agents = agents(&lab, owner, [tdx::VARIABLE; 2]);
    draft_and_run(&lab, "--bundle intel.pem", "node1: measured, measured: TDX");
    lab.sandbox.write("intel.pem", intel.bundle("OutOfDate"));
    secmpi(&lab, JOB).fails().says("the tcb check failed").lacks("alltoall ok");
}

#[test]
fn a_job_runs_on_nitrotpms_by_a_drafted_policy_but_not_on_a_strangers_instance() {
    let ((lab, owner), aws) = (lab(), Aws::default());
    let install =
        |node: usize, id| save(&aws.instance(id, &[owner]), &lab.sandbox.path(&format!("guest{node}"))).unwrap();
    install(0, "i-00");
    install(1, "i-01");
    lab.sandbox.write("root.pem", aws.root());
    let _agents = agents(&lab, owner, [nitro::VARIABLE; 2]);
    draft_and_run(&lab, "", "node1: measured, measured: NitroTPM");
    install(1, "i-99");
    let refusal = secmpi(&lab, JOB);
    refusal.fails().says("the chip check failed: found instance i-99").lacks("alltoall ok");
    add_as_advised(&lab, &refusal, "instances");
    secmpi(&lab, JOB).succeeds().prints("alltoall ok");
}

#[test]
fn a_job_on_sev_snp_and_tdx_has_the_level_of_the_weaker() {
    let ((lab, owner), amd, intel) = (lab(), Maker::new(false), Intel::default());
    let (sandbox, domain) = (&lab.sandbox, intel.guest(&[owner]));
    save(&amd.guest(Product::Genoa, &[owner]), &sandbox.path("guest0")).unwrap();
    save(&domain, &sandbox.path("guest1")).unwrap();
    sandbox.write("root.pem", intel.root());
    sandbox.write("intel.pem", intel.bundle("UpToDate"));
    let tdx = format!("{}[tdx]\nbundle = 'intel.pem'\nchips = ['{}']", Intel::image(), "00".repeat(16));
    let policy = format!("synthetic_vendors = ['root.pem']\n{}{tdx}", amd.policy());
    sandbox.write("policy.toml", policy.replace("\"confidential\"", "\"measured\""));
    let _agents = agents(&lab, owner, [synthetic::VARIABLE, tdx::VARIABLE]);
    add_as_advised(&lab, secmpi(&lab, JOB).fails().says(&domain.chip().to_string()), "chips");
    secmpi(&lab, JOB).succeeds().says("level measured").prints("alltoall ok");
    secmpi(&lab, "receipt verify receipt.json").succeeds().prints("node0: confidential").prints("node1: measured");
}
