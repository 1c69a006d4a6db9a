//! `secmpi policy init`.

use std::ffi::OsString;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::builder::{PossibleValue, PossibleValuesParser, TypedValueParser};
use secmpi_attest::{Covers, Draft, Policy, Survey};

use super::warnings::warn;
use crate::attest::evidence::Files;
use crate::attest::visit::{Visited, visit};
use crate::nodes::Route;
use crate::{console, external};

/// A launch digest depends on the number of vCPUs, so a policy lists one for each size of guest.
const USUAL_VCPUS: &str = "1,2,4,8,16,32,64,128";

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source").args(["image", "node", "report", "quote"]).multiple(true).conflicts_with("nodes")))]
pub(crate) struct Args {
    /// Admit the image in this directory, which `secmpi image build` wrote
    #[arg(long, value_name = "DIR", conflicts_with_all = ["node", "report", "quote", "Observed"])]
    image: Option<PathBuf>,
    /// Admit whatever runs on the node whose agent listens at this address
    #[arg(long, value_name = "HOST[:PORT]", conflicts_with_all = ["report", "quote"])]
    node: Option<String>,
    /// Write the policy to this new file [default: standard output]
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
    /// With --image, pass these options to `secmpi image measure` [default: --vcpus 1,2,4,8,16,32,64,128, for SEV-SNP]
    #[arg(last = true, value_name = "OPTIONS", requires = "image")]
    measure: Vec<OsString>,
    #[command(flatten)]
    nodes: Visited,
    #[command(flatten, next_help_heading = "With nodes or saved evidence")]
    observed: Observed,
    #[command(flatten, next_help_heading = "Saved evidence")]
    files: Files,
}

#[derive(clap::Args)]
struct Observed {
    /// Give the image this name in the policy [default: image]
    #[arg(long)]
    name: Option<String>,
    /// State which of the node's software the hash that its processor takes at launch covers [default: firmware; kernel
    /// for TDX without a TPM]
    #[arg(long, value_name = "WHAT", value_parser = covers())]
    covers: Option<Covers>,
    /// Trust the hardware TPMs of the maker whose root certificate is in this file
    #[arg(long, value_name = "FILE")]
    tpm_root: Vec<PathBuf>,
    /// Trust the virtual TPMs of the cloud whose root certificate is in this file
    #[arg(long, value_name = "FILE")]
    provider_root: Vec<PathBuf>,
    /// Trust the software TPMs of the authority whose root certificate is in this file
    #[arg(long, value_name = "FILE")]
    simulated_root: Vec<PathBuf>,
    /// Take the certificates of AMD or Intel from this file, which `secmpi attest bundle` wrote
    #[arg(long, value_name = "FILE")]
    bundle: Option<PathBuf>,
    /// Download the certificates of AMD or Intel from this key service [default: the vendor's own service, unless you
    /// give --bundle or saved evidence]
    #[arg(long, value_name = "URL")]
    key_service: Option<String>,
}

fn covers() -> impl TypedValueParser<Value = Covers> {
    let kernel = PossibleValue::new("kernel").help("It covers the firmware, kernel, initrd and command line");
    let firmware = PossibleValue::new("firmware").help("It covers the firmware alone");
    PossibleValuesParser::new([kernel, firmware])
        .map(|what| if what == "kernel" { Covers::Kernel } else { Covers::Firmware })
}

pub(super) fn run(args: &Args) -> Result<ExitCode> {
    let (survey, saved) = (args.observed.survey(), args.files.saved());
    let text = match (&args.image, &args.node) {
        (Some(image), _) => predict(image, &args.measure)?,
        (_, Some(address)) => ask_nodes(&survey, &[(address.clone(), Route::standing(address))])?.to_toml(),
        _ if saved.report.is_some() || saved.quote.is_some() => survey.saved(&saved, args.files.at())?.to_toml(),
        _ => {
            let routes = args.nodes.routes().context(
                "cannot ask nodes for their measurements, which is the default without --image, --node, --report or \
                 --quote",
            )?;
            ask_nodes(&survey, &routes)?.to_toml()
        }
    };
    if args.image.is_none() {
        console::note(
            "this draft accepts whatever those nodes run now: use it only if you know that nobody has tampered with \
             them, or with the network on the way to them",
        );
    }
    Policy::parse(&text).iter().for_each(warn);
    let Some(path) = &args.out else { return Ok(console::print_result(&text)?) };
    let written = std::fs::File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write the new file {}", path.display()))?;
    Ok(ExitCode::SUCCESS)
}

/// Without options, the policy is for SEV-SNP guests that `secmpi vm up` starts.
fn predict(image: &Path, options: &[OsString]) -> Result<String> {
    if !options.is_empty() {
        return external::measure_image(image, options);
    }
    let policy = external::measure_image(image, &["--vcpus".into(), USUAL_VCPUS.into()])?;
    console::note(format_args!(
        "this policy admits SEV-SNP guests with {USUAL_VCPUS} vCPUs; for others, end the command with `-- --vcpus N`"
    ));
    Ok(policy)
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

fn ask_nodes(survey: &Survey, routes: &[(String, Route)]) -> Result<Draft> {
    let mut drafts = routes.iter().map(|(name, route)| {
        let draft = visit(name, route, |session, ask| survey.node(session, ask))?;
        for owner in &draft.co_owners {
            let advice = "remove it from co_owners unless you trust whoever holds it";
            console::note(format_args!("warning: {name} also obeys {owner}, and the draft allows that: {advice}"));
        }
        anyhow::Ok(draft)
    });
    let mut all = drafts.next().context("there is no node to ask")??;
    for draft in drafts {
        all.merge(draft?);
    }
    Ok(all)
}
