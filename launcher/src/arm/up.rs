//! `secmpi vm up --platform hafnium`.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use secmpi_attest::Policy;
use secmpi_glue::supervisor::{StartedSupervisor, SupervisorClient};
use secmpi_hafnium::{Board, ClusterSpec, Images, Machine, NodeLayout, Primary, SignedBundle};
use secmpi_wire::Assurance;

use super::cluster::ArmCluster;
use super::installed::{FILES, NOT_BUILT};
use crate::{console, install};

const SUPERVISOR_LOG: &str = "supervisor.log";
/// How much of a console is shown after a failure whose cause is unknown.
const CONSOLE_LINES: usize = 12;
/// Of Hafnium, a kernel or an agent. Each is packed into the memory of a node.
const MAX_BINARY_SIZE: u64 = 256 << 20;

/// The part of `secmpi vm up` that only `--platform hafnium` reads.
#[derive(clap::Args)]
#[command(next_help_heading = "With --platform hafnium")]
pub(crate) struct UpOptions {
    /// Your build of the Hafnium hypervisor, as a flat binary such as hafnium.bin
    #[arg(long, value_name = "FILE", env = "HAFNIUM_IMAGE")]
    hafnium: Option<PathBuf>,
    /// Your build of the Kitten kernel with secmpi's drivers, as a flat binary such as vmlwk.bin
    #[arg(long, value_name = "FILE", env = "KITTEN_IMAGE")]
    kitten: Option<PathBuf>,
    /// A TOML file that lists the VMs of each node [default: one VM, with --vcpus cores and --memory]
    #[arg(long, value_name = "FILE")]
    description: Option<PathBuf>,
    /// The processor that QEMU emulates; it must have the random-number register RNDR
    /// [default: neoverse-v1 if QEMU has it, and otherwise max]
    #[arg(long, value_name = "MODEL")]
    cpu: Option<String>,
    /// For `secmpi bench --arm`: each instruction takes one nanosecond of the nodes' time
    #[arg(long, hide = true)]
    count_instructions: bool,
}

impl UpOptions {
    /// Whether an option is given that means nothing to other platforms. The binaries may come from the environment,
    /// and so do not count.
    pub(crate) fn any_is_given(&self) -> bool {
        self.description.is_some() || self.cpu.is_some() || self.count_instructions
    }
}

/// The first job has failed because VMs have stopped. It has a line for each cause.
#[derive(Debug, thiserror::Error)]
#[error("{}", .0.join("\n"))]
struct VmsStopped(Vec<String>);

/// Makes a cluster, and keeps it if its nodes boot, are admitted and pass the self-test.
pub(crate) fn up(directory: &Path, options: &UpOptions, nodes: u8, cores: u8, memory_mib: u32) -> Result<()> {
    let hafnium = options.hafnium.as_deref().context("give your Hafnium binary with --hafnium or HAFNIUM_IMAGE")?;
    let kitten = options.kitten.as_deref().context("give your Kitten binary with --kitten or KITTEN_IMAGE")?;
    let description = options.description.as_deref().map(secmpi_config::read_text).transpose()?;
    let description = description.unwrap_or_else(|| NodeLayout::with_one_vm(cores, memory_mib));
    let node = NodeLayout::parse(&description).context("the node's description is not valid")?;
    let bundle = pack(&node, hafnium, kitten)?;
    let vms = node.partitions().iter().map(|vm| vm.name.clone()).collect();
    let mut board = Board::new(&node, options.cpu.as_deref())?;
    if options.count_instructions {
        board.count_instructions();
    }
    let spec = ClusterSpec { board, nodes: nodes.into(), vms };

    let cluster = ArmCluster::create(directory)?;
    let booted = boot(&cluster, &spec, &bundle);
    if let Err(error) = &booted {
        let cause_is_known = error.is::<VmsStopped>();
        cluster.keep_consoles(spec.nodes, if cause_is_known { 0 } else { CONSOLE_LINES });
        cluster.take_down()?;
    }
    booted
}

fn read(path: &Path) -> Result<Vec<u8>> {
    Ok(secmpi_config::files::read_at_most(path, MAX_BINARY_SIZE)?)
}

fn installed(name: &str) -> Result<Vec<u8>> {
    read(&install::prefix()?.join(FILES).join(name)).context(NOT_BUILT)
}

fn pack(node: &NodeLayout, hafnium_file: &Path, kitten_file: &Path) -> Result<SignedBundle> {
    let (hafnium, kitten) = (&read(hafnium_file)?, &read(kitten_file)?);
    secmpi_hafnium::check_hafnium(hafnium).with_context(|| hafnium_file.display().to_string())?;
    secmpi_hafnium::check_kitten(kitten).with_context(|| kitten_file.display().to_string())?;
    let (primary_kernel, relay) = &match node.primary() {
        Primary::Kitten => (kitten.clone(), installed("kitten-relay")?),
        Primary::Linux => (installed("linux")?, installed("linux-initramfs")?),
    };
    let images =
        Images { hafnium, primary_kernel, relay, secondary_kernel: kitten, agent: &installed("kitten-agent")? };
    Ok(secmpi_hafnium::pack(node, images, &secmpi_config::owner_key()?)?)
}

/// The boards are off when this fails, and if this process is killed before they have passed the self-test.
fn boot(cluster: &ArmCluster, spec: &ClusterSpec, bundle: &SignedBundle) -> Result<()> {
    let loader = installed("secmpi-loader")?;
    let mut policy = Policy::builtin(Assurance::Simulated);
    policy.trust_arm_bundle(bundle.digest);
    for node in 1..=spec.nodes {
        let directory = cluster.board(node);
        policy.trust_simulated_arm_node(&Machine::provision(&directory)?);
        Machine::install(&directory, &loader, bundle)?;
    }

    let mut command = Command::new(install::find("libexec/secmpi/secmpi-hafnium")?);
    command.arg(serde_json::to_string(spec)?).current_dir(&cluster.state);
    command.stderr(File::create(cluster.state.join(SUPERVISOR_LOG))?);
    let (mut supervisor, vms) = StartedSupervisor::spawn(command)?;
    cluster.write(&policy.to_toml(), &vms)?;
    self_test(cluster, supervisor.client())?;
    supervisor.keep()?;
    Ok(())
}

/// Runs a job in which the VMs test their links. If it fails, this tells why VMs have stopped.
fn self_test(cluster: &ArmCluster, supervisor: &mut SupervisorClient) -> Result<()> {
    let program = install::prefix()?.join(FILES).join("kitten-self-test");
    let mut run = Command::new(std::env::current_exe()?);
    // Given the state directory, the job finds no supervisor, and so does not advise a reset, which would be no help.
    run.args(["run", "--cluster"]).arg(&cluster.state).arg(program);
    if run.stdin(Stdio::null()).status()?.success() {
        return Ok(());
    }
    let vms = supervisor.nodes()?;
    let causes = vms.iter().filter_map(|vm| Some((vm.name.as_str(), format!("stopped: {}", vm.state.stop_cause()?))));
    let causes = console::by_message(causes);
    ensure!(causes.is_empty(), VmsStopped(causes));
    bail!("its nodes have failed their first job; the lines above say how, and docs/guides/arm.md what to check")
}

impl ArmCluster {
    pub(crate) fn reset(&self, nodes: &[String]) -> Result<()> {
        ensure!(nodes.is_empty(), "its nodes are reset all at once: run the command again without their names");
        let mut supervisor = self.supervisor()?;
        let names = supervisor.nodes()?.into_iter().map(|vm| vm.name).collect();
        supervisor.reset(names)?;
        self_test(self, &mut supervisor)
    }
}
