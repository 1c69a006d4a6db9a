//! The sender of staged files, which the owner uses, and each node that passes them on.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use aws_lc_rs::digest::{Context as Hasher, SHA256};
use secmpi_proto::frame::{encode, send};
use tokio::io::AsyncWrite;

use crate::content;
use crate::disk::{Disk, PARTIAL, REPLACED};
use crate::file::{File, FileDigest};
use crate::file_system::FileSystem;
use crate::nodes::{Nodes, ask};
use crate::progress::Progress;
use crate::protocol::{Entry, EntryKind, StagingRequest, receive_answer};
use crate::text::cannot;
use crate::walk::{WalkedEntry, walk};

/// What is sent, and what is left out with why. Where trees overlap, a name is sent once.
pub(crate) fn list(inputs: &[(PathBuf, PathBuf)]) -> Result<(Vec<WalkedEntry>, Vec<String>)> {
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

/// Sends the owner's files to one node, which must have `room` bytes free.
pub(crate) async fn copy_to(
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
        let files = send_entries(&Disk, &mut output, found, |bytes| progress.add(bytes)).await?;
        send(&mut output, &None::<Entry>).await?;
        Ok(files)
    };
    Ok(tokio::try_join!(biased; receive_answer::<()>(&mut input), copy)?.1)
}

/// Sends all that is below `base`. The receiver takes a list without its end for a failure.
pub(crate) async fn pass_on(
    files: &impl FileSystem,
    base: &Path,
    digest: [u8; 32],
    output: &mut (impl AsyncWrite + Unpin),
) -> Result<()> {
    let top = base.to_owned();
    let found = files.run(move |files| walk(files, &top, Path::new(""), &[])).await;
    let found = found.with_context(|| cannot("read", base))?;
    let is_fit = |found: &WalkedEntry| !matches!(found.entry.kind, EntryKind::Unfit(_));
    ensure!(found.iter().all(is_fit), "this node cannot read all of the staged files");

    let sent = send_entries(files, output, &found, |_| {}).await?;
    ensure!(digest_of(&sent) == digest, "this node's files are not those that the owner has sent");
    Ok(send(output, &None::<Entry>).await?)
}

/// Sends a list of entries but for its end, and returns the files as they were read.
async fn send_entries(
    files: &impl FileSystem,
    output: &mut (impl AsyncWrite + Unpin),
    found: &[WalkedEntry],
    progress: impl Fn(u64),
) -> Result<Vec<File>> {
    let mut sent = Vec::new();
    for WalkedEntry { source, entry, .. } in found {
        send(output, &Some(entry)).await?;
        if let EntryKind::File { size, .. } = entry.kind {
            let opened = files.open(source).await;
            let digest = content::send(output, opened, FileDigest::default(), &progress).await?;
            let file = digest.with_context(|| cannot("read", source))?.named(entry.path.as_ref());
            ensure!(file.size == size, "{} changed while it was being sent", source.display());
            sent.push(file);
        }
    }
    Ok(sent)
}

/// One digest for these files, in whatever order they were sent.
pub(crate) fn digest_of(files: &[File]) -> [u8; 32] {
    let mut sorted = Vec::from_iter(files);
    sorted.sort_by_key(|file| (&file.path, &file.sha256));
    let mut hasher = Hasher::new(&SHA256);
    for file in sorted {
        hasher.update(&encode(file));
    }
    hasher.finish().as_ref().try_into().expect("SHA-256 gives 32 bytes")
}
