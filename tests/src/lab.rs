//! Hosts of a test's own, on which secmpi runs as it would on a cluster.

use std::ffi::OsStr;
use std::process::Command;

use secmpi_local::{Cluster, Options};

use crate::{Job, Outcome, PATIENCE, Run, Sandbox, built, eventually};

/// Hosts named node0, node1 and so on, without TPMs, on a network that nothing else can reach.
pub struct Lab {
    cluster: Cluster,
    pub sandbox: Sandbox,
}

impl Lab {
    pub fn new(sandbox: Sandbox, nodes: usize) -> Self {
        Self::start(sandbox, &Options { nodes, tpm: false, capture: None })
    }

    /// A lab whose hosts have software TPMs, at [`secmpi_local::TCTI`]. Their maker's root is in `maker.der`.
    pub fn with_tpms(sandbox: Sandbox, nodes: usize) -> Self {
        let lab = Self::start(sandbox, &Options { nodes, tpm: true, capture: None });
        lab.sandbox.write("maker.der", lab.cluster.ek_ca().unwrap());
        lab
    }

    /// A lab that keeps its packets for [`Lab::into_capture`].
    pub fn captured(sandbox: Sandbox, nodes: usize) -> Self {
        let capture = Some(sandbox.path("lab.pcap"));
        Self::start(sandbox, &Options { nodes, tpm: false, capture })
    }

    fn start(sandbox: Sandbox, options: &Options) -> Self {
        let cluster = Cluster::start(&built("libexec/secmpi/secmpi-local"), options).unwrap();
        let mut cases = String::new();
        for (index, node) in cluster.nodes().iter().enumerate() {
            let shell = node.command("sh");
            let words = [shell.get_program()].into_iter().chain(shell.get_args());
            let shell: String = words.map(|word| format!("'{}' ", word.display())).collect();
            cases += &format!("{} | *.site{index}) exec {shell}-c \"$*\" ;;\n", node.name());
        }
        sandbox.script(
            "rsh",
            &format!("host=$1; shift; case $host in\n{cases}esac\necho \"rsh: no host $host\" >&2; exit 255"),
        );
        sandbox.write("unattested.toml", std::fs::read(built("share/secmpi/policies/unattested.toml")).unwrap());
        Self { cluster, sandbox }
    }

    /// `secmpi VERB` for `hosts`, through a remote shell that also knows node N as `ANYTHING.siteN`.
    pub fn secmpi(&self, verb: &str, hosts: &str) -> Command {
        self.sandbox.secmpi(&format!("{verb} --host {hosts} --rsh ./rsh --policy unattested.toml"))
    }

    /// A command of the sandbox's user in one host.
    pub fn command(&self, node: usize, program: impl AsRef<OsStr>) -> Command {
        let mut command = self.sandbox.adopt(self.cluster.nodes()[node].command("setpriv"));
        if let Some(uid) = self.sandbox.uid {
            command.words(&format!("--reuid {uid} --regid {uid} --clear-groups"));
        }
        command.arg(program);
        command
    }

    /// Runs Open MPI without secmpi on the first two hosts, to show what a capture would otherwise hold.
    pub fn plain_mpirun(&self, words: &str, input: &str) -> Outcome {
        // One host cannot enter another, so the remote shell hands its command over through a named pipe.
        self.admin(0, "mkfifo commands");
        self.sandbox.script("relay-shell", "shift; echo \"$@\" >commands");
        let _remote = self.command(1, "sh").args(["-c", "sh <commands"]).start();
        let options = "--allow-run-as-root --host node0,node1 --mca osc pt2pt --mca plm_rsh_agent";
        let mut mpirun = self.command(0, "mpirun");
        mpirun.words(options).arg(self.sandbox.path("relay-shell")).words(words).start().send(input).finish()
    }

    /// Starts a server in one host, and waits until it listens on `port`.
    #[track_caller]
    pub fn serve(&self, node: usize, port: u16, words: &str) -> Job {
        self.serve_by(node, port, self.command(node, "env").words(words))
    }

    #[track_caller]
    pub(crate) fn serve_by(&self, node: usize, port: u16, command: &mut Command) -> Job {
        let mut server = command.start();
        let listens = || !self.admin(node, &format!("ss -Hltn sport = :{port}")).stdout.is_empty();
        eventually(PATIENCE, || listens() || !server.is_running());
        assert!(listens(), "nothing listens on port {port}\n{}", server.finish());
        server
    }

    /// A command of one host's administrator.
    pub fn admin_command(&self, node: usize, program: &str) -> Command {
        self.sandbox.adopt(self.cluster.nodes()[node].admin_command(program))
    }

    /// Runs a script, which must succeed, as a host's administrator.
    #[track_caller]
    pub fn admin(&self, node: usize, script: &str) -> Outcome {
        let outcome = self.admin_command(node, "bash").args(["-ec", script]).run();
        outcome.succeeds();
        outcome
    }

    /// Takes a host off the bridge. Its own link stays up, so packets vanish without a sign.
    pub fn cut_link(&self, node: usize) {
        self.set_port(node, "nomaster");
    }

    pub fn mend_link(&self, node: usize) {
        self.set_port(node, "master br0");
    }

    fn set_port(&self, node: usize, setting: &str) {
        let mut ip = self.sandbox.adopt(self.cluster.switch_command("ip"));
        ip.words(&format!("link set node{node} {setting}")).run().succeeds();
    }

    /// The ID and name of each living process in a host, oldest first, but for the host's own first one.
    pub fn processes(&self, node: usize) -> Vec<(u32, String)> {
        let listing = self.admin(node, "exec ps -e -o pid=,state=,comm=").stdout;
        let process = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [id, state, name, ..] if id != "1" && state != "Z" && name != "ps" => Some((id.parse().ok()?, name.into())),
            _ => None,
        };
        listing.lines().filter_map(process).collect()
    }

    /// Sends `signal`, such as `KILL`, to processes of a host. Some may have ended meanwhile.
    pub fn signal(&self, node: usize, signal: &str, ids: impl IntoIterator<Item = u32>) {
        let ids: String = ids.into_iter().map(|id| format!(" {id}")).collect();
        self.admin(node, &format!("kill -{signal}{ids} || true"));
    }

    /// Checks that no job left a process or a file in any host.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        self.sandbox.assert_nothing_left();
        for node in 0..self.cluster.nodes().len() {
            assert_eq!(self.admin(node, "ls -A -I .secmpi-local /dev/shm").stdout, "", "in node{node}");
        }
    }

    /// Stops the hosts, and returns every packet that passed between them.
    pub fn into_capture(self) -> Vec<u8> {
        assert_eq!(self.cluster.stop().unwrap().unwrap().dropped, 0);
        std::fs::read(self.sandbox.path("lab.pcap")).unwrap()
    }
}
