//! Two hosts and an owner.

use std::fs;
use std::process::Command;

use secmpi_tests::{Job, Lab, Mpi, Outcome, PATIENCE, Run, Sandbox, eventually};
use serde_json::Value;

/// With standing agents, the hosts from which the owner works.
pub const DESK: usize = 2;
pub const LAPTOP: usize = 3;
/// Shell code that waits for [`Site::open_gate`].
pub const WAIT: &str = "until test -e $GATE; do sleep 0.1; done";

pub struct Site {
    /// Standing ones. Without them, a login starts each.
    agents: Vec<Job>,
    pub lab: Lab,
}

impl Site {
    /// The owner is outside the lab, and reaches the hosts by a remote shell.
    pub fn with_logins() -> Self {
        let lab = Lab::new(Sandbox::new(), 2);
        lab.sandbox.script("login", &format!(r#"cd; exec {} "$@""#, lab.sandbox.path("rsh").display()));
        Self { agents: Vec::new(), lab }
    }

    /// The owner is on the hosts' network.
    pub fn standing() -> Self {
        let mut site = Self { agents: Vec::new(), lab: Lab::new(Sandbox::new(), 4) };
        site.agents = Vec::from([0, 1].map(|node| site.start_agent(node)));
        let cluster = "version = 1\nnode = [{name = 'node0', slots = 1}, {name = 'node1', slots = 1}]";
        site.lab.sandbox.write("cluster.toml", cluster);
        site
    }

    /// Starts a standing agent on a host.
    pub fn start_agent(&self, node: usize) -> Job {
        let owner = self.lab.sandbox.secmpi("attest key").run().stdout;
        let user = self.lab.command(node, "id").arg("-un").run().stdout;
        let serve = format!("secmpi-agent serve --owner {owner} --user {user}");
        let mut agent = self.lab.command(node, "env").words(&serve).start();
        agent.await_line("listening");
        agent
    }

    pub fn is_standing(&self) -> bool {
        !self.agents.is_empty()
    }

    /// A command of the owner's.
    pub fn command(&self, words: &str) -> Command {
        let mut command =
            if self.is_standing() { self.lab.command(DESK, "env") } else { self.lab.sandbox.command("env") };
        command.env("GATE", self.lab.sandbox.home().join("gate")).words(words);
        command
    }

    pub fn secmpi(&self, words: &str) -> Command {
        self.command(&format!("secmpi {words}"))
    }

    /// The options that name the hosts, for any working directory.
    pub fn nodes(&self) -> String {
        let top = self.lab.sandbox.path("");
        let nodes = if self.is_standing() { "--cluster TOP" } else { "--host node0:1,node1:1 --rsh TOPlogin" };
        format!("{nodes} --policy TOPunattested.toml").replace("TOP", top.to_str().unwrap())
    }

    /// `secmpi run` with a rank on each host, and a receipt.
    pub fn run(&self, words: &str) -> Command {
        self.secmpi(&format!("run {} --receipt receipt.json {words}", self.nodes()))
    }

    /// The same, with ranks that run a shell script.
    pub fn script(&self, flags: &str, script: &str) -> Command {
        let mut command = self.run(&format!("{flags} sh -c"));
        command.arg(script);
        command
    }

    /// Readies `./steps` and a checkpoint of step 8, and gives the options that stage them in.
    pub fn add_steps(&self, mpi: &Mpi) -> String {
        self.lab.sandbox.add_program(mpi, "steps.c");
        (0..2).for_each(|rank| drop(self.lab.sandbox.write(&format!("ck/{rank}"), checkpoint(8, rank))));
        format!("{} --stage-in steps --stage-in ck", using(mpi))
    }

    pub fn open_gate(&self) {
        self.lab.sandbox.write("../home/gate", "");
    }

    #[track_caller]
    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.lab.sandbox.path(path)).unwrap_or_else(|error| panic!("{path}: {error}"))
    }

