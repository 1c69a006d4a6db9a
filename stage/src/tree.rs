//! Staging in, at the owner's end: the files go to one node, and every node that has them all passes them on.
//!
//! The number of copies doubles with each round. No node has a fixed place in this tree: it copies from whichever is
//! free, so a node that is slow, silent or lost has no subtree that waits for it.

use std::cell::{Cell, OnceCell};
use std::path::PathBuf;
use std::pin::pin;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::try_join_all;
use secmpi_proto::distribution::{CopyFiles, CopyOutcome};
use secmpi_proto::text::counted;
use tokio::sync::Semaphore;

use crate::disk::{self, blocking};
use crate::file::File;
use crate::nodes::{AT_ONCE, Nodes};
use crate::progress::{Progress, summary};
use crate::send::{copy_to, digest_of, list};
use crate::sources::{Lease, Sources};
use crate::text::shortened;
use crate::walk::WalkedEntry;

/// After so many failed copies from other nodes, a node gets the files from the owner.
const PEER_ATTEMPTS: usize = 3;

/// Copies each `(source, name)` tree to every node. A source that is a link is followed; links within it are not.
pub async fn stage_in(nodes: &impl Nodes, inputs: &[(PathBuf, PathBuf)]) -> Result<Vec<File>> {
    if inputs.is_empty() {
        return Ok(Vec::new());
    }
    let found = list_inputs(nodes, inputs).await?;

    let (bytes, room) = disk::sizes(found.iter().map(|found| &found.entry));
    let note = |line: &str| nodes.note(line);
    let staging = Staging {
        nodes,
        found,
        bytes,
        room,
        progress: Progress::new(&note, "staging in", bytes.saturating_mul(nodes.count() as u64)),
        sources: Sources::default(),
        owners_turns: Semaphore::new(AT_ONCE),
        sent: OnceCell::new(),
        has_warned: Cell::new(false),
    };
    let deliver =
        async |node| staging.deliver(node).await.with_context(|| format!("cannot stage in on {}", nodes.name(node)));
    try_join_all((0..nodes.count()).map(deliver)).await?;

    let files = staging.sent.into_inner().map(|sent| sent.files).unwrap_or_default();
    nodes.note(&format!("staged in {}, on {}", summary(&files), counted(nodes.count(), "node")));
    Ok(files)
}

/// What [`stage_in`] copies, for a caller that stores it elsewhere. The owner is told what is left out.
pub async fn list_inputs(nodes: &impl Nodes, inputs: &[(PathBuf, PathBuf)]) -> Result<Vec<WalkedEntry>> {
    let inputs = inputs.to_vec();
    let (found, skipped) = blocking(move || list(&inputs)).await?;
    shortened(skipped).iter().for_each(|why| nodes.note(&format!("warning: not staged: {why}")));
    Ok(found)
}

struct Staging<'a, N> {
    nodes: &'a N,
    found: Vec<WalkedEntry>,
    /// What travels to each node, and the room that it takes there.
    bytes: u64,
    room: u64,
    progress: Progress<'a>,
    /// The nodes that have all the files.
    sources: Sources<usize>,
    owners_turns: Semaphore,
    /// Known before there is any source.
    sent: OnceCell<Sent>,
    has_warned: Cell<bool>,
}

/// The files as the owner has read them.
struct Sent {
    files: Vec<File>,
    digest: [u8; 32],
}

impl<N: Nodes> Staging<'_, N> {
    /// Sees to it that one node gets the files, and then offers it to the others.
    async fn deliver(&self, node: usize) -> Result<()> {
        let mut room = self.room;
        let mut lease = self.take_source().await;
        for attempt in 1..=PEER_ATTEMPTS {
            let Some(&from) = lease.source() else { break };
            let digest = self.sent.get().expect("the first source had its files from the owner").digest;
            let copy = self.nodes.copy(node, CopyFiles { from, room, digest });
            match self.release_if_silent(node, &mut lease, copy).await? {
                CopyOutcome::Complete => {
                    self.progress.add(self.bytes);
                    self.sources.add(node);
                    return Ok(());
                }
                CopyOutcome::Unsupported => break,
                CopyOutcome::Failed(why) => self.warn(node, from, &why),
            }
            // The node had room, and now holds a part of the files that the next attempt replaces.
            room = 0;
            lease.retire();
            if attempt < PEER_ATTEMPTS {
                lease = self.take_source().await;
            }
        }
        if lease.source().is_some() {
            lease.release();
        }
        self.release_if_silent(node, &mut lease, self.send_from_owner(node, room)).await?;
        self.sources.add(node);
        Ok(())
    }

    async fn take_source(&self) -> Lease<usize> {
        loop {
            let mut lease = self.sources.take().await;
            let is_silent = |&source| self.nodes.until_silent(source).now_or_never().is_some();
            if !lease.source().is_some_and(is_silent) {
                return lease;
            }
            lease.retire();
        }
    }

    /// A receiver's outage is waited out, but others get its sender meanwhile.
    async fn release_if_silent<T>(
        &self,
        node: usize,
        lease: &mut Lease<usize>,
        transfer: impl Future<Output = T>,
    ) -> T {
        let mut transfer = pin!(transfer);
        tokio::select! {
            biased;
            outcome = &mut transfer => return outcome,
            () = self.nodes.until_silent(node) => lease.release(),
        }
        transfer.await
    }

    async fn send_from_owner(&self, node: usize, room: u64) -> Result<()> {
        let _turn = self.owners_turns.acquire().await?;
        let files = copy_to(self.nodes, node, &self.found, room, &self.progress).await?;
        let digest = digest_of(&files);
        let first = self.sent.get_or_init(|| Sent { files, digest });
        ensure!(digest == first.digest, "the staged files changed while they were being sent");
        Ok(())
    }

    /// Once is enough to explain why staging is slow.
    fn warn(&self, node: usize, from: usize, why: &str) {
        if !self.has_warned.replace(true) {
            let (node, from) = (self.nodes.name(node), self.nodes.name(from));
            self.nodes.note(&format!(
                "{node} could not copy the staged files from {from}, so it gets them another way: {why}"
            ));
        }
    }
}
