//! The report of Azure's paravisor, and the quote that its host makes of a TDX one.

use crate::bytes::Bytes;
use crate::collect::device::{Collected, Vouching};
use crate::evidence::{SnpEvidence, TdxEvidence};
use crate::verify::azure::Inner;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use std::time::Duration;

pub(super) const REPORT: u32 = 0x0140_0001;
pub(super) const KEY: u32 = 0x8100_0003;
/// The host's service. Nothing rests on it: the verifier checks the quote. Tests must never reach it.
pub(super) const QUOTING: &str =
    if cfg!(feature = "synthetic") { "http://127.0.0.1:1/acc/tdquote" } else { "http://169.254.169.254/acc/tdquote" };
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER: u64 = 64 << 10;

pub(super) fn vouching(report: Inner, quoting: &str) -> Collected<Vouching> {
    Ok(match report {
        Inner::Snp(report) => Vouching::Snp(SnpEvidence { report: report.into(), host_table: Vec::new() }),
        Inner::Tdx(report) => {
            let quote = quote(report, quoting).map_err(|cause| format!("{quoting} gave no TDX quote: {cause}"))?;
            Vouching::Tdx(Box::new(TdxEvidence { quote, event_log: Bytes::default(), collateral: None }))
        }
    })
}

fn quote(report: &[u8], url: &str) -> Result<Bytes, Box<dyn std::error::Error>> {
    let config = ureq::Agent::config_builder().proxy(None).max_redirects(0).timeout_global(Some(TIMEOUT));
    let body = serde_json::json!({ "report": BASE64_URL_SAFE_NO_PAD.encode(report) }).to_string();
    let mut response = config.build().new_agent().post(url).content_type("application/json").send(body)?;
    let answer = response.body_mut().with_config().limit(MAX_ANSWER).read_to_vec()?;
    let answer: serde_json::Value = serde_json::from_slice(&answer)?;
    let digits = answer["quote"].as_str().ok_or("its answer holds no quote")?;
    Ok(Bytes(BASE64_URL_SAFE_NO_PAD.decode(digits.trim_end_matches('='))?))
}
