//! Jobs in a volume, on two nodes. What goes wrong while they run is in `life/volumes.rs`.

use std::fs;
use std::path::Path;

use rustix::process::Signal;
use secmpi_tests::{
    Job, Lab, Mpi, Outcome, PATIENCE, Run, S3, Sandbox, assert_is_io_file, assert_secret, eventually, repository, skip,
    which,
};
use serde_json::Value;

/// A user with a volume in `store`, which holds these files.
fn with_volume(sandbox: Sandbox, paths: &[&str]) -> Sandbox {
    sandbox.secmpi("volume create store").run().succeeds();
    for path in paths {
        sandbox.secmpi(&format!("volume put store {path} {path}")).run().succeeds();
    }
    sandbox
}

fn get(sandbox: &Sandbox, path: &str) -> Vec<u8> {
    sandbox.secmpi(&format!("volume get store {path} got-{path}")).run().succeeds();
    fs::read(sandbox.path(&format!("got-{path}"))).unwrap()
}

fn shell(sandbox: &Sandbox, options: &str, script: &str) -> Outcome {
    sandbox.secmpi(&format!("shell --local 2 --volume store {options} -c")).arg(format!("set -e; {script}")).run()
}

fn mpi_io_writes_one_right_file(mpi: &Mpi, components: &[&str]) {
    let sandbox = Sandbox::new();
    sandbox.add_program(mpi, "io.c");
    let sandbox = with_volume(sandbox, &["io"]);
    for component in components {
        let mut run = sandbox.secmpi("run --local 2 --volume store --mpirun");
        run.arg(mpi.tool("mpirun"))
            .words(&format!("-np 4 --map-by node:oversubscribe --mca io {component} ./io {component}"));
        run.run().succeeds().prints("io ok: 4 ranks on 2 hosts");
        assert_is_io_file(&get(&sandbox, component), 4);
    }
}

#[test]
fn ompio_and_romio_write_one_right_file() {
    mpi_io_writes_one_right_file(&Mpi::system(), &["ompio", "romio321"]);
}

#[test]
fn eight_nodes_write_one_right_file() {
    let sandbox = with_volume(Sandbox::new().with_program("io.c"), &["io"]);
    sandbox.secmpi("run --local 8 --volume store ./io out").run().succeeds().prints("io ok: 8 ranks on 8 hosts");
    assert_is_io_file(&get(&sandbox, "out"), 8);
}

#[test]
fn open_mpi_5_writes_one_right_file() {
    Mpi::version_5().iter().for_each(|mpi| mpi_io_writes_one_right_file(mpi, &["ompio"]));
}

#[test]
fn parallel_hdf5_writes_one_right_file() {
    if which("h5pcc").is_none() {
        return skip("needs libhdf5-openmpi-dev and hdf5-tools");
    }
    let sandbox = Sandbox::new();
    sandbox
        .command("h5pcc")
        .words("-shlib -Wall -Wextra -Werror -o hdf5")
        .arg(repository("tests/hdf5/columns.c"))
        .run()
        .succeeds();
    let sandbox = with_volume(sandbox, &["hdf5"]);
    shell(&sandbox, "", "mpirun -np 2 --map-by node ./hdf5 out.h5").succeeds().prints("hdf5 ok: 2 ranks on 2 hosts");
    get(&sandbox, "out.h5");
    let numbers = (0..300).flat_map(|row| (0..100).map(move |column| 1000 * row + column));
    let expected: Vec<u8> = numbers.flat_map(i32::to_le_bytes).collect();
    for set in ["collective", "independent"] {
        sandbox.command("h5dump").words(&format!("-d {set} -b LE -o {set} got-out.h5")).run().succeeds();
        assert!(fs::read(sandbox.path(set)).unwrap() == expected, "{set}");
    }
}

#[test]
fn mpi_io_in_a_staged_job_is_refused_without_a_volume_and_right_with_one() {
    let sandbox = with_volume(Sandbox::new().with_program("io.c"), &[]);
    sandbox.write("input", "staged");
    let run = |words: &str| sandbox.secmpi(&format!("run --local 2 --stage-in io --stage-in input {words}")).run();
    run("-np 2 ./io out").fails().says("needs a directory that they share").says("--volume");
    run("-np 2 ./io input read").succeeds().prints("opened: 1");
    run("-np 2 --volume store --stage-out out ./io out").succeeds().prints("io ok: 2 ranks on 2 hosts");
    assert_is_io_file(&fs::read(sandbox.path("out")).unwrap(), 2);
}

