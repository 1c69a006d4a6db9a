//! Jobs inside allocations of a real slurmctld and slurmd.

use secmpi_tests::{Job, Lab, Mpi, Outcome, PATIENCE, Run, Sandbox, eventually, repository};

/// The third host runs the controller, and is where jobs are submitted.
const LOGIN: usize = 2;

fn slurm_lab() -> Option<(Lab, Vec<Job>)> {
    let lab = Lab::captured(Sandbox::new().with_program("alltoall.c"), 3);
    lab.serve_slurm().map(|daemons| (lab, daemons))
}

#[test]
fn salloc_gives_the_hosts_and_slots_and_srun_sees_no_secret() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    let script = "secmpi hosts; export SECRET=MARKER; secmpi run --policy unattested.toml -x SECRET ./alltoall";
    let outcome = lab.command(LOGIN, "salloc").words("--nodes=2 --ntasks-per-node=3 sh -c").arg(script).run();
    outcome.succeeds().prints("node0 slots=3\nnode1 slots=3\n").prints("alltoall ok: 6 ranks on 2 hosts");
    let capture = String::from_utf8_lossy(&lab.into_capture()).into_owned();
    assert!(capture.contains("secmpi-agent") && !capture.contains("MARKER"));
}

#[test]
fn the_example_batch_script_runs() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    let mut sbatch = lab.command(LOGIN, "sbatch");
    sbatch.words("--wait --output=log --ntasks-per-node=2").arg(repository("configs/slurm/job.sbatch"));
    let outcome = sbatch.words("unattested.toml ./alltoall").run();
    let log = std::fs::read_to_string(lab.sandbox.path("log")).unwrap_or_default();
    outcome
        .check(log.contains("alltoall ok: 4 ranks on 2 hosts"), &format!("the result in the log:\n{log}"))
        .succeeds();
}

/// Runs a script in an allocation.
fn allocated(lab: &Lab, options: &str, script: &str) -> Outcome {
    lab.command(LOGIN, "salloc").words(options).args(["sh", "-c", script]).run()
}

#[test]
fn one_step_starts_every_agent_whatever_is_set_for_the_users_own_steps() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    let variables = "SLURM_NTASKS_PER_GPU=2 SLURM_GPUS=4 SLURM_GPUS_PER_TASK=1 SLURM_STDINMODE=none SLURM_STDOUTMODE=out \
        SLURM_STDERRMODE=err SRUN_INPUT=none SRUN_OUTPUT=out SRUN_ERROR=err SLURM_LABELIO=1 SLURM_DISTRIBUTION=arbitrary";
    let next_step = "srun -N1 -n1 sh -c 'echo next step $SLURM_STEP_ID'";
    let script = format!("{variables} secmpi run --policy unattested ./alltoall && {next_step}");
    allocated(&lab, "--nodes=2", &script).succeeds().prints("alltoall ok: 2 ranks on 2 hosts").prints("next step 1");

    // Hosts of the allocation need no ssh, and one that lacks secmpi gets it.
    lab.admin(1, &format!("mount -n -t tmpfs none {}", lab.sandbox.installed("bin").display()));
    let script = format!("secmpi run --policy unattested -H node1 hostname : -H node0 hostname && {next_step}");
    allocated(&lab, "--nodes=2", &script).succeeds().prints("node0\n").prints("node1\n").prints("next step 1");
    assert!(lab.sandbox.home().join(".cache/secmpi").exists());
}

#[test]
fn agents_whose_port_is_closed_to_the_owner_are_reached_by_steps() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    lab.admin(
        LOGIN,
        "nft 'table inet wall { chain out { type filter hook output priority 0; tcp dport 7420 reject; }; }'",
    );
    let outcome = allocated(&lab, "--nodes=2", "secmpi run --policy unattested ./alltoall");
    outcome.succeeds().prints("alltoall ok: 2 ranks on 2 hosts");
}

#[test]
fn a_heterogeneous_job_uses_all_of_its_parts() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    let parts = "--nodelist=node0 --ntasks=1 : --nodelist=node1 --ntasks=3";
    let outcome = allocated(&lab, parts, "secmpi hosts; secmpi run --policy unattested ./alltoall");
    outcome.succeeds().prints("node0 slots=1\nnode1 slots=3\n").prints("alltoall ok: 4 ranks on 2 hosts");
}

/// Submits a batch job whose script is `secmpi run` with these words, and follows its log.
fn submit(lab: &Lab, words: &str) -> (String, Job) {
    lab.sandbox.write("batch", format!("#!/bin/sh\nexec secmpi run --policy unattested.toml {words}\n"));
    lab.sandbox.write("log", "");
    let submitted = lab.command(LOGIN, "sbatch").words("--parsable --output=log --nodes=2 --time=9 batch").run();
    (submitted.succeeds().stdout.trim().into(), lab.sandbox.command("tail").words("-s 0.1 -n +1 -f log").start())
}

