//! Whole jobs of `secmpi run` on real agents and relays, over a stand-in mailbox and a stand-in processor.

#[path = "../../src/rank/numbers.rs"]
#[allow(dead_code, reason = "the tests make only some of the calls")]
mod numbers;
mod script;
#[path = "../../../relay/tests/stand_in/mod.rs"]
mod stand_in;

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use libc::{O_CREAT, O_RDONLY, O_RDWR, O_WRONLY};
use numbers as sys;
use script::{ANY, COMPUTE, HERE, Processor, STORE, Script};
use secmpi_attest::{Attester, Start};
use secmpi_kitten::{Hardware, Pool};
use secmpi_stream::{Address, Carrier, Gate, calls};
use secmpi_tests::{PATIENCE, Run, Sandbox, eventually};
use stand_in::{World, lossy};

const VMS: [Address; 3] = [Address { node: 1, vm: 0 }, Address { node: 2, vm: 0 }, Address { node: 2, vm: 1 }];
const POOL: usize = 4 << 20;

struct Cluster {
    user: Sandbox,
    world: World,
    /// The addresses of the VMs' pools.
    pools: Vec<usize>,
    is_over: Arc<AtomicBool>,
}

/// Its VM ends with the test.
struct Mortal<C>(C, Arc<AtomicBool>);

impl<C: Carrier> Carrier for Mortal<C> {
    fn send(&mut self, to: Address, payload: &[u8]) -> std::io::Result<()> {
        self.0.send(to, payload)
    }

    fn receive(&mut self) -> std::io::Result<Option<(Address, &[u8])>> {
        if self.1.load(Relaxed) { Err(std::io::ErrorKind::BrokenPipe.into()) } else { self.0.receive() }
    }

    fn wait(&mut self) -> std::io::Result<()> {
        self.0.wait()
    }
}

impl Cluster {
    fn up(cable: impl FnMut(Vec<u8>) -> Vec<Vec<u8>> + Send + 'static) -> Self {
        let (user, world, is_over) = (Sandbox::new(), World::new(cable), Arc::new(AtomicBool::new(false)));
        let owner = user.secmpi("attest key").run().stdout.trim().parse().unwrap();
        let (mut file, mut gates, mut pools) =
            ("version = 1\npreload_binary = true\n".to_owned(), Vec::new(), Vec::new());
        for vm in VMS {
            let gate = Gate::open(([127, 0, 0, 1], 0).into(), vm).unwrap();
            let (name, agent, ip) = (format!("{}/{}", vm.node, vm.vm), gate.address().unwrap(), vm.to_ip());
            file += &format!("[[node]]\nname = '{name}'\nagent = '{agent}'\naddresses = ['{ip}']\n");
            let (memory, mailbox) = (vec![0xa5; POOL].leak(), Box::new(Mortal(world.mailbox(vm), is_over.clone())));
            let physical = memory.as_ptr() as u64;
            std::thread::spawn(move || {
                let (core, pool) = (Box::new(Processor), Pool::new(memory, physical));
                let hardware = Hardware { core, mailbox, pool, memory_type: 4, capabilities: 0, neighbours: None };
                let attester = Attester::new(&[owner], Start::AtBoot, None).unwrap();
                secmpi_kitten::serve(hardware, owner, Box::new(move |session, ask| attester.answer(session, ask)))
            });
            pools.push(physical as usize);
            gates.push(gate);
        }
        user.write("cluster.toml", file);
        let (stack, ending) = (world.stack(Address::OWNER), is_over.clone());
        std::thread::spawn(move || {
            while !ending.load(Relaxed) && stack.wait().is_ok() {
                gates.retain_mut(|gate| gate.turn(&stack));
            }
        });
        Self { user, world, pools, is_over }
    }

    fn plain() -> Self {
        Self::up(|frame| vec![frame])
    }

    fn add(&self, name: &str, program: Vec<u8>) {
        fs::set_permissions(self.user.write(name, program), fs::Permissions::from_mode(0o755)).unwrap();
    }

    fn run(&self, words: &str) -> Command {
        self.user.secmpi(&format!("run --cluster . --policy unattested {words}"))
    }