#[test]
fn mpi_io_in_a_temporary_directory_is_refused_across_nodes_and_works_on_one() {
    let sandbox = with_volume(Sandbox::new().with_program("io.c"), &["io"]);
    let run = |options: &str, directory: &str| {
        let mut secmpi = sandbox.secmpi(&format!("run {options} -np 2 sh -c"));
        secmpi.arg(format!("exec ./io {directory}/out")).env_remove("TMPDIR").run()
    };
    for (options, directory) in
        [("", "$TMPDIR"), ("", "/dev/shm"), ("--stage-in io", "/tmp"), ("--volume store", "$TMPDIR")]
    {
        run(&format!("--local 2 {options}"), directory).fails().says("needs a directory that they share");
    }
    run("--local 1 --oversubscribe", "$TMPDIR").succeeds().prints("io ok: 2 ranks on 1 hosts");
}

fn files_below(directory: &Path) -> Vec<u8> {
    let read = |path: &Path| if path.is_dir() { files_below(path) } else { fs::read(path).unwrap() };
    let entries = fs::read_dir(directory).unwrap().map(Result::unwrap);
    entries.flat_map(|entry| [entry.file_name().as_encoded_bytes(), &read(&entry.path())].concat()).collect()
}

#[test]
fn an_ordinary_users_ranks_share_names_records_and_locks_with_nothing_in_clear() {
    let user = with_volume(Sandbox::unprivileged().with_program("posix.c"), &["posix"]);
    let script = "mkdir MARKER-name.; cd MARKER-name.; mpirun -np 2 --map-by node ../posix; mv records ..";
    shell(&user, "--capture link.pcap", script).succeeds().prints("posix ok: 2 ranks on 2 hosts");

    let records = String::from_utf8(get(&user, "records")).unwrap();
    assert_eq!(records.lines().count(), 480);
    for rank in 0..2 {
        let own = records.lines().filter_map(|line| line.strip_prefix(&format!("MARKER-record. {rank} ")));
        assert!(own.eq((0..240).map(|round| round.to_string())), "rank {rank} lost records");
    }
    assert_secret(&fs::read(user.path("link.pcap")).unwrap(), 5 << 20);
    assert_secret(&files_below(&user.path("store")), 1000);
    user.assert_nothing_left();
}

#[test]
fn the_next_job_finds_all_that_one_left_and_the_receipts_name_the_snapshots() {
    let sandbox = with_volume(Sandbox::new(), &[]);
    let make = "mkdir -p a/b c; seq 500000 > a/b/long; ln a/b/long c/hard; ln -s ../a c/soft; mkfifo c/pipe
        truncate -s 40M holes; echo x | dd of=holes bs=1 seek=9999999 conv=notrunc; chmod 751 holes
        touch -d 1960-01-01 \"$(printf 'odd\\377\\nname')\"; mkdir many; cd many; seq 50 | xargs touch; cd ..";
    let list = "find . -mindepth 1 -printf '%p %y %m %n %s %T@ %l\\n' | sort | cksum; cksum holes a/b/long";
    let first = shell(&sandbox, "--receipt 1.json", &format!("{make}; {list}; exit 3"));
    let second = shell(&sandbox, "--receipt 2.json --read-only", &format!("mpirun -np 1 -H node1 sh -c \"{list}\""));
    assert_eq!(first.exits(3).stdout, second.succeeds().stdout);
    shell(&sandbox, "--read-only", "touch new").fails().says("Read-only file system");

    // The job never looks into the directory of the file's other name.
    shell(&sandbox, "--receipt 3.json", "echo end >> c/hard").succeeds();
    shell(&sandbox, "", "tail -n 2 a/b/long; ls many | wc -l").succeeds().prints("500000\nend\n50\n");

    let volume =
        |name| serde_json::from_slice::<Value>(&fs::read(sandbox.path(name)).unwrap()).unwrap()["volume"].take();
    let [one, two, three] = ["1.json", "2.json", "3.json"].map(volume);
    assert!(one["before"] != one["after"] && three["before"] != three["after"] && three["after"].is_string());
    assert_eq!([&two["before"], &two["after"], &three["before"]], [&one["after"]; 3]);
    sandbox.secmpi("receipt verify 3.json").run().succeeds().prints(three["after"].as_str().unwrap());
    sandbox.secmpi("volume check store").run().succeeds();
}

