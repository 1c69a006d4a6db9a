//! What a job may change if it was started with `--write DIR`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::messages::{Ino, Name, ROOT};

/// As much of the tree as is in memory.
pub(super) trait Links {
    fn child(&self, directory: Ino, name: &Name) -> Option<Ino>;
    /// The directory of each of its names.
    fn parents(&self, ino: Ino) -> &[Ino];
}

/// Whether `ino` is `directory` itself, or has no name outside it. `directory` is a path from the volume's top.
pub(super) fn is_within(links: &impl Links, ino: Ino, directory: &Path) -> bool {
    // Whatever is in memory has all directories above it in memory too.
    let mut names = directory.iter().skip(1).map(|name| Name::from(name.as_bytes()));
    let top = names.try_fold(ROOT, |parent, name| links.child(parent, &name));
    let mut pending = vec![ino];
    while let Some(ino) = pending.pop() {
        if Some(ino) == top {
            continue;
        }
        if ino == ROOT {
            return false;
        }
        pending.extend(links.parents(ino));
    }
    true
}
