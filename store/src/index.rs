//! The store's index files, which say what each pack holds: "Indexing" in restic's design document.

use std::collections::HashSet;

use anyhow::{Result, bail};
use rayon::prelude::*;
use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::objects::{Class, missing};
use crate::pack::Listing;
use crate::repository::Repository;

/// An index file takes no further pack once it lists this many blobs, which keeps it within restic's 8 MiB.
const MAX_BLOBS: usize = 30_000;
/// How often the files are listed again because `prune` has replaced one meanwhile.
const MAX_ROUNDS: usize = 3;

#[derive(Serialize, Deserialize)]
struct IndexFile<Packs> {
    packs: Packs,
}

/// Calls `take` with every listing, from several threads, and returns the files' IDs. A pack may be listed twice.
pub(crate) fn read(repository: &Repository, take: impl Fn(Listing) + Sync) -> Result<Vec<Id>> {
    let mut done = HashSet::new();
    read_others(repository, &mut done, take)?;
    Ok(done.into_iter().collect())
}

/// The same for the files that are not in `done`, to which they are added.
pub(crate) fn read_others(
    repository: &Repository,
    done: &mut HashSet<Id>,
    take: impl Fn(Listing) + Sync,
) -> Result<()> {
    let read_file = |id| {
        let file: Option<IndexFile<Vec<Listing>>> = repository.find(Class::Index.name(id))?;
        let was_there = file.is_some();
        file.into_iter().flat_map(|file| file.packs).for_each(&take);
        anyhow::Ok((id, was_there))
    };
    for round in 1.. {
        let listed = repository.objects.list(Class::Index)?;
        let unread = listed.into_par_iter().map(|(id, _)| id).filter(|id| !done.contains(id));
        let outcomes = unread.map(read_file).collect::<Result<Vec<_>>>()?;
        done.extend(outcomes.iter().filter(|(_, was_there)| *was_there).map(|(id, _)| *id));
        match outcomes.iter().find(|(_, was_there)| !was_there) {
            None => break,
            Some((id, _)) if round == MAX_ROUNDS => bail!(missing(Class::Index.name(*id))),
            Some(_) => {}
        }
    }
    Ok(())
}

/// Writes one file with as many of `listings` as fit, from the first on. Returns its ID, and how many it has.
pub(crate) fn write_some(repository: &Repository, listings: &[Listing]) -> Result<(Id, usize)> {
    let mut count = 0;
    let mut blobs = 0;
    while count < listings.len() && blobs < MAX_BLOBS {
        blobs += listings[count].blobs.len();
        count += 1;
    }
    let id = repository.add(Class::Index, &IndexFile { packs: &listings[..count] })?;
    Ok((id, count))
}

/// Returns the new files' IDs.
pub(crate) fn write_all(repository: &Repository, mut listings: &[Listing]) -> Result<Vec<Id>> {
    let mut files = Vec::new();
    while !listings.is_empty() {
        let (id, count) = write_some(repository, listings)?;
        files.push(id);
        listings = &listings[count..];
    }
    Ok(files)
}
