//! Intel TDX quotes. `dcap-qvl` checks their signatures, their chains and Intel's verdict on the platform.

mod attributes;
pub(crate) mod collateral;
mod library;

use crate::bytes::Hex;
use crate::error::{Check, Refusal, one_of, require};
use crate::evidence::TdxEvidence;
use crate::policy::rules::Rules;
use crate::policy::tdx::TdxRules;
use crate::time::Time;
use crate::verify::claims::{Challenge, Claims};
use crate::verify::tpm::event_log;
use anyhow::Context;
use collateral::Family;
use dcap_qvl::intel::{extract_cert_chain, parse_pck_extension_with};
use dcap_qvl::quote::{Quote, TDReport10};
use dcap_qvl::verify::QuoteVerifier;
use library::Ours;

/// In place of Intel's verdict, which the library withholds for a guest whose attributes it refuses. No policy can list it.
const NOT_RATED: &str = "NotRated";

/// What a quote that Intel's hardware signed says.
#[derive(Debug)]
pub(crate) struct TrustDomain {
    pub version: u8,
    pub report: TDReport10,
    pub family: Family,
    /// The platform's PPID.
    pub chip: Hex<16>,
    /// The digest of the service TDs that are bound to it, if any are.
    pub service_td: Option<Hex<48>>,
    pub tcb_status: String,
    pub advisories: Vec<String>,
}

impl TrustDomain {
    pub fn verify(evidence: &TdxEvidence, rules: &Rules, at: Time) -> Result<Self, Refusal> {
        let family = Family::of(&evidence.quote)?;
        let collateral = evidence.collateral.clone();
        let collateral = collateral.ok_or_else(|| Check::Chain.refusal("a TDX quote alone", "Intel's collateral"))?;
        if let Some(valid) = collateral.validity() {
            let found = format_args!("collateral that is valid from {} and expired at {}", valid.start, valid.end);
            require!(at < valid.end, Validity, found, format_args!("some that is valid at {at}"));
            let found = format_args!("collateral that is not valid before {}", valid.start);
            require!(at >= valid.start, Validity, found, format_args!("some that is valid at {at}"));
        }
        let root = collateral.root(rules);
        let root = root.ok_or_else(|| Check::Chain.refusal("collateral from another authority", "Intel's"))?;
        // The quote of a debug guest, or of one with a service TD, is genuine too. `check` refuses it.
        let verifier = QuoteVerifier::<Ours>::new_with_config(root.der).allow_debug(true).allow_service_td(true);
        let (tcb_status, advisories) = match verifier.verify(&evidence.quote, &collateral.for_library(), at.0) {
            Ok(verified) => (verified.status, verified.advisory_ids),
            Err(error) if attributes::is_only_objection(&error) => (NOT_RATED.to_owned(), Vec::new()),
            Err(error) => return Err(refusal(error)),
        };
        let quote = Quote::parse(&evidence.quote).map_err(refusal)?;
        let Some(&report) = quote.report.as_td10() else {
            return Err(Check::Format.refusal("the quote of an SGX enclave", "one of TDX"));
        };
        let service_td = quote.report.as_td15().map(|report| Hex(report.mr_service_td));
        let service_td = service_td.filter(|digest| digest.0 != [0; 48]);
        let chip = platform_id(&quote).map_err(refusal)?;
        let domain = Self { version: evidence.quote[0], report, family, chip, service_td, tcb_status, advisories };
        if !evidence.event_log.is_empty() {
            event_log::check_rtmrs(&evidence.event_log, &domain.rtmrs())?;
        }
        Ok(domain)
    }

    pub fn rtmrs(&self) -> [Hex<48>; 4] {
        [self.report.rt_mr0, self.report.rt_mr1, self.report.rt_mr2, self.report.rt_mr3].map(Hex)
    }

    /// The first byte of its attributes holds all that lets the host look inside: debugging, and profiling.
    pub fn is_debug(&self) -> bool {
        self.report.td_attributes[0] != 0
    }

    pub fn claims(&self) -> Claims {
        let registers = [Hex(self.report.mr_td)].into_iter().chain(self.rtmrs());
        Claims {
            challenge: Some(Challenge::Report(Hex(self.report.report_data))),
            chip: Some(self.chip.0[..].into()),
            measurements: registers.map(|value| value.0[..].into()).collect(),
        }
    }

    /// `must_be_listed` says that the node's level rests on who runs its platform.
    pub fn check(&self, rules: &TdxRules, must_be_listed: bool) -> Result<(), Refusal> {
        let found = format_args!(
            "a debug guest, whose memory the host can read (attributes {})",
            Hex(self.report.td_attributes)
        );
        require!(!self.is_debug(), Debug, found, "debugging and profiling off");
        attributes::check(self.report.td_attributes, self.service_td)?;
        let accepted: Vec<String> = rules.tcb_statuses.iter().map(|status| format!("{status:?}")).collect();
        let found = format_args!("a platform that Intel rates {} ({})", self.tcb_status, self.advisories.join(", "));
        require!(
            accepted.contains(&self.tcb_status),
            Tcb,
            found,
            format_args!("{} (tdx.tcb_statuses)", one_of(&accepted))
        );
        let (chip, listed) = (self.chip, rules.chips.allows(&self.chip) || (rules.chips.is_unset() && !must_be_listed));
        let wanted = format_args!("one of tdx.chips; if it is yours, add under [tdx]: chips = [\"{chip}\"]");
        require!(listed, Chip, format_args!("platform {chip}"), wanted);
        Ok(())
    }
}

/// The PPID in the certificate of the platform that made the quote.
fn platform_id(quote: &Quote) -> anyhow::Result<Hex<16>> {
    let chain = extract_cert_chain(quote)?;
    let platform = chain.first().context("it names no platform")?;
    let id = parse_pck_extension_with::<Ours>(platform)?.ppid;
    Ok(Hex(id[..].try_into()?))
}

/// The library gives its reasons only as text. They choose the name of the check, and never whether it fails.
fn refusal(cause: anyhow::Error) -> Refusal {
    const CHECKS: [(&str, Check); 10] = [
        ("tcb level", Check::Tcb),
        ("tcb status", Check::Tcb),
        ("isvsvn", Check::Tcb),
        ("revoked", Check::Revocation),
        ("expired", Check::Validity),
        ("notvalidyet", Check::Validity),
        ("signature", Check::Signature),
        ("hash mismatch", Check::Signature),
        ("fmspc", Check::Certificate),
        ("certificate", Check::Chain),
    ];
    let cause = format!("{cause:#}");
    let check = CHECKS.into_iter().find(|(words, _)| cause.to_lowercase().contains(words));
    let check = check.map_or(Check::Format, |(_, check)| check);
    let wanted =
        if check == Check::Tcb { "firmware that is not out of date" } else { "one that Intel's collateral bears out" };
    check.refusal(format_args!("a TDX quote that fails with \"{cause}\""), wanted)
}
