//! Each step of a script sees what the steps before it wrote and removed, on whichever node they ran.

use std::fs;

use crate::cluster::{Cluster, Mode};

#[test]
fn ranks_read_what_was_prepared_and_the_script_gathers_what_they_wrote() {
    let lines = Cluster::new().agree(
        r#"step() { mpirun sh -ec "rank=\$OMPI_COMM_WORLD_RANK; $1" </dev/null; }
        mkdir input; echo 1 >input/value; echo old >stale
        step 'mkdir part$rank; cp input/value part$rank/first'
        # The same size and the same time, so that only the kernel's own stamp shows the change.
        touch -r input/value time; echo 2 >input/value; touch -r time input/value; rm time stale
        step 'test ! -e stale; cat input/value part*/first >part$rank/second; ls part$((1 - rank))/first'
        step 'test $rank = 0 || { rm -r part0/first input; echo 3 >>part0/second; }'
        test ! -e input
        cat part*/* >gathered; cat gathered
        rm -r part1"#,
    );
    assert_eq!(lines, ["1", "1", "1", "1", "1", "2", "2", "3", "part0/first", "part1/first"]);
}

#[test]
fn kinds_permissions_links_and_holes_travel() {
    Cluster::new().agree(
        r#"second() { mpirun sh -ec "test \$OMPI_COMM_WORLD_RANK = 0 || { $1; }" </dev/null; }
        mkdir was-directory locked; echo 1 >was-directory/file; echo 2 >was-file; echo 3 >locked/file; echo 4 >one
        ln one two; chmod 400 locked/file; chmod 500 locked; printf '#!/bin/sh\necho ran\n' >tool; chmod 700 tool
        truncate -s 10G sparse; mkfifo pipe; echo 5 >'a b
        c'
        second 'rm -r was-directory was-file; ln -s locked was-directory; mkdir was-file; echo 6 >was-file/file; ./tool
            chmod 600 locked/file; echo 7 >>locked/file; rm two; echo 8 >two; stat -c %s sparse; cat a*; stat -c %a locked'
        cat was-directory/file was-file/file one two; stat -c '%a %n' locked locked/file
        rm sparse pipe; chmod 700 locked"#,
    );
}

#[test]
fn a_hole_takes_no_room_on_the_other_node() {
    let finished = Cluster::new().run(Mode::Staged, "", "truncate -s 10G sparse; mpirun du -k sparse; rm sparse");
    assert_eq!(finished.lines(), ["0\tsparse"; 2], "{}", finished.outcome);
}

#[test]
fn a_log_that_the_script_holds_open_is_whole() {
    Cluster::new().agree(
        "exec 3>>log
        echo first >&3
        mpirun sh -c 'test $OMPI_COMM_WORLD_RANK = 0 || echo second >>log'
        echo third >&3
        mpirun cat log",
    );
}

#[test]
fn ranks_may_write_the_same_file_if_they_write_the_same() {
    Cluster::new().agree("mpirun sh -c 'mkdir -p cache; echo same >cache/file'; cat cache/file");
}

#[test]
fn ranks_that_write_one_file_need_a_volume_and_lose_nothing_without() {
    let cluster = Cluster::new();
    let workflow = "mpirun sh -c 'hostname >>log' || true; sort -o log log; echo went on";
    let staged = cluster.run(Mode::Staged, "", workflow);
    staged.outcome.fails().says("node0 and node1 have each changed log").says("--volume STORE").lacks("went on");
    let read = |name| fs::read_to_string(staged.directory.join(name)).unwrap();
    assert_eq!([read("log"), read("log.node1")], ["node0\n", "node1\n"]);
    assert_eq!(cluster.run(Mode::Volume, "", workflow).files(), cluster.run(Mode::Stock, "", workflow).files());

    let removing = "mkdir d; mpirun sh -c 'if test $OMPI_COMM_WORLD_RANK = 0; then rmdir d; else touch d/new; fi'";
    cluster.run(Mode::Staged, "", removing).outcome.fails().says("have each changed d in");
}
