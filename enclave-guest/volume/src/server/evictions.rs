//! Which directories' entries have been dropped from memory, and which are next.
//!
//! A kernel may still know their inode numbers. A directory's entries are numbered in a row, so it is enough to keep
//! the first number: when the directory is read from the store again, each entry gets the number that it had.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Range;

use tokio::time::Instant;

use crate::messages::Ino;

/// A directory that was read from the store.
pub(super) struct Listed {
    pub directory: Ino,
    /// The numbers of its entries.
    pub entries: Range<Ino>,
    pub since: Instant,
}

#[derive(Default)]
pub(super) struct Evictions {
    /// Oldest first.
    pub candidates: VecDeque<Listed>,
    /// By the first number of its entries, each evicted directory and the end of those numbers.
    by_entries: BTreeMap<Ino, (Ino, Ino)>,
    first_entries: HashMap<Ino, Ino>,
}

impl Evictions {
    pub fn add(&mut self, Listed { directory, entries, .. }: Listed) {
        self.first_entries.insert(directory, entries.start);
        self.by_entries.insert(entries.start, (directory, entries.end));
    }

    /// The directory is in memory again. Returns the number of its first entry, if it had been evicted.
    pub fn remove(&mut self, directory: Ino) -> Option<Ino> {
        let first = self.first_entries.remove(&directory)?;
        self.by_entries.remove(&first);
        Some(first)
    }

    /// The evicted directory of which this is an entry.
    pub fn directory_of(&self, ino: Ino) -> Option<Ino> {
        let (_, &(directory, end)) = self.by_entries.range(..=ino).next_back()?;
        (ino < end).then_some(directory)
    }
}