#[test]
fn a_venv_runs_on_nodes_that_lack_it_and_cannot_see_the_store() {
    let sandbox = Sandbox::new();
    sandbox.command("/usr/bin/python3").words("-m venv --without-pip env").run().succeeds();
    let version = fs::read_dir(sandbox.path("env/lib")).unwrap().next().unwrap().unwrap().file_name();
    sandbox.write(
        &format!("env/lib/{}/site-packages/only_here.py", version.display()),
        "import sys\nprint('in', sys.prefix)",
    );
    let lab = Lab::new(with_volume(sandbox, &["env"]), 2);
    fs::remove_dir_all(lab.sandbox.path("env")).unwrap();
    (0..2).for_each(|node| drop(lab.admin(node, "mount -t tmpfs none store")));
    // Environments that were made under release 0.2.0 name the second path.
    for (option, volume) in [("--read-only", "/run/secmpi/volume"), ("", "/dev/shm/volume")] {
        let outcome = lab
            .secmpi("run", "node0,node1")
            .words(&format!("--volume store {option} {volume}/env/bin/python -m only_here"))
            .run();
        outcome.succeeds().says("through this command").lacks("is missing");
        outcome.prints(&format!("in {volume}/env\n").repeat(2));
    }
    lab.sandbox
        .secmpi("volume ls store")
        .arg(Path::new("env/lib").join(version).join("site-packages"))
        .run()
        .prints("__pycache__");
}

#[test]
fn a_damaged_store_fails_the_job_and_names_the_file() {
    let sandbox = Sandbox::new();
    sandbox.command("sh").args(["-c", "head -c 3000000 /dev/urandom > input"]).run().succeeds();
    let sandbox = with_volume(sandbox, &["input"]);
    let damage = "printf damage | dd of=$(find store/data -size +2M) bs=1 seek=1500000 conv=notrunc";
    sandbox.command("sh").args(["-c", &format!("chmod -R u+w store; {damage}")]).run().succeeds();
    let outcome = shell(&sandbox, "", "mpirun -np 1 -H node1 sha256sum input || true");
    outcome.exits(1).says("Input/output error").says("cannot read \"input\" in the volume").says("data/");
}

#[test]
fn nodes_without_a_network_reach_s3_through_their_owner() {
    let (sandbox, s3) = (Sandbox::new().with_program("io.c"), S3::start());
    let secmpi = |words: &str| s3.adopt(sandbox.secmpi(&words.replace("STORE", "s3://bucket/jobs"))).run();
    secmpi("volume create STORE").succeeds();
    secmpi("run --local 2 --volume STORE --stage-in io -np 2 ./io out").succeeds().says("through this command");
    secmpi("volume get STORE out got").succeeds();
    assert_is_io_file(&fs::read(sandbox.path("got")).unwrap(), 2);
}

/// Python opens MPI for itself, where a preload does not find it in the usual way.
#[test]
fn mpi4py_opens_files_of_its_own_in_a_staged_job_and_is_refused_a_shared_one() {
    let sandbox = Sandbox::new();
    let program = "from mpi4py import MPI
MPI.File.Open(MPI.COMM_SELF, 'own', MPI.MODE_CREATE | MPI.MODE_WRONLY).Close()
MPI.COMM_WORLD.Barrier()
MPI.File.Open(MPI.COMM_WORLD, 'shared', MPI.MODE_CREATE | MPI.MODE_WRONLY)";
    let outcome = sandbox.secmpi("run --local 2 --stage-out own -np 2 /usr/bin/python3 -c").arg(program).run();
    outcome.fails().says("MPI_File_open of \"shared\"").lacks("no node has").lacks("of \"own\"");
}

/// Joins a port on a host's loopback to the same port on the test's, through a Unix socket.
const BRIDGE: &str = "
import asyncio, sys
side, port = sys.argv[1], int(sys.argv[2])
async def copy(reader, writer):
    try:
        while data := await reader.read(1 << 16):
            writer.write(data)
    finally:
        writer.close()
