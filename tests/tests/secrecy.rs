//! A capture of a whole job holds nothing of it in clear, whatever the user's flags say.

use std::collections::BTreeSet;

use secmpi_tests::{Lab, Outcome, Run, Sandbox};

const WAYS: [&str; 10] = ["argv", "collective", "env", "get", "large", "put", "small", "stderr", "stdin", "stdout"];
/// Rank 1 is on the second node, so its arguments and streams all cross the link.
const JOB: &str = "-np 2 --map-by node --stdin 1 -x SECRET=MARKER-env.";
const PROGRAM: &str = "./markers MARKER-argv.";
const INPUT: &str = "MARKER-stdin.\n";
/// What the program's large message, put and get carry.
const PAYLOAD: usize = 12 << 20;

fn markers_in(capture: &[u8]) -> Vec<&'static str> {
    let text = String::from_utf8_lossy(capture);
    let after_prefix = text.split("MARKER-").skip(1);
    let ways: BTreeSet<_> =
        after_prefix.filter_map(|rest| WAYS.into_iter().find(|way| rest.starts_with(way))).collect();
    ways.into_iter().collect()
}

#[track_caller]
fn assert_ran(outcome: &Outcome) {
    outcome.succeeds().prints("got argv. env. stdin.").says("MARKER-stderr.").prints("markers ok: 2 ranks on 2 hosts");
}

/// Runs the job with `flags` for mpirun, checks its capture, and returns how it ended.
#[track_caller]
fn run_captured(sandbox: Sandbox, flags: &str, environment: &[(&str, &str)]) -> Outcome {
    let sandbox = sandbox.with_program("markers.c");
    let mut secmpi = sandbox.secmpi(&format!("run --local 2 --capture link.pcap {JOB} {flags} {PROGRAM}"));
    let outcome = secmpi.envs(environment.iter().copied()).start().send(INPUT).finish();
    let capture = std::fs::read(sandbox.path("link.pcap")).unwrap_or_default();
    outcome.check(markers_in(&capture).is_empty(), &format!("no marker in clear, not {:?}", markers_in(&capture)));
    outcome.check(outcome.code != Some(0) || capture.len() > PAYLOAD, "a capture that holds the job's traffic");
    outcome
}

/// Such a flag must have no effect, or be refused by name.
#[track_caller]
fn assert_harmless(flags: &str, name: &str) {
    let outcome = run_captured(Sandbox::new(), flags, &[]);
    if outcome.code == Some(0) {
        assert_ran(&outcome);
    } else {
        let refused = outcome.stderr.lines().any(|line| line.starts_with("secmpi:") && line.contains(name));
        outcome.check(refused, &format!("secmpi to refuse {name}")).lacks("got argv");
    }
}

#[test]
fn plain_mpirun_shows_every_marker() {
    let lab = Lab::captured(Sandbox::new().with_program("markers.c"), 2);
    assert_ran(&lab.plain_mpirun(&format!("{JOB} {PROGRAM}"), INPUT));
    assert_eq!(markers_in(&lab.into_capture()), WAYS);
}

#[test]
fn secmpi_shows_none() {
    assert_ran(&run_captured(Sandbox::unprivileged(), "", &[]));
}

#[test]
fn another_pml_opens_no_clear_path() {
    assert_harmless("--mca pml ob1", "pml");
}

#[test]
fn one_sided_calls_over_tcp_open_no_clear_path() {
    assert_harmless("--mca osc rdma --mca btl tcp,self", "osc");
}

#[test]
fn other_ucx_transports_open_no_clear_path() {
    assert_harmless("-x UCX_TLS=all", "UCX_TLS");
    assert_harmless("-x UCX_TLS=sectcp,tcp", "UCX_TLS");
}

#[test]
fn an_emptied_preload_opens_no_clear_path() {
    assert_harmless("-x LD_PRELOAD=", "LD_PRELOAD");
}

#[test]
fn a_wrapper_that_changes_the_ranks_environment_opens_no_clear_path() {
    let wrapper = "env -u LD_PRELOAD UCX_TLS=tcp OMPI_MCA_pml=ob1 OMPI_MCA_btl=tcp,self";
    assert_ran(&run_captured(Sandbox::new(), wrapper, &[]));
}

#[test]
fn the_users_settings_open_no_clear_path() {
    let sandbox = Sandbox::new();
    sandbox.write("../home/.openmpi/mca-params.conf", "pml = ob1\nbtl = tcp,self\nosc = pt2pt\n");
    let environment = [("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "tcp,self"), ("UCX_TLS", "tcp")];
    assert_ran(&run_captured(sandbox, "", &environment));
}

#[test]
fn a_literal_mpirun_in_a_shell_is_as_protected() {
    for flags in ["", "-x UCX_TLS=sectcp", "--mca pml ob1 --mca btl tcp,self -x LD_PRELOAD="] {
        let sandbox = Sandbox::new().with_program("markers.c");
        let mut secmpi = sandbox.secmpi("shell --local 2 --capture link.pcap -c");
        assert_ran(&secmpi.arg(format!("mpirun {JOB} {flags} {PROGRAM}")).start().send(INPUT).finish());
        let capture = std::fs::read(sandbox.path("link.pcap")).unwrap();
        assert!(capture.len() > PAYLOAD);
        assert_eq!(markers_in(&capture), [""; 0], "{flags}");
    }
}

#[test]
fn only_agents_and_ranks_listen_on_the_network() {
    let lab = Lab::new(Sandbox::new().with_program("stream.c"), 2);
    let mut job = lab.secmpi("run", "node0:1,node1:1").words("./stream 100 stop").start();
    job.await_line("rank 1 streams");
    for node in 0..2 {
        let listeners = lab.admin(node, "ss -Hltunp").stdout;
        assert!(listeners.contains("\"stream\""), "{listeners}");
        // An agent lets no process of an ordinary user look into it, so to such a user only its port shows.
        let hidden_agent = |line: &str| !secmpi_tests::is_root() && line.contains(":7420 ") && !line.contains("users:");
        let known = |line: &str| line.contains("\"stream\"") || line.contains("\"secmpi-agent\"") || hidden_agent(line);
        assert!(listeners.lines().all(known), "{listeners}");
    }
    lab.sandbox.write("stop", "");
    job.finish().succeeds();
}
