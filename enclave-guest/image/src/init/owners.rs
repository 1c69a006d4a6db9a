//! Whom the agent will obey.

use std::fs;

use anyhow::{Context, Result};
use secmpi_attest::check_host_data;
use secmpi_wire::PublicKey;

use crate::host::Host;
use crate::layout;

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
        check_host_data(&owners).context("this guest was not launched for the owners that the host named")?;
    }
    Ok(owners)
}

fn parse(keys: &str) -> Result<Vec<PublicKey>> {
    keys.lines().map(|key| key.parse().ok().context("an owner's key must be 64 hex digits")).collect()
}
