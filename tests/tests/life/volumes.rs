//! A volume when its job loses a node, its owner or the room in its store.

use rustix::process::Signal;
use secmpi_tests::{PATIENCE, Run, eventually, skip, which};

use crate::site::{DESK, Site, WAIT};

/// It melts a crystal for `STEPS` steps, with a checkpoint that all ranks write by MPI-IO after each hundred.
const MELT: &str = r#"
if "$(is_file(checkpoint.mpiio))" then "read_restart checkpoint.mpiio" "print 'resumed at $(step)'" else &
    "lattice fcc 0.8442" "region box block 0 6 0 6 0 6" "create_box 1 box" "create_atoms 1 box" "mass 1 1" &
    "velocity all create 3 87287" "pair_style lj/cut 2.5" "pair_coeff 1 1 1 1"
fix 1 all nve
label more
run 100 post no
write_restart next.mpiio
shell mv next.mpiio checkpoint.mpiio
if "$(step) < ${STEPS}" then "jump SELF more"
run 0
print "ended at $(step) with $(atoms) atoms and energy $(etotal:%.1f)"
"#;

fn with_volume(site: Site) -> Site {
    site.secmpi("volume create store").run().succeeds();
    site
}

fn await_snapshot_with(site: &Site, name: &str) {
    assert!(eventually(PATIENCE, || site.secmpi("volume ls store").run().stdout.contains(name)), "no {name}");
}

/// The agents go first, since a lost node cannot report what became of its other processes.
fn kill_node(site: &Site, node: usize) {
    let mut processes = site.lab.processes(node);
    processes.sort_by_key(|(_, name)| !name.contains("secmpi-agent"));
    site.lab.signal(node, "KILL", processes.into_iter().map(|(id, _)| id));
}

#[test]
fn lammps_restarts_from_its_checkpoint_after_either_node_is_killed() {
    if which("lmp").is_none() {
        return skip("needs lammps");
    }
    for node in 0..2 {
        let site = with_volume(Site::with_logins());
        site.lab.sandbox.write("melt", MELT);
        site.secmpi("volume put store melt melt").run().succeeds();
        let lammps = |steps| site.run(&format!("--volume store --snapshot-every 1 lmp -in melt -var STEPS {steps}"));
        let mut first = lammps(1_000_000_000).start();
        await_snapshot_with(&site, "checkpoint.mpiio");
        kill_node(&site, node);
        site.assert_ends(&first.finish(), 1);
        site.secmpi("volume check store").run().succeeds();

        let second = lammps(0).run();
        let resumed = second.succeeds().prints("resumed at ").stdout.split("resumed at ").nth(1).unwrap();
        let step: u32 = resumed.lines().next().unwrap().parse().unwrap();
        second
            .check(step > 0, "a later step")
            .prints(&format!("ended at {} with 864 atoms and energy -2.3", step + 100));
    }
}

#[test]
fn a_job_outlives_its_owner_and_keeps_other_writers_out() {
    for is_through_owner in [false, true] {
        let site = with_volume(Site::with_logins());
        if is_through_owner {
            site.lab.admin(0, "mount -t tmpfs none store");
        }
        let script = format!("echo 1 > $(hostname); mv $(hostname) early; {WAIT}; hostname >> late");
        let mut job = site.script("--volume store --snapshot-every 1", &script).start();
        await_snapshot_with(&site, "early");
        job.signal(Signal::KILL);
        job.finish();

        let status = site.secmpi("status").run();
        site.script("--volume store --patience 1", "true").run().fails().says(&status.stdout[..8]);
        site.run("--volume store --read-only cat early").run().succeeds().prints("1\n1\n");
        site.open_gate();
        site.await_status("ended with status 0");
        site.secmpi("attach").run().succeeds().says("the volume is at snapshot");
        site.run("--volume store -np 1 sort late").run().succeeds().prints("node0\nnode1\n");
        site.assert_given_up();
    }
}

