//! Listing a tree of files.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};

use crate::file_system::{FileSystem, Metadata, is_link};
use crate::paths::{link_end, link_to};
use crate::protocol::{Entry, EntryKind, Time};

pub struct WalkedEntry {
    pub source: PathBuf,
    pub entry: Entry,
    /// Set if it is [`EntryKind::Unfit`] because it cannot be read.
    pub error: Option<io::Error>,
}

/// The tree that a link must stay in: the whole one, or the one behind the last link that was followed.
#[derive(Clone)]
struct Root {
    name: PathBuf,
    real: PathBuf,
}

/// All that is at `source`, under the name `name`, with each directory before its contents. Only `source` itself and
/// the links on the way to `named` are followed.
pub(crate) fn walk(
    files: &impl FileSystem,
    source: &Path,
    name: &Path,
    named: &[PathBuf],
) -> io::Result<Vec<WalkedEntry>> {
    let root = Root { name: name.to_owned(), real: files.canonicalize(source)? };
    let (mut found, mut pending) = (Vec::new(), vec![(root.real.clone(), name.to_owned(), root)]);
    while let Some((mut source, name, mut root)) = pending.pop() {
        if named.iter().any(|path| path.starts_with(&name))
            && is_link(files, &source)
            && let Ok(real) = files.canonicalize(&source)
        {
            (source, root) = (real.clone(), Root { name: name.clone(), real });
        }
        let (entry, error) = match describe(files, &source, &name, &root) {
            Ok((entry, children)) => {
                pending.extend(children.iter().rev().map(|child| (source.join(child), name.join(child), root.clone())));
                (entry, None)
            }
            // A running job removes files as it likes.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) if name.as_os_str().is_empty() => return Err(error),
            Err(error) => {
                let kind = EntryKind::Unfit(format!("cannot be read: {error}"));
                (Entry { path: name.into(), kind, mode: 0, modified: Time { seconds: 1, nanoseconds: 0 } }, Some(error))
            }
        };
        if !entry.path.is_empty() {
            found.push(WalkedEntry { source, entry, error });
        }
    }
    Ok(found)
}

/// An entry, and if it is a directory the names in it, sorted.
fn describe(files: &impl FileSystem, source: &Path, name: &Path, root: &Root) -> io::Result<(Entry, Vec<OsString>)> {
    let Metadata { mut kind, mode, modified } = files.metadata(source)?;
    let mut children = Vec::new();
    match &kind {
        EntryKind::Directory => {
            children = files.read_directory(source)?;
            children.sort();
        }
        EntryKind::Link(target) => kind = portable_link(files, source, name, target.as_ref(), root),
        _ => {}
    }
    Ok((Entry { path: name.into(), kind, mode, modified }, children))
}

/// A link that reaches its own tree by an absolute path, or by a detour, is given the direct way there.
fn portable_link(files: &impl FileSystem, source: &Path, name: &Path, target: &Path, root: &Root) -> EntryKind {
    if link_end(&root.name, name, target).is_some() {
        return EntryKind::Link(target.into());
    }
    let real_target = files.canonicalize(source).ok();
    match real_target.as_deref().and_then(|real| real.strip_prefix(&root.real).ok()) {
        Some(below) => EntryKind::Link(link_to(name, &root.name.join(below)).into()),
        None => EntryKind::Unfit(format!("is a link to {}, outside the staged path", target.display())),
    }
}
