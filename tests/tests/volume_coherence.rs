//! A volume on two nodes gives the answers that one local file system gives, whatever the nodes have cached.

use std::fs;
use std::process::Command;

use secmpi_tests::{Lab, Outcome, PATIENCE, Run, Sandbox, eventually, optional, repository};

const PYTHON: &str = "/usr/bin/python3";
const ON_BOTH_NODES: &str = "--volume store -np 2 --map-by node";
const PLAY: &str = "--stage-in compare.py --stage-in steps /usr/bin/python3 compare.py play";

/// Begins each Python program. `meet` returns what the other rank has passed to it, and does not use the volume.
const PRELUDE: &str = "
import itertools, os, socket, sys, threading, time
rank = int(os.environ['OMPI_COMM_WORLD_RANK'])
if rank == 0:
    peer = socket.create_server(('', 7000)).accept()[0]
else:
    while (peer := socket.socket()).connect_ex(('node0', 7000)): time.sleep(0.05)
peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
# Only for reading: a text file that is written to forgets the lines that it has read ahead.
from_peer = peer.makefile('r')
def meet(word=''):
    peer.sendall(f'{word}\\n'.encode())
    return from_peer.readline().strip()
def write(name, text):
    with open(name, 'w') as file: file.write(text)
";

fn with_volume() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.secmpi("volume create store").run().succeeds();
    sandbox
}

fn with_program(mut run: Command, program: &str) -> Command {
    run.words(ON_BOTH_NODES).args([PYTHON, "-c", &format!("{PRELUDE}{program}")]);
    run
}

fn python(sandbox: &Sandbox, program: &str) -> Outcome {
    with_program(sandbox.secmpi("run --local 2"), program).run()
}

fn compare(sandbox: &Sandbox, words: &str) -> Outcome {
    sandbox.command(PYTHON).arg("compare.py").words(words).run()
}

/// A user with an empty volume, and with steps whose results are those of the local file system.
fn with_steps(seed: u64, options: &str) -> Sandbox {
    let seed = std::env::var("SECMPI_TEST_SEED").unwrap_or(seed.to_string());
    let sandbox = with_volume();
    sandbox.write("compare.py", fs::read(repository("tests/volume/compare.py")).unwrap());
    compare(&sandbox, &format!("record {seed} {options}")).succeeds();
    sandbox
}

/// Copies `tree` out of each snapshot that has it, and returns the copies' names, oldest first.
fn get_each_snapshot(sandbox: &Sandbox) -> Vec<String> {
    let listing = sandbox.secmpi("volume snapshots store").run();
    let ids = listing.succeeds().stdout.lines().map(|line| &line[..8]);
    let get = |id| {
        sandbox.secmpi(&format!("volume get store / {id} --snapshot {id}")).run().succeeds();
        format!("{id}/tree")
    };
    ids.map(get).skip_while(|tree| !sandbox.path(tree).exists()).collect()
}

#[test]
fn seeded_steps_on_two_nodes_and_each_snapshot_match_a_local_file_system() {
    let sandbox = with_steps(1, "12000");
    sandbox.secmpi(&format!("run --local 2 --snapshot-every 1 {ON_BOTH_NODES} {PLAY}")).run().succeeds();
    let trees = get_each_snapshot(&sandbox);
    let last = format!("{} is as after the last step", trees.last().unwrap());
    compare(&sandbox, &format!("judge 0 {}", trees.join(" "))).succeeds().prints(&last);

    sandbox.write(&format!("{}/stray", trees[0]), "");
    compare(&sandbox, &format!("judge 0 {}", trees[0])).fails().says("must be as after step 0");
}