async def join(reader, writer):
    back, on = await (asyncio.open_unix_connection('s3') if side == 'host' else asyncio.open_connection('127.0.0.1', port))
    await asyncio.gather(copy(reader, on), copy(back, writer), return_exceptions=True)
async def main():
    server = await (asyncio.start_server(join, '127.0.0.1', port) if side == 'host' else asyncio.start_unix_server(join, 's3'))
    print('listening', flush=True)
    await server.serve_forever()
asyncio.run(main())";

/// Two hosts, of which the first reaches a volume in S3 for as long as the bridges run.
fn lab_with_s3() -> (Lab, S3, [Job; 2]) {
    let (lab, s3) = (Lab::new(Sandbox::new().with_program("io.c"), 2), S3::start());
    s3.adopt(lab.sandbox.secmpi("volume create s3://bucket/jobs")).run().succeeds();
    let port = s3.endpoint().rsplit(':').next().unwrap();
    let sides = [("test", lab.sandbox.command("python3")), ("host", lab.command(0, "python3"))];
    let mut bridges = sides.map(|(side, mut python)| python.args(["-c", BRIDGE, side, port]).start());
    bridges.iter_mut().for_each(|bridge| drop(bridge.await_line("listening")));
    (lab, s3, bridges)
}

#[test]
fn a_node_that_reaches_s3_uses_it_by_itself() {
    let (lab, s3, _bridges) = lab_with_s3();
    let run =
        |words: &str| s3.adopt(lab.secmpi("run", "node0,node1")).words("--volume s3://bucket/jobs").words(words).run();
    run("--stage-in io ./io out").succeeds().lacks("through this command");
    // The second node cannot reach it, and reads through the first.
    run("--read-only wc -c out").succeeds().lacks("through this command").prints("2400280 out\n2400280 out\n");
    s3.adopt(lab.sandbox.secmpi("volume get s3://bucket/jobs out got")).run().succeeds();
    assert_is_io_file(&fs::read(lab.sandbox.path("got")).unwrap(), 2);
}

#[test]
fn a_node_gets_new_temporary_credentials_from_its_owner_and_else_goes_through_it() {
    let (lab, s3, _bridges) = lab_with_s3();
    // The program prints the first line of `keys`, and drops it unless it is the last.
    let program = lab.sandbox.path("issue");
    let json = r#"{"Version": 1, "AccessKeyId": "%s", "SecretAccessKey": "s", "SessionToken": "t"}"#;
    lab.sandbox.script("issue", &format!("printf '{json}' $(head -n 1 keys); sed -i '1{{$!d}}' keys"));
    let config = format!("[default]\nendpoint_url = {}\ncredential_process = {}\n", s3.endpoint(), program.display());
    lab.sandbox.write("../home/.aws/config", config);
    let issue = |keys: &str| {
        lab.sandbox.write("keys", keys);
        s3.state().temporary_key = keys.lines().last().map(Into::into);
    };
    let has_file = |name| s3.adopt(lab.sandbox.secmpi("volume ls s3://bucket/jobs")).run().stdout.contains(name);

    issue("first\n");
    let script = "echo begun; while read name; do touch $name; sync $name; echo stored $name
        test $name = renewed || continue; until test -e $0; do sleep 0.1; done; touch alone; sync alone; done";
    let mut run = lab.secmpi("run", "node0,node1");
    run.words("--volume s3://bucket/jobs --snapshot-every 9999 -np 1 sh -c").arg(script).arg(lab.sandbox.path("gate"));
    let mut job = run.start();
    job.await_line("begun");
    issue("second\n");
    job.send("renewed\n").await_line("stored renewed");

    // With the new credentials the node needs its owner no more.
    job.signal(Signal::STOP);
    lab.sandbox.write("gate", "");
    let was_stored_alone = eventually(PATIENCE, || has_file("alone"));
    job.signal(Signal::CONT);
    assert!(was_stored_alone);

    issue("refused\nthird\n");
    job.send("relayed\n").await_line("stored relayed");
    job.finish().succeeds().says("renews the store's credentials").lacks("through this command");
    assert!(has_file("relayed") && s3.state().uses["refused"] > 0);
}
