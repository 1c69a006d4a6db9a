//! `secmpi attest`: evidence in files, the vendors' certificates, and the service for a team.

mod collect;
pub(crate) mod evidence;
mod service;
pub(crate) mod visit;

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use secmpi_attest::{Bundle, Product, Time, owners_digest};
use secmpi_config::owner_key;
use secmpi_wire::PublicKey;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Check that saved evidence is genuine, and print what it says
    Inspect(evidence::InspectArgs),
    /// Check saved evidence against a policy
    Verify(evidence::VerifyArgs),
    /// Save the reports of running nodes, so that `secmpi attest bundle` can use them on another machine
    Collect(collect::Args),
    /// Gather the certificates of AMD or Intel in one file, so that evidence can be checked offline
    Bundle(BundleArgs),
    /// Print the public key by which nodes know you as a job's owner. The key is made on first use
    Key,
    /// Print the digest of the owners' keys that a VM must be started with, as its SEV-SNP host data or at the start of
    /// its TDX MRCONFIGID
    HostData {
        /// The public key of every owner of the node [default: your own]
        #[arg(value_name = "KEY")]
        owners: Vec<PublicKey>,
    },
    /// Run an attestation service, which admits the nodes of a whole team by one policy
    Serve(service::ServeArgs),
    /// Check that the audit log of an attestation service has not been changed
    Log(service::LogArgs),
}

#[derive(clap::Args)]
pub(crate) struct BundleArgs {
    /// Write the bundle to this file. If it exists, its certificates are kept
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Include what is needed to check these SEV-SNP reports or TDX quotes
    #[arg(long = "report", value_name = "FILE", num_args = 1..)]
    reports: Vec<PathBuf>,
    /// Include AMD's certificate chains and revocation lists for these processors: milan, genoa or turin
    #[arg(long = "product", value_name = "NAME", value_delimiter = ',', requires = "key_service")]
    products: Vec<Product>,
    /// Include the certificates and revocation lists in these files (DER or PEM), or Intel's collateral in dcap-qvl's
    /// JSON
    #[arg(long = "add", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// Download what is missing from this key service, such as https://kdsintf.amd.com [default: download nothing]
    #[arg(long, value_name = "URL")]
    key_service: Option<String>,
}

pub(crate) fn run(command: Command) -> Result<ExitCode> {
    let output = match command {
        Command::Inspect(args) => evidence::inspect(&args)?,
        Command::Verify(args) => evidence::verify(&args)?,
        Command::Bundle(BundleArgs { out, reports, products, files, key_service }) => {
            Bundle { reports, products, files, key_service }.write(&out, Time::now())?.join("\n")
        }
        Command::Collect(args) => collect::run(&args)?,
        Command::Key => owner_key()?.public().to_string(),
        Command::HostData { owners } if owners.is_empty() => hex::encode(owners_digest(&[owner_key()?.public()])),
        Command::HostData { owners } => hex::encode(owners_digest(&owners)),
        Command::Serve(args) => return service::serve(args),
        Command::Log(args) => service::log(&args)?,
    };
    Ok(crate::console::print_result(&output)?)
}