fn a_crash_keeps_all_that_fsync_acknowledged(node: usize) {
    let lab = Lab::new(with_steps(2 + node as u64, &format!("2500 {node}")), 2);
    let mut run = lab.secmpi("run", "node0,node1");
    let mut job = run.words(&format!("--snapshot-every 1 --patience 5 {ON_BOTH_NODES} {PLAY}")).start();
    job.await_line("ready to crash");
    // The agents go first, since a lost node cannot report what became of its other processes.
    let mut processes = lab.processes(node);
    processes.sort_by_key(|(_, name)| !name.contains("secmpi"));
    lab.signal(node, "KILL", processes.into_iter().map(|(id, _)| id));
    let outcome = job.finish();
    outcome.fails().lacks("instead of");

    let synced = outcome.stdout.lines().filter_map(|line| line.strip_prefix("synced ")?.parse::<u64>().ok());
    let trees = get_each_snapshot(&lab.sandbox);
    compare(&lab.sandbox, &format!("judge 0 {}", trees.join(" "))).succeeds();
    compare(&lab.sandbox, &format!("judge {} {}", synced.max().unwrap(), trees.last().unwrap())).succeeds();
}

#[test]
fn seeded_steps_outlast_a_crash_of_the_first_node() {
    a_crash_keeps_all_that_fsync_acknowledged(0);
}

#[test]
fn seeded_steps_outlast_a_crash_of_the_second_node() {
    a_crash_keeps_all_that_fsync_acknowledged(1);
}

#[test]
fn fsx_finds_no_fault_on_either_node() {
    let Some(bin) = optional("SECMPI_TEST_FSX", "fsx") else { return };
    let sandbox = with_volume();
    fs::copy(bin.join("fsx"), sandbox.path("fsx")).unwrap();
    let weights = "close_open = 2\ninvalidate = 1\nposix_fallocate = 1\nsendfile = 1\ncopy_file_range = 1\nfsync = 0.1";
    sandbox.write("fsx.toml", format!("[weights]\n{weights}\n"));
    let fsx = "exec ./fsx -f fsx.toml -N 2000 -S 1$OMPI_COMM_WORLD_RANK file$OMPI_COMM_WORLD_RANK";
    let mut run = sandbox.secmpi(&format!("run --local 2 --snapshot-every 1 {ON_BOTH_NODES}"));
    let outcome = run.words("--stage-in fsx --stage-in fsx.toml sh -c").arg(fsx).run();
    assert_eq!(outcome.succeeds().stdout.matches("All operations completed A-OK!").count(), 2);
}

#[test]
fn a_change_is_seen_at_once_by_a_node_whose_other_threads_keep_looking() {
    let program = "
def keep_looking():
    while True:
        for name in ('replaced', 'rewritten', 'flag'):
            try: os.stat(name), open(name).read(), os.listdir()
            except (FileNotFoundError, IsADirectoryError): pass
threading.Thread(target=keep_looking, daemon=True).start()
for step in range(1, 121):
    text, has_flag = 'x' * step, step % 2 == 1
    if rank == step // 3 % 2:
        write('next', text), os.rename('next', 'replaced'), write('rewritten', text)
        os.mkdir('flag') if has_flag else os.rmdir('flag')
    meet()
    for name in ('replaced', 'rewritten'):
        assert (os.stat(name).st_size, open(name).read()) == (step, text), (step, name)
    assert os.path.exists('flag') == ('flag' in os.listdir()) == has_flag, step
    meet()
os._exit(0)";
    python(&with_volume(), program).succeeds();
}

/// Each kernel then holds the directory's lock, which it would need to drop the name for the other.
#[test]
fn nodes_that_make_a_name_that_both_have_cached_do_not_deadlock_and_one_wins() {
    let program = "
for step in range(20):
    name = f'name{step}'
    for _ in range(3): assert not os.path.exists(name)
    meet()
    try:
        os.mkdir(name) if step % 2 else open(name, 'x').close()
        has_won = True
    except FileExistsError:
        has_won = False
    assert os.path.exists(name) and meet(has_won) == str(not has_won), step";
    python(&with_volume(), program).succeeds();
}

#[test]
fn thousands_of_new_files_are_whole_on_the_other_node_once_they_are_closed() {
    let program = "
names = [f'{folder}/{number}' for folder in ('few', 'many') for number in range(9 if folder == 'few' else 2500)]
if rank == 1:
    os.mkdir('few'), os.mkdir('many')
    for name in names:
        file = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
        os.write(file, name.encode()), os.close(file)
meet()
for name in reversed(names) if rank == 0 else names:
    assert (os.stat(name).st_size, open(name).read()) == (len(name), name), name
assert len({os.stat(name).st_ino for name in names}) == len(names) and len(os.listdir('many')) == 2500";
    python(&with_volume(), program).succeeds();
}

