//! Keeping the private directories of a job's nodes the same, as one shared directory would be.
//!
//! The first node's agent holds a [`Synchroniser`], which remembers what each directory looked like when they were last
//! the same. It lists them all again, brings each node's changes to the first node, and passes them on from there. It
//! never touches a file itself: [`serve`] does that on each node, with the job's rights.

mod changes;
mod protocol;
mod serve;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::try_join_all;
use secmpi_proto::frame::send;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};

use self::changes::{Changes, Listing};
use self::protocol::{Stamp, SyncRequest};
pub use self::serve::serve;
use crate::nodes::{Nodes, with_each};
use crate::protocol::{receive_answer, receive_list, send_list};

/// Linux stamps files with a clock that may stand still for this long. A write within the same tick as the one before it
/// would not show, so the job goes on only when a tick has passed.
const CLOCK_TICK: Duration = Duration::from_millis(11);

/// The streams of its [`Nodes`] must lead to [`serve`].
pub struct Synchroniser {
    /// Each node's directory, as it was when they were last the same.
    listings: Vec<Listing>,
}

impl Synchroniser {
    /// The directories must be the same now.
    pub async fn begin(nodes: &impl Nodes) -> Result<Self> {
        let listings = list_all(nodes).await?;
        tokio::time::sleep(CLOCK_TICK).await;
        Ok(Self { listings })
    }

    /// Makes the directories the same again. Returns how many paths had changed.
    ///
    /// If two nodes have changed one path in different ways, it fails before it has changed anything.
    pub async fn run(&mut self, nodes: &impl Nodes) -> Result<usize> {
        let mut listings = list_all(nodes).await?;
        let changes = Changes::between(&self.listings, &listings);
        changes.check_kinds(nodes, &listings)?;
        let contested = changes.contested_files(&listings);
        let digests =
            try_join_all(contested.iter().enumerate().map(|(node, paths)| digest(nodes, node, paths))).await?;
        changes.check_contents(nodes, &contested, &digests)?;

        for node in 1..nodes.count() {
            let written = copy(nodes, node, 0, &listings[0], changes.first_made_on(node)).await?;
            record(&mut listings[0], written);
        }
        let pass_on = |node| copy(nodes, 0, node, &listings[node], changes.missing_on(node));
        let written = with_each(nodes, 1..nodes.count(), "cannot update", pass_on).await?;
        for (listing, written) in listings[1..].iter_mut().zip(written) {
            record(listing, written);
        }

        self.listings = listings;
        tokio::time::sleep(CLOCK_TICK).await;
        Ok(changes.count())
    }
}

/// Only what was written is recorded. Whatever else has changed since the listing must show the next time.
fn record(listing: &mut Listing, written: Vec<(PathBuf, Option<Stamp>)>) {
    for (path, stamp) in written {
        match stamp {
            Some(stamp) => listing.insert(path, stamp),
            None => listing.remove(&path),
        };
    }
}

async fn ask(nodes: &impl Nodes, node: usize, request: SyncRequest) -> Result<impl AsyncRead + AsyncWrite + Unpin> {
    let mut stream = nodes.open(node).await?;
    send(&mut stream, &request).await?;
    Ok(BufReader::new(stream))
}

async fn list_all(nodes: &impl Nodes) -> Result<Vec<Listing>> {
    let list = async |node| {
        let mut stream = ask(nodes, node, SyncRequest::List).await?;
        receive_answer::<()>(&mut stream).await?;
        let entries = receive_list::<(std::ffi::OsString, Stamp)>(&mut stream).await?;
        Ok(entries.into_iter().map(|(path, stamp)| (path.into(), stamp)).collect())
    };
    with_each(nodes, 0..nodes.count(), "cannot list the files of", list).await
}

async fn digest(nodes: &impl Nodes, node: usize, paths: &[PathBuf]) -> Result<Vec<String>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let mut stream = ask(nodes, node, SyncRequest::Digest).await?;
    send_list(&mut stream, paths.iter().map(|path| path.as_os_str())).await?;
    let mut digests = Vec::new();
    for _ in paths {
        digests.push(receive_answer(&mut stream).await.with_context(|| nodes.name(node).to_owned())?);
    }
    Ok(digests)
}

/// Makes `paths` on the node `to`, which has this `listing`, what they are on the node `from`. Returns their new stamps.
async fn copy(
    nodes: &impl Nodes,
    from: usize,
    to: usize,
    listing: &Listing,
    paths: Vec<PathBuf>,
) -> Result<Vec<(PathBuf, Option<Stamp>)>> {
    if paths.is_empty() {
        return Ok(Vec::new());
    }
    let mut source = ask(nodes, from, SyncRequest::Send).await?;
    send_list(&mut source, paths.iter().map(|path| path.as_os_str())).await?;
    let mut destination = ask(nodes, to, SyncRequest::Receive).await?;
    send_list(&mut destination, paths.iter().map(|path| (path.as_os_str(), listing.get(path)))).await?;

    let (mut answers, mut contents) = tokio::io::split(destination);
    // The destination answers when it has all, or as soon as it fails.
    let relay = async {
        tokio::io::copy_buf(&mut BufReader::with_capacity(1 << 20, source), &mut contents).await?;
        tokio::io::AsyncWriteExt::shutdown(&mut contents).await?;
        std::future::pending().await
    };
    let stamps = async {
        receive_answer::<()>(&mut answers).await?;
        receive_list::<Option<Stamp>>(&mut answers).await
    };
    let stamps = tokio::select! {
        biased;
        stamps = stamps => stamps,
        failure = relay => failure,
    };
    let stamps = stamps.with_context(|| format!("cannot copy from {} to {}", nodes.name(from), nodes.name(to)))?;
    Ok(paths.into_iter().zip(stamps).collect())
}
