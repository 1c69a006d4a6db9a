//! Somebody else's Slurm cluster, on which the sandbox's user has an ordinary account, and that user's own machine.

use std::path::PathBuf;
use std::process::Command;

use crate::{Job, Lab, PATIENCE, Page, Run, Sandbox, eventually, skip, which};

/// The arguments and the environment of every process, for a shell to expand.
const PROCESSES: &str = "/proc/[0-9]*/cmdline /proc/[0-9]*/environ";

/// The cluster is the first three hosts of a lab. They share a home directory, and cannot see the user's own, nor
/// secmpi's programs. The user's machine reaches only the login node's ssh port, under the name `login`.
pub struct SlurmCluster {
    // The daemons end before their hosts do.
    _slurm: Vec<Job>,
    sshd: Option<Job>,
    pub lab: Lab,
}

impl SlurmCluster {
    /// It also runs Slurm's controller.
    pub const LOGIN: usize = 2;
    pub const OWN_MACHINE: usize = 3;

    /// `settings` are further lines of `slurm.conf`. The lab keeps its packets.
    pub fn start(settings: &str) -> Option<Self> {
        if which("sshd").is_none() {
            skip("sshd is not installed; `scripts/setup cluster` installs it");
            return None;
        }
        if !Lab::can_serve_slurm() {
            return None;
        }
        let lab = Lab::captured(Sandbox::unprivileged(), 4);
        make_accounts(&lab);
        configure_ssh(&lab);
        for host in 0..=Self::LOGIN {
            let hidden = [lab.sandbox.home(), lab.sandbox.installed("bin"), lab.sandbox.installed("lib")];
            let mounts = hidden.map(|path| format!("mount -n -t tmpfs none {}", path.display()));
            lab.admin(host, &mounts.join("; "));
        }
        let wall = "type filter hook output priority 0; oif lo accept; tcp dport != 2222 reject;";
        lab.admin(Self::OWN_MACHINE, &format!("nft 'table inet wall {{ chain out {{ {wall} }}; }}'"));
        let mut cluster = Self { _slurm: lab.serve_slurm_with(settings)?, sshd: None, lab };
        cluster.boot_login_node();
        Some(cluster)
    }

    /// The user's home directory on the cluster.
    pub fn home(&self) -> PathBuf {
        cluster_home(&self.lab)
    }

    /// `secmpi` on the user's own machine, with arguments that hold no spaces.
    pub fn secmpi(&self, words: &str) -> Command {
        let mut command = self.lab.command(Self::OWN_MACHINE, "secmpi");
        command.words(words);
        command
    }

    /// `secmpi run --slurm`, with these options for sbatch.
    pub fn submit(&self, sbatch: &str, words: &str) -> Command {
        let mut command = self.secmpi("run --slurm login --policy unattested --sbatch");
        command.arg(sbatch).words(words);
        command
    }

    /// What a script of the cluster's administrator prints.
    #[track_caller]
    pub fn admin(&self, script: &str) -> String {
        self.lab.admin(Self::LOGIN, script).stdout
    }

    #[track_caller]
    pub fn await_empty_queue(&self) {
        eventually(PATIENCE, || self.admin("squeue --noheader").is_empty());
        assert_eq!(self.admin("squeue --noheader"), "");
    }

    /// How often the user has authenticated.
    pub fn logins(&self) -> usize {
        let log = std::fs::read_to_string(self.home().with_file_name("sshd.log")).unwrap();
        log.matches("Accepted publickey").count()
    }

    /// The files of the cluster that hold one of `secrets`: in its home, and on each host in Slurm's spool and state.
    /// On the login node, the arguments and environment of every process count too.
    pub fn files_with(&self, secrets: &[String]) -> String {
        self.files_on_hosts_with(secrets, "/run")
    }

    /// The same, where the job runs in VMs. Then the processes of the compute nodes count too.
    pub fn files_and_processes_with(&self, secrets: &[String]) -> String {
        self.files_on_hosts_with(secrets, &format!("/run /dev/shm {PROCESSES}"))
    }

    fn files_on_hosts_with(&self, secrets: &[String], on_compute_nodes: &str) -> String {
        let patterns = self.lab.sandbox.write("patterns", secrets.join("\n"));
        let search = |host, places: &str| {
            let script = format!("grep -rlsaF -D skip -f {} {places} || true", patterns.display());
            self.lab.admin(host, &script).stdout
        };
        let on_login_node = format!("/run {} {PROCESSES}", self.home().display());
        search(Self::LOGIN, &on_login_node) + &search(0, on_compute_nodes) + &search(1, on_compute_nodes)
    }

