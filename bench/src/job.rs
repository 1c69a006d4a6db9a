//! Starts one MPI job over a link, with the same pinning and libraries on every link.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};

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
const FORCE_BTL: [(&str, &str); 3] = [("pml", "ob1"), ("osc", "^ucx"), ("btl", "tcp,vader,self")];

pub(crate) struct Testbed {
    pub nodes: Nodes,
    pub stack: Stack,
    /// By rank. Even ranks run on the first node.
    pub cores: Vec<u32>,
    /// Whether the ranks must share their cores with a tunnel's daemons, and whether with others on every link.
    crowded: (bool, bool),
    baseline: Option<PathBuf>,
    timeout: u32,
}

pub(crate) struct Finished {
    pub stdout: String,
    /// From the launcher's start to its exit.
    pub seconds: f64,
    /// What the link's device counted meanwhile, in both directions. An adapter has no counter that all share,
    /// so there it is the highest number, and the ranks are given no other transport instead.
    pub link_bytes: u64,
}

impl Testbed {
    pub(crate) fn start(options: &Options) -> Result<Self> {
        if let Some(prefix) = &options.baseline {
            install::find_under(prefix, "bin/secmpi").context("--baseline takes the prefix of an installation")?;
        }
        let nodes = match &options.host {
            Some(hosts) => Nodes::remote(hosts, &options.rsh)?,
            None => Nodes::local(options)?,
        };
        let stack = Stack::find(&options.mpirun, &nodes)?;
        let allowed = [nodes.allowed_cores(0)?, nodes.allowed_cores(1)?];
        let ranks = 2 * options.ranks;
        let core = |rank: usize| {
            let (allowed, place) = (&allowed[rank % 2], if nodes.is_local() || ranks == 2 { rank } else { rank / 2 });
            allowed[place % allowed.len()]
        };
        let cores = options.cores.map_or_else(|| (0..ranks).map(core).collect(), Vec::from);
        for (core, allowed) in cores.iter().zip(&allowed) {
            ensure!(allowed.contains(core), "--cores names core {core}, but that node allows only {allowed:?}");
        }
        ensure!(!nodes.is_local() || cores[0] != cores[1], "local nodes need a core each: use two, or --host");
        let (here, daemons) = if nodes.is_local() { (ranks, 2) } else { (options.ranks, 1) };
        let lacks = |more| allowed[0].len() < here + more;
        let crowded = (lacks(daemons), lacks(if options.is_impaired() { daemons } else { 0 }));
        Ok(Self { nodes, stack, cores, crowded, baseline: options.baseline.clone(), timeout: options.timeout })
    }

    /// Whether idle ranks give up their cores, because something else of the link needs them.
    pub(crate) fn yields(&self, link: &Link) -> bool {
        if matches!(link.transport, Transport::Tunnel(_) | Transport::Private | Transport::Fabric { .. }) {
            self.crowded.0
        } else {
            self.crowded.1
        }
    }

    /// Runs `program` as every rank, in the scratch directory. A tunnel must be up already.
    pub(crate) fn run(&self, link: &Link, program: &[String]) -> Result<Finished> {
        let mut words = self.launcher(link)?;
        words.extend(["-np", &self.cores.len().to_string(), "--map-by", "node", "--bind-to", "none"].map(String::from));
        words.extend(link.settings.iter().flat_map(|setting| ["-x".into(), setting.clone()]));
        words.extend(["sh".into(), "-c".into(), self.rank_script(link), "rank".into()]);
        words.extend_from_slice(program);
        self.launch(link, words)
    }

    /// As [`Self::run`], for a program of this MPICH, over libfabric's tcp provider.
    pub(crate) fn run_under_mpich(&self, link: &Link, mpiexec: &str, program: &[String]) -> Result<Finished> {
        let mut words = if link.is_secmpi() { self.secmpi_run(link, mpiexec)? } else { self.hydra(mpiexec)? };
        let script = format!(
            "{}
             export MPIR_CVAR_CH4_NETMOD=ofi FI_PROVIDER=tcp FI_TCP_IFACE=\"$SECMPI_BENCH_DEVICE\"
             cd {} && exec taskset -c \"$core\" \"$@\"",
            self.placement(link, "PMI_RANK"),
            self.nodes.scratch
        );
        words.extend(["-np", "2", "sh", "-c", &script, "rank"].map(String::from));
        words.extend_from_slice(program);
        self.launch(link, words)
    }

    fn launch(&self, link: &Link, words: Vec<String>) -> Result<Finished> {
        let devices = link.devices(&self.nodes);
        let script = format!("exec {}", shell::join(self.in_time(words)));
        let command = match link.is_secmpi() {
            true => self.nodes.owner_command(&script),
            false => self.nodes.command(0, &format!("cd {} && {script}", self.nodes.scratch)),
        };

        let before = self.nodes.traffic(&devices[0])?;
        let start = Instant::now();
        let stdout = shell::output(command)?;
        let seconds = start.elapsed().as_secs_f64();
        let counted = self.nodes.traffic(&devices[0])?.saturating_sub(before);
        Ok(Finished { stdout, seconds, link_bytes: if link.uses_adapter() { u64::MAX } else { counted } })
    }

