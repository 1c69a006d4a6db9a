//! The index in memory: which packs there are, and where in them each blob lies.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use indexmap::IndexMap;

use crate::id::Id;
use crate::pack::{Blob, BlobType, Builder, Extent, Listing};

/// A pack's position in [`Catalog::packs`].
pub(crate) type PackNumber = u32;

pub(crate) enum Pack {
    Filling(Builder),
    Sending(Bytes),
    /// This writer has sent it, and no index file lists it yet.
    Unindexed(Id),
    Indexed(Indexed),
}

pub(crate) struct Indexed {
    pub id: Id,
    /// The size that its file must have.
    pub size: u64,
    /// Its file is gone, or has another size.
    pub is_missing: bool,
    /// This job has told `prune` to leave it.
    pub is_claimed: bool,
}

impl Indexed {
    pub fn of(listing: &Listing) -> Self {
        Self { id: listing.id, size: listing.size(), is_missing: false, is_claimed: false }
    }
}

/// Where one copy of a blob lies.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub pack: PackNumber,
    pub extent: Extent,
    /// It was read from there, and was whole.
    pub is_verified: bool,
}

#[derive(Default)]
pub(crate) struct Catalog {
    pub packs: Vec<Pack>,
    /// The IDs of those that an index file lists. Several files may list the same.
    listed: HashSet<Id>,
    /// The copy of each blob that was added last.
    ///
    /// There can be millions of blobs, and a `HashMap` would take up to twice the memory.
    places: IndexMap<(BlobType, Id), Place>,
    /// The other copies of the few blobs that have several, as those that were stored anew after damage do.
    earlier_places: HashMap<(BlobType, Id), Vec<Place>>,
}

impl Catalog {
    pub fn add_pack(&mut self, pack: Pack) -> PackNumber {
        self.packs.push(pack);
        self.packs.len() as PackNumber - 1
    }

    pub fn pack(&mut self, number: PackNumber) -> &mut Pack {
        &mut self.packs[number as usize]
    }

    pub fn add_blob(&mut self, pack: PackNumber, blob: &Blob) {
        let key = (blob.kind, blob.id);
        if let Some(earlier) = self.places.insert(key, Place { pack, extent: blob.extent(), is_verified: false }) {
            self.earlier_places.entry(key).or_default().push(earlier);
        }
    }

    pub fn add_listing(&mut self, listing: &Listing) {
        if !self.listed.insert(listing.id) {
            return;
        }
        let pack = self.add_pack(Pack::Indexed(Indexed::of(listing)));
        for blob in &listing.blobs {
            self.add_blob(pack, blob);
        }
    }

    /// One of this writer's packs is now in an index file.
    pub fn set_indexed(&mut self, number: PackNumber, listing: &Listing) {
        self.listed.insert(listing.id);
        *self.pack(number) = Pack::Indexed(Indexed::of(listing));
    }

    /// Every copy of a blob, the last added first.
    pub fn places(&self, kind: BlobType, id: Id) -> impl Iterator<Item = Place> {
        let earlier = self.earlier_places.get(&(kind, id)).into_iter().flatten().rev();
        self.places.get(&(kind, id)).into_iter().chain(earlier).copied()
    }

    pub fn set_verified(&mut self, kind: BlobType, id: Id, pack: PackNumber, is_verified: bool) {
        let earlier = self.earlier_places.get_mut(&(kind, id)).into_iter().flatten();
        for place in self.places.get_mut(&(kind, id)).into_iter().chain(earlier) {
            if place.pack == pack {
                place.is_verified = is_verified;
            }
        }
    }

    /// The pack that holds this copy, unless that is still on its way into the store and its index.
    pub fn indexed(&self, place: &Place) -> Option<&Indexed> {
        match &self.packs[place.pack as usize] {
            Pack::Indexed(pack) => Some(pack),
            _ => None,
        }
    }

    pub fn has_unindexed_copy(&self, kind: BlobType, id: Id) -> bool {
        self.places(kind, id).any(|place| self.indexed(&place).is_none())
    }

    /// Compares the packs with the store's files, given by their sizes. Returns whether any is missing.
    pub fn note_files(&mut self, sizes: &HashMap<Id, u64>) -> bool {
        let mut is_any_missing = false;
        for pack in &mut self.packs {
            if let Pack::Indexed(pack) = pack {
                pack.is_missing = sizes.get(&pack.id) != Some(&pack.size);
                is_any_missing |= pack.is_missing;
            }
        }
        is_any_missing
    }
}