    /// Runs the sessions of the Slurm guide that stand under the wanted headings. The guide leaves out what Slurm says
    /// of a job that waits, since that depends on the moment.
    pub fn follow_guide(&self, is_wanted: impl Fn(&str) -> bool) {
        let page = Page::new("docs/guides/slurm.md", &self.lab.sandbox).varying(&[r"process \d+", r"in [\d.]+ s"]);
        page.abridged().sections(is_wanted).follow_in(|| {
            let mut bash = self.lab.command(Self::OWN_MACHINE, "bash");
            bash.env("SECMPI_VM_ACCEL", "tcg");
            bash
        });
        self.assert_nothing_left();
    }

    /// The user's private key, as its file spells it.
    pub fn owner_key_text(&self) -> String {
        let text = std::fs::read_to_string(self.lab.sandbox.home().join(".config/secmpi/owner.key")).unwrap();
        text.split(|letter: char| !letter.is_ascii_alphanumeric()).max_by_key(|word| word.len()).unwrap().into()
    }

    /// Kills sshd, and all that the user runs on the login node.
    pub fn crash_login_node(&mut self) {
        self.sshd = None;
        let list = format!("ps -o pid= -U {} || true", Sandbox::ORDINARY_UID);
        let processes = self.admin(&list);
        self.lab.signal(Self::LOGIN, "KILL", processes.split_whitespace().map(|id| id.parse().unwrap()));
    }

    pub fn boot_login_node(&mut self) {
        let sshd = which("sshd").unwrap();
        let log = self.home().with_file_name("sshd.log");
        let words =
            format!("{} -D -E {} -f {}", sshd.display(), log.display(), self.lab.sandbox.path("sshd_config").display());
        self.sshd = Some(self.lab.serve(Self::LOGIN, 2222, &words));
    }

    /// Checks that no job is left in the queue, in the cluster's storage or in the user's records.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        self.await_empty_queue();
        let records = self.lab.sandbox.home().join(".config/secmpi");
        for directory in [self.home().join(".local/state/secmpi"), records.join("jobs"), records.join("submissions")] {
            let left =
                || Vec::from_iter(std::fs::read_dir(&directory).into_iter().flatten().map(|it| it.unwrap().path()));
            eventually(PATIENCE, || left().is_empty());
            assert_eq!(left(), [] as [PathBuf; 0]);
        }
    }
}

fn cluster_home(lab: &Lab) -> PathBuf {
    lab.sandbox.home().with_file_name("cluster").join("home")
}

/// The user `ada` has one home on its own machine, and another on the cluster.
fn make_accounts(lab: &Lab) {
    lab.sandbox.command("mkdir").arg("-p").arg(cluster_home(lab)).run().succeeds();
    // Login scripts that print are common, and must not be taken for the gateway.
    std::fs::write(cluster_home(lab).join(".bashrc"), "echo Welcome to the cluster\n").unwrap();
    for host in 0..=SlurmCluster::OWN_MACHINE {
        let home = if host == SlurmCluster::OWN_MACHINE { lab.sandbox.home() } else { cluster_home(lab) };
        let uid = Sandbox::ORDINARY_UID;
        let accounts = format!("root:x:0:0::/root:/bin/bash\nada:x:{uid}:{uid}::{}:/bin/bash\n", home.display());
        lab.sandbox.write(&format!("accounts/{host}"), accounts);
        lab.admin(host, &format!("mount -n --bind accounts/{host} /etc/passwd"));
    }
}

/// As on many clusters, a login may forward nothing, and has one session.
fn configure_ssh(lab: &Lab) {
    let sandbox = &lab.sandbox;
    let work = sandbox.path("").display().to_string();
    for key in ["host-key", "user-key"] {
        lab.command(SlurmCluster::OWN_MACHINE, "ssh-keygen")
            .args(["-q", "-t", "ed25519", "-N", "", "-f", key])
            .run()
            .succeeds();
    }
    let keys = format!("HostKey {work}host-key\nAuthorizedKeysFile {work}user-key.pub\nStrictModes no\n");
    sandbox.write("sshd_config", keys + "Port 2222\nPidFile none\nDisableForwarding yes\nMaxSessions 1\n");
    let host_key = std::fs::read_to_string(sandbox.path("host-key.pub")).unwrap();
    sandbox.write("known_hosts", format!("* {host_key}"));
    let client = format!("IdentityFile {work}user-key\nUserKnownHostsFile {work}known_hosts\nBatchMode yes\n");
    sandbox.write("../home/.ssh/config", client + "Host login\nHostName node2\nPort 2222\n");
}
