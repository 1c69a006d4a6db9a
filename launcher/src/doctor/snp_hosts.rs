//! `secmpi doctor --snp`: whether hosts can start SEV-SNP guests that a policy would admit.

use std::path::{Path, PathBuf, absolute};

use anyhow::{Result, ensure};
use futures_util::future::join_all;
use secmpi_attest::Policy;
use secmpi_qemu::{Call, Enquiry, HostCheck, HostFirmware, Offer};

use super::report::Report;
use crate::nodes::{GuestHost, HostRecord, NodeArgs};
use crate::{console, hosts};

pub(super) fn check(nodes: &NodeArgs, qemu: &Path, report: &mut Report) -> Result<()> {
    let policy = match &nodes.policy {
        Some(path) => Policy::load(path)?,
        None => Policy::of_bulletins(),
    };
    let is_path = qemu.components().count() > 1;
    let qemu = if is_path { absolute(qemu)? } else { qemu.to_owned() };
    let mut hosts = GuestHost::all(records(nodes)?);
    let enquiries = hosts.iter_mut().map(|host| {
        let enquiry = Enquiry { name: host.record.name.clone(), qemu: qemu.clone(), bridge: None };
        host.ask::<Offer>(Call::Enquire(enquiry))
    });
    let offers = console::block_on(async { Ok(join_all(enquiries).await) })?;
    for (host, offer) in hosts.iter().zip(offers) {
        let place = host.record.name.as_ref().map(|name| format!("{name}: ")).unwrap_or_default();
        match offer {
            Ok(offer) => judge(&place, &offer, &policy, report),
            Err(error) => {
                report.fail("login", &format!("{error:#}"), "each host must be reachable by ssh, or by --rsh")
            }
        }
    }
    Ok(())
}

/// The hosts that are named, or else those of the Slurm allocation, or else this machine.
fn records(nodes: &NodeArgs) -> Result<Vec<HostRecord>> {
    let mut named = nodes.hosts()?;
    let mut slurm_job = None;
    if named.is_empty() {
        named = hosts::from_slurm()?.unwrap_or_default();
        slurm_job = std::env::var("SLURM_JOB_ID").ok();
    }
    if named.is_empty() {
        ensure!(nodes.rsh.is_none(), "--rsh needs --host or --hostfile");
        return Ok(vec![HostRecord::for_this_machine(PathBuf::new())?]);
    }
    HostRecord::for_hosts(&named, slurm_job, nodes.rsh.as_deref(), None)
}

/// `place` begins each finding.
fn judge(place: &str, offer: &Offer, policy: &Policy, report: &mut Report) {
    for HostCheck { name, finding, fix } in &offer.snp_checks {
        // The name is printed as it is, and a host is not trusted.
        let name = name.replace(char::is_control, " ");
        match fix {
            None => report.pass(&name, &format!("{place}{finding}")),
            Some(fix) => report.fail(&name, &format!("{place}{finding}"), fix),
        }
    }
    let Some(HostFirmware { cpuid, reported_tcb }) = offer.snp_firmware else {
        return report
            .warn("firmware", &format!("{place}the firmware's versions cannot be read until /dev/sev answers"));
    };
    match policy.check_host_firmware(cpuid, reported_tcb) {
        Ok(versions) => {
            let unchecked = "the mitigations and the check for memory aliases are not tested here, since only a \
                             guest's report shows them";
            report.pass("firmware", &format!("{place}{versions}; {unchecked}"));
        }
        Err(refusal) => {
            let fix = "install the latest BIOS; after an update of the SEV firmware alone, run `snphost commit`";
            report.fail("firmware", &format!("{place}{refusal}"), fix);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn firmware_is_held_against_the_policy() {
        let fails = |snp_version| {
            let firmware = HostFirmware { cpuid: [0x19, 0x11, 1], reported_tcb: [10, 0, 0, 0, 0, 0, snp_version, 86] };
            let mut report = Report { is_quiet: true, ..Report::default() };
            judge(
                "",
                &Offer { snp_firmware: Some(firmware), ..Offer::default() },
                &Policy::of_bulletins(),
                &mut report,
            );
            report.has_failed()
        };
        assert!(fails(27) && !fails(28));
    }
}
