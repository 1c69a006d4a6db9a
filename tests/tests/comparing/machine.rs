//! What a process sees of its machine and its environment.

use std::collections::BTreeSet;

use secmpi_tests::{Run, Sandbox};

use crate::cluster::{Cluster, Mode};

#[test]
fn a_rank_sees_the_same_machine() {
    let lines = Cluster::new().agree(
        r#"mpirun bash -ec 'id; uname -a; hostname --fqdn; nproc; umask; nice; echo $HOME $(ulimit -l -u -v -t -f)
            getconf _PHYS_PAGES; cat /proc/sys/kernel/random/boot_id /proc/self/cgroup /proc/self/oom_score_adj
            stat -c "%a %n" /tmp /var/tmp /dev/shm /run; df --output=size /dev/shm; ls /dev /run | grep -vx secmpi'"#,
    );
    assert!(lines.iter().any(|line| line == "node1"));
}

#[test]
fn the_owners_limits_on_cores_and_stacks_reach_every_rank() {
    let mut cluster = Cluster::new();
    // As under sshd, the agents inherit no limit from the owner.
    let rsh = cluster.lab.sandbox.path("rsh");
    cluster.lab.sandbox.script("login", &format!(r#"ulimit -Sc 0; ulimit -Ss 8192; exec {} "$@""#, rsh.display()));
    cluster.profile = "ulimit -Sc 2048; ulimit -Ss 65536".into();
    let finished = cluster.run(Mode::InPlace, "", "mpirun bash -c 'echo $(ulimit -c) $(ulimit -s)'");
    assert_eq!(finished.lines(), ["2048 65536"; 2], "{}", finished.outcome);

    cluster.lab.sandbox.script("login", &format!(r#"ulimit -s 16384; exec {} "$@""#, rsh.display()));
    cluster.run(Mode::InPlace, "", "ulimit -s").outcome.succeeds().prints("16384").says("which is its hard limit");
}

/// Each run has its own PID namespace. That all three count from the same ID is less likely than one in a billion.
#[test]
fn jobs_get_different_process_ids() {
    let cluster = Cluster::new();
    let first_id = |_| cluster.run(Mode::InPlace, "", "echo $$").outcome.succeeds().stdout.clone();
    let ids = BTreeSet::from_iter((0..3).map(first_id));
    assert!(ids.len() > 1, "{ids:?}");
}

#[test]
fn credentials_stay_behind_unless_they_are_named() {
    let mut cluster = Cluster::new();
    cluster.profile = "export GITHUB_TOKEN=one AWS_SECRET_ACCESS_KEY=two SETTING=three NCCL_MNNVL_ENABLE=1".into();
    let workflow = "mpirun sh -c 'echo $GITHUB_TOKEN,$AWS_SECRET_ACCESS_KEY,$SETTING,$NCCL_MNNVL_ENABLE'";
    let finished = cluster.run(Mode::InPlace, "", workflow);
    finished.outcome.says("look like credentials: AWS_SECRET_ACCESS_KEY, GITHUB_TOKEN; send one with -x NAME");
    assert_eq!(finished.lines(), [",,three,0"; 2]);
    assert_eq!(cluster.run(Mode::InPlace, "-x GITHUB_TOKEN", workflow).lines(), ["one,,three,0"; 2]);

    let sandbox = Sandbox::new();
    let mut run = sandbox.secmpi("run --local 2 -x GITHUB_TOKEN printenv GITHUB_TOKEN");
    run.env("GITHUB_TOKEN", "one").run().succeeds().prints("one\none\n").lacks("credentials");
}

#[test]
fn mpirun_may_come_with_the_job() {
    let mut cluster = Cluster::new();
    cluster.profile = "mkdir -p mpi/bin; cp -L /usr/bin/mpirun /usr/bin/orted mpi/bin".into();
    let workflow = "mpirun sh -c 'readlink /proc/$PPID/exe'";
    for (mode, place) in [(Mode::Staged, "work"), (Mode::Volume, "volume")] {
        let finished = cluster.run(mode, "--stage-in mpi --mpirun mpi/bin/mpirun", workflow);
        let expected = ["mpirun", "orted"].map(|name| format!("/run/secmpi/{place}/mpi/bin/{name}"));
        assert_eq!(finished.lines(), expected, "{}", finished.outcome);
    }
}