    fn pools_hold(&self, text: &str) -> bool {
        // SAFETY: the memory is leaked, and its VM is not running a rank that would change it.
        self.pools.iter().any(|&pool| holds(unsafe { std::slice::from_raw_parts(pool as *const u8, POOL) }, text))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.is_over.store(true, Relaxed);
    }
}

fn holds(bytes: &[u8], text: &str) -> bool {
    bytes.windows(text.len()).any(|window| window == text.as_bytes())
}

#[test]
fn a_job_has_input_and_files_over_a_lossy_cable_with_nothing_in_clear_and_leaves_nothing() {
    let (seen, mut cable) = (Arc::new(Mutex::new(Vec::<u8>::new())), lossy(25));
    let tap = seen.clone();
    let cluster = Cluster::up(move |frame| {
        tap.lock().unwrap().extend(&frame);
        cable(frame)
    });
    let mut first = Script::default();
    first.open("data/input", O_RDONLY, 3).open("result", O_WRONLY | O_CREAT, 4).copy(3, 4, 11).copy(0, 4, 12);
    cluster.add("first", first.write(1, "MARKER-text\n").exits(0));
    cluster.add("other", Script::default().open("data/input", O_RDONLY, 3).copy(3, 2, 11).exits(0));
    cluster.user.write("data/input", "MARKER-file");
    let mut job = cluster.run("--stage-in data --receipt receipt -np 1 ./first : ./other").start();
    job.send("MARKER-input").finish().succeeds().prints("MARKER-text\n").says("MARKER-fileMARKER-file");
    assert_eq!(fs::read_to_string(cluster.user.path("result")).unwrap(), "MARKER-fileMARKER-input");
    cluster.user.secmpi("receipt verify receipt").run().succeeds();
    assert!(fs::read_to_string(cluster.user.path("receipt")).unwrap().contains("./other"));

    assert!(seen.lock().unwrap().len() > 100_000 && !holds(&seen.lock().unwrap(), "MARKER"));
    assert!(!cluster.pools_hold("MARKER"));
    cluster.add("next", Script::default().open("result", O_RDONLY, -libc::ENOENT as i64).exits(0));
    cluster.run("./next").run().succeeds();
}

#[test]
fn what_a_rank_cannot_do_fails_with_the_right_errno() {
    let (cluster, mut script) = (Cluster::plain(), Script::default());
    let [directory, file, link, big] = ["d", "d/f", "loop", "big"].map(|name| script.text(name));
    let fails = |errno: i32| -i64::from(errno);
    script.open("absent", O_RDONLY, fails(libc::ENOENT)).open("/etc", O_WRONLY | O_CREAT, fails(libc::EROFS));
    script.call(sys::MKDIRAT, &[HERE, directory, 0o700], 0).call(
        sys::MKDIRAT,
        &[HERE, directory, 0o700],
        fails(libc::EEXIST),
    );
    script.open("d/f", O_RDWR | O_CREAT, 3).open("d/f/g", O_RDONLY, fails(libc::ENOTDIR));
    script.open("d", O_WRONLY, fails(libc::EISDIR)).call(
        sys::UNLINKAT,
        &[HERE, directory, 0x200],
        fails(libc::ENOTEMPTY),
    );
    script.call(sys::SYMLINKAT, &[link, HERE, link], 0).open("loop", O_RDONLY, fails(libc::ELOOP)).call(
        sys::UNLINKAT,
        &[HERE, link, 0],
        0,
    );
    script.call(sys::RENAMEAT, &[HERE, directory, HERE, file], fails(libc::EINVAL)).call(
        sys::WRITE,
        &[9, file, 1],
        fails(libc::EBADF),
    );
    script.call(sys::WRITE, &[3, 8, 1], fails(libc::EFAULT)).call(sys::SOCKET, &[2, 1], fails(libc::EAFNOSUPPORT));
    script.call(sys::CLONE, &[17], fails(libc::ENOSYS)).call(sys::MMAP, &[0, 1 << 30, 3, 0x22], fails(libc::ENOMEM));
    // A frame for port 0 would pass for one of the agent's.
    let frame = script.text("\0\x01\0\0\0\0");
    script.call(calls::SEND, &[frame, 6], fails(libc::EPERM));
    script.call(sys::MMAP, &[1 << 30, 1 << 20, 3, 0x32], 1 << 30).open("big", O_WRONLY | O_CREAT, 4);
    (0..3).for_each(|_| _ = script.call(sys::WRITE, &[4, 1 << 30, 1 << 20], ANY));
    script.call(sys::WRITE, &[4, 1 << 30, 1], fails(libc::ENOSPC)).call(sys::UNLINKAT, &[HERE, big, 0], 0);
    cluster.add("app", script.exits(0));
    cluster.run("-np 1 ./app").run().succeeds();
}

