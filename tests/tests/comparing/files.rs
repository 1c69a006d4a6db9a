//! No file is lost in silence, and a job in a private directory leaves none on its nodes.

use std::fs;

use crate::cluster::{Cluster, Mode, PRIVATE};

#[test]
fn a_result_beside_the_working_directory_is_kept_or_refused() {
    let cluster = Cluster::new();
    let workflow = "mpirun sh -c 'echo $OMPI_COMM_WORLD_RANK >../result$OMPI_COMM_WORLD_RANK'";
    let stock = cluster.run(Mode::Stock, "", workflow).files();
    assert_eq!(stock.len(), 2);
    assert_eq!(cluster.run(Mode::InPlace, "", workflow).files(), stock);
    for mode in PRIVATE {
        cluster.run(mode, "", workflow).outcome.fails().says("Read-only file system");
    }
}

#[test]
fn emptying_shared_memory_harms_nothing() {
    let lines = Cluster::new().agree(
        "echo before >early
        rm -rf /dev/shm/*
        mpirun sh -ec 'touch /dev/shm/stale; rm -rf /dev/shm/*; ! test -e /dev/shm/stale'
        mpirun sh -c 'hostname | tee out$OMPI_COMM_WORLD_RANK'",
    );
    assert_eq!(lines, ["node0", "node1"]);
}

#[test]
fn the_volume_is_still_in_shared_memory_after_that_was_emptied() {
    let workflow = "echo kept >file
        rm -rf /dev/shm/*
        find /dev/shm -mindepth 1 -delete 2>/dev/null || true
        mpirun cat /dev/shm/volume/file";
    Cluster::new().run(Mode::Volume, "", workflow).outcome.succeeds().prints("kept\nkept\n");
}

#[test]
fn temporary_directories_work_and_a_private_job_leaves_nothing_in_them() {
    let cluster = Cluster::new();
    let sandbox = &cluster.lab.sandbox;
    let cached = sandbox.write("../home/.cache/tool/old", "cached\n");
    let in_tmp = sandbox.write("../in-tmp", "in tmp\n");
    for node in 0..2 {
        cluster.lab.admin(node, "mount -n -t tmpfs none /var/tmp; echo in var >/var/tmp/old");
    }
    let workflow = format!(
        r#"mpirun sh -ec 'cat {} /var/tmp/old ~/.cache/tool/old; echo $TMPDIR
            for file in {0}.new /var/tmp/new ~/.cache/tool/new $TMPDIR/new; do echo data >$file; done'"#,
        in_tmp.display()
    );
    let written = [in_tmp.with_extension("new"), cached.with_file_name("new"), sandbox.path("../tmp/new")];
    let private_runs = PRIVATE.map(|mode| cluster.run(mode, "", &workflow));
    assert!(written.iter().all(|path| !path.exists()));
    assert_eq!(cluster.lab.admin(1, "ls /var/tmp").stdout, "old\n");

    let in_place = cluster.run(Mode::InPlace, "", &workflow);
    assert!(written.iter().all(|path| path.exists()));
    let stock = cluster.run(Mode::Stock, "", &workflow);
    for ours in private_runs.iter().chain([&in_place]) {
        ours.outcome.succeeds().lacks("warning").check(ours.lines() == stock.lines(), &stock.outcome.stdout);
    }
}

#[test]
fn a_private_job_writes_to_the_nodes_disks_only_where_they_are_shared() {
    let mut cluster = Cluster::new();
    for node in 0..2 {
        cluster.lab.admin(node, "mount -n -t tmpfs none /srv; mkdir /srv/scratch");
    }
    let owners_directory = cluster.lab.sandbox.path("run0/case");
    let attempts = format!(
        "mpirun sh -c 'for file in ~/out /srv/out {}/out; do touch $file 2>&1; done; true'",
        owners_directory.display()
    );
    let refusals = cluster.run(Mode::Staged, "", &attempts).lines();
    assert_eq!(refusals.iter().filter(|line| line.ends_with("Read-only file system")).count(), 6, "{refusals:?}");

    cluster.profile = "export TMPDIR=/srv/scratch".into();
    let workflow = "mpirun sh -c 'echo data >$TMPDIR/out'";
    cluster.run(Mode::Staged, "", workflow).outcome.succeeds().says("own TMPDIR").says("add --share /srv/scratch");
    assert_eq!(cluster.lab.admin(1, "find /srv -type f").stdout, "");
    cluster.run(Mode::Staged, "--share /srv/scratch", workflow).outcome.succeeds().lacks("TMPDIR");
    assert_eq!(cluster.lab.admin(1, "find /srv -type f").stdout, "/srv/scratch/out\n");
}

#[test]
fn a_node_that_lacks_the_owners_directory_keeps_nothing_either() {
    let cluster = Cluster::new();
    fs::create_dir(cluster.lab.sandbox.path("run0")).unwrap();
    cluster.lab.admin(1, "mount -n -t tmpfs none run0");
    let workflow = "mpirun sh -c 'touch ~/$(hostname); hostname >out$OMPI_COMM_WORLD_RANK'";
    let finished = cluster.run(Mode::InPlace, "", workflow);
    finished.outcome.succeeds().says("node1: cannot enter").says("Read-only file system");
    assert_eq!(Vec::from_iter(finished.files().into_values()), ["node0\n", "node1\n"]);
    let home = cluster.lab.sandbox.home();
    assert!(home.join("node0").exists() && !home.join("node1").exists());
}