    pub fn has(&self, path: &str) -> bool {
        self.lab.sandbox.path(path).exists()
    }

    /// The processes of a host that have one of these names.
    pub fn find(&self, node: usize, names: &[&str]) -> Vec<u32> {
        let all = self.lab.processes(node).into_iter();
        all.filter(|(_, name)| names.contains(&name.as_str())).map(|(id, _)| id).collect()
    }

    #[track_caller]
    pub fn await_status(&self, text: &str) {
        let status = || self.secmpi("status").run();
        if !eventually(PATIENCE, || status().stdout.contains(text)) {
            status().prints(text);
        }
    }

    /// Checks that the command's last line and its receipt both state the status `code`, and gives the job's ID.
    #[track_caller]
    pub fn assert_states(&self, outcome: &Outcome, code: i32) -> String {
        let receipt: Value = serde_json::from_str(&self.read("receipt.json")).unwrap();
        let id = format!("{:.8}", receipt["job"].as_str().unwrap());
        let last = outcome.stderr.lines().last().unwrap_or_default();
        outcome
            .check(last.contains(&format!("job {id} ended with status {code} ")), &format!("{code} in the last line"));
        outcome
            .check(receipt["exit_status"] == code, &format!("{code} in the receipt, not {}", receipt["exit_status"]));
        outcome.check(code != 0 || receipt["failure"].is_null(), "no failure in the receipt");
        id
    }

    /// The same, for a command that exits with that status too.
    #[track_caller]
    pub fn assert_ends(&self, outcome: &Outcome, code: i32) -> String {
        self.assert_states(outcome.exits(code), code)
    }

    /// Checks that there is no record of a job, and that no host has a process or a file of one.
    #[track_caller]
    pub fn assert_given_up(&self) {
        let records = fs::read_dir(self.lab.sandbox.home().join(".config/secmpi/jobs"));
        assert_eq!(
            Vec::from_iter(records.into_iter().flatten().map(|entry| entry.unwrap().path())),
            [""; 0].map(std::path::PathBuf::from)
        );
        self.assert_hosts_are_clean();
    }

    /// A job's memory file system goes with its last process and descriptor.
    #[track_caller]
    pub fn assert_hosts_are_clean(&self) {
        let list = r#"ls -A /dev/shm $TMPDIR | grep -v -e :$ -e ^$ -e secmpi-local; ls -l /proc/[0-9]*/fd | grep -e /dev/shm -e deleted"#;
        let left = |node| {
            let mut processes = self.lab.processes(node);
            if self.is_standing() && processes.first().is_some_and(|(_, name)| name == "secmpi-agent") {
                processes.remove(0);
            }
            let names: String = processes.iter().map(|(_, name)| format!("{name}\n")).collect();
            if names.is_empty() { self.lab.admin(node, &format!("set +e; {list}; true")).stdout } else { names }
        };
        for node in 0..2 {
            if !eventually(PATIENCE / 2, || left(node).is_empty()) {
                panic!("node{node} still has:\n{}", left(node));
            }
        }
    }
}

pub fn using(mpi: &Mpi) -> String {
    let mpirun = mpi.tool("mpirun");
    if mpirun.is_absolute() { format!("--mpirun {}", mpirun.display()) } else { String::new() }
}

/// What `./steps` writes.
pub fn checkpoint(step: u32, rank: u32) -> String {
    format!("{step} of rank {rank}\n")
}

/// Makes two tests of a function that takes an [`Mpi`].
macro_rules! under_both_open_mpis {
    ($test:ident) => {
        mod $test {
            #[test]
            fn under_open_mpi_4() {
                super::$test(&secmpi_tests::Mpi::system());
            }

            #[test]
            fn under_open_mpi_5() {
                secmpi_tests::Mpi::version_5().iter().for_each(super::$test);
            }
        }
    };
}
pub(crate) use under_both_open_mpis;