#[test]
fn a_full_store_is_an_error_and_the_job_is_kept_until_there_is_room() {
    let site = Site::standing();
    site.lab.admin(DESK, "mkdir store; mount -t tmpfs -o size=2m none store");
    let site = with_volume(site);
    site.run("--volume store -np 1 touch old").run().succeeds();

    // The program notices nothing: all fits in memory.
    let small = site.script("--volume store -np 1", "head -c 3000000 /dev/urandom > small").run();
    small.exits(1).says("cannot take the volume's last snapshot").says("No space left").says("secmpi attach");
    site.secmpi("volume ls store").run().succeeds().prints("old").lacks("small");
    site.lab.admin(DESK, "mount -o remount,size=6m store");
    site.assert_ends(&site.secmpi("attach").run(), 0);

    let large = site.script("--volume store", "test $(hostname) = node0 || cat /dev/urandom > large; true").run();
    large.exits(1).says("write error: No space left on device");
    site.secmpi("stop --force").run().succeeds();
    site.run("--volume store --read-only -np 1 wc -c small").run().succeeds().prints("3000000 small");
}

#[test]
fn no_snapshot_holds_half_of_a_write_or_a_rename() {
    ["node0", "node1"].into_iter().for_each(snapshots_stay_whole_when_node1_is_lost);
}

fn snapshots_stay_whole_when_node1_is_lost(writers_node: &str) {
    let site = with_volume(Site::with_logins());
    let writer = "
import itertools, os, signal, socket, sys
if socket.gethostname() != sys.argv[1]: signal.pause()
file = os.open('data', os.O_WRONLY | os.O_CREAT)
os.mkdir('a'), os.mkdir('b'), open('a/token', 'w'), os.write(file, bytes(6 << 20)), open('ready', 'w')
for step in itertools.count():
    os.pwrite(file, bytes([step % 251]) * (6 << 20), 0)
    os.rename('ab'[step % 2] + '/token', 'ba'[step % 2] + '/token')";
    let mut run = site.run("--volume store --snapshot-every 1 -np 2 --map-by node /usr/bin/python3 -c");
    let mut job = run.args([writer, writers_node]).start();
    await_snapshot_with(&site, "ready");
    let whole_step = || {
        site.secmpi("volume get store / got").run().succeeds();
        let data = std::fs::read(site.lab.sandbox.path("got/data")).unwrap();
        let runs = || Vec::from_iter(data.chunk_by(u8::eq).map(|run| (run[0], run.len())));
        assert!(data == vec![data[0]; 6 << 20], "half of a write by {writers_node}: {:?}", runs());
        assert_ne!(site.has("got/a/token"), site.has("got/b/token"));
        std::fs::remove_dir_all(site.lab.sandbox.path("got")).unwrap();
        data[0]
    };
    let mut seen = std::collections::BTreeSet::new();
    assert!(eventually(PATIENCE, || seen.insert(whole_step()) && seen.len() == 4), "the snapshots stopped");
    kill_node(&site, 1);
    job.finish().exits(1).lacks("stays at its last snapshot");
    whole_step();
}

#[test]
fn a_write_is_taken_back_only_if_its_process_is_killed_amid_it() {
    let site = with_volume(Site::with_logins());
    // The kernel sends long writes in pieces of 1044481 bytes, so a write of two such has no last piece of its own.
    let program = "
import mmap, os, time
def write(name, data, signal=None, delay=0):
    if not (child := os.fork()):
        file = os.open(name, os.O_WRONLY | os.O_CREAT)
        os.pwrite(file, data, 100), os._exit(0)
    signal and (time.sleep(delay), os.kill(child, signal))
    os.waitpid(child, 0)
write('even', b'n' * 2 * 1044481), write('old', b'o' * (3 << 20))
for round in range(30):
    write('old', mmap.mmap(-1, 1 << 30), (9, 15)[round % 2], round / 1000)
    assert open('old', 'rb').read() == bytes(100) + b'o' * (3 << 20), round";
    site.run("--volume store -np 1 /usr/bin/python3 -c").arg(program).run().succeeds();
    site.secmpi("volume get store / got").run().succeeds();
    assert!(site.read("got/old")[100..] == "o".repeat(3 << 20));
    assert!(site.read("got/even")[100..] == "n".repeat(2 * 1044481));
}

#[test]
fn a_detached_job_takes_snapshots_through_its_owners_machine() {
    let site = with_volume(Site::with_logins());
    site.lab.admin(0, "mount -t tmpfs none store");
    let script = format!("touch early; {WAIT}; touch late");
    site.script("--volume store --snapshot-every 1 --detach", &script)
        .run()
        .succeeds()
        .says("stays in the background to do that");
    await_snapshot_with(&site, "early");
    site.secmpi("fetch").arg(&site.secmpi("status").run().stdout[..8]).arg("early").run().succeeds();
    site.open_gate();
    await_snapshot_with(&site, "late");
    site.assert_ends(&site.secmpi("attach").run(), 0);
    site.assert_given_up();
}
