//! What a node is told about a directory's names.

use std::ops::Bound;

use super::stall::Attempt;
use super::tree::Tree;
use crate::messages::{Ino, Listing, ListingEntry, Name, Place, Reply};

/// The most entries in one reply to a request for a list.
const PAGE: usize = 4096;
/// A lookup brings all of a directory that has no more entries than this.
const SMALL_DIRECTORY: usize = 256;
/// In a larger one, it brings this many of those that follow the name.
const NEIGHBOURS: usize = 128;

impl Tree {
    pub fn list(&mut self, node: usize, ino: Ino, after: &Name) -> Attempt<Reply> {
        let mut listing = self.empty_listing(node, ino)?;
        listing.entries = self.entries_after(ino, after, PAGE)?;
        let is_last = listing.entries.len() < PAGE;
        listing.is_whole = is_last && after.is_empty();
        Ok(Reply::Entries { listing, is_last })
    }

    pub fn look_up(&mut self, node: usize, place: &Place, wants_neighbours: bool) -> Attempt<Reply> {
        let found = self.find(place)?;
        let found = found.map(|ino| self.attributes(node, ino)).transpose()?;
        let mut listing = self.empty_listing(node, place.parent)?;
        if !wants_neighbours || listing.directory.lease.is_zero() {
            return Ok(Reply::Found(found, listing));
        }

        if self.entries(place.parent)?.len() <= SMALL_DIRECTORY {
            listing.entries = self.entries_after(place.parent, &Name::new(), SMALL_DIRECTORY)?;
            listing.is_whole = true;
        } else if found.is_some() {
            listing.entries = self.entries_after(place.parent, &place.name, NEIGHBOURS)?;
        }
        for entry in &mut listing.entries {
            // Asking for the attributes of a delegated directory would recall it.
            if self.delegations.holder(entry.ino).is_none() {
                let attributes = self.attributes(node, entry.ino)?;
                entry.attributes = Some(attributes).filter(|attributes| !attributes.lease.is_zero());
            }
        }
        Ok(Reply::Found(found, listing))
    }

    fn empty_listing(&mut self, node: usize, ino: Ino) -> Attempt<Listing> {
        let directory = self.attributes(node, ino)?;
        let parent = self.ancestors(ino).nth(1).unwrap_or(ino);
        Ok(Listing { directory, parent, entries: Vec::new(), is_whole: false })
    }

    fn entries_after(&mut self, directory: Ino, after: &Name, count: usize) -> Attempt<Vec<ListingEntry>> {
        let rest = self.entries(directory)?.range::<Name, _>((Bound::Excluded(after), Bound::Unbounded));
        let names: Vec<_> = rest.take(count).map(|(name, &ino)| (name.clone(), ino)).collect();
        let entry = |(name, ino)| Ok(ListingEntry { name, ino, kind: self.get(ino)?.kind(), attributes: None });
        names.into_iter().map(entry).collect()
    }
}