#[test]
fn a_rank_that_fails_ends_the_job_and_its_files_still_come() {
    let cluster = Cluster::plain();
    cluster.add("waits", Script::default().call(COMPUTE, &[], ANY).exits(0));
    cluster.add("seven", Script::default().exits(7));
    cluster.add(
        "crash",
        Script::default().open("log", O_WRONLY | O_CREAT, 3).write(3, "x").call(STORE, &[8], ANY).exits(0),
    );
    cluster.add("meets", Script::default().call(calls::OFFER, &[], 0).call(COMPUTE, &[], ANY).exits(0));
    cluster.add("leaves", Script::default().exits(0));
    cluster.run("-np 2 ./waits : ./seven").run().exits(7).says("2/1 exited with status 7");
    cluster.run("-np 1 ./waits : -np 1 ./crash").run().exits(139).says("2/0 has crashed").says("staged out 1 file");
    cluster.run("-np 1 ./meets : ./leaves").run().exits(1).says("exited while other ranks wait for it");
    cluster.run("/bin/true").run().exits(1).says("not a static arm64 executable");
    cluster.run("-np 4 ./leaves").run().exits(1).says("cannot run 4");
    cluster.user.secmpi("shell --cluster . --policy unattested -c true").run().exits(1).says("has no shell");
    cluster.run("./leaves").run().succeeds();

    let mut job = cluster.run("--patience 8 ./waits").start();
    assert!(eventually(PATIENCE, || cluster.user.secmpi("status").run().stdout.contains("running")));
    cluster.world.crash(VMS[1]);
    job.finish().exits(1).says("lost its link to 2/0").says("the nodes keep the job");
}

#[test]
fn a_detached_job_is_fetched_from_and_stopped_while_it_computes() {
    let (cluster, mut script) = (Cluster::plain(), Script::default());
    script.open("state", O_WRONLY | O_CREAT, 3).write(3, "MARKER").write(1, "saved\n").call(COMPUTE, &[], ANY);
    cluster.add("app", script.exits(0));
    let id = cluster.run("--detach ./app").run().succeeds().stdout.trim().to_owned();
    cluster.run("./app").run().fails().says(&format!("busy with job {id}"));
    assert!(eventually(PATIENCE, || cluster.user.secmpi(&format!("fetch {id} state")).run().code == Some(0)));
    assert!(cluster.pools_hold("MARKER"));
    cluster.user.secmpi("stop").run().succeeds().prints("saved\n").says("the job was stopped");
    assert!(!cluster.pools_hold("MARKER"));
}

#[test]
fn strangers_a_policy_and_an_altered_frame_are_refused() {
    let is_altering = Arc::new(AtomicBool::new(false));
    let switch = is_altering.clone();
    let cluster = Cluster::up(move |mut frame| {
        if frame.len() > 4000 && switch.load(Relaxed) {
            frame[2000] ^= 1;
        }
        vec![frame]
    });
    cluster.add("app", Script::default().write(1, "has run").exits(0));
    cluster.run("./app").env("SECMPI_HOME", cluster.user.path("stranger")).run().fails().says("refused this key");
    cluster.user.secmpi("run --cluster . --policy simulated ./app").run().fails().lacks("admitted").lacks("has run");
    for option in ["--allow 192.0.2.1:80", "--share .", "--ports 7421-7430"] {
        cluster.run(&format!("{option} ./app")).run().fails().says("a Kitten VM takes no").lacks("has run");
    }
    cluster.run("./absent").run().fails().says("these nodes have no programs").lacks("admitted");
    cluster.run("./app").run().succeeds().prints("has run");
    is_altering.store(true, Relaxed);
    cluster.run("./app").run().fails().says("altered").lacks("has run");
}

/// Longer than one piece of the staging protocol may be, and than a VM's memory.
const HOLE: u64 = 100 << 20;

