//! `secmpi attest inspect` and `verify`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use secmpi_attest::{Policy, Saved, SavedQuote, Time};
use secmpi_wire::PublicKey;

#[derive(clap::Args)]
pub(crate) struct InspectArgs {
    /// An SEV-SNP or HCL report, a TDX quote, or a NitroTPM document: binary, hex or base64
    #[arg(long, value_name = "FILE")]
    report: PathBuf,
    #[command(flatten)]
    certificates: Certificates,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("evidence").args(["report", "quote", "replay"]).multiple(true).required(true)))]
pub(crate) struct VerifyArgs {
    /// Appraise against this policy [default with --replay: the one in that file]
    #[arg(long, value_name = "FILE", required_unless_present = "replay")]
    policy: Option<PathBuf>,
    /// Appraise each node in a file from `secmpi doctor --report` or `secmpi cloud up`
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["report", "quote", "crl", "Certificates", "nonce", "owners", "json"])]
    replay: Option<PathBuf>,
    #[command(flatten)]
    files: Files,
    /// Require this in the quote or, without one, at the start of the report data
    #[arg(long, value_name = "HEX", value_parser = parse_nonce)]
    nonce: Option<Nonce>,
    /// Require that the node was started for exactly these owners; repeat it for each
    #[arg(long = "owner", value_name = "KEY")]
    owners: Vec<PublicKey>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Certificates {
    /// The VCEK or VLEK that signed the report: DER or PEM
    #[arg(long, value_name = "FILE")]
    vek: Option<PathBuf>,
    /// AMD's chain or a bundle; a VLEK needs the ASVK from it
    #[arg(long, value_name = "FILE")]
    chain: Vec<PathBuf>,
    /// Intel's collateral for a TDX quote: dcap-qvl's JSON, or a bundle
    #[arg(long, value_name = "FILE")]
    collateral: Option<PathBuf>,
    /// The event log of the provider's vTPM or, without one, of the TDX guest (CCEL)
    #[arg(long, value_name = "FILE")]
    event_log: Option<PathBuf>,
    /// Check as of this date, such as 2026-07-01 or 2026-07-01T12:00:00Z [default: now]
    #[arg(long, value_name = "DATE")]
    at: Option<Time>,
}

/// The saved evidence of one node.
#[derive(clap::Args)]
pub(crate) struct Files {
    /// An SEV-SNP or HCL report, a TDX quote, or a NitroTPM document: binary, hex or base64
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    certificates: Certificates,
    /// AMD's revocation list
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// A vTPM's quote of all SHA-256 PCRs (TPMS_ATTEST)
    #[arg(long, value_name = "FILE", requires_all = ["signature", "pcrs"])]
    quote: Option<PathBuf>,
    /// The quote's signature
    #[arg(long, value_name = "FILE", requires = "quote")]
    signature: Option<PathBuf>,
    /// The 24 quoted values: one after another, or as tpm2_quote writes them
    #[arg(long, value_name = "FILE", requires = "quote")]
    pcrs: Option<PathBuf>,
    /// The cloud provider's certificate of the quote's key, and perhaps its chain
    #[arg(long, value_name = "FILE", requires = "quote")]
    ak_cert: Option<PathBuf>,
    /// Azure's HCL report, of which --report is the TDX quote
    #[arg(long, value_name = "FILE", requires_all = ["report", "quote"])]
    hcl_report: Option<PathBuf>,
}

#[derive(Clone)]
struct Nonce(Vec<u8>);

fn parse_nonce(text: &str) -> Result<Nonce> {
    let bytes = hex::decode(text.strip_prefix("0x").unwrap_or(text))?;
    ensure!((1..=64).contains(&bytes.len()), "a nonce has 1 to 64 bytes");
    Ok(Nonce(bytes))
}

impl Certificates {
    fn paths(&self) -> impl Iterator<Item = PathBuf> {
        self.vek.iter().chain(&self.chain).chain(&self.collateral).cloned()
    }

    fn at(&self) -> Time {
        self.at.unwrap_or_else(Time::now)
    }
}

impl Files {
    pub fn saved(&self) -> Saved {
        let quote = self.quote.clone().zip(self.signature.clone()).zip(self.pcrs.clone());
        let certificate = self.ak_cert.clone();
        Saved {
            report: self.report.clone(),
            hcl_report: self.hcl_report.clone(),
            event_log: self.certificates.event_log.clone(),
            certificates: self.certificates.paths().chain(self.crl.iter().cloned()).collect(),
            quote: quote.map(|((message, signature), pcrs)| SavedQuote { message, signature, pcrs, certificate }),
        }
    }

    pub fn at(&self) -> Time {
        self.certificates.at()
    }
}

pub(super) fn inspect(InspectArgs { report, certificates, json }: &InspectArgs) -> Result<String> {
    let saved = Saved {
        report: Some(report.clone()),
        certificates: certificates.paths().collect(),
        event_log: certificates.event_log.clone(),
        ..Saved::default()
    };
    let inspection = saved.inspect(certificates.at())?;
    if *json {
        return Ok(serde_json::to_string_pretty(&inspection)?);
    }
    Ok(format!(
        "{inspection}\nThe report is genuine. Whether to trust its guest, `secmpi attest verify` decides by a policy."
    ))
}

pub(super) fn verify(args: &VerifyArgs) -> Result<String> {
    if let Some(report) = &args.replay {
        return crate::doctor::replay(report, args.policy.as_deref());
    }
    let policy = Policy::load(args.policy.as_deref().context("name the policy with --policy")?)?;
    let nonce = args.nonce.as_ref().map(|nonce| &nonce.0[..]);
    let finding = args.files.saved().verify(&policy, nonce, &args.owners, args.files.at())?;
    if args.json {
        return Ok(serde_json::to_string_pretty(&finding)?);
    }
    let mut text = format!("accepted as {finding}");
    if !finding.not_checked.is_empty() {
        text += &format!("\nnot checked: {} (see --nonce and --owner)", finding.not_checked.join(", "));
    }
    Ok(text)
}
