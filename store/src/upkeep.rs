//! Starting, checking and pruning a whole store.

use std::collections::HashSet;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use rustic_core::repofile::BlobType;
use rustic_core::{LimitOption, PruneOptions};

use crate::blobs::Blobs;
use crate::entry::{self, Chunk, Kind, Tree};
use crate::history::Snapshot;
use crate::objects::Class;
use crate::objects::rustic::{self, explain};
use crate::repository::Repository;

/// Writes a new repository's first snapshot, which is empty.
pub fn start(repository: &Repository, name: &str) -> Result<Snapshot> {
    let blobs = Blobs::load(repository.clone())?;
    let root = Tree { id: blobs.write(BlobType::Tree, &entry::encode(&[])?)?, has_hard_links: false };
    blobs.flush()?;
    let (snapshot, file) = Snapshot::origin(root).next(repository, root, name, &[])?;
    repository.objects.add(Class::Snapshot, file).map(|_| snapshot)
}

/// Reads every file of the store, and follows `snapshots` to every chunk. Returns what is wrong, a line for each of the
/// store's files and of the user's; the latter are named in the newest snapshot that has them.
pub fn check(repository: &Repository, snapshots: &[Snapshot]) -> Result<Vec<String>> {
    let (objects, blobs) = (&repository.objects, Blobs::load(repository.clone())?);
    let (mut faults, mut whole) = (Vec::new(), HashSet::new());
    for class in [Class::Key, Class::Pack] {
        let files = objects.list(class)?;
        if files.is_empty() {
            faults.push(format!("the store's {}/ is empty", class.path()));
        }
        let read = |(id, _)| objects.read(class.name(id)).map(|_| id);
        for result in files.into_par_iter().map(read).collect::<Vec<_>>() {
            match result {
                Ok(id) => drop(whole.insert(id)),
                Err(error) => faults.push(format!("{error:#}")),
            }
        }
    }
    let check_chunk = |chunk: &Chunk| match blobs.pack_of(chunk.id) {
        Some(pack) if whole.contains(&pack) => Ok(()),
        _ => blobs.read(BlobType::Data, chunk.id).map(drop),
    };
    let (mut seen, mut named) = (HashSet::new(), HashSet::new());
    for snapshot in snapshots.iter().rev() {
        let mut fault = |path: &Path, error: anyhow::Error| {
            if named.insert(path.to_owned()) {
                faults.push(format!("{path:?} in snapshot {:.8}: {error:#}", snapshot.id));
            }
        };
        let mut directories = vec![(PathBuf::from("/"), snapshot.root)];
        while let Some((directory, tree)) = directories.pop() {
            if !seen.insert(tree.id) {
                continue;
            }
            for entry in blobs.list(tree).map_err(|error| fault(&directory, error)).unwrap_or_default() {
                let path = directory.join(OsStr::from_bytes(&entry.name));
                match entry.kind {
                    Kind::Directory(tree) => directories.push((path, tree)),
                    Kind::File(chunks) => chunks.iter().try_for_each(check_chunk).unwrap_or_else(|e| fault(&path, e)),
                    _ => {}
                }
            }
        }
    }
    Ok(faults)
}

/// The bytes that the store's data takes.
pub fn size(repository: &Repository) -> Result<u64> {
    Ok(repository.objects.list(Class::Pack)?.iter().map(|(_, size)| size).sum())
}

/// Removes the snapshots `forget`, and then the data that no snapshot needs. The caller holds an exclusive lock.
pub fn prune(repository: &Repository, forget: &[Snapshot]) -> Result<()> {
    // rustic would take the two for duplicates, and drop one.
    ensure!(
        !Blobs::load(repository.clone())?.has_chunk_that_is_a_tree(),
        "a file holds the stored form of one of the volume's directories, so only `restic prune` is safe"
    );
    let objects = &repository.objects;
    objects.list(Class::Temporary)?.into_iter().try_for_each(|(id, _)| objects.remove(Class::Temporary.name(id)))?;
    forget.iter().try_for_each(|snapshot| objects.remove(Class::Snapshot.name(snapshot.id)))?;
    let engine = rustic::repository(objects)?.open(&repository.key.to_rustic()).map_err(explain)?;
    // Repacking needs room, so whole packs go first: the store may be full. What is removed must not stay readable, so
    // no share of unused data is tolerated.
    for repack in [LimitOption::Percentage(0), LimitOption::Unlimited] {
        let options = PruneOptions::default()
            .instant_delete(true)
            .no_resize(true)
            .fast_repack(true)
            .max_unused(LimitOption::Percentage(0))
            .max_repack(repack);
        engine.prune_plan(&options).and_then(|plan| engine.prune(&options, plan)).map_err(explain)?;
    }
    Ok(())
}
