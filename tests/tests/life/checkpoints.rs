//! A job that is told to end gets time to save its state, and that state comes back.

use rustix::process::Signal;
use secmpi_tests::{Job, Mpi, Outcome, Run};

use crate::site::{DESK, Site, WAIT, checkpoint, under_both_open_mpis, using};

fn stepping(site: &Site, mpi: &Mpi) -> Job {
    let mut job = site.run(&format!("{} --stage-out ck ./steps 9000", site.add_steps(mpi))).start();
    job.await_lines(["rank 0 did step 10", "rank 1 did step 10"]);
    job
}

#[track_caller]
fn assert_saved(site: &Site, outcome: &Outcome) {
    outcome.prints("rank 0 saved step ");
    let step =
        outcome.stdout.lines().find_map(|line| line.strip_prefix("rank 0 saved step ")).unwrap().parse().unwrap();
    outcome.check([site.read("ck/0"), site.read("ck/1")] == [checkpoint(step, 0), checkpoint(step, 1)], "both in ck/");
    site.assert_states(outcome, 143);
    site.assert_given_up();
}

fn stop_fetches_the_checkpoint(mpi: &Mpi) {
    let site = Site::with_logins();
    drop(stepping(&site, mpi));
    assert_saved(&site, site.secmpi("stop").run().succeeds());
}
under_both_open_mpis!(stop_fetches_the_checkpoint);

fn a_sigterm_to_every_process_fetches_the_checkpoint(mpi: &Mpi) {
    let site = Site::standing();
    let mut job = stepping(&site, mpi);
    let all = [0, 1, DESK].map(|node| (node, site.lab.processes(node)));
    std::thread::scope(|scope| {
        for (node, processes) in all {
            let lab = &site.lab;
            scope.spawn(move || lab.signal(node, "TERM", processes.into_iter().map(|(id, _)| id)));
        }
    });
    assert_saved(&site, job.finish().exits(143));
}
under_both_open_mpis!(a_sigterm_to_every_process_fetches_the_checkpoint);

#[test]
fn a_program_that_outlasts_its_grace_is_killed_and_its_files_go_beside() {
    let site = Site::with_logins();
    site.lab.sandbox.write("ck", "8\n");
    let script = format!("trap '' TERM; echo torn > ck; echo on $(hostname); {WAIT}");
    let mut job = site.script("--grace 1 --stage-in ck --stage-out ck", &script).start();
    job.await_lines(["on node0", "on node1"]);
    job.signal(Signal::TERM);
    let id = site.assert_ends(&job.finish(), 143);
    assert_eq!([site.read("ck"), site.read(&format!("secmpi-incomplete-{id}/ck"))], ["8\n", "torn\n"]);
    site.assert_given_up();
}

fn user_signals_reach_the_program_and_end_no_agent(mpi: &Mpi) {
    let site = Site::with_logins();
    let traps = "for name in USR1 USR2; do trap \"echo $name on $(hostname)\" $name; done";
    let mut job = site.script(&using(mpi), &format!("{traps}; echo ready on $(hostname); {WAIT}")).start();
    job.await_lines(["ready on node0", "ready on node1"]);
    job.signal(Signal::USR1);
    job.await_lines(["USR1 on node0", "USR1 on node1"]);
    for node in 0..2 {
        let ours = site.lab.processes(node).into_iter().filter(|(_, name)| name.starts_with("secmpi"));
        site.lab.signal(node, "USR2", ours.map(|(id, _)| id));
    }
    job.await_lines(["USR2 on node0", "USR2 on node1"]);
    site.open_gate();
    site.assert_ends(&job.finish(), 0);
}
under_both_open_mpis!(user_signals_reach_the_program_and_end_no_agent);

#[test]
fn fetch_copies_from_a_running_job_and_leaves_it_running() {
    let site = Site::with_logins();
    let script = format!("echo 1 > ck; echo on $(hostname); {WAIT}; echo 2 > ck");
    let mut job = site.script("--stage-out ck", &script).start();
    job.await_lines(["on node0", "on node1"]);
    let id = site.secmpi("status").run().stdout[..8].to_owned();
    site.secmpi(&format!("fetch {id} c?")).run().succeeds();
    assert_eq!(site.read("ck"), "1\n");
    site.secmpi(&format!("fetch {id} absent")).run().fails().says("no node has a file that matches \"absent\"");
    site.open_gate();
    site.assert_ends(&job.finish(), 0);
    assert_eq!(site.read("ck"), "2\n");
    site.assert_given_up();
}

#[test]
fn a_rank_that_would_start_during_the_grace_period_does_not() {
    let site = Site::with_logins();
    let late = |command| format!("trap 'exec mpirun -np 1 {command}' TERM; echo ready; while :; do sleep 0.1; done");
    let launcher = site.lab.sandbox.script("launcher", &late("sleep 600"));
    let mut job = site.run(&format!("--grace 600 --mpirun {} true", launcher.display())).start();
    job.await_line("ready");
    job.signal(Signal::TERM);
    job.finish().fails().lacks("incomplete");

    // In a shell it is the script's own answer to the signal.
    let mut shell =
        site.secmpi(&format!("shell {} -c", site.nodes().replace(",node1:1", ""))).arg(late("echo saved")).start();
    shell.await_line("ready");
    shell.signal(Signal::TERM);
    shell.finish().exits(143).prints("saved");
}

#[test]
fn an_mpirun_that_is_stopped_before_it_has_started_its_ranks_starts_none() {
    let site = Site::with_logins();
    // mpirun waits at the named pipe, and gets its line only after the signal.
    let script = "mkfifo line
        (trap 'echo -np 1 sleep 600 >&3; exit' TERM; exec 3>line; echo ready; sleep 600 & wait) &
        exec mpirun --app line";
    let nodes = site.nodes().replace(",node1:1", "");
    let mut shell = site.secmpi(&format!("shell {nodes} --grace 600 -c")).arg(script).start();
    shell.await_line("ready");
    shell.signal(Signal::TERM);
    shell.finish().exits(143).lacks("incomplete");
}
