//! The plan's way from the first node to the others. Every node must reach the first anyway.

use anyhow::Result;
use secmpi_mesh::Dialler;
use secmpi_proto::distribution::{GetPlan, JoinByDigest};
use secmpi_proto::frame::encode;
use secmpi_proto::plan::Plan;
use secmpi_proto::stdio::Bytes;
use secmpi_session::{Stream, reply};

use super::peers::BriefSession;
use super::state::Job;

/// The first node admits this one by its roster. This one has none yet, and knows the first by the owner's word.
pub(crate) async fn fetch(job: &Job, request: JoinByDigest) -> Result<Plan> {
    let addresses = request.addresses.clone();
    let dialler = Dialler { key: job.key.clone(), peer: request.first_node, addresses, detour: None };
    let session = BriefSession::begin(dialler).await?;
    let frame = session.connection.call(GetPlan).await?;
    Ok(request.open(&frame.0)?)
}

pub(crate) async fn serve(job: &Job, mut stream: Stream) -> Result<()> {
    let frame = job.admission().map(|admission| Bytes(encode(&admission.plan)));
    Ok(reply::<GetPlan>(&mut stream, frame.map_err(Into::into)).await?)
}
