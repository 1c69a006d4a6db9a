//! Whom the agent will obey.

use std::fs;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_attest::owners_digest;
use secmpi_wire::PublicKey;

use crate::host::Host;
use crate::layout;

/// SEV-SNP firmware ABI, "ATTESTATION_REPORT structure".
const HOST_DATA: Range<usize> = 0xc0..0xe0;

/// Keys that are built in are measured with the image. Those from the host must be the ones that evidence will name:
/// with a TPM the agent measures them itself, but under SEV-SNP the host has already fixed them, in the host data.
pub(crate) fn find(host: &Host, snp: bool) -> Result<Vec<PublicKey>> {
    let built_in = fs::read_to_string(layout::OWNERS)?;
    if !built_in.is_empty() {
        return parse(&built_in);
    }
    let given = host.owner.as_deref();
    let owners =
        parse(given.context("this guest has no owner: build it with --owner, or start it with `secmpi vm up`")?)?;
    if snp {
        check_host_data(&report().context("cannot get an SEV-SNP report")?, &owners)?;
    }
    Ok(owners)
}

fn parse(keys: &str) -> Result<Vec<PublicKey>> {
    keys.lines().map(|key| key.parse().ok().context("an owner's key must be 64 hex digits")).collect()
}

/// Otherwise an operator could run its own job in a guest whose reports name someone else as the owner.
fn check_host_data(report: &[u8], owners: &[PublicKey]) -> Result<()> {
    let launched_for_them = report.get(HOST_DATA) == Some(&owners_digest(owners));
    ensure!(launched_for_them, "the SEV-SNP host data is not the digest of the owners that the host named");
    Ok(())
}

/// It comes over the guest's encrypted channel to the secure processor, so its signature need not be checked.
fn report() -> std::io::Result<Vec<u8>> {
    let request = Path::new("/sys/kernel/config/tsm/report/init");
    fs::create_dir(request)?;
    fs::write(request.join("inblob"), [0; 64])?;
    let report = fs::read(request.join("outblob"))?;
    fs::remove_dir(request).map(|()| report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_launched_for_one_owner_obeys_no_other() {
        let [victim, operator] = ["11", "22"].map(|byte| parse(&byte.repeat(32)).unwrap()[0]);
        let mut report = [0; 1184];
        assert!(check_host_data(&report, &[victim]).is_err());
        report[HOST_DATA].copy_from_slice(&owners_digest(&[victim]));
        assert!(check_host_data(&report, &[victim]).is_ok());
        assert!(check_host_data(&report, &[operator]).is_err());
        assert!(check_host_data(&report, &[victim, operator]).is_err());
        assert!(check_host_data(&[], &[victim]).is_err());
    }
}
