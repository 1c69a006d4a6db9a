//! Azure's confidential VMs, whose paravisor binds its vTPM's attestation key to the SNP report or TDX quote.

use crate::bytes::{Hex, Reader};
use crate::error::{Check, Refusal, require};
use crate::policy::clouds::AzureRules;
use crate::session::sha256;
use crate::verify::snp::report::{Report, at};
use crate::verify::tpm::quote::QuoteKey;
use aws_lc_rs::signature::RsaPublicKeyComponents;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use serde::Deserialize;

const SNP_REPORT: u32 = 2;
const TDX_REPORT: u32 = 4;
const TD_REPORT_BYTES: usize = 1024;
const SHA256: u32 = 1;

/// The processor's part of an HCL report.
pub(crate) enum Inner<'a> {
    Snp(&'a [u8]),
    /// A TDREPORT, which only its own platform can check, and there turn into a quote.
    Tdx(&'a [u8]),
}

/// What the processor has signed for a paravisor.
pub(crate) struct Launch {
    pub data: Hex<64>,
    pub vmpl: u32,
    /// The digest of the key that signed the launch. TDX has none.
    pub id_key: Option<Hex<48>>,
}

impl From<&Report> for Launch {
    fn from(report: &Report) -> Self {
        Self { data: report.report_data(), vmpl: report.vmpl(), id_key: Some(Hex(report.field(at::ID_KEY_DIGEST))) }
    }
}

/// The processor's report and the runtime claims of an HCL report, as it stands in the vTPM.
pub(crate) fn split(hcl_report: &[u8]) -> Result<(Inner<'_>, &[u8]), Refusal> {
    let mut reader = Reader::new("HCL report", hcl_report);
    require!(reader.take(32)?.starts_with(b"HCLA"), Format, "another header", "that of an HCL report");
    let report = reader.take(Report::BYTES)?;
    let _size_and_version = reader.take(8)?;
    let (kind, hash) = (reader.u32_le()?, reader.u32_le()?);
    let found = format_args!("an HCL report of type {kind} with hash {hash}");
    let inner = match (kind, hash) {
        (SNP_REPORT, SHA256) => Inner::Snp(report),
        (TDX_REPORT, SHA256) => Inner::Tdx(&report[..TD_REPORT_BYTES]),
        _ => return Err(Check::Format.refusal(found, "SEV-SNP (2) or TDX (4), with SHA-256 (1)")),
    };
    Ok((inner, reader.sized_le()?))
}

/// What a paravisor says of its VM.
#[derive(Debug)]
pub(crate) struct Paravisor {
    id_key: Option<Hex<48>>,
    vm: Configuration,
}

/// Older paravisors leave some of these out.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Configuration {
    tpm_enabled: bool,
    secure_boot: bool,
    console_enabled: bool,
    tpm_persisted: Option<bool>,
    #[serde(default)]
    filtered_vpci_devices_allowed: bool,
    #[serde(rename = "vmUniqueId")]
    id: String,
}

/// The vTPM's attestation key and the rest of the claims, if `launch` vouches for them.
pub(crate) fn open(claims: &[u8], launch: &Launch) -> Result<(QuoteKey, Paravisor), Refusal> {
    // The system under a paravisor can get reports too, over any claims, but not at the paravisor's own level.
    require!(launch.vmpl == 0, Vmpl, format_args!("a paravisor's claims from VMPL {}", launch.vmpl), "VMPL 0");
    let bound = launch.data.0[..] == [sha256(claims), [0; 32]].concat();
    require!(
        bound,
        Binding,
        "runtime claims that the processor's report does not cover",
        "their hash as its report data"
    );
    let claims: serde_json::Value = serde_json::from_slice(claims).unwrap_or_default();
    let key = parse_key(&claims);
    let key = key.ok_or_else(|| Check::Format.refusal("runtime claims without a usable HCLAkPub", "an RSA key"))?;
    let vm = Configuration::deserialize(&claims["vm-configuration"]).map_err(|cause| {
        Check::Format.refusal(format_args!("an unusable vm-configuration ({cause})"), "a whole one")
    })?;
    Ok((key, Paravisor { id_key: launch.id_key, vm }))
}

fn parse_key(claims: &serde_json::Value) -> Option<QuoteKey> {
    let key = claims["keys"].as_array()?.iter().find(|key| key["kid"] == "HCLAkPub" && key["kty"] == "RSA")?;
    let number = |name: &str| BASE64_URL_SAFE_NO_PAD.decode(key[name].as_str()?.trim_end_matches('=')).ok();
    Some(QuoteKey::Rsa(RsaPublicKeyComponents { n: number("n")?, e: number("e")? }))
}

impl Paravisor {
    pub fn check(&self, rules: &AzureRules) -> Result<(), Refusal> {
        let Self { id_key, vm } = self;
        if let Some(id_key) = id_key {
            let found = format_args!("a paravisor whose launch was signed by ID key {id_key}");
            require!(rules.id_keys.allows(id_key), Paravisor, found, "Microsoft's key, or one in azure.id_keys");
        }
        require!(vm.tpm_enabled, Paravisor, "a VM whose vTPM is off", "one with a vTPM");
        for (found, allowed, what, key) in [
            (!vm.secure_boot, !rules.require_secure_boot, "Secure Boot off", "require_secure_boot"),
            (vm.console_enabled, rules.allow_console, "a serial console", "allow_console"),
            (vm.tpm_persisted != Some(false), rules.allow_persisted_tpm, "stored vTPM state", "allow_persisted_tpm"),
            (vm.filtered_vpci_devices_allowed, rules.allow_pci_devices, "the host's PCI devices", "allow_pci_devices"),
        ] {
            let wanted = format_args!("one without (azure.{key})");
            require!(allowed || !found, Paravisor, format_args!("a VM with {what}"), wanted);
        }
        let listed = rules.vms.is_empty() || rules.vms.iter().any(|id| id.eq_ignore_ascii_case(&vm.id));
        require!(listed, Paravisor, format_args!("VM {}", vm.id), "one of azure.vms");
        Ok(())
    }
}
