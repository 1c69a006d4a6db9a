//! The two nodes: network namespaces joined by a veth, or real hosts.

use std::hash::{BuildHasher, RandomState};
use std::net::Ipv4Addr;
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::options::Options;
use crate::shell::{self, Session, quote};

/// From a range that RFC 5737 sets aside for examples. A job keeps the range for benchmarks to itself.
const LOCAL_ADDRESSES: [&str; 2] = ["192.0.2.1", "192.0.2.2"];
const LOCAL_SCRATCH: &str = "/run/secmpi-bench";

pub(crate) struct Nodes {
    pub hosts: [String; 2],
    pub rsh: String,
    /// A private directory of this name on each node, removed at the end. Local nodes share it.
    pub scratch: String,
    pub addresses: [String; 2],
    /// Each node's network device towards the other.
    pub devices: [String; 2],
    /// What routes between the nodes ask for. Real hosts keep their own.
    pub congestion: Option<String>,
    /// What stands before a shell command to run it where `rsh` works.
    enter: Vec<String>,
    _sessions: Vec<Session>,
}

impl Nodes {
    pub(crate) fn local(options: &Options) -> Result<Self> {
        let root = std::fs::metadata("/proc/self")?.uid() == 0;
        let mut unshare = Command::new("unshare");
        unshare.args((!root).then_some("--map-root-user"));
        unshare.args(["--net", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c"]);
        unshare.args([include_str!("local.sh"), "sh", LOCAL_SCRATCH]).args(LOCAL_ADDRESSES).arg(&options.congestion);
        unshare.arg(options.rate.map_or(0, |gigabits| (gigabits * 1e3).round() as u64).to_string());
        if options.is_impaired() {
            let [delay, loss] = [options.delay, options.loss].map(|value| value.unwrap_or(0.0).to_string());
            unshare.arg(std::env::current_exe()?).args(["--relay", "--delay", &delay, "--loss", &loss]);
        }
        let mut session = Session::spawn(unshare)?;
        session.ready().context("cannot make two local nodes (allow user namespaces, run as root, or use --host)")?;

        let pid = session.pid();
        let user = if root { "" } else { "--user --preserve-credentials" };
        let enter = format!("nsenter --target {pid} {user} --mount --net --pid=/proc/{pid}/ns/pid_for_children");
        Ok(Self {
            hosts: LOCAL_ADDRESSES.map(String::from),
            rsh: format!("{LOCAL_SCRATCH}/rsh"),
            scratch: LOCAL_SCRATCH.into(),
            addresses: LOCAL_ADDRESSES.map(String::from),
            devices: ["eth0", "eth0"].map(String::from),
            congestion: Some(options.congestion.clone()),
            enter: enter.split_whitespace().map(String::from).collect(),
            _sessions: vec![session],
        })
    }

    pub(crate) fn remote(hosts: &[String; 2], rsh: &str) -> Result<Self> {
        ensure!(hosts[0] != hosts[1], "--host names {} twice: give two different hosts", hosts[0]);
        let mut nodes = Self {
            hosts: hosts.clone(),
            rsh: rsh.into(),
            scratch: format!("/tmp/secmpi-bench.{:016x}", RandomState::new().hash_one(std::process::id())),
            addresses: Default::default(),
            devices: Default::default(),
            congestion: None,
            enter: Vec::new(),
            _sessions: Vec::new(),
        };
        // The directory may exist if the hosts share /tmp, but then it must be ours.
        let hold = r#"trap '' INT HUP; umask 077; mkdir -p "$1" && [ -O "$1" ] || exit 1
                      echo ready; cat >/dev/null; rm -rf "$1""#;
        for (node, host) in hosts.iter().enumerate() {
            let mut session = Session::spawn(nodes.command(node, &shell::with_args(hold, &[&nodes.scratch])))?;
            session.ready().with_context(|| format!("cannot reach {host} with `{rsh}`"))?;
            nodes._sessions.push(session);
        }
        for node in 0..2 {
            (nodes.addresses[1 - node], nodes.devices[node]) = nodes.route_to_peer(node)?;
        }
        Ok(nodes)
    }

    /// The peer's address as this node resolves it, and the device that leads there.
    fn route_to_peer(&self, node: usize) -> Result<(String, String)> {
        let (host, peer) = (&self.hosts[node], &self.hosts[1 - node]);
        let name = peer.rsplit('@').next().unwrap_or(peer);
        let found = self.run(node, &format!("getent ahostsv4 {}", quote(name))).unwrap_or_default();
        let address: Ipv4Addr = (found.split_whitespace().next().unwrap_or(name).parse().ok())
            .with_context(|| format!("{host} finds no IPv4 address for {name}: give --host the addresses"))?;
        let route = self.run(node, &format!("ip route get {address}"))?;
        let device = route.split_whitespace().skip_while(|word| *word != "dev").nth(1);
        Ok((address.to_string(), device.with_context(|| format!("{host} has no route to {address}"))?.into()))
    }

    pub(crate) fn is_local(&self) -> bool {
        !self.enter.is_empty()
    }

    /// A script on the owner's side, from where `rsh` reaches the nodes.
    pub(crate) fn owner_command(&self, script: &str) -> Command {
        let mut words = self.enter.iter().map(String::as_str).chain(["sh", "-c", script]);
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words);
        // The caller's tuning would reach some links and not others.
        for (name, _) in std::env::vars_os() {
            if ["UCX_", "OMPI_MCA_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
                command.env_remove(name);
            }
        }
        command
    }

    pub(crate) fn command(&self, node: usize, script: &str) -> Command {
        let remote = format!("exec sh -c {}", quote(&format!("PATH=$PATH:/usr/sbin:/sbin\n{script}")));
        let words = self.rsh.split_whitespace().chain([self.hosts[node].as_str(), &remote]);
        self.owner_command(&format!("exec {}", shell::join(words)))
    }

    pub(crate) fn run(&self, node: usize, script: &str) -> Result<String> {
        shell::output(self.command(node, script))
    }

    /// Writes a file in the scratch directory of both nodes.
    pub(crate) fn write(&self, name: &str, text: &str) -> Result<()> {
        let script = format!("printf %s {} >{}/{name}", quote(text), self.scratch);
        (0..2).try_for_each(|node| self.run(node, &script).map(drop))
    }

    /// The bytes that a device of the first node has received and sent.
    pub(crate) fn traffic(&self, device: &str) -> Result<u64> {
        traffic_of(&self.run(0, "cat /proc/net/dev")?, device).with_context(|| format!("{device} has no counters"))
    }

    pub(crate) fn allowed_cores(&self, node: usize) -> Result<Vec<u32>> {
        let list = self.run(node, "sed -n 's/^Cpus_allowed_list://p' /proc/self/status")?;
        parse_cores(&list).with_context(|| format!("cannot read the cores of {}", self.hosts[node]))
    }
}

fn traffic_of(table: &str, device: &str) -> Option<u64> {
    let row = table.lines().find_map(|line| line.trim().strip_prefix(device)?.strip_prefix(':'))?;
    let column = |index| row.split_whitespace().nth(index)?.parse::<u64>().ok();
    Some(column(0)? + column(8)?)
}

fn parse_cores(list: &str) -> Option<Vec<u32>> {
    let mut cores = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cores.extend(first.parse::<u32>().ok()?..=last.parse().ok()?);
    }
    Some(cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_both_directions_of_the_named_device_only() {
        let table = " eth01: 1 0 0 0 0 0 0 0 2 0\n  eth0:700 9 0 0 0 0 0 0 50 9\n";
        assert_eq!(traffic_of(table, "eth0"), Some(750));
        assert_eq!(traffic_of(table, "eth1"), None);
    }

    #[test]
    fn reads_core_lists() {
        assert_eq!(parse_cores("\t2,4-6\n"), Some(vec![2, 4, 5, 6]));
        assert_eq!(parse_cores(""), None);
    }
}
