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
    /// Check that a report, quote or document is genuine, and print what it says
    Inspect(evidence::InspectArgs),
    /// Appraise saved evidence against a policy
    Verify(evidence::VerifyArgs),
    /// Save the reports of running nodes, from which a bundle can be made elsewhere
    Collect(collect::Args),
    /// Gather AMD's certificates and Intel's collateral in a file, for use offline
    Bundle(BundleArgs),
    /// Print your public key as an owner, making the key on first use
    Key,
    /// Print the SEV-SNP host data, or the start of TDX's MRCONFIGID, that names a node's owners
    HostData {
        /// Every key that the node's agent obeys [default: yours]
        #[arg(value_name = "KEY")]
        owners: Vec<PublicKey>,
    },
    /// Run an attestation service for a team
    Serve(service::ServeArgs),
    /// Check the audit log of a service
    Log(service::LogArgs),
}

#[derive(clap::Args)]
pub(crate) struct BundleArgs {
    /// Write this bundle; one that exists keeps its certificates
    #[arg(long, value_name = "FILE")]
    out: PathBuf,
    /// Include what is needed to check these SEV-SNP reports or TDX quotes
    #[arg(long = "report", value_name = "FILE", num_args = 1..)]
    reports: Vec<PathBuf>,
    /// Include the chains and revocation lists of milan, genoa or turin
    #[arg(long = "product", value_name = "NAME", value_delimiter = ',', requires = "key_service")]
    products: Vec<Product>,
    /// Include these certificates and revocation lists (DER or PEM), or dcap-qvl's collateral
    #[arg(long = "add", value_name = "FILE", num_args = 1..)]
    files: Vec<PathBuf>,
    /// Ask this service, such as https://kdsintf.amd.com, for what is missing [default: ask none]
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
