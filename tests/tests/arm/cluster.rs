//! A cluster of emulated nodes, and what its host can see and do.

use std::fs;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Mutex;
use std::time::Duration;

use secmpi_tests::{Job, Outcome, Run, Sandbox, eventually, repository, which};

/// Emulation on a busy machine is slow.
pub const PATIENCE: Duration = Duration::from_secs(300);
/// The primary's, at the start of a node's memory. The VMs' is at its end.
pub const PRIMARYS_MEMORY: usize = 256 << 20;
/// Has QEMU keep a node's memory in the file `memory`.
pub const SHOW_MEMORY: &str =
    r#"set -- "$@" -object memory-backend-file,id=m,size=512M,mem-path=memory,share=on -machine memory-backend=m"#;
/// Has node 1's cable end at `tapped.sock`, for [`Cluster::tap`].
pub const CUT_CABLE: &str = r#"case $PWD in */node1) set -- $(echo "$@" | sed "s|network.sock|../../../tapped.sock|")
    ln -s ../../../tap.sock network.sock ;; esac"#;

pub struct Cluster(pub Sandbox);

impl Cluster {
    /// `settings` are lines of the nodes' description. A VM whose name is a capital letter owns a core.
    pub fn described(settings: &str, vms: &[&str]) -> Self {
        let cluster = Self(Sandbox::new());
        let table = |name: &&str| {
            format!("[[vm]]\nname = '{name}'\nmemory_mib = 128\nown_core = {}\n", name.starts_with(char::is_uppercase))
        };
        let tables: String = vms.iter().map(table).collect();
        cluster.0.write("node.toml", format!("version = 1\nmemory_mib = 512\n{settings}\n{tables}"));
        cluster
    }

    /// Plays the host: `script` runs in each node's directory just before QEMU does, and may change `"$@"`.
    pub fn boot(&self, nodes: u8, script: &str) -> Outcome {
        let qemu = which("qemu-system-aarch64").unwrap();
        self.0.script(
            "host/qemu-system-aarch64",
            &format!("[ $# = 2 ] || {{ :\n{script}\n}}\nexec {} \"$@\"", qemu.display()),
        );
        let mut up =
            self.0.secmpi(&format!("vm up --platform hafnium --nodes {nodes} --description node.toml --cluster c"));
        with_binaries(up.env("PATH", format!("{}:/usr/bin:/bin", self.0.path("host").display())))
            .finish_within(PATIENCE)
    }

    /// With the test program as `app`.
    pub fn up(self, nodes: u8, script: &str) -> Self {
        self.boot(nodes, script).succeeds().prints("ping-pong and allreduce are correct");
        self.compile("-o app", "tests/mpi/kitten.c");
        self
    }

    pub fn compile(&self, words: &str, source: &str) {
        let mut compiler = self.0.secmpi(&format!("cc --target kitten {words} -O2"));
        let outcome = compiler.arg(repository(source)).start().finish_within(PATIENCE);
        outcome.succeeds().check(outcome.stderr.is_empty(), "no warning");
    }

    pub fn secmpi(&self, words: &str) -> Outcome {
        self.0.secmpi(words).start().finish_within(PATIENCE)
    }

    pub fn run(&self, words: &str) -> Outcome {
        self.secmpi(&format!("run --cluster c {words}"))
    }

    /// Gives `tap` each frame that node 1's relay sends or is sent.
    pub fn tap(&self, tap: impl FnMut(&mut [u8]) + Send + 'static) {
        let (listener, far) = (UnixListener::bind(self.0.path("tap.sock")).unwrap(), self.0.path("tapped.sock"));
        std::thread::spawn(move || {
            let (switch, mut node, tap) = (listener.accept().unwrap().0, None, Mutex::new(tap));
            assert!(eventually(PATIENCE, || UnixStream::connect(&far).map(|socket| node = Some(socket)).is_ok()));
            let node = node.unwrap();
            std::thread::scope(|scope| {
                scope.spawn(|| copy_frames(&node, &switch, &tap));
                scope.spawn(|| copy_frames(&switch, &node, &tap));
            });
        });
    }

    /// The offsets of `text` in a file of node 1's.
    pub fn places(&self, file: &str, text: &str) -> Vec<usize> {
        let found =
            self.0.command("grep").env("LC_ALL", "C").args(["-aobF", text, &format!("c/arm/node1/{file}")]).run();
        found.check(found.code < Some(2), "a search");
        found.stdout.lines().map(|line| line.split(':').next().unwrap().parse().unwrap()).collect()
    }

    pub fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.0.path(path)).unwrap()).into()
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.secmpi("vm down --cluster c");
    }
}

pub fn with_binaries(command: &mut std::process::Command) -> Job {
    for variable in ["HAFNIUM_IMAGE", "KITTEN_IMAGE"] {
        command.env(variable, std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}")));
    }
    command.start()
}

fn copy_frames(mut from: &UnixStream, mut to: &UnixStream, tap: &Mutex<impl FnMut(&mut [u8])>) -> io::Result<()> {
    loop {
        let mut length = [0; 4];
        from.read_exact(&mut length)?;
        let mut frame = vec![0; u32::from_be_bytes(length) as usize];
        from.read_exact(&mut frame)?;
        tap.lock().unwrap()(&mut frame);
        to.write_all(&[&length, &frame[..]].concat())?;
    }
}
