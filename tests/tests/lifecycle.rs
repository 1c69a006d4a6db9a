//! A job's streams, signals and exit status are as under mpirun, and it leaves nothing behind. All without root.

use rustix::process::Signal;
use secmpi_tests::{Job, Run, Sandbox, built};

fn streaming(sandbox: &Sandbox) -> Job {
    let mut job = sandbox.secmpi("run --local 2 -np 2 ./stream 100 stop").start();
    job.await_line("rank 1 streams on node1");
    job
}

#[test]
fn the_demo_prints_its_result_level_suite_and_bytes() {
    let sandbox = Sandbox::unprivileged();
    std::process::Command::new("cp").arg(built("examples/pi")).arg(sandbox.path("pi")).run().succeeds();
    let outcome = sandbox.secmpi("run --local 2 -np 2 ./pi").run();
    outcome.succeeds().prints("on node0").prints("on node1").prints("pi is about 3.1415926536");
    outcome.says("simulated").says("not confidential").says("encrypted");
    outcome.check(!outcome.stdout.contains("secmpi"), "only the program's output on standard output");
    sandbox.assert_nothing_left();
}

#[test]
fn streams_stay_apart_and_carry_every_byte() {
    let sandbox = Sandbox::unprivileged();
    let input: String = (0..100_000).map(|number| format!("{number}\n")).collect();
    let mut secmpi = sandbox.secmpi("run --local 2 -np 2 sh -c");
    secmpi.arg("if [ $OMPI_COMM_WORLD_RANK = 0 ]; then cat; else echo complaint from $(uname -n) >&2; fi");
    let outcome = secmpi.start().send(&input).finish();
    outcome.succeeds().says("complaint from node1").check(outcome.stdout == input, "the input, and nothing else");
}

#[test]
fn arguments_arrive_as_they_were_given() {
    let sandbox = Sandbox::unprivileged();
    let mut secmpi = sandbox.secmpi("run --local 2 -np 2 printf [%s]");
    let outcome = secmpi.args(["two words", "", "$HOME;'\"", "--local", "é\n"]).run();
    outcome
        .succeeds()
        .check(outcome.stdout.matches("[two words][][$HOME;'\"][--local][é\n").count() == 2, "them twice");
}

#[test]
fn the_exit_status_is_the_programs() {
    let sandbox = Sandbox::unprivileged();
    sandbox.secmpi("run --local 2 -np 2 sh -c").arg("exit $((OMPI_COMM_WORLD_RANK * 42))").run().exits(42);
    sandbox.secmpi("run --local 2 -np 2 ./missing").run().fails().says("missing");
    sandbox.assert_nothing_left();
}

#[test]
fn ctrl_c_ends_the_job() {
    let sandbox = Sandbox::unprivileged().with_program("stream.c");
    let mut job = streaming(&sandbox);
    job.interrupt();
    job.finish().fails();
    sandbox.assert_nothing_left();
}

#[test]
fn a_terminated_launcher_ends_the_job() {
    let sandbox = Sandbox::unprivileged().with_program("stream.c");
    let mut job = streaming(&sandbox);
    job.signal(Signal::TERM);
    job.finish().exits(143).says("the job was stopped");
    sandbox.assert_nothing_left();
}

#[test]
fn local_nodes_go_on_without_their_launcher_until_the_job_is_fetched() {
    let sandbox = Sandbox::unprivileged().with_program("stream.c");
    for signal in [Signal::HUP, Signal::KILL] {
        let mut job = streaming(&sandbox);
        job.signal(signal);
        job.finish().fails();
        let stop = sandbox.write("stop", "");
        sandbox.secmpi("attach").run().succeeds().prints("stream ok: 2 ranks on 2 hosts");
        sandbox.assert_nothing_left();
        std::fs::remove_file(stop).unwrap();
    }
}

#[test]
fn ucx_lists_the_transport_and_its_settings() {
    let sandbox = Sandbox::new();
    let ucx_info =
        |flag| sandbox.command("ucx_info").arg(flag).env("LD_PRELOAD", built("lib/secmpi/libuct_sectcp.so")).run();
    ucx_info("-d").succeeds().prints("Transport: sectcp");
    ucx_info("-c").succeeds().prints("UCX_SECTCP_PORT_RANGE=");
}
