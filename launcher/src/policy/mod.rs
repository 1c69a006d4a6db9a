//! `secmpi policy`: drafts and checks policies.

mod init;
mod warnings;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use secmpi_attest::Policy;

use crate::console;
use warnings::warn;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Draft a commented policy from an image, running nodes or saved evidence
    Init(Box<init::Args>),
    /// Check a policy and the files that it names for mistakes
    Check {
        /// The policy to check
        #[arg(value_name = "FILE")]
        policy: PathBuf,
    },
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Init(args) => init::run(&args),
        Command::Check { policy } => check(&Policy::load(&policy)?),
    }
}

fn check(policy: &Policy) -> Result<ExitCode> {
    policy.check_bundle()?;
    warn(policy);
    let images = policy.images();
    let mut text =
        format!("the policy is valid: minimum {}, {}", policy.minimum(), console::counted(images.len(), "image"));
    for image in images {
        text += &format!("\nimage \"{}\"", image.name);
        text.extend(image.snp_measurements.iter().map(|digest| format!("\n  SNP     {}", hex::encode(digest))));
        if let Some(tdx) = &image.tdx {
            text.extend(tdx.measurements.iter().map(|digest| format!("\n  MRTD    {}", hex::encode(digest))));
            text.extend(tdx.rtmrs.iter().map(|(index, value)| format!("\n  RTMR {index:<3}{}", hex::encode(value))));
        }
        let pcrs = image.pcrs.iter().map(|(index, value)| (index, hex::encode(value)));
        let pcrs = pcrs.chain(image.nitro_pcrs.iter().map(|(index, value)| (index, hex::encode(value))));
        text.extend(pcrs.map(|(index, value)| format!("\n  PCR {index:<4}{value}")));
    }
    Ok(console::print_result(&text)?)
}
