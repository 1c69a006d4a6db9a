//! Starting and checking a whole store.

use std::collections::HashSet;

use anyhow::Result;
use rayon::prelude::*;

use crate::blobs::Blobs;
use crate::entry::{self, Chunk, Tree};
use crate::id::Id;
use crate::objects::Class;
use crate::pack::BlobType;
use crate::repository::Repository;
use crate::snapshot::{Roots, Snapshot};
use crate::walk::unreadable_files;

/// Writes a new repository's first snapshot, which is empty.
pub fn start(repository: &Repository, name: &str) -> Result<Snapshot> {
    let blobs = Blobs::load(repository.clone(), false)?;
    let root = Tree { id: blobs.write(BlobType::Tree, &entry::encode(&[])?)?, has_hard_links: false };
    let first = Snapshot::first(Roots { files: root, inputs: None }, name);
    blobs.flush(first.number, None)?;
    first.write(repository)
}

/// What [`check`] has found, a line for each of the store's files and of the user's.
#[derive(Default)]
pub struct Findings {
    pub faults: Vec<String>,
    /// Damaged packs from which no snapshot needs anything that is not whole, there or elsewhere.
    pub harmless: Vec<String>,
}

/// Reads every file of a class. Returns those that are whole, and what is wrong with the others.
fn read_all(repository: &Repository, class: Class) -> Result<(HashSet<Id>, Vec<String>)> {
    let objects = &repository.objects;
    let read = |(id, _)| objects.read(class.name(id)).map(|_| id);
    let outcomes: Vec<_> = objects.list(class)?.into_par_iter().map(read).collect();
    let mut whole = HashSet::new();
    let mut faults = Vec::new();
    if outcomes.is_empty() && class != Class::Lineage {
        faults.push(format!("the store's {}/ is empty", class.path()));
    }
    for outcome in outcomes {
        match outcome {
            Ok(id) => _ = whole.insert(id),
            Err(error) => faults.push(format!("{error:#}")),
        }
    }
    Ok((whole, faults))
}

/// Reads every file of the store, and follows `snapshots` to every chunk. A user's file is named in the newest snapshot
/// in which it is damaged.
pub fn check(repository: &Repository, snapshots: &[Snapshot]) -> Result<Findings> {
    let blobs = Blobs::load(repository.clone(), false)?;
    let mut findings = Findings::default();
    for class in [Class::Key, Class::Lineage] {
        findings.faults.extend(read_all(repository, class)?.1);
    }
    let (whole_packs, damaged_packs) = read_all(repository, Class::Pack)?;

    let check_chunk = |chunk: &Chunk| match blobs.has_copy_in(chunk.id, |pack| whole_packs.contains(&pack)) {
        true => Ok(()),
        false => blobs.read(BlobType::Data, chunk.id).map(drop),
    };
    let mut seen = HashSet::new();
    let mut named = HashSet::new();
    let mut damaged_files = Vec::new();
    for snapshot in snapshots.iter().rev() {
        for (path, error) in unreadable_files(&blobs, snapshot.root, &mut seen, check_chunk) {
            if named.insert(path.clone()) {
                damaged_files.push(format!("{path:?} in snapshot {:.8}: {error:#}", snapshot.id));
            }
        }
    }
    if damaged_files.is_empty() {
        findings.harmless = damaged_packs;
    } else {
        findings.faults.extend(damaged_packs);
        findings.faults.extend(damaged_files);
    }
    Ok(findings)
}

/// The bytes that the store's data takes.
pub fn size(repository: &Repository) -> Result<u64> {
    Ok(repository.objects.list(Class::Pack)?.iter().map(|(_, size)| size).sum())
}
