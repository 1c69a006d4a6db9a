//! A volume loses nothing that it has acknowledged: through mappings, in snapshots, after `fsync`, or in a bad store.

use std::fs;
use std::process::Command;

use secmpi_tests::{Job, Lab, Outcome, PATIENCE, Run, S3, Sandbox, advice, built, eventually};

const BUCKET: &str = "s3://bucket/volume";

/// Begins each Python program. Ranks wait for each other through files, so that none spins in MPI.
const PRELUDE: &str = "
import fcntl, itertools, mmap, os, sqlite3, sys, time
rank, ranks = int(os.environ['OMPI_COMM_WORLD_RANK']), int(os.environ['OMPI_COMM_WORLD_SIZE'])
barriers = itertools.count()
def barrier():
    name = f'barrier{next(barriers)}'
    os.makedirs(f'{name}/{rank}')
    while len(os.listdir(name)) < ranks: time.sleep(0.01)
def mapped(name, size):
    file = os.open(name, os.O_RDWR | os.O_CREAT)
    os.posix_fallocate(file, 0, size)
    return file, mmap.mmap(file, size)
def tell_and_wait(word):
    print(word, flush=True)
    sys.stdin.readline()
";

fn with_volume() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.secmpi("volume create store").run().succeeds();
    sandbox
}

fn with_program(mut run: Command, options: &str, program: &str) -> Command {
    run.words(options).words("--map-by node:oversubscribe /usr/bin/python3 -c").arg(format!("{PRELUDE}{program}"));
    run
}

/// A job on two nodes, in the volume `store`.
fn python(sandbox: &Sandbox, options: &str, program: &str) -> Command {
    with_program(sandbox.secmpi("run --local 2 --volume store"), options, program)
}

fn get(sandbox: &Sandbox, path: &str) -> Vec<u8> {
    sandbox.secmpi(&format!("volume get store {path} got")).run().succeeds();
    let bytes = fs::read(sandbox.path("got")).unwrap();
    fs::remove_file(sandbox.path("got")).unwrap();
    bytes
}

fn sh(sandbox: &Sandbox, script: &str) -> Outcome {
    sandbox.command("sh").args(["-ec", script]).run()
}

fn snapshots(sandbox: &Sandbox) -> Vec<String> {
    sandbox.secmpi("volume snapshots store").run().succeeds().stdout.lines().map(str::to_owned).collect()
}

