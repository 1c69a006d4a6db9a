//! A Kubeflow MPIJob without Kubernetes: hosts that are set up as mpi-operator sets up its pods.

use std::io::Write;
use std::process::Command;

use secmpi_tests::{Job, Lab, Mpi, Run, Sandbox, assert_secret, repository, which};

const LAUNCHER: usize = 2;
const WORKERS: [&str; 2] = ["solver-worker-0.solver.default.svc", "solver-worker-1.solver.default.svc"];
const OPEN_MPI: [&str; 2] = ["OMPI_MCA_orte_default_hostfile", "OMPI_MCA_plm_rsh_args"];
const MPICH: [&str; 2] = ["HYDRA_HOST_FILE", "HYDRA_LAUNCH_EXTRA_ARGS"];

/// An ordinary user's pods. Parts of `/proc` are masked, and only the launcher has the hostfile.
fn pods() -> Option<Lab> {
    let lab = Lab::captured(Sandbox::unprivileged().with_program("ring.c"), 3);
    drop(lab.serve_ssh()?);
    Command::new("cc")
        .arg(repository("tests/kubeflow/confine.c"))
        .arg("-o")
        .arg(lab.sandbox.path("confine"))
        .run()
        .succeeds();
    lab.sandbox.write("names", "127.0.0.1 localhost\n");
    lab.sandbox.write("mpi/hostfile", "");
    lab.admin(LAUNCHER, "mount -n --bind names /etc/hosts");
    for worker in 0..2 {
        lab.admin(worker, "mount -n --bind /dev/null /proc/uptime; mount -n -t tmpfs none mpi");
    }
    Some(lab)
}

/// Starts each worker's sshd on `port`, under the runtime's default profile of this kind, or under `nothing`.
fn start_workers(lab: &Lab, port: u16, profile: &str) -> [Job; 2] {
    let sshd =
        format!("{} -D -p {port} -f {}", which("sshd").unwrap().display(), lab.sandbox.path("sshd_config").display());
    [0, 1].map(|worker| lab.serve(worker, port, &format!("./confine {profile} {sshd}")))
}

fn publish_name(lab: &Lab, worker: usize) {
    let mut names = std::fs::File::options().append(true).open(lab.sandbox.path("names")).unwrap();
    writeln!(names, "10.77.0.{} {}", worker + 1, WORKERS[worker]).unwrap();
}

/// `secmpi` in the launcher. Without the ssh arguments in `variables`, no login would work.
fn secmpi(lab: &Lab, variables: [&str; 2], port: u16, words: &str) -> Command {
    let separator = if variables == OPEN_MPI { " slots=" } else { ":" };
    let hostfile = lab.sandbox.write("mpi/hostfile", WORKERS.map(|name| format!("{name}{separator}2\n")).concat());
    let mut command = lab.command(LAUNCHER, "secmpi");
    command.words(words).env("K_MPI_JOB_ROLE", "launcher").env(variables[0], hostfile);
    command.env(variables[1], format!("-o ConnectionAttempts=10 -F ssh_config -p {port}"));
    command
}

#[test]
fn secmpi_run_stands_for_mpirun_and_waits_for_its_workers() {
    let Some(lab) = pods() else { return };
    let _workers = start_workers(&lab, 2223, "nothing");
    publish_name(&lab, 0);
    let mut run = secmpi(&lab, OPEN_MPI, 2223, "run --policy unattested -np 4 ./ring").start();
    run.await_line(&format!("waiting for the worker {}", WORKERS[1]));
    publish_name(&lab, 1);
    run.finish().succeeds().prints("ring ok: 4 ranks on 2 hosts").lacks("no private network");

    // On the command line the arguments win, as under mpirun.
    let mut run = secmpi(&lab, OPEN_MPI, 1, "run --policy unattested --mca plm_rsh_args");
    run.args(["-F ssh_config -p 2223", "hostname"]).run().succeeds();
    secmpi(&lab, OPEN_MPI, 2223, "doctor --policy unattested")
        .run()
        .succeeds()
        .prints("2 agents")
        .lacks("Worker.template");
    assert_secret(&lab.into_capture(), 8 << 20);
}

#[test]
fn hydras_variables_are_honoured_and_stay_in_the_launcher() {
    let Some(mpi) = Mpi::mpich() else { return };
    let Some(lab) = pods() else { return };
    lab.sandbox.add_program(&mpi, "ring.c");
    let _workers = start_workers(&lab, 2223, "nothing");
    (0..2).for_each(|worker| publish_name(&lab, worker));
    let mut run = secmpi(&lab, MPICH, 2223, "run --policy unattested --mpirun");
    run.arg(mpi.tool("mpirun")).words("-n 4 ./ring").run().succeeds().prints("ring ok: 4 ranks on 2 hosts");
}

#[test]
fn without_the_grant_open_mpi_runs_and_doctor_names_the_missing_field() {
    let Some(lab) = pods() else { return };
    let example = std::fs::read_to_string(repository("configs/kubeflow/mpijob.yaml")).unwrap();
    (0..2).for_each(|worker| publish_name(&lab, worker));
    for worker in 0..2 {
        lab.admin(worker, "mount -n -t tmpfs none /dev/net");
    }
    let cases =
        [(2223, "seccomp", "seccompProfile"), (2224, "apparmor", "appArmorProfile"), (2225, "nothing", "volumeMounts")];
    for (port, profile, field) in cases {
        let _workers = start_workers(&lab, port, profile);
        let doctor = secmpi(&lab, OPEN_MPI, port, "doctor --policy unattested").run();
        doctor.succeeds().prints("spec.mpiReplicaSpecs.Worker.template.spec.containers[0]").prints(field);
        assert!(example.contains(&format!("{field}:")));
        for (_, _, other) in cases.into_iter().filter(|(_, _, other)| *other != field) {
            doctor.lacks(other);
        }
    }
    let _workers = start_workers(&lab, 2226, "seccomp");
    let run = secmpi(&lab, OPEN_MPI, 2226, "run --policy unattested ./ring").run();
    run.succeeds().prints("ring ok: 4 ranks on 2 hosts").says("no private network");
    assert_secret(&lab.into_capture(), 8 << 20);
}
