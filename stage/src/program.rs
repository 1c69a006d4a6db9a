//! Asking a node for the digests of a job's programs.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Context, Result};

use crate::file::File;
use crate::nodes::{Nodes, ask};
use crate::protocol::{StagingRequest, receive_answer};

/// The digest of each program that `arguments` start, as the first node finds it. One that it lacks is left out.
///
/// `directory` is the job's working directory, if that is not its private one.
pub async fn programs(nodes: &impl Nodes, directory: Option<&Path>, arguments: &[OsString]) -> Result<Vec<File>> {
    let request = StagingRequest::Programs { directory: directory.map(Into::into), arguments: arguments.to_vec() };
    let asked = async { receive_answer(&mut ask(nodes, 0, request).await?).await };
    asked.await.with_context(|| format!("cannot measure the program on {}", nodes.name(0)))
}
