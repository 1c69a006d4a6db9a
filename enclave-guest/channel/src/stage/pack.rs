//! Sending trees of files.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tokio::fs;
use tokio::io::AsyncWrite;

use super::{CopyError, Entry, Error, File, MODE_BITS, Manifest, copy, link_stays_in};
use crate::send;

/// Sends each `(source, name)` tree under its name. A source that is a link is followed; links within it are not.
pub async fn pack(
    trees: &[(PathBuf, PathBuf)],
    output: &mut (impl AsyncWrite + Unpin),
    progress: impl Fn(u64),
) -> Result<Manifest, Error> {
    let (mut manifest, mut failure) = (Manifest::default(), None);
    for (source, root) in trees {
        let mut pending = vec![(source.clone(), root.clone())];
        while let Some((source, name)) = pending.pop() {
            let (entry, file) = match describe(&source, &name, root, &mut pending).await {
                Ok(found) => found,
                Err(error) => {
                    let error = Error::Read(source, error);
                    send(output, &Entry::Failed(error.to_string())).await?;
                    failure.get_or_insert(error);
                    continue;
                }
            };
            send(output, &entry).await?;
            match (entry, file) {
                (Entry::File { size, .. }, Some(mut file)) => {
                    let sha256 = copy(&mut file, output, size, &progress).await.map_err(|error| match error {
                        CopyError::Read(error) => Error::Read(source, error),
                        CopyError::Write(error) => Error::Stream(error),
                    })?;
                    manifest.files.push(File { path: name.to_string_lossy().into_owned(), size, sha256 });
                }
                (Entry::Directory { .. }, _) => manifest.directories.push(name),
                (Entry::Skipped(why), _) => manifest.skipped.push(why),
                _ => {}
            }
        }
    }
    send(output, &Entry::End).await?;
    failure.map_or(Ok(manifest), Err)
}

/// The entry for one source, opened if it is a file. A directory's children are added to `pending`.
async fn describe(
    source: &Path,
    name: &Path,
    root: &Path,
    pending: &mut Vec<(PathBuf, PathBuf)>,
) -> std::io::Result<(Entry, Option<fs::File>)> {
    let metadata = if name == root { fs::metadata(source).await? } else { fs::symlink_metadata(source).await? };
    let (path, mode) = (name.into(), metadata.permissions().mode() & MODE_BITS);
    if metadata.is_file() {
        return Ok((Entry::File { path, mode, size: metadata.len() }, Some(fs::File::open(source).await?)));
    }
    let entry = if metadata.is_dir() {
        let (mut listing, first) = (fs::read_dir(source).await?, pending.len());
        while let Some(child) = listing.next_entry().await? {
            pending.push((child.path(), name.join(child.file_name())));
        }
        pending[first..].sort_by(|a, b| b.cmp(a));
        Entry::Directory { path, mode }
    } else if metadata.is_symlink() {
        match fs::read_link(source).await? {
            target if link_stays_in(root, name, &target) => Entry::Link { path, target: target.into() },
            target => Entry::Skipped(format!("{name:?} is a link to {target:?}, outside the staged path")),
        }
    } else {
        Entry::Skipped(format!("{name:?} is not a file, a directory or a link"))
    };
    Ok((entry, None))
}
