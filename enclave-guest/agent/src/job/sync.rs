//! In a staged shell, each node has a directory of its own. A script expects one that they share, so the directories are
//! made the same before and after each mpirun, and each command of the job's `ssh`.

use anyhow::{Context, Result};
use secmpi_proto::peer::OpenSync;
use secmpi_proto::status::Phase;
use secmpi_session::{Stream, accept_call};
use secmpi_stage::Nodes;
use secmpi_stage::sync::Synchroniser;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::either::Either;

use super::files;
use super::member::Started;
use super::state::Job;

/// Between the first node's agent and its own helper.
const LOCAL_BUFFER: usize = 1 << 20;
const ADVICE: &str = "for one directory that all nodes share, make a volume with `secmpi volume create STORE`, \
                      and add `--volume STORE`";

/// Call this on the first node before the shell starts, while all nodes hold just what was staged in.
pub(super) async fn begin(job: &Job) -> Result<()> {
    let plan = &job.admission()?.plan;
    let has_separate_directories = plan.directory.is_none() && plan.volume.is_none() && plan.nodes.len() > 1;
    if has_separate_directories {
        let synchroniser = Synchroniser::begin(&Peers(job)).await?;
        *job.local.synchroniser.lock().await = Some(synchroniser);
    }
    Ok(())
}

/// Returns once the directories are the same, if this node keeps them so. If they cannot be, it ends the job, and returns
/// only when the script can no longer go on with wrong files.
pub(super) async fn run(job: &Job) {
    let mut synchroniser = job.local.synchroniser.lock().await;
    // In the grace period the other nodes end as soon as they have no process, and each one's files are fetched.
    let Some(synchroniser) = synchroniser.as_mut().filter(|_| job.phase() == Phase::Running) else { return };
    job.local.has_synchronised.set(true);
    match synchroniser.run(&Peers(job)).await {
        Ok(paths) => tracing::info!(paths, "the nodes' directories are the same"),
        Err(error) => {
            tracing::warn!("the nodes' directories cannot be made the same");
            job.fail(format!("cannot keep the nodes' staged directories the same: {error:#}; {ADVICE}"));
            job.until(Phase::Over).await;
        }
    }
}

/// Call this when the shell has exited. What it removed after its last mpirun must not come back from another node.
pub(super) async fn finish(job: &Job) {
    if job.local.has_synchronised.get() {
        run(job).await;
    }
}

/// Answers [`OpenSync`].
pub(crate) async fn serve(job: &Job, mut stream: Stream) -> Result<()> {
    let helper = accept_call::<OpenSync, _>(&mut stream, start_helper(job).await).await?;
    files::connect(helper, stream).await
}

async fn start_helper(job: &Job) -> Result<Started> {
    let member = job.local.member()?;
    member.start_helper(vec!["sync".into(), member.sandbox.work_directory().into()]).await
}

/// The job's nodes, as the first node reaches them.
struct Peers<'a>(&'a Job);

impl Nodes for Peers<'_> {
    fn count(&self) -> usize {
        self.0.admission().map_or(0, |admission| admission.plan.nodes.len())
    }

    fn name(&self, node: usize) -> &str {
        self.0.admission().map_or("a node", |admission| admission.name(node))
    }

    async fn open(&self, node: usize) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
        if node == 0 {
            let (near, far) = tokio::io::duplex(LOCAL_BUFFER);
            self.0.spawn("sync", files::connect(start_helper(self.0).await?, far));
            return Ok(Either::Left(near));
        }
        let link = self.0.link(node).context("there is no link to that node")?;
        Ok(Either::Right(link.open(OpenSync).await?))
    }

    /// Synchronising has nothing to say to the owner.
    fn note(&self, _message: &str) {}
}
