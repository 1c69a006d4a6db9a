//! Advice about the files and the programs that a job needs.

use secmpi_tests::{Lab, Run, Sandbox, advice, advised_command};

#[test]
fn a_program_that_a_node_lacks_is_staged_in() {
    let lab = Lab::new(Sandbox::new(), 2);
    let outside = lab.sandbox.script("../programs/hello", "echo hello from $(hostname)");
    lab.sandbox.script("near/hello", "echo hello from $(hostname)");
    lab.admin(1, "mount -n -t tmpfs none ../programs; mount -n -t tmpfs none near");
    for program in [outside.to_str().unwrap(), "near/hello"] {
        let run = |options: &str| lab.secmpi("run", "node0:1,node1:1").words(options).arg(program).run();
        let lacking = run("");
        lacking.fails().says(&format!("node1: there is no {program}"));
        run(advice(&lacking, "--stage-in", &['`'])).succeeds().prints("hello from node1").lacks("there is no");
    }
}

#[test]
fn ranks_that_open_one_file_get_a_volume() {
    let sandbox = Sandbox::new().with_program("io.c");
    let run = |options: &str| sandbox.secmpi(&format!("run --local 2 --stage-in io {options} -np 2 ./io out")).run();
    let refused = run("");
    refused.fails().says("MPI_File_open");
    sandbox.secmpi(advised_command(&refused, "volume create")).run().succeeds();
    run(advice(&refused, "--volume", &['`'])).succeeds().prints("io ok: 2 ranks on 2 hosts");
}

#[test]
fn a_directory_in_the_nodes_shared_memory_is_shared_or_staged() {
    let lab = Lab::new(Sandbox::new(), 1);
    lab.admin(0, "mkdir /dev/shm/case; echo input >/dev/shm/case/data");
    lab.sandbox.script("here", r#"shift; exec sh -c "$*""#);
    let run = |options: &str| {
        let mut secmpi = lab.command(0, "env");
        secmpi.words("-C /dev/shm/case secmpi run --host node0:1 --policy unattested --rsh");
        secmpi.arg(lab.sandbox.path("here")).words(options).words("cat data").run()
    };
    run("").fails().says("stage it, or name a directory below /dev/shm with `--share`");
    for options in ["--share /dev/shm/case", "--stage-in data"] {
        run(options).succeeds().prints("input");
    }
}

#[test]
fn a_credential_is_sent_with_x() {
    let sandbox = Sandbox::new();
    let run = |options: &str| {
        sandbox.secmpi(&format!("run --local 1 {options} printenv GITHUB_TOKEN")).env("GITHUB_TOKEN", "mine").run()
    };
    let withheld = run("");
    let option = advice(withheld.fails(), "-x NAME", &['s']).replace("NAME", "GITHUB_TOKEN");
    run(&option).succeeds().prints("mine").lacks("not sent");
}
