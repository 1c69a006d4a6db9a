//! What a policy asks of the platform behind a genuine report.

use crate::bytes::is_padded;
use crate::error::{Check, Refusal, one_of, require};
use crate::policy::sections::{MinimumTcb, SnpRules};
use crate::verify::snp::chain::Genuine;
use crate::verify::snp::report::{at, policy};

/// The bit of the platform information that says SMT is on.
const SMT_ENABLED: u64 = 1;
/// The bit that says the firmware found no memory with two addresses (AMD-SB-3015, BadRAM).
pub(crate) const ALIAS_CHECK_COMPLETE: u64 = 1 << 5;

pub(crate) fn check(genuine: &Genuine, rules: &SnpRules) -> Result<(), Refusal> {
    check_guest(genuine, rules)?;
    check_signer(genuine, rules)?;
    check_aliases(genuine, rules)?;
    let (product, cpu) = (genuine.vek.product, genuine.report.cpuid());
    let own = cpu.map(|cpu| format!(" or [snp.minimum_tcb_by_cpu.{}]", hex::encode(cpu))).unwrap_or_default();
    require!(
        rules.minimums(product, cpu).next().is_some(),
        Tcb,
        format_args!("a {product} processor with TCB {}", genuine.vek.tcb),
        format_args!("one with a minimum: the policy has no [snp.minimum_tcb.{}]{own}", product.key()),
    );
    rules.minimums(product, cpu).try_for_each(|minimum| check_versions(genuine, minimum))
}

fn check_guest(Genuine { report, .. }: &Genuine, rules: &SnpRules) -> Result<(), Refusal> {
    let bits = report.policy();
    let found = format_args!("a debug guest, whose memory the host can read (guest policy {bits:#x})");
    require!(bits & policy::DEBUG == 0, Debug, found, "DEBUG clear");
    let found = format_args!("a guest that a migration agent can export (guest policy {bits:#x})");
    require!(bits & policy::MIGRATE_MA == 0, Migration, found, "MIGRATE_MA clear");
    let vmpl = report.vmpl();
    require!(vmpl == rules.vmpl, Vmpl, format_args!("a report from VMPL {vmpl}"), format_args!("VMPL {}", rules.vmpl));
    let smt = bits & policy::SMT != 0 || report.u64(at::PLATFORM_INFO) & SMT_ENABLED != 0;
    require!(
        rules.allow_smt || !smt,
        Smt,
        "SMT allowed by the guest or enabled on the host",
        "neither (snp.allow_smt)"
    );
    Ok(())
}

fn check_aliases(Genuine { report, .. }: &Genuine, rules: &SnpRules) -> Result<(), Refusal> {
    let found = match report.version() {
        _ if !rules.require_alias_check => return Ok(()),
        2 => "a version 2 report, too old to say whether the host's memory was checked for aliases (BadRAM)",
        _ if report.u64(at::PLATFORM_INFO) & ALIAS_CHECK_COMPLETE != 0 => return Ok(()),
        _ => "a host whose memory was not checked for aliases (BadRAM)",
    };
    Err(Check::AliasCheck.refusal(found, "a completed check; update the host's firmware (snp.require_alias_check)"))
}

fn check_signer(Genuine { vek, .. }: &Genuine, rules: &SnpRules) -> Result<(), Refusal> {
    if let Some(provider) = vek.provider() {
        let listed = rules.vlek_providers.iter().any(|allowed| allowed == provider);
        require!(
            listed,
            Provider,
            format_args!("a VLEK of \"{provider}\""),
            "a VCEK, or a provider in snp.vlek_providers"
        );
    }
    if !rules.chips.is_empty() {
        let listed = vek.chip().is_some_and(|chip| rules.chips.iter().any(|allowed| is_padded(chip, allowed)));
        let found = vek.chip().map_or("a VLEK, which names no chip".into(), |chip| format!("chip {chip}"));
        require!(listed, Chip, found, one_of(&rules.chips));
    }
    Ok(())
}

/// A host can roll back to the committed version, and a guest keeps whatever harm was done at its launch.
fn check_versions(genuine: &Genuine, minimum: &MinimumTcb) -> Result<(), Refusal> {
    for (which, tcb) in [("reported", genuine.vek.tcb), ("committed", genuine.committed), ("launch", genuine.launch)] {
        for ((name, version), (_, least)) in tcb.components().zip(minimum.tcb().components()) {
            let found = format_args!("{name} version {version} in the {which} TCB");
            require!(version >= least, Tcb, found, format_args!("at least {least}"));
        }
    }
    let required = minimum.mitigations;
    let found = match genuine.report.mitigations() {
        Some([launch, current]) if launch & current & required == required => return Ok(()),
        Some([launch, current]) => format!("the vectors {launch:#x} at launch and {current:#x} now"),
        None if required == 0 => return Ok(()),
        None => format!("a version {} report, which has no mitigation vectors", genuine.report.version()),
    };
    Err(Check::Mitigations.refusal(found, format_args!("the bits {required:#x}")))
}
