//! What a run was measured on.

use std::process::Command;

use anyhow::Result;
use serde::Serialize;

use crate::job::Testbed;
use crate::nodes::Nodes;
use crate::options::Options;
use crate::shell;

const PROCESSOR: &str = "echo \"$(LC_ALL=C lscpu | sed -n 's/^Model name: *//p' | head -n 1), $(nproc) CPUs\"";

#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Setup {
    Mpi(MpiSetup),
    Arm(ArmSetup),
}

#[derive(Default, Serialize)]
pub(crate) struct MpiSetup {
    secmpi: &'static str,
    open_mpi: String,
    ucx: Option<String>,
    pub(super) nodes: String,
    /// The processor, kernel, MTU and congestion control are the first node's.
    processor: String,
    kernel: String,
    mtu: Option<u32>,
    /// In Gbit/s.
    pub(super) rate: Option<f64>,
    congestion: String,
    cores: Vec<u32>,
    rounds: usize,
    app_rounds: usize,
    seconds: f64,
}

#[derive(Serialize)]
pub(crate) struct ArmSetup {
    secmpi: &'static str,
    emulator: String,
    /// Of the machine that emulates.
    processor: String,
    rounds: usize,
    seconds: f64,
}

impl Setup {
    pub(super) fn is_rate_limited(&self) -> bool {
        matches!(self, Self::Mpi(MpiSetup { rate: Some(_), .. }))
    }

    /// Heads the tables and every plot.
    pub(super) fn summary(&self) -> String {
        match self {
            Self::Mpi(MpiSetup { open_mpi, ucx, nodes, processor, congestion, cores, .. }) => {
                let ucx = ucx.as_deref().unwrap_or("of unknown version");
                format!("Open MPI {open_mpi}, UCX {ucx}; {} ranks in {nodes}; {congestion}; {processor}", cores.len())
            }
            Self::Arm(ArmSetup { emulator, processor, .. }) => {
                format!("EMULATED by {emulator} on {processor}: these are not an Arm board's figures")
            }
        }
    }
}

impl MpiSetup {
    pub(crate) fn of(testbed: &Testbed, options: &Options) -> Result<Self> {
        let nodes = &testbed.nodes;
        let ask = |script: &str| nodes.run(0, script).map(|answer| answer.trim().to_owned());
        Ok(Self {
            secmpi: env!("CARGO_PKG_VERSION"),
            open_mpi: testbed.stack.version.clone(),
            ucx: testbed.stack.ucx_version(nodes),
            nodes: describe_nodes(nodes, options),
            processor: ask(PROCESSOR)?,
            kernel: ask("uname -sr")?,
            mtu: ask(&format!("cat /sys/class/net/{}/mtu", nodes.devices[0])).ok().and_then(|mtu| mtu.parse().ok()),
            rate: options.rate,
            congestion: nodes
                .congestion
                .clone()
                .map_or_else(|| ask("cat /proc/sys/net/ipv4/tcp_congestion_control"), Ok)?,
            cores: testbed.cores.clone(),
            rounds: options.rounds(),
            app_rounds: options.app_rounds(),
            seconds: options.seconds(),
        })
    }
}

fn describe_nodes(nodes: &Nodes, options: &Options) -> String {
    if !nodes.is_local() {
        return nodes.hosts.join(" and ");
    }
    let [delay, loss] = [options.delay, options.loss].map(|value| value.unwrap_or(0.0));
    let wire =
        if options.is_impaired() { format!(", {delay} ms apart with {loss}% loss") } else { " on one veth".into() };
    let limit = options.rate.map(|rate| format!(", limited to {rate} Gbit/s")).unwrap_or_default();
    format!("two namespaces{wire}{limit}")
}

impl ArmSetup {
    pub(crate) fn of(options: &Options) -> Result<Self> {
        let ask = |script: &str| {
            let mut command = Command::new("sh");
            command.args(["-c", script]);
            shell::output(command).map(|answer| answer.trim().to_owned())
        };
        let version = ask("qemu-system-aarch64 --version")?;
        Ok(Self {
            secmpi: env!("CARGO_PKG_VERSION"),
            emulator: format!("QEMU {}", version.split_whitespace().nth(3).unwrap_or("of unknown version")),
            processor: ask(PROCESSOR)?,
            rounds: options.rounds(),
            seconds: options.seconds(),
        })
    }
}
