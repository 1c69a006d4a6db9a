//! Whole jobs of `secmpi run` on real agents and relays, over a stand-in mailbox and a stand-in processor.

mod script;
#[path = "../../../relay/tests/stand_in/mod.rs"]
mod stand_in;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use libc::{O_CREAT, O_RDONLY, O_RDWR, O_WRONLY};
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
    script.call(34, &[HERE, directory, 0o700], 0).call(34, &[HERE, directory, 0o700], fails(libc::EEXIST));
    script.open("d/f", O_RDWR | O_CREAT, 3).open("d/f/g", O_RDONLY, fails(libc::ENOTDIR));
    script.open("d", O_WRONLY, fails(libc::EISDIR)).call(35, &[HERE, directory, 0x200], fails(libc::ENOTEMPTY));
    script.call(36, &[link, HERE, link], 0).open("loop", O_RDONLY, fails(libc::ELOOP)).call(35, &[HERE, link, 0], 0);
    script.call(38, &[HERE, directory, HERE, file], fails(libc::EINVAL)).call(64, &[9, file, 1], fails(libc::EBADF));
    script.call(64, &[3, 8, 1], fails(libc::EFAULT)).call(198, &[2, 1], fails(libc::EAFNOSUPPORT));
    script.call(220, &[17], fails(libc::ENOSYS)).call(222, &[0, 1 << 30, 3, 0x22], fails(libc::ENOMEM));
    // A frame for port 0 would pass for one of the agent's.
    let frame = script.text("\0\x01\0\0\0\0");
    script.call(calls::SEND, &[frame, 6], fails(libc::EPERM));
    script.call(222, &[1 << 30, 1 << 20, 3, 0x32], 1 << 30).open("big", O_WRONLY | O_CREAT, 4);
    (0..3).for_each(|_| _ = script.call(64, &[4, 1 << 30, 1 << 20], ANY));
    script.call(64, &[4, 1 << 30, 1], fails(libc::ENOSPC)).call(35, &[HERE, big, 0], 0);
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

    let mut job = cluster.run("./waits").start();
    assert!(eventually(PATIENCE, || cluster.user.secmpi("status").run().stdout.contains("running")));
    cluster.world.crash(VMS[1]);
    job.finish().exits(1).says("lost 2/0");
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
