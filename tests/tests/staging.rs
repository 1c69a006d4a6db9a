//! `--stage-in` and `--stage-out`.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;

use secmpi_tests::{Lab, Mpi, Run, Sandbox};

fn read(sandbox: &Sandbox, path: &str) -> String {
    fs::read_to_string(sandbox.path(path)).unwrap()
}

fn each_node_works_in_its_own_copy(mpi: &Mpi) {
    let sandbox = Sandbox::new();
    sandbox.write("data/input", "secret");
    sandbox.write("unstaged", "");
    let body = "test ! -e unstaged && mkdir out && stat -fc %T . > out/same && hostname > out/contested &&
        cp data/input out/$(hostname) && chmod 640 out/$(hostname) && echo changed > data/input";
    sandbox.script("app", body);
    let mut secmpi = sandbox.secmpi("run --local 2 --stage-in app --stage-in data --stage-out out --mpirun");
    secmpi.arg(mpi.tool("mpirun")).arg("./app").run().succeeds().says("out/contested differs between nodes");

    let results = ["out/node0", "out/node1", "out/same", "out/contested", "out/contested.node1", "data/input"];
    assert_eq!(
        results.map(|path| read(&sandbox, path)),
        ["secret", "secret", "tmpfs\n", "node0\n", "node1\n", "secret"]
    );
    assert_eq!(fs::read_dir(sandbox.path("out")).unwrap().count(), 5);
    assert_eq!(fs::metadata(sandbox.path("out/node1")).unwrap().permissions().mode() & 0o777, 0o640);
    sandbox.assert_nothing_left();
}

#[test]
fn each_node_works_in_its_own_copy_under_open_mpi_4() {
    each_node_works_in_its_own_copy(&Mpi::system());
}

#[test]
fn each_node_works_in_its_own_copy_under_open_mpi_5() {
    let Some(mpi) = Mpi::version_5() else { return };
    each_node_works_in_its_own_copy(&mpi);
}

#[test]
fn a_large_file_goes_there_and_back_and_a_program_may_come_from_elsewhere() {
    let sandbox = Sandbox::new();
    let data: Vec<u8> = (0..5_000_000u32).flat_map(u32::to_le_bytes).collect();
    sandbox.write("large", &data);
    let program = sandbox.script("../home/copy", "case $0 in /tmp/*) exit 9;; esac; cp large back");
    let mut secmpi = sandbox.secmpi("run --local 2 --stage-in large --stage-out back --stage-in");
    secmpi.args([&program, &program]).run().succeeds().says("staged out 1 file, 19.1 MiB");
    assert!(fs::read(sandbox.path("back")).unwrap() == data);
}

#[test]
fn bad_paths_are_refused_before_anything_runs() {
    let sandbox = Sandbox::new();
    sandbox.write("x", "");
    sandbox.write("../home/x", "");
    for (flags, cause) in [
        ("--stage-in absent", "cannot stage in absent"),
        ("--stage-in x --stage-in ../home/x", "would both be x"),
        ("--stage-out ../x", "inside the working directory"),
        ("--stage-out /etc/x", "inside the working directory"),
    ] {
        sandbox.secmpi(&format!("run --local 1 {flags} true")).run().fails().says(cause).lacks("admitted");
    }
}

#[test]
fn a_missing_result_fails_the_job_and_a_link_cannot_leave_the_results() {
    let sandbox = Sandbox::new();
    let mut secmpi = sandbox.secmpi("shell --local 1 --stage-out out --stage-out absent -c");
    let outcome = secmpi.arg("mkdir out && ln -s /etc/passwd out/link && echo 1 > out/file").run();
    outcome.exits(1).says("no node has a file that matches \"absent\"").says("outside the staged path");
    assert_eq!(read(&sandbox, "out/file"), "1\n");
    assert!(!sandbox.path("out/link").is_symlink());
}

#[test]
fn results_that_cannot_be_written_stay_on_the_nodes() {
    let lab = Lab::new(Sandbox::new(), 2);
    let sandbox = &lab.sandbox;
    let script = "mpirun sh -c 'mkdir out; echo dear > out/$(hostname)'; exit 7";
    for mut secmpi in [lab.secmpi("shell", "node0,node1"), sandbox.secmpi("shell --local 2")] {
        secmpi.words("--detach --stage-out out -c").arg(script).run().succeeds();
        sandbox.secmpi("attach --results /proc/full").run().fails().says("/proc/full").says("the nodes keep the job");
        sandbox.secmpi("attach").run().exits(7);
        assert_eq!([read(sandbox, "out/node0"), read(sandbox, "out/node1")], ["dear\n"; 2]);
        fs::remove_dir_all(sandbox.path("out")).unwrap();
        lab.assert_nothing_left();
    }
}

#[test]
fn a_job_whose_record_cannot_be_written_does_not_start() {
    let sandbox = Sandbox::new();
    sandbox.write("../home/.config/secmpi/jobs", "in the way");
    sandbox.secmpi("run --local 1 touch ran").run().fails().says("cannot record the job").says("SECMPI_HOME");
    assert!(!sandbox.path("ran").exists());
    sandbox.assert_nothing_left();
}

#[test]
fn the_whole_working_directory_goes_in_and_comes_back() {
    let sandbox = Sandbox::new();
    sandbox.write("data/input", "secret");
    let mut shell = sandbox.secmpi("shell --local 2 --stage-in . --stage-out . -c");
    shell.arg("mkdir out && cp data/input out/copy && echo 1 > top").run().succeeds();
    assert_eq!(["out/copy", "top", "data/input"].map(|path| read(&sandbox, path)), ["secret", "1\n", "secret"]);
    sandbox.assert_nothing_left();
}

#[test]
fn a_name_that_is_not_utf_8_is_refused_before_the_job_runs() {
    let (sandbox, latin) = (Sandbox::new(), OsStr::from_bytes(b"r\xe9sultat"));
    let mut shell = sandbox.secmpi("shell --local 1 -c true --stage-out");
    shell.arg(latin).run().exits(1).says("is not UTF-8: rename it").lacks("admitted");
    let directory = sandbox.path("").join(latin);
    fs::create_dir(&directory).unwrap();
    sandbox.secmpi("run --local 1 true").current_dir(directory).run().exits(1).says("is not UTF-8: rename it");
}
