//! Staging in, at the owner's end.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame::send;
use secmpi_proto::text::counted;

use crate::content;
use crate::disk::{self, Disk, PARTIAL, REPLACED, blocking};
use crate::file::{File, FileDigest};
use crate::file_system::FileSystem;
use crate::nodes::{Nodes, ask, with_each};
use crate::progress::{Progress, summary};
use crate::protocol::{Entry, EntryKind, StagingRequest, receive_answer};
use crate::text::{cannot, shortened};
use crate::walk::{WalkedEntry, walk};

/// Copies each `(source, name)` tree to every node. A source that is a link is followed; links within it are not.
pub async fn stage_in(nodes: &impl Nodes, inputs: &[(PathBuf, PathBuf)]) -> Result<Vec<File>> {
    if inputs.is_empty() {
        return Ok(Vec::new());
    }
    let inputs = inputs.to_vec();
    let (found, skipped) = blocking(move || list(&inputs)).await?;
    shortened(skipped).iter().for_each(|why| nodes.note(&format!("warning: not staged: {why}")));

    let (bytes, room) = disk::sizes(found.iter().map(|found| &found.entry));
    let note = |line: &str| nodes.note(line);
    let progress = Progress::new(&note, "staging in", bytes.saturating_mul(nodes.count() as u64));
    let copy = |node| copy_to(nodes, node, &found, room, &progress);
    let mut sent = with_each(nodes, 0..nodes.count(), "cannot stage in on", copy).await?;
    let files = sent.pop().unwrap_or_default();
    ensure!(sent.iter().all(|other| *other == files), "the staged files changed while they were being sent");
    nodes.note(&format!("staged in {}, on {}", summary(&files), counted(nodes.count(), "node")));
    Ok(files)
}

/// What is sent, and what is left out with why. Where trees overlap, a name is sent once.
fn list(inputs: &[(PathBuf, PathBuf)]) -> Result<(Vec<WalkedEntry>, Vec<String>)> {
    let (mut all, mut places, mut skipped) = (Vec::<WalkedEntry>::new(), BTreeMap::new(), BTreeMap::new());
    for (source, root) in inputs {
        for found in walk(&Disk, source, root, &[]).with_context(|| cannot("read", source))? {
            let name = PathBuf::from(&found.entry.path);
            let is_ours = |path: &&Path| {
                let last = path.file_name().unwrap_or_default().to_string_lossy();
                last.starts_with(PARTIAL) || last.starts_with(REPLACED)
            };
            if let Some(ours) = name.ancestors().take_while(|path| path != root).filter(is_ours).last() {
                skipped.insert(ours.to_owned(), "was put aside by an earlier job".to_owned());
            } else if let Some(error) = found.error {
                return Err(error).context(cannot("read", &found.source));
            } else if let EntryKind::Unfit(why) = found.entry.kind {
                skipped.insert(name, why);
            } else if found.entry.kind == EntryKind::Special {
                skipped.insert(name, "is not a file, a directory or a link".to_owned());
            } else if let Some(&place) = places.get(&name) {
                if !matches!(found.entry.kind, EntryKind::Link(_)) {
                    all[place] = found;
                }
            } else {
                places.insert(name, all.len());
                all.push(found);
            }
        }
    }
    skipped.retain(|name, _| !places.contains_key(name));
    Ok((all, skipped.iter().map(|(name, why)| format!("{} {why}", name.display())).collect()))
}

async fn copy_to(
    nodes: &impl Nodes,
    node: usize,
    found: &[WalkedEntry],
    room: u64,
    progress: &Progress<'_>,
) -> Result<Vec<File>> {
    let mut stream = ask(nodes, node, StagingRequest::Store { bytes: room }).await?;
    receive_answer::<()>(&mut stream).await?;
    let (mut input, mut output) = tokio::io::split(stream);
    let copy = async {
        let mut files = Vec::new();
        for WalkedEntry { source, entry, .. } in found {
            send(&mut output, &Some(entry)).await?;
            if let EntryKind::File { size, .. } = entry.kind {
                let opened = Disk.open(source).await;
                let sent =
                    content::send(&mut output, opened, FileDigest::default(), |bytes| progress.add(bytes)).await?;
                let file = sent.with_context(|| cannot("read", source))?.named(entry.path.as_ref());
                ensure!(file.size == size, "{} changed while it was being sent", source.display());
                files.push(file);
            }
        }
        send(&mut output, &None::<Entry>).await?;
        Ok(files)
    };
    Ok(tokio::try_join!(biased; receive_answer::<()>(&mut input), copy)?.1)
}