#[test]
fn scancels_user_signals_reach_the_program_and_end_no_agent() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    let traps = r#"for name in USR1 USR2; do trap "echo $name on $(hostname)" $name; done"#;
    lab.sandbox.script("app", &format!("{traps}; echo ready on $(hostname); until test -e go; do sleep 0.1; done"));
    let (id, mut log) = submit(&lab, "./app");
    log.await_lines(["ready on node0", "ready on node1"]);
    lab.admin(LOGIN, &format!("scancel --signal=USR1 {id}"));
    log.await_lines(["USR1 on node0", "USR1 on node1"]);
    lab.admin(LOGIN, &format!("scancel --batch --signal=USR2 {id}"));
    log.await_lines(["USR2 on node0", "USR2 on node1"]);
    lab.sandbox.write("go", "");
    assert!(log.await_line("ended with status").contains("status 0 "));
}

#[test]
fn at_the_time_limit_the_checkpoint_is_written_and_fetched() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    lab.sandbox.add_program(&Mpi::system(), "steps.c");
    (0..2).for_each(|rank| drop(lab.sandbox.write(&format!("ck/{rank}"), "8")));
    let (id, mut log) = submit(&lab, "--stage-in steps --stage-in ck --stage-out ck nice ./steps 90000");
    log.await_line("rank 1 did step 10");
    // The controller looks for jobs that are over their time every 30 s.
    lab.admin(LOGIN, &format!("scontrol update JobId={id} EndTime=now+2"));
    log.await_lines(["DUE TO TIME LIMIT", "ended with status 143"]);
    let saved = log.await_line("rank 0 saved step");
    for rank in 0..2 {
        let checkpoint = std::fs::read_to_string(lab.sandbox.path(&format!("ck/{rank}"))).unwrap();
        assert_eq!(checkpoint, format!("{} of rank {rank}\n", saved.rsplit(' ').next().unwrap()));
    }
}

/// `secmpi` on the login host, outside any allocation.
fn outside(lab: &Lab, words: &str) -> std::process::Command {
    let mut command = lab.command(LOGIN, "secmpi");
    command.words(words);
    command
}

#[test]
fn a_batch_job_is_watched_and_stopped_from_outside_without_a_new_slurm_job() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    let save = "sleep 2; echo whole > ck; exit";
    lab.sandbox.script("app", &format!("trap '{save}' TERM; echo ready on $(hostname); while :; do sleep 0.1; done"));
    let (id, mut log) = submit(&lab, "--grace 120 --receipt receipt.json --stage-in app --stage-out ck ./app");
    log.await_lines(["ready on node0", "ready on node1"]);
    let mut watcher = outside(&lab, "attach").start();
    watcher.await_line("this one watches");

    // With the agents' port closed to new connections, only a step within the allocation leads to them.
    let wall = "type filter hook output priority 0; tcp dport 7420 tcp flags syn reject;";
    lab.admin(LOGIN, &format!("nft 'table inet wall {{ chain out {{ {wall} }}; }}'"));
    outside(&lab, "status").run().succeeds().prints("unattested  running\n");
    lab.admin(LOGIN, "nft delete table inet wall");
    lab.admin(LOGIN, "squeue --noheader --format='%i %T'").prints(&format!("{id} RUNNING\n"));

    outside(&lab, "stop").run().succeeds().says("ended with status 143");
    watcher.finish().exits(143);
    log.await_lines(["its program has 120 s to end", "staged out", "ended with status 143"]);
    assert_eq!(std::fs::read_to_string(lab.sandbox.path("ck")).unwrap(), "whole\n");
    assert!(lab.sandbox.path("receipt.json").exists());
    let next = lab.command(LOGIN, "sbatch").words("--parsable --output=/dev/null --wrap=true").run();
    assert_eq!(next.stdout.trim().parse::<u32>().unwrap(), id.parse::<u32>().unwrap() + 1);
}

#[test]
fn status_of_a_job_whose_allocation_has_ended_queues_nothing() {
    let Some((lab, _daemons)) = slurm_lab() else { return };
    allocated(&lab, "--nodes=2", "secmpi run --policy unattested --detach sleep 600 </dev/null").succeeds();
    assert!(eventually(PATIENCE, || lab.admin(LOGIN, "squeue --noheader").stdout.is_empty()));
    outside(&lab, "status").run().succeeds().prints("unreachable").prints("has expired");
    lab.command(LOGIN, "sbatch").words("--parsable --output=/dev/null --wrap=true").run().prints("2\n");
}