    /// The command, but ended after `--timeout`.
    pub(crate) fn in_time(&self, command: Vec<String>) -> Vec<String> {
        let timeout = ["timeout", "--foreground", "--kill-after=5", &self.timeout.to_string()].map(String::from);
        timeout.into_iter().chain(command).collect()
    }

    fn host_list(&self) -> String {
        self.nodes.hosts.each_ref().map(|host| format!("{host}:{}", self.cores.len() / 2)).join(",")
    }

    fn secmpi_run(&self, link: &Link, mpirun: &str) -> Result<Vec<String>> {
        let find = |file| match (link.transport, &self.baseline) {
            (Transport::Baseline, Some(prefix)) => install::find_under(prefix, file),
            _ => install::find(file),
        };
        let secmpi = find("bin/secmpi")?;
        // Attestation happens before the first message, so the level has no bearing on a link's speed.
        let policy = find("share/secmpi/policies/unattested.toml")?;
        let hosts = self.host_list();
        let mut words = vec![&secmpi, "run", "--host", &hosts, "--rsh", &self.nodes.rsh, "--policy", &policy];
        if let Transport::Sectcp { suite: Some(suite) } = link.transport {
            words.extend(["--suite", suite]);
        }
        if let Transport::Fabric { provider } = link.transport {
            words.extend(["--fabric", provider]);
        }
        words.extend(["--mpirun", mpirun]);
        Ok(words.into_iter().map(String::from).collect())
    }

    fn hydra(&self, mpiexec: &str) -> Result<Vec<String>> {
        // Hydra takes a program without arguments as its remote shell.
        let rsh = format!("{}/hydra-rsh", self.nodes.scratch);
        self.nodes.write("hydra-rsh", &format!("#!/bin/sh\nexec {} \"$@\"\n", self.nodes.rsh))?;
        self.nodes.run(0, &format!("chmod +x {rsh}"))?;
        let hosts = self.host_list();
        let device = &self.nodes.devices[0];
        let words = [mpiexec, "-launcher", "rsh", "-launcher-exec", &rsh, "-iface", device, "-hosts", &hosts];
        Ok(words.map(String::from).into())
    }

    pub(crate) fn launcher(&self, link: &Link) -> Result<Vec<String>> {
        let (rsh, mpirun) = (&self.nodes.rsh, &self.stack.mpirun);
        if link.is_secmpi() {
            return self.secmpi_run(link, mpirun);
        }
        let hosts = &self.host_list();
        let mut words = vec![mpirun, "--allow-run-as-root", "--host", hosts, "--mca", "plm_rsh_agent", rsh];
        let forced = if matches!(link.transport, Transport::Btl) { &FORCE_BTL[..] } else { &FORCE_UCX };
        words.extend(forced.iter().flat_map(|&(name, value)| ["--mca", name, value]));
        Ok(words.into_iter().map(String::from).collect())
    }

    /// Shell code that sets `core` and `SECMPI_BENCH_DEVICE` for the rank whose number is in this variable.
    fn placement(&self, link: &Link, rank_variable: &str) -> String {
        let devices = link.devices(&self.nodes);
        let choice = |(rank, core): (usize, &u32)| {
            format!("{rank}) core={core}; export SECMPI_BENCH_DEVICE={};; ", quote(&devices[rank % 2]))
        };
        let choices: String = self.cores.iter().enumerate().map(choice).collect();
        format!("case ${rank_variable} in {choices}esac")
    }

    fn rank_script(&self, link: &Link) -> String {
        let placement = self.placement(link, "OMPI_COMM_WORLD_RANK");
        // Shared memory serves the ranks of one node, as it does in a job of secmpi's.
        let within = if self.cores.len() > 2 { "sysv,self" } else { "self" };
        let path = match link.transport {
            _ if link.is_secmpi() => String::new(),
            Transport::Btl => "export OMPI_MCA_btl_tcp_if_include=\"$SECMPI_BENCH_DEVICE\"".into(),
            _ if link.uses_adapter() => format!("export UCX_TLS=ib,{within}"),
            // Local nodes share a kernel, so UCX would otherwise choose shared memory between them.
            _ => format!("export UCX_TLS=tcp,{within} UCX_NET_DEVICES=\"$SECMPI_BENCH_DEVICE\""),
        };
        let (libraries, scratch, yields) = (self.stack.environment(), &self.nodes.scratch, u8::from(self.yields(link)));
        format!(
            "{placement}
             {path}
             {libraries}
             export OMP_NUM_THREADS=1 OMPI_MCA_mpi_yield_when_idle={yields}
             cd {scratch} && exec taskset -c \"$core\" \"$@\""
        )
    }
}
