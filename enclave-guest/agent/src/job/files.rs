//! The owner's way to the job's files.

use anyhow::Result;
use secmpi_proto::control::OpenFiles;
use secmpi_sandbox::VOLUME;
use secmpi_session::{Stream, accept_call};
use tokio::io::{AsyncWriteExt, copy};

use super::member::{Outputs, Started};
use super::state::Job;

/// Files are read and written by a process in the sandbox, so that an agent that is root follows none of the job's links.
pub(crate) async fn serve(job: &Job, mut stream: Stream) -> Result<()> {
    let start = async {
        let member = job.local.member()?;
        let base = member.plan.volume.map_or_else(|| member.plan.private_directory.join("work"), |_| VOLUME.into());
        member.start_helper(vec!["files".into(), base.into()]).await
    };
    let Started { mut input, outputs: Outputs([Some(mut output), _errors]), .. } =
        accept_call::<OpenFiles, _>(&mut stream, start.await).await?
    else {
        unreachable!("a helper has a standard output");
    };
    let (mut from_owner, mut to_owner) = tokio::io::split(stream);
    // A server that has given up still has its reason to tell.
    let feed = async move {
        let _ = copy(&mut from_owner, &mut input).await;
        drop(input);
        std::future::pending().await
    };
    tokio::select! {
        copied = copy(&mut output, &mut to_owner) => copied?,
        never = feed => never,
    };
    Ok(to_owner.flush().await?)
}
