//! `secmpi attest inspect` and `verify`.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use secmpi_attest::{Policy, Saved, SavedQuote, Time};
use secmpi_wire::PublicKey;

#[derive(clap::Args)]
pub(crate) struct InspectArgs {
    /// Read the evidence from this file. It may be an SEV-SNP report, Azure's HCL report, a TDX quote or a NitroTPM
    /// document, in binary, hex or base64
    #[arg(long, value_name = "FILE")]
    report: PathBuf,
    #[command(flatten)]
    certificates: Certificates,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("evidence").args(["report", "quote", "replay"]).multiple(true).required(true)))]
pub(crate) struct VerifyArgs {
    /// Check the evidence against the policy in this file [default with --replay: the policy that was saved with the
    /// evidence]
    #[arg(long, value_name = "FILE", required_unless_present = "replay")]
    policy: Option<PathBuf>,
    /// Check each node's evidence in this file, which `secmpi doctor --report` or `secmpi cloud up` wrote
    #[arg(long, value_name = "FILE")]
    #[arg(conflicts_with_all = ["report", "quote", "crl", "Certificates", "nonce", "owners", "json"])]
    replay: Option<PathBuf>,
    #[command(flatten)]
    files: Files,
    /// Require that the evidence was made for this nonce. It must be in the TPM's quote or, if there is none, at the
    /// start of the report's data
    #[arg(long, value_name = "HEX", value_parser = parse_nonce)]
    nonce: Option<Nonce>,
    /// Require that the node was started for exactly these owners. Repeat it for each owner's public key
    #[arg(long = "owner", value_name = "KEY")]
    owners: Vec<PublicKey>,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
struct Certificates {
    /// Read the certificate of the AMD key that signed the report (a VCEK or VLEK) from this file, in DER or PEM
    #[arg(long, value_name = "FILE")]
    vek: Option<PathBuf>,
    /// Read AMD's certificate chain from this file or bundle. A VLEK needs the ASVK certificate in it
    #[arg(long, value_name = "FILE")]
    chain: Vec<PathBuf>,
    /// Read Intel's certificates and lists for a TDX quote (its collateral) from this file, which is a bundle or
    /// dcap-qvl's JSON
    #[arg(long, value_name = "FILE")]
    collateral: Option<PathBuf>,
    /// Read the boot's event log from this file. It is that of the cloud's virtual TPM or, if there is none, that of
    /// the TDX guest (CCEL)
    #[arg(long, value_name = "FILE")]
    event_log: Option<PathBuf>,
    /// Check as of this date, such as 2026-07-01 or 2026-07-01T12:00:00Z [default: now]
    #[arg(long, value_name = "DATE")]
    at: Option<Time>,
}

/// The saved evidence of one node.
#[derive(clap::Args)]
pub(crate) struct Files {
    /// Read the evidence from this file. It may be an SEV-SNP report, Azure's HCL report, a TDX quote or a NitroTPM
    /// document, in binary, hex or base64
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    #[command(flatten)]
    certificates: Certificates,
    /// Read AMD's list of revoked certificates from this file
    #[arg(long, value_name = "FILE")]
    crl: Vec<PathBuf>,
    /// Read a virtual TPM's quote from this file. A quote is a signed summary (TPMS_ATTEST) of its registers, and must
    /// cover all SHA-256 PCRs
    #[arg(long, value_name = "FILE", requires_all = ["signature", "pcrs"])]
    quote: Option<PathBuf>,
    /// Read the quote's signature from this file
    #[arg(long, value_name = "FILE", requires = "quote")]
    signature: Option<PathBuf>,
    /// Read the values of the 24 quoted registers from this file, either one after another or as tpm2_quote writes them
    #[arg(long, value_name = "FILE", requires = "quote")]
    pcrs: Option<PathBuf>,
    /// Read the cloud's certificate of the key that signed the quote from this file, which may also hold its chain
    #[arg(long, value_name = "FILE", requires = "quote")]
    ak_cert: Option<PathBuf>,
    /// Read Azure's HCL report from this file, when --report is the TDX quote of that report
    #[arg(long, value_name = "FILE", requires_all = ["report", "quote"])]
    hcl_report: Option<PathBuf>,
}

#[derive(Clone)]
struct Nonce(Vec<u8>);

fn parse_nonce(text: &str) -> Result<Nonce> {
    let bytes = hex::decode(text.strip_prefix("0x").unwrap_or(text))?;
    ensure!((1..=64).contains(&bytes.len()), "a nonce must have 1 to 64 bytes, written in hex");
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
        "{inspection}\nThe report is genuine. To decide whether to trust its guest, check it against a policy with \
         `secmpi attest verify`."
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
