//! `secmpi vm up --platform hafnium`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use secmpi_attest::Policy;
use secmpi_hafnium::{Board, Images, Machine, Node, Primary, SignedBundle, Spec};
use secmpi_wire::Assurance;

use super::{Cluster, FILES, NOT_BUILT};
use crate::install;

/// The part of `secmpi vm up` that only `--platform hafnium` reads.
#[derive(clap::Args)]
#[command(next_help_heading = "With --platform hafnium")]
pub(crate) struct UpOptions {
    /// Your Hafnium binary
    #[arg(long, value_name = "FILE", env = "HAFNIUM_IMAGE")]
    hafnium: Option<PathBuf>,
    /// Your Kitten binary, with secmpi's drivers
    #[arg(long, value_name = "FILE", env = "KITTEN_IMAGE")]
    kitten: Option<PathBuf>,
    /// The VMs of each node, in TOML [default: one, as --vcpus and --memory say]
    #[arg(long, value_name = "FILE")]
    pub(crate) description: Option<PathBuf>,
    /// QEMU's model of the processor, which needs RNDR [default: neoverse-v1 if QEMU has it, and otherwise max]
    #[arg(long, value_name = "MODEL")]
    pub(crate) cpu: Option<String>,
}

/// Makes a cluster, and keeps it if its nodes boot, are admitted and pass the self-test.
pub(crate) fn up(directory: &Path, options: &UpOptions, nodes: u8, cores: u8, memory_mib: u32) -> Result<()> {
    let hafnium = options.hafnium.as_deref().context("give your Hafnium binary with --hafnium or HAFNIUM_IMAGE")?;
    let kitten = options.kitten.as_deref().context("give your Kitten binary with --kitten or KITTEN_IMAGE")?;
    let description = options.description.as_deref().map(secmpi_config::read_text).transpose()?;
    let description = description.unwrap_or_else(|| Node::with_one_vm(cores, memory_mib));
    let node = Node::parse(&description).context("the node's description is not valid")?;
    let bundle = pack(&node, hafnium, kitten)?;
    let vms = node.partitions().iter().map(|vm| vm.name.clone()).collect();
    let spec = Spec { board: Board::new(&node, options.cpu.as_deref())?, nodes: nodes.into(), vms };

    let cluster = Cluster::create(directory)?;
    start(&cluster, &spec, &bundle).and_then(|()| cluster.test()).or_else(|error| {
        cluster.keep_consoles(spec.nodes);
        cluster.take_down().and(Err(error))
    })
}

fn read(path: &Path) -> Result<Vec<u8>> {
    fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

fn installed(name: &str) -> Result<Vec<u8>> {
    read(&install::prefix()?.join(FILES).join(name)).context(NOT_BUILT)
}

fn pack(node: &Node, hafnium_file: &Path, kitten_file: &Path) -> Result<SignedBundle> {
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

fn start(cluster: &Cluster, spec: &Spec, bundle: &SignedBundle) -> Result<()> {
    let (mut policy, loader) = (Policy::builtin(Assurance::Simulated), installed("secmpi-loader")?);
    policy.trust_arm_bundle(bundle.digest);
    for directory in (1..=spec.nodes).map(|node| cluster.control.machine(node)) {
        policy.trust_simulated_arm_node(&Machine::provision(&directory)?);
        Machine::install(&directory, &loader, bundle)?;
    }
    let vms = cluster.control.start(&install::find("libexec/secmpi/secmpi-hafnium")?, spec)?;
    cluster.write(&policy.to_toml(), &vms)
}

impl Cluster {
    /// Runs a job in which the VMs test their links.
    fn test(&self) -> Result<()> {
        let mut run = Command::new(std::env::current_exe()?);
        run.args(["run", "--cluster"]).arg(&self.path).arg(install::prefix()?.join(FILES).join("kitten-self-test"));
        ensure!(run.stdin(Stdio::null()).status()?.success(), "its nodes have failed their first job");
        Ok(())
    }

    pub(crate) fn reset(&self, nodes: &[String]) -> Result<()> {
        ensure!(nodes.is_empty(), "its nodes are reset all at once: name none");
        self.control.reset().and_then(|()| self.test())
    }
}
