//! Giving the agent's own files to a node of the same job that has only a shell so far. That node checks them.

use std::path::Path;

use anyhow::{Context, Result};
use secmpi_proto::login::{GET_FILE, NODE_FILES, ticket_for_files};
use secmpi_wire::JobId;
use tokio::fs::File;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, copy_buf};

const MAX_REQUEST: usize = 128;
const BUFFER: usize = 256 << 10;

/// Reads a request, and sends the file from the installation at `prefix`.
pub(crate) async fn send(job: JobId, prefix: &Path, mut stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let mut request = String::new();
    BufReader::with_capacity(MAX_REQUEST, (&mut stream).take(MAX_REQUEST as u64)).read_line(&mut request).await?;
    let ticket = ticket_for_files(job);
    let is_wanted = |file: &&str| request == format!("{GET_FILE} {ticket} {file}\n");
    let name = NODE_FILES.into_iter().find(is_wanted).context("a request for another job, or for another file")?;
    let file = File::open(prefix.join(name)).await?;
    copy_buf(&mut BufReader::with_capacity(BUFFER, file), &mut stream).await?;
    Ok(stream.shutdown().await?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn only_the_agents_files_are_sent_and_only_for_the_jobs_ticket() {
        let prefix = tempfile::tempdir().unwrap();
        std::fs::create_dir(prefix.path().join("bin")).unwrap();
        std::fs::write(prefix.path().join("bin/secmpi-agent"), "agent").unwrap();
        std::fs::write(prefix.path().join("bin/other"), "other").unwrap();
        let (job, other_job) = (JobId([1; 16]), JobId([2; 16]));
        for (asker, file, expected) in
            [(job, "bin/secmpi-agent", "agent"), (other_job, "bin/secmpi-agent", ""), (job, "bin/other", "")]
        {
            let request = format!("{GET_FILE} {} {file}\n", ticket_for_files(asker));
            let mut answer = Vec::new();
            let sent = send(job, prefix.path(), tokio::io::join(request.as_bytes(), &mut answer)).await;
            assert_eq!((sent.is_ok(), answer.as_slice()), (!expected.is_empty(), expected.as_bytes()));
        }
    }
}
