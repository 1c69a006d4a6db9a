//! Jobs inside allocations of a real slurmctld and slurmd.

use secmpi_tests::{Job, Lab, PATIENCE, Run, Sandbox, eventually, is_root, repository, skip, which};

/// The third host runs the controller, and is where jobs are submitted.
const LOGIN: usize = 2;

/// The lab's network is private, so it does without munge.
const SETTINGS: &str = "ClusterName=lab
SlurmctldHost=node2
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
MailProg=/bin/true
StateSaveLocation=/run/state
SlurmdSpoolDir=/run/spool
SlurmctldPidFile=/run/slurmctld.pid
SlurmdPidFile=/run/slurmd.pid
NodeName=node[0-1] CPUs=4
PartitionName=all Nodes=ALL Default=YES
";

fn slurm_lab() -> Option<(Lab, Vec<Job>)> {
    if !is_root() || which("slurmctld").and(which("slurmd")).is_none() {
        skip("it needs root, and Slurm, which `scripts/setup cluster` installs");
        return None;
    }
    let lab = Lab::captured(Sandbox::new().with_program("alltoall.c"), 3);
    lab.sandbox.write("slurm/slurm.conf", SETTINGS);
    lab.sandbox.write("slurm/cgroup.conf", "CgroupPlugin=cgroup/v1\n");
    // Each host gets its own /run, and no sight of the machine's control groups.
    let mounts = "mount -n --bind slurm /etc/slurm; mount -n -t tmpfs none /run; mount -n -t tmpfs none /sys/fs/cgroup";
    (0..3).for_each(|node| drop(lab.admin(node, mounts)));
    let daemons =
        vec![lab.serve(LOGIN, 6817, "slurmctld -D"), lab.serve(0, 6818, "slurmd -D"), lab.serve(1, 6818, "slurmd -D")];
    assert!(eventually(PATIENCE, || lab.admin(LOGIN, "sinfo -h -o '%D %t'").stdout == "2 idle\n"));
    Some((lab, daemons))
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
