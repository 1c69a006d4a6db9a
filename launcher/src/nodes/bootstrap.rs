//! Bringing the agent and its libraries to a node, or the helper to a host of VMs, that lacks this very build.

use std::sync::OnceLock;
use std::time::Duration;

use anyhow::{Context, Result};
use secmpi_proto::login::{NODE_FILES, digest};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::time::timeout;

use super::agent_sources::AgentSources;
use crate::install;

const SCRIPT: &str = include_str!("bootstrap.sh");
const VM_HELPER_SCRIPT: &str = include_str!("bootstrap_vm_helper.sh");
pub(super) const VM_HELPER: &str = "libexec/secmpi/secmpi-qemu";
/// A transfer may take as long as it likes, but not stand still.
const STALL_LIMIT: Duration = Duration::from_secs(120);
const PIECE: usize = 64 << 10;

/// The words that run the agent, given its arguments. It may be `installed` on the node.
pub(super) fn words(installed: &str) -> Result<Vec<String>> {
    static DIGEST: OnceLock<String> = OnceLock::new();
    if DIGEST.get().is_none() {
        NODE_FILES.iter().try_for_each(|file| install::find(file).map(drop))?;
        let _ = DIGEST.set(digest(&install::prefix()?).context("cannot read secmpi's own files")?);
    }
    let script = one_line(SCRIPT);
    let version = concat!("secmpi-agent ", env!("CARGO_PKG_VERSION"));
    Ok(["/bin/sh", "-c", &script, "secmpi", installed, DIGEST.wait(), version].map(String::from).into())
}

/// The words that run `secmpi-qemu serve`. It may be `installed` on the host.
pub(super) fn vm_helper_words(installed: &str) -> Result<Vec<String>> {
    static DIGEST: OnceLock<String> = OnceLock::new();
    if DIGEST.get().is_none() {
        let program = std::fs::read(install::find(VM_HELPER)?).context("cannot read secmpi's own files")?;
        DIGEST.get_or_init(|| hex::encode(secmpi_wire::sha256(&program)));
    }
    Ok(["/bin/sh", "-c", &one_line(VM_HELPER_SCRIPT), "secmpi", installed, DIGEST.wait()].map(String::from).into())
}

fn one_line(script: &str) -> String {
    let commands: Vec<&str> = script.lines().map(str::trim).filter(|line| !line.starts_with('#')).collect();
    commands.join(" ")
}

/// The file that this line of the script's asks for. No other can be had.
pub(super) fn wanted(line: &str) -> Option<&'static str> {
    NODE_FILES.into_iter().chain([VM_HELPER]).find(|file| line.strip_prefix("secmpi-send ") == Some(file))
}

/// Sends `file`, or tells the node of this name where it can copy all of the agent's files from.
pub(super) async fn answer(
    file: &str,
    others: Option<(&AgentSources, &str)>,
    input: &mut (impl AsyncWrite + Unpin),
) -> Result<()> {
    if let Some((sources, name)) = others.filter(|_| file == NODE_FILES[0])
        && let Some(offer) = sources.offer(name).await?
    {
        return Ok(input.write_all(offer.as_bytes()).await?);
    }
    send(file, input).await
}

pub(super) async fn send(file: &str, input: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let bytes = tokio::fs::read(install::find(file)?).await?;
    for piece in [format!("{}\n", bytes.len()).as_bytes()].into_iter().chain(bytes.chunks(PIECE)) {
        let sent = timeout(STALL_LIMIT, input.write_all(piece)).await.unwrap_or_else(|late| Err(late.into()));
        sent.with_context(|| format!("cannot send {file}"))?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_script_survives_any_shells_quotes_and_gets_only_the_nodes_files() {
        for script in [SCRIPT, VM_HELPER_SCRIPT] {
            assert!(!one_line(script).contains(['\'', '\\', '!']));
        }
        assert!(
            NODE_FILES.iter().all(|file| SCRIPT.contains(file) && wanted(&format!("secmpi-send {file}")).is_some())
        );
        assert_eq!(wanted("secmpi-send ../../.config/secmpi/owner.key"), None);
    }
}
