//! The options of `secmpi run --slurm` that put its job into VMs.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};

use crate::vm::options::{Options, Platform, mebibytes};

#[derive(clap::Args, Clone, Default)]
#[command(next_help_heading = "Running a submitted job in enclave VMs")]
pub(crate) struct ImageArgs {
    /// With --slurm, run the job in one VM on each allocated node, booted from the image in this directory, which
    /// `secmpi image build` wrote. Unless you give --policy, only VMs that prove to run this image get the job
    #[arg(long, value_name = "DIR", requires = "login")]
    pub image: Option<PathBuf>,
    /// Choose what protects the VMs and proves what they run [default: snp]
    #[arg(long, value_enum, requires = "image")]
    platform: Option<Protection>,
    /// Give each VM this much memory, such as 512M or 32G [default: nearly all that Slurm has allocated on its node, or
    /// 1G if Slurm states no amount]
    #[arg(long, value_name = "SIZE", requires = "image", value_parser = mebibytes)]
    pub(super) memory: Option<u32>,
    /// Run this QEMU on the nodes [default: qemu-system-x86_64 in their PATH]
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    qemu: Option<PathBuf>,
    /// Give up on a VM that is not ready after this long [default: 600]
    #[arg(long, value_name = "SECONDS", requires = "image", value_parser = value_parser!(u32).range(1..))]
    boot_timeout: Option<u32>,
}

#[derive(Clone, Copy, ValueEnum)]
enum Protection {
    /// Use AMD SEV-SNP, which gives the level `confidential`
    Snp,
    /// Use a software TPM, which gives the level `simulated` and hides nothing from the nodes
    Tpm,
}

#[derive(Parser)]
struct VmUp {
    #[command(flatten)]
    options: Options,
}

impl ImageArgs {
    /// The options with which `secmpi vm up` would start the same VMs.
    pub(super) fn as_for_vm_up(&self) -> Result<Options> {
        let defaults = VmUp::try_parse_from(["secmpi"])?.options;
        let platform = match self.platform {
            Some(Protection::Tpm) => Platform::Tpm,
            Some(Protection::Snp) | None => Platform::Snp,
        };
        Ok(Options {
            image: self.image.clone(),
            platform,
            qemu: self.qemu.clone().unwrap_or(defaults.qemu),
            boot_timeout: self.boot_timeout.unwrap_or(defaults.boot_timeout),
            ..defaults
        })
    }
}
