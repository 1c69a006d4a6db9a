//! Listing a tree of files.

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::paths::{link_end, link_to};
use crate::protocol::{Entry, Kind, Time};

pub(crate) struct Found {
    pub source: PathBuf,
    pub entry: Entry,
    /// Set if it is [`Kind::Unfit`] because it cannot be read.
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
pub(crate) fn walk(source: &Path, name: &Path, named: &[PathBuf]) -> io::Result<Vec<Found>> {
    let root = Root { name: name.to_owned(), real: source.canonicalize()? };
    let (mut found, mut pending) = (Vec::new(), vec![(root.real.clone(), name.to_owned(), root)]);
    while let Some((mut source, name, mut root)) = pending.pop() {
        if named.iter().any(|path| path.starts_with(&name))
            && source.is_symlink()
            && let Ok(real) = source.canonicalize()
        {
            (source, root) = (real.clone(), Root { name: name.clone(), real });
        }
        let (entry, error) = match describe(&source, &name, &root) {
            Ok((entry, children)) => {
                pending.extend(children.iter().rev().map(|child| (source.join(child), name.join(child), root.clone())));
                (entry, None)
            }
            // A running job removes files as it likes.
            Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
            Err(error) if name.as_os_str().is_empty() => return Err(error),
            Err(error) => {
                let kind = Kind::Unfit(format!("cannot be read: {error}"));
                (Entry { path: name.into(), kind, mode: 0, modified: Time { seconds: 1, nanoseconds: 0 } }, Some(error))
            }
        };
        if !entry.path.is_empty() {
            found.push(Found { source, entry, error });
        }
    }
    Ok(found)
}

/// An entry, and the names in it.
fn describe(source: &Path, name: &Path, root: &Root) -> io::Result<(Entry, Vec<PathBuf>)> {
    let (metadata, mut children) = (source.symlink_metadata()?, Vec::new());
    let kind = if metadata.is_file() {
        Kind::File { size: metadata.len(), stored: metadata.len().min(metadata.blocks().saturating_mul(512)) }
    } else if metadata.is_dir() {
        children = fs::read_dir(source)?.map(|child| Ok(child?.file_name().into())).collect::<io::Result<_>>()?;
        children.sort();
        Kind::Directory
    } else if metadata.is_symlink() {
        link(source, name, root)?
    } else {
        Kind::Special
    };
    let modified = Time { seconds: metadata.mtime(), nanoseconds: metadata.mtime_nsec() as u32 };
    Ok((Entry { path: name.into(), kind, mode: metadata.mode(), modified }, children))
}

/// A link that reaches its own tree by an absolute path, or by a detour, is given the direct way there.
fn link(source: &Path, name: &Path, root: &Root) -> io::Result<Kind> {
    let target = fs::read_link(source)?;
    if link_end(&root.name, name, &target).is_some() {
        return Ok(Kind::Link(target.into()));
    }
    Ok(match source.canonicalize().ok().as_deref().and_then(|real| real.strip_prefix(&root.real).ok()) {
        Some(below) => Kind::Link(link_to(name, &root.name.join(below)).into()),
        None => Kind::Unfit(format!("is a link to {}, outside the staged path", target.display())),
    })
}
