//! `secmpi policy init`.

use std::ffi::OsString;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use secmpi_attest::{Covers, Draft, Policy, Survey, owner_key};
use secmpi_wire::JobId;

use crate::attest::evidence::Files;
use crate::nodes::{Links, Purpose, Route};
use crate::{console, external};

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").args(["image", "node", "report", "quote"]).multiple(true).required(true)))]
pub(crate) struct Args {
    /// Predict the measurements of this image from `secmpi image build`
    #[arg(long, value_name = "DIR", conflicts_with_all = ["node", "report", "quote", "Observed"])]
    image: Option<PathBuf>,
    /// Take the measurements of the node whose agent listens here
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with_all = ["report", "quote"])]
    node: Option<String>,
    /// Write the policy to this new file [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// With --image: options for `secmpi image measure`, such as --snp-firmware and --vcpus for SEV-SNP
    #[arg(last = true, value_name = "OPTIONS", requires = "image")]
    measure: Vec<OsString>,
    #[command(flatten, next_help_heading = "With a node or saved evidence")]
    observed: Observed,
    #[command(flatten, next_help_heading = "Saved evidence")]
    files: Files,
}

#[derive(clap::Args)]
struct Observed {
    /// Give the image this name [default: image]
    #[arg(long)]
    name: Option<String>,
    /// Say what the SEV-SNP measurement covers; kernel includes initrd and command line [default: firmware]
    #[arg(long, value_name = "WHAT", value_parser = covers())]
    covers: Option<Covers>,
    /// Trust this maker of hardware TPMs
    #[arg(long, value_name = "FILE")]
    tpm_root: Vec<PathBuf>,
    /// Trust this cloud's certificates of attestation keys
    #[arg(long, value_name = "FILE")]
    provider_root: Vec<PathBuf>,
    /// Trust this authority of software TPMs
    #[arg(long, value_name = "FILE")]
    simulated_root: Vec<PathBuf>,
    /// Take AMD's certificates from this bundle
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Ask this service for AMD's certificates [default: ask none]
    #[arg(long, value_name = "URL")]
    key_service: Option<String>,
}

fn covers() -> impl TypedValueParser<Value = Covers> {
    PossibleValuesParser::new(["kernel", "firmware"])
        .map(|what| if what == "kernel" { Covers::Kernel } else { Covers::Firmware })
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let text = match (&args.image, &args.node) {
        (Some(image), _) => external::measure_image(image, &args.measure)?,
        (_, Some(address)) => {
            let draft = ask_node(&args.observed.survey(), address).with_context(|| format!("node {address}"))?;
            for owner in &draft.co_owners {
                let advice = "remove it from co_owners unless you trust whoever holds it";
                console::note(format_args!(
                    "warning: the node also obeys {owner}, and the draft allows that: {advice}"
                ));
            }
            draft.to_toml()
        }
        _ => args.observed.survey().saved(&args.files.saved(), args.files.at())?.to_toml(),
    };
    if args.image.is_none() {
        console::note(
            "this draft accepts whatever that node runs: use it only if you know that node, and the way to it, to be sound",
        );
    }
    Policy::parse(&text).iter().for_each(super::warn);
    let Some(path) = &args.out else { return Ok(console::print_result(&text)?) };
    let written = std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write the new file {}", path.display()))?;
    Ok(ExitCode::SUCCESS)
}

impl Observed {
    fn survey(&self) -> Survey {
        Survey {
            name: self.name.clone().unwrap_or_else(|| "image".into()),
            covers: self.covers,
            roots: self.tpm_root.clone(),
            provider_roots: self.provider_root.clone(),
            simulated_roots: self.simulated_root.clone(),
            bundle: self.bundle.clone(),
            key_service: self.key_service.clone(),
        }
    }
}

fn ask_node(survey: &Survey, address: &str) -> Result<Draft> {
    // The survey may wait for a key service, so it stays outside the runtime.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let (links, job) = (Links::new(owner_key()?), JobId::random());
    let purpose = Purpose::NewJob { ports: None, detach: false };
    let link = runtime.block_on(links.open(address, &Route::standing(address), purpose))?;
    survey.node(&link.session(job), |request| runtime.block_on(link.ask(job, &request)))
}
