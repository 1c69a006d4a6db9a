//! The way to the job's files.
//!
//! They are read and written by a helper in the sandbox, so that an agent that is root follows none of the job's links.

use anyhow::{Context, Result, ensure};
use secmpi_proto::control::OpenFiles;
use secmpi_proto::distribution::{CopyFiles, CopyOutcome, ReadFiles};
use secmpi_sandbox::VOLUME;
use secmpi_session::{Stream, accept_call};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy};

use super::member::{Outputs, Started};
use super::peers::{BriefSession, dialler};
use super::state::Job;

/// Answers [`OpenFiles`], and another node's `ReadFiles`, whose reply is the same.
pub(crate) async fn serve(job: &Job, mut stream: Stream) -> Result<()> {
    let helper = accept_call::<OpenFiles, _>(&mut stream, start_server(job).await).await?;
    connect(helper, stream).await
}

/// Carries out [`CopyFiles`].
pub(crate) async fn copy_from_peer(job: &Job, request: CopyFiles) -> Result<CopyOutcome> {
    ensure!(request.from < job.admission()?.plan.nodes.len(), "the job has no node {}", request.from);
    let Started { input, outputs: Outputs([output, _errors]), process: _process } = start_server(job).await?;
    let output = output.context("a helper has a standard output")?;
    let mut session = None;
    let source = async {
        let session = session.insert(BriefSession::begin(dialler(job, request.from)?).await?);
        Ok(session.connection.open(ReadFiles).await?)
    };
    secmpi_stage::copy_from_peer(request, source, input, output).await
}

pub(super) async fn start_server(job: &Job) -> Result<Started> {
    let member = job.local.member()?;
    let base = member.plan.volume.map_or_else(|| member.plan.private_directory.join("work"), |_| VOLUME.into());
    member.start_helper(vec!["files".into(), base.into()]).await
}

/// Joins a helper's standard input and output to a stream, until the helper ends.
pub(super) async fn connect(helper: Started, stream: impl AsyncRead + AsyncWrite) -> Result<()> {
    let Started { mut input, outputs: Outputs([output, _errors]), .. } = helper;
    let mut output = output.context("a helper has a standard output")?;
    let (mut requests, mut answers) = tokio::io::split(stream);
    let feed = async move {
        // This fails if the helper has given up, and it then still has its reason to tell.
        let _ = copy(&mut requests, &mut input).await;
        drop(input);
        std::future::pending().await
    };
    tokio::select! {
        copied = copy(&mut output, &mut answers) => copied?,
        never = feed => never,
    };
    Ok(answers.flush().await?)
}