#[test]
fn nodes_that_change_their_own_bytes_of_a_mapping_lose_none() {
    let sandbox = with_volume();
    let program = "
size = 1_000_002
_, halves = mapped('halves', size)
_, stripes = mapped('stripes', size)
halves[:], stripes[:]
barrier()
halves[rank * size // 2:(rank + 1) * size // 2] = bytes([rank + 1]) * (size // 2)
stripes[rank::2] = bytes([rank + 1]) * (size // 2)
barrier()
halves.flush(), stripes.flush()
barrier()
assert stripes[:] == bytes([1, 2]) * (size // 2)

# A value that is set back to what this node saw first is a change too.
file, page = mapped('page', 8)
page[0]
barrier()
if rank == 0: os.pwrite(file, b'xy', 0)
barrier()
if rank == 1: page[0] = 0

file, counter = mapped('counter', 1)
barrier()
for _ in range(50):
    fcntl.lockf(file, fcntl.LOCK_EX)
    counter[0] += 1
    fcntl.lockf(file, fcntl.LOCK_UN)";
    python(&sandbox, "-np 2", program).run().succeeds();
    assert!(get(&sandbox, "halves") == [[1].repeat(500_001), [2].repeat(500_001)].concat());
    assert!(get(&sandbox, "stripes") == [1, 2].repeat(500_001));
    assert_eq!(get(&sandbox, "page"), b"\0y\0\0\0\0\0\0");
    assert_eq!(get(&sandbox, "counter"), [100]);
}

#[test]
fn ranks_that_mix_mappings_and_writes_get_what_one_buffer_would_hold() {
    let program = "
import random
size, choose = 1 << 20, random.Random(1)
file, mapping = mapped('mixed', size)
expected = bytearray(size)
for round in range(6):
    cuts = sorted(choose.sample(range(size), 100))
    for start, end in zip(cuts, cuts[1:]):
        writer, uses_write, data = choose.randrange(ranks), choose.randrange(4) == 0, bytes([choose.randrange(3)])
        expected[start:end] = data = data * (end - start)
        if writer == rank and uses_write: os.pwrite(file, data, start)
        elif writer == rank: mapping[start:end] = data
    mapping.flush(), barrier()
    assert mapping[:] == expected and os.pread(file, size, 0) == expected, round
    barrier()";
    python(&with_volume(), "--snapshot-every 1 -np 4", program).run().succeeds();
}

#[test]
fn nodes_that_change_the_same_byte_of_a_mapping_fail_the_job() {
    let program = "
_, counter = mapped('counter', 8)
barrier()
counter[5] += 1
barrier()";
    python(&with_volume(), "-np 2", program).run().exits(1).says("\"counter\"").says("at byte 5").says("call msync");
}

#[test]
fn sqlite_keeps_every_row_or_the_job_fails_with_the_fix() {
    let sandbox = with_volume();
    let insert = |name: &str, mode: &str| {
        format!(
            "
database = sqlite3.connect('{name}', timeout=100, isolation_level=None)
if rank == 0: database.executescript('pragma journal_mode={mode}; create table rows(rank)')
barrier()
database.execute('pragma synchronous=off')
for _ in range(25): database.execute('insert into rows values (?)', [rank])
barrier()
print('rows:', *database.execute('select count(*) from rows').fetchone())"
        )
    };
    let refused = python(&sandbox, "-np 2", &insert("wal.db", "wal")).run();
    refused.fails().says("\"wal.db\" in WAL mode").says("PRAGMA journal_mode=DELETE");

    let clear = || sh(&sandbox, "rm -r store; secmpi volume create store").succeeds().code;
    clear();
    python(&sandbox, "-np 2", &insert("plain.db", "delete")).run().succeeds().prints("rows: 50");
    clear();
    let on_one_node = sandbox.secmpi("run --local 1 --volume store");
    with_program(on_one_node, "-np 2", &insert("wal.db", "wal")).run().succeeds().prints("rows: 50");
}

#[test]
fn ranks_that_never_stop_writing_get_snapshots_in_which_each_write_and_writev_is_whole() {
    let sandbox = with_volume();
    let program = "
file = os.open(f'data{rank}', os.O_WRONLY | os.O_CREAT)
for step in itertools.count():
    byte = bytes([step % 251])
    buffers = [[byte * (4 << 20)], [byte * 300] * 1000, [byte * 100, byte * (3 << 20)]][rank % 3]
    os.pwritev(file, buffers, 0)
    if step == 0: barrier(), open('ready', 'w')";
    let _job = python(&sandbox, "--snapshot-every 1 -np 6", program).start();
    let has_begun = || sandbox.secmpi("volume ls store").run().stdout.contains("ready");
    assert!(eventually(PATIENCE, has_begun), "no snapshot was taken");
    let first = snapshots(&sandbox).len() - 1;
    assert!(eventually(PATIENCE, || snapshots(&sandbox).len() >= first + 4), "the snapshots stopped");

    for snapshot in &snapshots(&sandbox)[first..first + 4] {
        let id = &snapshot[..8];
        sandbox.secmpi(&format!("volume get store / {id} --snapshot {id}")).run().succeeds();
        for rank in 0..6 {
            let data = fs::read(sandbox.path(&format!("{id}/data{rank}"))).unwrap();
            let length = [4 << 20, 300_000, 100 + (3 << 20)][rank % 3];
            assert!(data == vec![data[0]; length], "rank {rank} is amid a write in {snapshot}");
        }
    }
}

fn s3_with_volume() -> (Sandbox, S3) {
    let (sandbox, s3) = (Sandbox::new(), S3::start());
    s3.adopt(sandbox.secmpi(&format!("volume create {BUCKET}"))).run().succeeds();
    (sandbox, s3)
}

/// A job of one rank, which reaches the store through its owner.
fn start_in_s3(sandbox: &Sandbox, s3: &S3, program: &str) -> Job {
    let run = s3.adopt(sandbox.secmpi(&format!("run --local 1 --volume {BUCKET}")));
    with_program(run, "--snapshot-every 1 -np 1", program).start()
}

#[test]
fn a_late_snapshot_is_said_aloud() {
    let (sandbox, s3) = s3_with_volume();
    let mut job = start_in_s3(&sandbox, &s3, "tell_and_wait('begun'), os.mkdir('new'), tell_and_wait('made')");
    job.await_line("begun");
    let answers_nothing = s3.state();
    job.send("\n").await_line("a snapshot is 5 s late: it waits for the store");
    drop(answers_nothing);
    job.finish().succeeds();
}

#[test]
fn what_fsync_acknowledged_outlasts_the_first_node_and_leaves_one_commit() {
    let lab = Lab::new(with_volume(), 2);
    let program = "
file = os.open(f'log{rank}', os.O_WRONLY | os.O_CREAT)
for _ in range(10): os.write(file, b'x'), os.fsync(file)
barrier()
if rank == 1:
    os.write(os.open('direct', os.O_WRONLY | os.O_CREAT | os.O_DSYNC), b'synchronous')
    tell_and_wait('written')
    os.rename('log0', 'renamed'), os.fsync(os.open('.', os.O_RDONLY))
    print('renamed', flush=True)
time.sleep(1000)";
    let options = "--volume store --snapshot-every 9999 --patience 5 -np 2 --stdin 1";
    let mut job = with_program(lab.secmpi("run", "node0,node1"), options, program).start();
    job.await_line("written");
    assert_eq!(get(&lab.sandbox, "direct"), b"synchronous");
    // The commit may be replaced at any moment, so another job starts from the snapshot before it.
    lab.secmpi("run", "node0").words("--volume store --read-only ls").run().succeeds().lacks("direct");
    job.send("\n").await_line("renamed");

    let mut processes = lab.processes(0);
    processes.sort_by_key(|(_, name)| !name.contains("secmpi-agent"));
    lab.signal(0, "KILL", processes.into_iter().map(|(id, _)| id));
    job.finish().fails();
    for name in ["renamed", "log1"] {
        assert_eq!(get(&lab.sandbox, name), b"xxxxxxxxxx");
    }
    assert_eq!(fs::read_dir(lab.sandbox.path("store/snapshots")).unwrap().count(), 2);
    assert!(snapshots(&lab.sandbox)[1].ends_with("(fsync)"));
}

#[test]
fn a_lazy_fsync_needs_no_store_and_the_last_snapshot_has_its_data() {
    let sandbox = with_volume();
    let program = "
file = os.open('log', os.O_WRONLY | os.O_CREAT | os.O_DSYNC)
tell_and_wait('begun')
os.write(file, b'kept'), os.fsync(file), tell_and_wait('returned')";
    let mut job = python(&sandbox, "--lazy-fsync -np 1", program).start();
    job.await_line("begun");
    sh(&sandbox, "mv store away").succeeds();
    job.send("\n").await_line("returned");
    sh(&sandbox, "mv away store").succeeds();
    job.finish().succeeds();
    assert_eq!(get(&sandbox, "log"), b"kept");
}

#[test]
fn the_death_of_the_volumes_process_fails_the_job_and_unlocks_what_fsync_acknowledged() {
    let lab = Lab::new(with_volume(), 2);
    for node in 0..2 {
        let program = format!(
            "
file = os.open('log{node}', os.O_WRONLY | os.O_CREAT)
os.write(file, b'kept'), os.fsync(file), print('stored', flush=True), time.sleep(1000)"
        );
        let mut job = with_program(lab.secmpi("run", "node0,node1"), "--volume store -np 1", &program).start();
        job.await_line("stored");
        let mut processes = lab.processes(node);
        processes.retain(|(_, name)| name.contains("secmpi-volume"));
        assert_eq!(processes.len(), 1);
        lab.signal(node, "KILL", processes.into_iter().map(|(id, _)| id));
        job.finish().fails().says(&format!("the volume's process on node{node} has died")).says("SIGKILL");
        assert_eq!(get(&lab.sandbox, &format!("log{node}")), b"kept");
        assert_eq!(fs::read_dir(lab.sandbox.path("store/locks")).unwrap().count(), 0);
    }
}

#[test]
fn the_agent_has_no_code_of_the_file_server_and_only_the_owner_has_rustic() {
    // The symbol of a function in Rust holds the name of its crate, after that name's length.
    let has_code_of = |program, name| {
        let grep = Command::new("grep").args(["-qaF", name]).arg(built(program)).status().unwrap();
        assert!(matches!(grep.code(), Some(0 | 1)));
        grep.success()
    };
    for name in ["13secmpi_volume", "5fuser"] {
        assert!(has_code_of("libexec/secmpi/secmpi-volume", name) && !has_code_of("bin/secmpi-agent", name), "{name}");
    }
    assert!(has_code_of("bin/secmpi", "11rustic_core"));
    for program in ["bin/secmpi-agent", "libexec/secmpi/secmpi-volume"] {
        assert!(!has_code_of(program, "11rustic_core"), "{program}");
    }
}

#[test]
fn fsync_waits_out_an_outage_and_its_commit_gives_way_to_the_last_snapshot() {
    let sandbox = with_volume();
    let program = "
file = os.open('log', os.O_WRONLY | os.O_CREAT)
tell_and_wait('begun')
os.write(file, b'kept'), os.fsync(file)";
    let mut job = python(&sandbox, "-np 1", program).start();
    job.await_line("begun");
    sh(&sandbox, "mv store away").succeeds();
    job.send("\n").await_line("cannot write to the store");
    sh(&sandbox, "mv away store").succeeds();
    job.finish().succeeds();
    assert_eq!(get(&sandbox, "log"), b"kept");
    assert_eq!(fs::read_dir(sandbox.path("store/snapshots")).unwrap().count(), 2);
    assert!(!snapshots(&sandbox)[1].contains("fsync"));
}

#[test]
fn a_read_waits_out_an_outage_and_a_process_that_waits_can_be_killed() {
    let sandbox = with_volume();
    sh(&sandbox, "mkdir in; echo kept >in/put; secmpi volume put store in").succeeds();
    let script = "touch log; echo begun; read line
        timeout --foreground -s KILL 1 ls in & timeout --foreground -s KILL 1 sync log; wait; echo killed; cat in/put";
    let mut job = sandbox.secmpi("shell --local 1 --volume store -c").arg(script).start();
    job.await_line("begun");
    sh(&sandbox, "mv store away").succeeds();
    job.send("\n").await_line("killed");
    sh(&sandbox, "mv away store").succeeds();
    job.finish().succeeds().prints("kept");
}

#[test]
fn a_job_whose_packs_have_left_the_store_fails_and_names_the_file() {
    let sandbox = with_volume();
    let program = "
file = os.open('result', os.O_WRONLY | os.O_CREAT)
os.write(file, os.urandom(1 << 20)), os.fsync(file), tell_and_wait('stored')";
    let mut job = python(&sandbox, "-np 1", program).start();
    job.await_line("stored");
    sh(&sandbox, "find store/data -size +1000k -delete").succeeds();
    job.finish().exits(1).says("\"/result\" in it cannot be read").says("is missing");
}

#[test]
fn prune_makes_room_beside_a_job_and_leaves_all_that_the_job_needs() {
    let (sandbox, s3) = s3_with_volume();
    let volume = |words: &str| s3.adopt(sandbox.secmpi(&format!("volume {}", words.replace('@', BUCKET)))).run();
    let reused = "import random; reused = random.Random(1).randbytes(1 << 20)";
    sh(&sandbox, &format!("/usr/bin/python3 -c '{reused}; open(\"reused\", \"wb\").write(reused)'")).succeeds();
    volume("put @ reused").succeeds();
    volume("rm @ reused").succeeds();
    let program = format!(
        "{reused}
def write(name, data):
    with open(name, 'wb') as file: file.write(data)
for _ in range(2):
    write('checkpoint', os.urandom(3 << 20)), os.fsync(os.open('.', os.O_RDONLY)), os.fsync(os.open('checkpoint', 0))
    tell_and_wait(f'step {{_}}')
write('result', reused + os.urandom(2 << 20)), tell_and_wait('done')"
    );
    let mut job = start_in_s3(&sandbox, &s3, &program);
    for step in 0..2 {
        job.await_line(&format!("step {step}"));
        let has_snapshot = || !volume("snapshots @").succeeds().stdout.contains("(fsync)");
        assert!(eventually(PATIENCE, has_snapshot));
        if step == 1 {
            s3.state().fill();
        }
        job.send("\n");
    }
    // The job takes its first MiB from a pack that only an old snapshot has, and has no room for the rest.
    job.await_line("volume prune STORE --keep 1");
    volume("prune @ --keep 1").succeeds().says("a job is writing").prints("removed 4 snapshots and 3 MiB");
    job.finish().succeeds();
    volume("check @").succeeds();
    volume("get @ result result").succeeds();
    sh(&sandbox, "cmp -n 1048576 reused result").succeeds();
}

#[test]
fn a_job_that_lost_its_lock_sets_its_work_aside_and_leaves_that_of_others() {
    let sandbox = with_volume();
    let mut job = python(&sandbox, "-np 1", "tell_and_wait('begun'), open('result', 'w').write('work')").start();
    job.await_line("begun");
    sh(&sandbox, "rm store/locks/*; echo other >other; secmpi volume put store other").succeeds();
    let outcome = job.finish();
    let revert = advice(outcome.exits(1).says("lost its lock"), "secmpi volume revert", &['`']);

    sandbox.secmpi("volume ls store").run().succeeds().prints("other").lacks("result");
    assert!(snapshots(&sandbox).iter().any(|snapshot| snapshot.ends_with("(set aside)")));
    sh(&sandbox, &revert.replace("STORE", "store")).succeeds();
    assert_eq!(get(&sandbox, "result"), b"work");
}

#[test]
fn sparse_files_take_next_to_no_room() {
    let sandbox = with_volume();
    let make = "for n in $(seq 32); do truncate -s 1T $n; done; printf x | dd of=7 bs=1 seek=300G conv=notrunc";
    sandbox.secmpi("shell --local 1 --volume store -c").arg(make).run().succeeds();
    let read = "stat -c %s 32; dd if=7 bs=2 count=1 skip=150G status=none | od -An -c";
    let outcome = sandbox.secmpi("shell --local 1 --volume store -c").arg(read).run();
    outcome.succeeds().prints("1099511627776\n   x  \\0\n");
    sh(&sandbox, "secmpi volume get store 7 got; test $(du -sk store got | cut -f1 | sort -n | tail -1) -lt 2000")
        .succeeds();
}
