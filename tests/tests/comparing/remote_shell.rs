//! `ssh NODE COMMAND` within a job.

use secmpi_tests::{Lab, Run, Sandbox, optional, skip, which};

use crate::cluster::{Cluster, Mode, UNDER_SECMPI};

#[test]
fn a_command_gets_its_input_and_gives_its_output_and_status_from_any_node_to_any() {
    let sandbox = Sandbox::new();
    let script = r#"
        head -c 3000000 /dev/urandom >data
        ssh -o BatchMode=yes -l somebody node1 cat <data | cmp - data && echo same
        echo unread | { ssh -nT me@node2 -x 'cat; echo error >&2; printf "%s " $(hostname); exit 7'; echo $?; cat; }
        echo 'echo $(hostname) $(pwd)' | ssh node1 ssh node2 | sed "s|$HOME|home|"
        ssh node2 'ssh node0 hostname; ssh localhost hostname'
        ssh $(getent hosts node1 | cut -d' ' -f1) hostname
        ssh -f node1 'sleep 600' >/dev/null 2>&1; echo in the background
        yes | ssh node1 head -1
        ssh -L 80:localhost:80 node1 true; echo $?"#;
    let outcome = sandbox.secmpi("shell --local 3 -c").arg(script).run();
    outcome.succeeds().says("error").says("takes no -L");
    let expected = "same\nnode2 7\nunread\nnode2 home\nnode0\nnode2\nnode1\nin the background\ny\n255\n";
    assert_eq!(outcome.stdout, expected, "{outcome}");
    sandbox.assert_nothing_left();
}

#[test]
fn ssh_is_found_by_its_path_and_scp_copies_both_ways() {
    if which("scp").is_none() {
        return skip("needs openssh-client");
    }
    let script = r#"set -e
        /usr/bin/ssh node1 hostname
        echo data >$TMPDIR/there
        scp -q $TMPDIR/there node1:/dev/shm/copy
        test ! -e /dev/shm/copy
        scp -q -O node1:/dev/shm/copy $TMPDIR/back
        cat $TMPDIR/back
        /usr/bin/ssh -V
        ssh -s node1 netconf || echo $?"#;
    let outcome = Sandbox::new().secmpi("shell --local 2 -c").arg(script).run();
    outcome.succeeds().says("OpenSSH").says("the only subsystem of ssh is sftp");
    assert_eq!(outcome.stdout, "node1\ndata\n255\n", "{outcome}");
}

#[test]
fn a_host_outside_the_job_is_left_to_the_nodes_own_ssh() {
    let sandbox = Sandbox::new();
    let ssh = sandbox.script("programs/ssh", "echo the real one for $*");
    let script = format!("PATH=${{PATH%%:*}}:{}:/bin; ssh elsewhere true", ssh.parent().unwrap().display());
    sandbox.secmpi("shell --local 1 -c").arg(script).run().succeeds().prints("the real one for elsewhere true");
}

#[test]
fn a_command_sees_the_scripts_files_and_the_script_sees_its() {
    let cluster = Cluster::new();
    let workflow =
        r#"for step in 1 2; do echo $step >input; ssh node1 "cd $PWD; cat input >>output"; done; cat output"#;
    for mode in UNDER_SECMPI {
        let finished = cluster.run(mode, "", workflow);
        assert_eq!(finished.outcome.succeeds().stdout, "1\n2\n", "{mode:?}");
    }
}

/// The expected lines are those of the same tasks without `--sshlogin`.
#[test]
fn gnu_parallel_spreads_its_tasks_and_shows_nothing_on_the_link() {
    if which("parallel").is_none() {
        return skip("needs GNU parallel");
    }
    let cluster = Cluster::on(Lab::captured(Sandbox::new(), 2));
    let tasks = |options| {
        format!(
            "echo a secret >input
            parallel --keep-order {options} 'cat input >part{{}}; echo $(cat input) {{}}; hostname >&2' ::: 1 2 3 4
            cat part*"
        )
    };
    let alone = cluster.run(Mode::Stock, "", &tasks(""));
    for mode in UNDER_SECMPI {
        let spread = cluster.run(mode, "", &tasks("--sshlogin 1/:,1/node1 --workdir $PWD"));
        spread.outcome.succeeds().says("node0\n").says("node1\n");
        assert_eq!((&spread.outcome.stdout, spread.files()), (&alone.outcome.stdout, alone.files()), "{mode:?}");
    }
    assert!(!cluster.into_capture().windows(8).any(|bytes| bytes == b"a secret"));
}

#[test]
#[ignore = "needs Intel MPI"]
fn intel_mpi_starts_its_ranks_and_they_exchange_right_data() {
    let Some(bin) = optional("SECMPI_TEST_INTEL_MPI", "Intel MPI") else { return };
    let sandbox = Sandbox::new();
    let mut run = sandbox.secmpi("run --local 2 --mpirun");
    run.arg(bin.join("mpiexec")).words("-n 2 -ppn 1").arg(bin.join("IMB-MPI1")).words("Alltoall -msglog 16:16 -iter 5");
    run.env("I_MPI_ROOT", bin.parent().unwrap()).env("LD_LIBRARY_PATH", bin.with_file_name("lib"));
    run.run().succeeds().prints("All processes entering MPI_Finalize");
}
