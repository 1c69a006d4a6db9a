//! Starts one two-rank MPI job over a link, with the same pinning and libraries on every link.

use std::time::Instant;

use anyhow::{Result, ensure};

use crate::install;
use crate::links::{Link, Transport};
use crate::nodes::Nodes;
use crate::options::Options;
use crate::shell::{self, quote};
use crate::stack::Stack;

/// Without these Debian's Open MPI does not use UCX, and none uses it for plain tcp.
const FORCE_UCX: [(&str, &str); 5] = [
    ("pml", "ucx"),
    ("osc", "ucx"),
    ("btl", "self"),
    ("opal_common_ucx_tls", "any"),
    ("opal_common_ucx_devices", "any"),
];

pub(crate) struct Testbed {
    pub nodes: Nodes,
    pub stack: Stack,
    pub cores: [u32; 2],
    /// Whether the ranks must share their cores with a tunnel's daemons.
    pub crowded: bool,
    timeout: u32,
}

pub(crate) struct Finished {
    pub stdout: String,
    /// From the launcher's start to its exit.
    pub seconds: f64,
    /// What the link's device counted meanwhile, in both directions.
    pub link_bytes: u64,
}

impl Testbed {
    pub(crate) fn start(options: &Options) -> Result<Self> {
        let nodes = match &options.host {
            Some(hosts) => Nodes::remote(hosts, &options.rsh)?,
            None => Nodes::local()?,
        };
        let stack = Stack::find(&options.mpirun, &nodes)?;
        let allowed = [nodes.allowed_cores(0)?, nodes.allowed_cores(1)?];
        let cores = options.cores.unwrap_or([allowed[0][0], *allowed[1].get(1).unwrap_or(&allowed[1][0])]);
        for (core, allowed) in cores.iter().zip(&allowed) {
            ensure!(allowed.contains(core), "--cores names core {core}, but that node allows only {allowed:?}");
        }
        ensure!(!nodes.is_local() || cores[0] != cores[1], "local nodes need a core each: use two, or --host");
        let crowded = allowed[0].len() < if nodes.is_local() { 4 } else { 2 };
        Ok(Self { nodes, stack, cores, crowded, timeout: options.timeout })
    }

    /// Runs `program` as both ranks, in the scratch directory. A tunnel must be up already.
    pub(crate) fn run(&self, link: &Link, program: &[String]) -> Result<Finished> {
        let devices = link.devices(&self.nodes);
        let mut words = ["timeout", "--foreground", "--kill-after=5"].map(String::from).to_vec();
        words.push(self.timeout.to_string());
        words.extend(self.launcher(link)?);
        words.extend(["-np", "2", "--map-by", "node", "--bind-to", "none"].map(String::from));
        words.extend(link.settings.iter().flat_map(|setting| ["-x".into(), setting.clone()]));
        words.extend(["sh".into(), "-c".into(), self.rank_script(link, &devices), "rank".into()]);
        words.extend_from_slice(program);
        let script = format!("exec {}", shell::join(words));
        let command = match link.transport {
            Transport::Sectcp { .. } => self.nodes.owner_command(&script),
            _ => self.nodes.command(0, &format!("cd {} && {script}", self.nodes.scratch)),
        };

        let before = self.nodes.traffic(&devices[0])?;
        let start = Instant::now();
        let stdout = shell::output(command)?;
        let seconds = start.elapsed().as_secs_f64();
        Ok(Finished { stdout, seconds, link_bytes: self.nodes.traffic(&devices[0])?.saturating_sub(before) })
    }

    fn launcher(&self, link: &Link) -> Result<Vec<String>> {
        let (hosts, rsh, mpirun) = (&self.nodes.hosts.join(","), &self.nodes.rsh, &self.stack.mpirun);
        if let Transport::Sectcp { suite } = link.transport {
            let secmpi = install::find("bin/secmpi")?;
            // Attestation happens before the first message, so the level has no bearing on a link's speed.
            let policy = install::find("share/secmpi/policies/unattested.toml")?;
            let run = [&secmpi, "run", "--host", hosts, "--rsh", rsh, "--policy", &policy, "--suite", suite];
            return Ok(run.into_iter().chain(["--mpirun", mpirun]).map(String::from).collect());
        }
        let mut words = vec![mpirun, "--allow-run-as-root", "--host", hosts, "--mca", "plm_rsh_agent", rsh];
        words.extend(FORCE_UCX.iter().flat_map(|&(name, value)| ["--mca", name, value]));
        if self.crowded && link.is_tunnel() {
            words.extend(["--mca", "mpi_yield_when_idle", "1"]);
        }
        Ok(words.into_iter().map(String::from).collect())
    }

    fn rank_script(&self, link: &Link, devices: &[String; 2]) -> String {
        let choice = |node: usize| format!("core={} device={}", self.cores[node], quote(&devices[node]));
        let plaintext = match link.transport {
            Transport::Sectcp { .. } => "",
            // Local nodes share a kernel, so UCX would otherwise choose shared memory.
            _ => "export UCX_TLS=tcp,self UCX_NET_DEVICES=\"$device\"",
        };
        let (first, second, libraries, scratch) = (choice(0), choice(1), self.stack.environment(), &self.nodes.scratch);
        format!(
            "if [ \"$OMPI_COMM_WORLD_RANK\" = 0 ]; then {first}; else {second}; fi
             {plaintext}
             {libraries}
             cd {scratch} && OMP_NUM_THREADS=1 exec taskset -c \"$core\" \"$@\""
        )
    }
}