/// Writes "head", a hole and "tail" on this machine's file system, and returns the file's bytes.
fn write_sparse(cluster: &Cluster, name: &str) -> Vec<u8> {
    let path = cluster.user.write(name, "head");
    fs::File::options().write(true).open(&path).unwrap().write_all_at(b"tail", HOLE).unwrap();
    fs::read(path).unwrap()
}

#[test]
fn a_result_with_a_long_hole_is_fetched_and_stays_sparse() {
    let (cluster, mut script) = (Cluster::plain(), Script::default());
    let tail = script.text("tail");
    script.open("sparse", O_WRONLY | O_CREAT, 3).write(3, "head").call(sys::PWRITE64, &[3, tail, 4, HOLE], 4);
    cluster.add("app", script.exits(0));
    cluster.run("--receipt receipt -np 1 ./app").run().succeeds();

    let result = cluster.user.path("sparse");
    assert!(fs::read(&result).unwrap() == write_sparse(&cluster, "expected"));
    assert!(result.metadata().unwrap().blocks() * 512 < 1 << 20);
}

#[test]
fn staging_in_more_than_a_vm_holds_is_refused_but_a_hole_takes_no_room() {
    let (cluster, mut script) = (Cluster::plain(), Script::default());
    script.open("input", O_RDONLY, 3).call(sys::LSEEK, &[3, HOLE, 0], HOLE as i64).copy(3, 1, 4);
    cluster.add("app", script.exits(0));
    let run = || cluster.run("--stage-in input -np 1 ./app").run();

    let input = cluster.user.write("input", "MARKER".repeat(POOL / 4));
    run().fails().says("staging needs 6 MiB, and the VM has 4 MiB free: stage less");
    assert!(!cluster.pools_hold("MARKER"));

    fs::remove_file(input).unwrap();
    write_sparse(&cluster, "input");
    run().succeeds().prints("tail");
}

#[test]
fn links_among_results_are_treated_as_on_linux() {
    let (cluster, mut script) = (Cluster::plain(), Script::default());
    let [inside, link] = ["/work/data", "link"].map(|text| script.text(text));
    script.open("data", O_WRONLY | O_CREAT, 3).write(3, "result").call(sys::SYMLINKAT, &[inside, HERE, link], 0);
    cluster.add("app", script.exits(0));
    cluster.run("-np 1 ./app").run().succeeds();
    assert_eq!(fs::read_link(cluster.user.path("link")).unwrap().as_os_str(), "data");

    let mut script = Script::default();
    let [outside, link] = ["/tmp", "escape"].map(|text| script.text(text));
    cluster.add("app", script.call(sys::SYMLINKAT, &[outside, HERE, link], 0).exits(0));
    cluster.run("-np 1 ./app").run().fails().says("is a link to /tmp, outside the staged path");
    assert!(!cluster.user.path("escape").is_symlink());
}

/// A rank that counts `bytes` as sectcp would. Its counter is the first thing that the agent maps for it.
fn counting(script: &mut Script, bytes: u64) -> &mut Script {
    const FIRST_MAPPING: u64 = 1 << 38;
    let number = script.bytes(&bytes.to_le_bytes());
    script.call(calls::GRANT, &[0, 0], ANY).open("/tmp/count", O_RDWR | O_CREAT, 3);
    script.call(sys::WRITE, &[3, number, 8], 8).call(sys::PREAD64, &[3, FIRST_MAPPING, 8, 0], 8);
    script.call(sys::CLOSE, &[3], 0)
}

#[test]
fn the_bytes_of_a_rank_that_crashes_or_is_killed_are_counted() {
    let (cluster, mut script) = (Cluster::plain(), Script::default());
    counting(&mut script, 1000).call(sys::SCHED_YIELD, &[], 0).write(1, "sending\n");
    cluster.add("crashes", counting(&mut script, 1023).call(STORE, &[8], ANY).exits(0));
    cluster.run("-np 1 ./crashes").run().exits(139).says(" 1023 bytes encrypted by sectcp");

    let mut script = Script::default();
    cluster.add("computes", counting(&mut script, 1000).write(1, "counted\n").call(COMPUTE, &[], ANY).exits(0));
    let mut job = cluster.run("-np 1 ./computes").start();
    job.await_line("counted");
    job.interrupt();
    job.finish().fails().says(" 1000 bytes encrypted by sectcp");
}
