//! What `prune` is to do with each pack.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Mutex;

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde::Deserialize;

use crate::blobs::Blobs;
use crate::id::Id;
use crate::index;
use crate::objects::Class;
use crate::pack::{Blob, BlobType, Listing};
use crate::repository::Repository;

type Needed = HashSet<(BlobType, Id)>;

/// As much of a tree as leads to other blobs. restic's own snapshots may hold kinds of file that a volume cannot.
#[derive(Deserialize)]
struct References {
    nodes: Option<Vec<NodeReferences>>,
}

#[derive(Deserialize)]
struct NodeReferences {
    content: Option<Vec<Id>>,
    subtree: Option<Id>,
}

/// The top directories of all that stays.
pub(super) struct Trees {
    pub files: Vec<Id>,
    /// The records of the owners' inputs, which need their directories but no data.
    pub inputs: Vec<Id>,
}

/// A pack of which only some blobs are needed.
pub(super) struct PartlyNeeded {
    pub listing: Listing,
    pub needed: Vec<Blob>,
}

impl PartlyNeeded {
    pub fn needed_size(&self) -> u64 {
        self.needed.iter().map(|blob| u64::from(blob.length)).sum()
    }
}

#[derive(Default)]
pub(super) struct Plan {
    pub index_files: Vec<Id>,
    pub keep: Vec<Listing>,
    pub repack: Vec<PartlyNeeded>,
    /// Files in `data/`, with their sizes.
    pub remove: Vec<(Id, u64)>,
}

/// Every blob that can be reached from these trees. It is an error if any is not in the index: all would look unneeded.
fn needed_blobs(repository: &Repository, trees: Trees) -> Result<Needed> {
    let Trees { files: mut trees, mut inputs } = trees;
    let blobs = Blobs::load(repository.clone(), false)?;
    let read = |id| anyhow::Ok(serde_json::from_slice::<References>(&blobs.read(BlobType::Tree, id)?)?);
    let mut needed = Needed::new();
    while let Some(tree) = trees.pop() {
        if !needed.insert((BlobType::Tree, tree)) {
            continue;
        }
        for node in read(tree).context("cannot read a directory of a snapshot that stays")?.nodes.unwrap_or_default() {
            trees.extend(node.subtree);
            for chunk in node.content.unwrap_or_default() {
                if needed.insert((BlobType::Data, chunk)) {
                    blobs.length(chunk).context("cannot find a file's data")?;
                }
            }
        }
    }
    while let Some(tree) = inputs.pop() {
        // A record that cannot be read only makes staging more careful.
        if needed.insert((BlobType::Tree, tree))
            && let Ok(references) = read(tree)
        {
            inputs.extend(references.nodes.into_iter().flatten().filter_map(|node| node.subtree));
        }
    }
    Ok(needed)
}

/// The index files, and each pack that they list, once.
fn read_index(repository: &Repository) -> Result<(Vec<Id>, Vec<Listing>)> {
    let listings = Mutex::new(BTreeMap::new());
    let files = index::read(repository, |listing| {
        listings.lock().expect("inserting does not panic").insert(listing.id, listing);
    })?;
    Ok((files, listings.into_inner().expect("inserting does not panic").into_values().collect()))
}

/// The copies of needed blobs that another, whole copy makes needless: each by its pack and offset.
fn spare_copies(repository: &Repository, listings: &[Listing], needed: &Needed) -> HashSet<(Id, u32)> {
    let mut copies: HashMap<_, Vec<_>> = HashMap::new();
    for listing in listings {
        for blob in listing.blobs.iter().filter(|blob| needed.contains(&(blob.kind, blob.id))) {
            copies.entry((blob.kind, blob.id)).or_default().push((listing.id, blob));
        }
    }
    let spare = |mut copies: Vec<(Id, &Blob)>| {
        let is_whole = |(pack, blob): &(Id, &Blob)| repository.read_blob(*pack, blob.id, blob.extent()).is_ok();
        // If none can be read now, all stay.
        let Some(whole) = copies.iter().position(is_whole) else { return Vec::new() };
        copies.swap_remove(whole);
        copies.into_iter().map(|(pack, blob)| (pack, blob.offset)).collect()
    };
    let with_several: Vec<_> = copies.into_values().filter(|copies| copies.len() > 1).collect();
    with_several.into_par_iter().flat_map_iter(spare).collect()
}

impl Plan {
    /// For a store that nobody else uses. Nothing stays but one copy of each blob that `roots` lead to.
    pub fn alone(repository: &Repository, roots: Trees) -> Result<Self> {
        // The packs are listed first, so that none that a later writer adds can look as if no index listed it.
        let mut files: HashMap<_, _> = repository.objects.list(Class::Pack)?.into_iter().collect();
        let needed = needed_blobs(repository, roots)?;
        let (index_files, listings) = read_index(repository)?;
        let spare = spare_copies(repository, &listings, &needed);

        let judge = |listing: Listing| {
            let stays =
                |blob: &&Blob| needed.contains(&(blob.kind, blob.id)) && !spare.contains(&(listing.id, blob.offset));
            let needed: Vec<_> = listing.blobs.iter().filter(stays).copied().collect();
            let is_fine = needed.len() == listing.blobs.len() && repository.has_whole_header(&listing);
            (PartlyNeeded { listing, needed }, is_fine)
        };
        let mut plan = Self { index_files, ..Self::default() };
        for (pack, is_fine) in listings.into_par_iter().map(judge).collect::<Vec<_>>() {
            if pack.needed.is_empty() {
                continue;
            }
            files.remove(&pack.listing.id);
            if is_fine { plan.keep.push(pack.listing) } else { plan.repack.push(pack) }
        }
        plan.remove = files.into_iter().collect();
        Ok(plan)
    }

    /// For a store that jobs are writing.
    ///
    /// They know where their blobs lie, so none is moved. Besides what `roots` lead to, they may need the packs that
    /// they have claimed, and those for which `is_recent` holds.
    pub fn beside_jobs(repository: &Repository, roots: Trees, is_recent: impl Fn(&Listing) -> bool) -> Result<Self> {
        let claimed: HashSet<_> = repository.objects.list(Class::Claim)?.into_iter().map(|(id, _)| id).collect();
        let needed = needed_blobs(repository, roots)?;
        let (index_files, listings) = read_index(repository)?;
        let mut plan = Self { index_files, ..Self::default() };
        for listing in listings {
            let is_needed = listing.blobs.iter().any(|blob| needed.contains(&(blob.kind, blob.id)));
            if is_needed || is_recent(&listing) || claimed.contains(&listing.id) {
                plan.keep.push(listing);
            } else {
                plan.remove.push((listing.id, listing.size()));
            }
        }
        Ok(plan)
    }
}
