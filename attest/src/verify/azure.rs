//! Azure's confidential VMs, whose paravisor binds its vTPM's attestation key to the SNP report.

use crate::bytes::Reader;
use crate::error::{Check, Refusal, require};
use crate::session::sha256;
use crate::verify::snp::report::Report;
use crate::verify::tpm::quote::QuoteKey;
use aws_lc_rs::signature::RsaPublicKeyComponents;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};

const SNP_REPORT: u32 = 2;
const SHA256: u32 = 1;

/// The SNP report and the runtime claims of an HCL report, as it stands in the vTPM.
pub(crate) fn split(hcl_report: &[u8]) -> Result<(&[u8], &[u8]), Refusal> {
    let mut reader = Reader::new("HCL report", hcl_report);
    require!(reader.take(32)?.starts_with(b"HCLA"), Format, "another header", "that of an HCL report");
    let report = reader.take(Report::BYTES)?;
    let _size_and_version = reader.take(8)?;
    let (kind, hash) = (reader.u32_le()?, reader.u32_le()?);
    let found = format_args!("an HCL report of type {kind} with hash {hash}");
    require!((kind, hash) == (SNP_REPORT, SHA256), Format, found, "SEV-SNP (2) with SHA-256 (1)");
    Ok((report, reader.sized_le()?))
}

/// The vTPM's attestation key, if `report` vouches for the claims that name it.
pub(crate) fn attestation_key(claims: &[u8], report: &Report) -> Result<QuoteKey, Refusal> {
    // The system under a paravisor can get reports too, over any claims, but not at the paravisor's own level.
    require!(report.vmpl() == 0, Vmpl, format_args!("a paravisor's claims from VMPL {}", report.vmpl()), "VMPL 0");
    let bound = report.report_data().0[..] == [sha256(claims), [0; 32]].concat();
    require!(bound, Binding, "runtime claims that the SNP report does not cover", "their hash as its report data");
    parse_key(claims).ok_or_else(|| Check::Format.refusal("runtime claims without a usable HCLAkPub", "an RSA key"))
}

fn parse_key(claims: &[u8]) -> Option<QuoteKey> {
    let claims: serde_json::Value = serde_json::from_slice(claims).ok()?;
    let key = claims["keys"].as_array()?.iter().find(|key| key["kid"] == "HCLAkPub" && key["kty"] == "RSA")?;
    let number = |name: &str| BASE64_URL_SAFE_NO_PAD.decode(key[name].as_str()?.trim_end_matches('=')).ok();
    Some(QuoteKey::Rsa(RsaPublicKeyComponents { n: number("n")?, e: number("e")? }))
}
