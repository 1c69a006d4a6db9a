//! Staging in, at a node's end.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame::receive;
use tokio::io::AsyncRead;

use crate::content::{self, NoDigest};
use crate::file_system::{FileSystem, is_link, set_attributes};
use crate::paths::{admit, link_end, parent};
use crate::protocol::{Entry, EntryKind, Time};
use crate::text::cannot;

/// Writes a list of entries below `base`, and nowhere else.
pub(crate) async fn store(files: &impl FileSystem, base: &Path, input: &mut (impl AsyncRead + Unpin)) -> Result<()> {
    let mut directories = Vec::new();
    while let Some(entry) = receive::<Option<Entry>>(input).await? {
        let name = admit(&entry.path)?;
        ensure!(stays_inside(files, base, &name, &entry.kind), "refused {name:?}: it leads outside the staged paths");

        let path = base.join(&name);
        let failed = || cannot("write", &name);
        files.create_directories(parent(&path)).with_context(failed)?;
        if files.metadata(&path).is_ok_and(|old| old.kind != EntryKind::Directory) {
            files.remove_file(&path).with_context(failed)?;
        }
        match &entry.kind {
            EntryKind::File { .. } => {
                let file = files.create(&path).await.with_context(failed)?;
                content::receive(input, file, &name, NoDigest, |_| {}).await?.map_err(anyhow::Error::msg)?;
                set_attributes(files, &path, &entry).with_context(failed)?;
            }
            EntryKind::Link(target) => {
                files.create_link(&path, target.as_ref()).with_context(failed)?;
                files.set_time(&path, Time::STAGED).with_context(failed)?;
            }
            EntryKind::Directory => {
                files.create_directories(&path).with_context(failed)?;
                directories.push((path, entry));
            }
            EntryKind::Special | EntryKind::Unfit(_) => {}
        }
    }
    finish_directories(files, directories)
}

/// Whether no link lies on the way to `name`, and, if it is a link itself, its target is below `base` too.
fn stays_inside(files: &impl FileSystem, base: &Path, name: &Path, kind: &EntryKind) -> bool {
    let mut directories_above = parent(name).ancestors().filter(|above| above.file_name().is_some());
    let is_behind_link = directories_above.any(|above| is_link(files, &base.join(above)));
    let points_outside =
        matches!(kind, EntryKind::Link(target) if link_end(Path::new(""), name, target.as_ref()).is_none());
    !is_behind_link && !points_outside
}

/// Directories get their permissions last, and from the bottom up, so that a read-only one could be filled.
fn finish_directories(files: &impl FileSystem, mut directories: Vec<(PathBuf, Entry)>) -> Result<()> {
    directories.sort_by(|one, other| other.0.cmp(&one.0));
    for (path, mut entry) in directories {
        if files.read_directory(&path)?.is_empty() {
            entry.modified = Time::STAGED;
        }
        set_attributes(files, &path, &entry).with_context(|| cannot("write", entry.path.as_ref()))?;
    }
    Ok(())
}
