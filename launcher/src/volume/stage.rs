//! `--stage-in` for a job in a volume. The owner stores the files itself, and the job starts from a tree that has them.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use secmpi_stage::protocol::{EntryKind, Time};
use secmpi_stage::{File, WalkedEntry};
use secmpi_store::{Entry, Kind, Roots, Store};

use super::merge::{self, Input, Merge};
use super::{parallel, path, put};
use crate::console::note;

/// Permissions travel; set-ID bits do not.
const MODE_BITS: u32 = 0o777;

pub(crate) struct Staging {
    /// Each directory comes before what it holds.
    pub entries: Vec<WalkedEntry>,
    pub overwrites: bool,
    /// Counts the bytes that have been stored.
    pub progress: Arc<AtomicU64>,
}

fn system_time(Time { seconds, nanoseconds }: Time) -> SystemTime {
    let whole = Duration::from_secs(seconds.unsigned_abs());
    let time = if seconds < 0 { UNIX_EPOCH - whole } else { UNIX_EPOCH + whole };
    time + Duration::from_nanos(nanoseconds.into())
}

fn size_of(walked: &WalkedEntry) -> u64 {
    if let EntryKind::File { size, .. } = walked.entry.kind { size } else { 0 }
}

impl Staging {
    pub fn size(&self) -> u64 {
        self.entries.iter().map(size_of).sum()
    }

    /// Returns the volume's trees with the files in them, and those files that the job will find as the owner has them.
    pub(super) fn merge_into(&self, store: &Store, roots: Roots) -> Result<(Roots, Vec<File>)> {
        let stored = parallel::each_file(&self.entries, size_of, |walked, parts| self.store(store, walked, parts))?;
        let has_children: HashSet<_> =
            self.entries.iter().filter_map(|walked| Path::new(&walked.entry.path).parent()).collect();

        let mut top = Input::directory_on_the_way();
        let mut files = Vec::new();
        for (WalkedEntry { entry, .. }, (kind, file)) in self.entries.iter().zip(stored) {
            let name = Path::new(&entry.path);
            // Links and empty directories have no digest, so staging out knows them by this time.
            let is_known_by_time = file.is_none() && !has_children.contains(name);
            let time = system_time(if is_known_by_time { Time::STAGED } else { entry.modified });
            let is_directory = matches!(kind, Kind::Directory(_));
            let mode = entry.mode & MODE_BITS;
            let entry =
                Entry { name: Vec::new(), kind, mode, modified: time, accessed: time, changed: time, hard_link: None };
            let input = match is_directory {
                true => Input::Directory { attributes: Some(entry), children: Default::default() },
                false => Input::File(entry),
            };
            top.insert(name, input);
            files.extend(file.map(|file| (name, file)));
        }

        let mut merge = Merge::new(store, self.overwrites);
        let roots = merge.apply(roots, top)?;
        merge::describe(&merge.kept).inspect(|line| note(line));
        let kept: HashSet<PathBuf> = merge.kept.into_iter().map(|kept| kept.path).collect();
        files.retain(|(name, _)| !Path::new("/").join(name).ancestors().any(|path| kept.contains(path)));
        Ok((roots, files.into_iter().map(|(_, file)| file).collect()))
    }

    /// A directory's tree is only a stand-in, which the merge replaces.
    fn store(&self, store: &Store, walked: &WalkedEntry, parts_at_once: usize) -> Result<(Kind, Option<File>)> {
        let WalkedEntry { source, entry, .. } = walked;
        path::within(entry.path.as_ref())?;
        match &entry.kind {
            EntryKind::Link(target) => Ok((Kind::Symlink(OsStr::as_bytes(target).into()), None)),
            EntryKind::File { size, .. } => {
                let unreadable = || format!("cannot read {}", source.display());
                // Storing fails if the file is no longer as it was seen here, so the digest is that of what is stored.
                let seen = fs::metadata(source).with_context(unreadable)?;
                let file = File::measure(source, entry.path.as_ref()).with_context(unreadable)?;
                ensure!(file.size == *size, "{} changed while it was being sent", source.display());
                let note_progress = |bytes| _ = self.progress.fetch_add(bytes, Ordering::Relaxed);
                let chunks = put::store_file(store, source, &seen, parts_at_once, note_progress)?;
                Ok((Kind::File(chunks), Some(file)))
            }
            _ => Ok((Kind::Directory(store.root()), None)),
        }
    }
}