#[test]
fn a_file_that_was_opened_from_the_cache_outlives_its_name() {
    let program = "
if rank == 0: write('file', 'x' * 100000)
meet()
if rank == 1: file = open('file')
meet()
# The server keeps a file for 5 s after its last name has gone, even if it knows of nobody who has it open.
if rank == 0: os.unlink('file'), time.sleep(5.5), os.mkdir('later')
meet()
if rank == 1: assert file.read() == 'x' * 100000";
    python(&with_volume(), program).succeeds();
}

#[test]
fn a_node_that_is_cut_off_holds_no_change_up_for_ever_and_reads_nothing_stale() {
    let lab = Lab::new(with_volume(), 2);
    // The nodes of this test share one clock.
    let program = "
if rank == 0: write('old', 'text')
meet()
for _ in range(3): os.stat('old')
last_seen = time.time()
meet()
if rank == 0:
    print('cached', flush=True), sys.stdin.readline()
    os.rename('old', 'new')
    changed = time.time()
    print('changed', flush=True)
    assert float(meet()) < changed
else:
    while (now := time.time()) and os.path.exists('old'):
        last_seen = now
        time.sleep(0.001)
    meet(last_seen)";
    let mut job = with_program(lab.secmpi("run", "node0,node1"), program).start();
    job.await_line("cached");
    lab.cut_link(1);
    job.send("\n").await_line("changed");
    lab.mend_link(1);
    job.finish().succeeds();
}

#[test]
fn a_sparse_file_has_the_blocks_of_its_data_only() {
    let sandbox = with_volume();
    let check = "
blocks = {name: os.stat(name).st_blocks * 512 for name in ('empty', 'sparse', 'full')}
assert blocks == {'empty': 0, 'sparse': 2 << 20, 'full': 3 << 20}, blocks";
    let make = "
if rank == 1:
    for name in ('empty', 'sparse'): write(name, ''), os.truncate(name, 1 << 40)
    with open('sparse', 'r+b') as file: file.seek(1 << 30), file.write(os.urandom(2 << 20))
    with open('full', 'wb') as file: file.write(os.urandom(5 << 20)), file.truncate(3 << 20)
meet()";
    python(&sandbox, &format!("{make}{check}")).succeeds();
    python(&sandbox, check).succeeds();
}

#[test]
fn a_long_synchronous_write_is_stored_when_it_returns_and_whole_in_each_snapshot() {
    let sandbox = with_volume();
    let program = "
if rank == 0: time.sleep(1000)
file = os.open('data', os.O_WRONLY | os.O_CREAT | os.O_SYNC)
for step in itertools.count(1):
    os.pwrite(file, bytes([step % 251]) * (6 << 20), 0)
    if sys.argv[1] == 'once': print('written', flush=True), time.sleep(1000)";
    let start = |options: &str, how_often: &str| {
        with_program(sandbox.secmpi(&format!("run --local 2 {options}")), program).arg(how_often).start()
    };
    let assert_whole = |id: &str| {
        sandbox.secmpi(&format!("volume get store data {id} --snapshot {id}")).run().succeeds();
        let data = fs::read(sandbox.path(id)).unwrap();
        assert!(data == vec![data[0]; 6 << 20], "snapshot {id} has half of a write");
    };
    let snapshots = || sandbox.secmpi("volume snapshots store").run().stdout;

    let mut job = start("--snapshot-every 9999", "once");
    job.await_line("written");
    assert_whole(&snapshots().lines().find(|line| line.ends_with("(fsync)")).unwrap()[..8]);
    job.interrupt();
    job.finish().fails();

    // A commit may be replaced while it is being read, so only those that stay are looked at.
    let lasting = || Vec::from_iter(snapshots().lines().filter(|line| !line.ends_with("(fsync)")).map(str::to_owned));
    let before = lasting().len();
    let mut job = start("--snapshot-every 1", "for ever");
    assert!(eventually(PATIENCE, || lasting().len() >= before + 4), "the snapshots stopped");
    job.interrupt();
    job.finish().fails();
    lasting()[before..].iter().for_each(|snapshot| assert_whole(&snapshot[..8]));
}
