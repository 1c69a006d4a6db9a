//! Small files that were read ahead, since a program that reads one of a directory's tends to read the others.

use std::num::NonZeroUsize;

use lru::LruCache;

use crate::messages::{Ino, MAX_SMALL_FILES, Time};

/// They take up to 8 MiB.
const MAX_KEPT: NonZeroUsize = NonZeroUsize::new(256).unwrap();
const MIN_AHEAD: usize = 4;

pub(super) struct SmallFiles {
    /// Each with its version.
    contents: LruCache<Ino, (Time, Vec<u8>)>,
    /// How many have been used since the last were asked for.
    used: usize,
}

impl SmallFiles {
    pub fn new() -> Self {
        Self { contents: LruCache::new(MAX_KEPT), used: 0 }
    }

    pub fn has(&self, ino: Ino, version: Time) -> bool {
        self.contents.peek(&ino).is_some_and(|(kept, _)| *kept == version)
    }

    pub fn add(&mut self, ino: Ino, version: Time, data: Vec<u8>) {
        self.contents.put(ino, (version, data));
    }

    pub fn get(&mut self, ino: Ino, version: Time) -> Option<&[u8]> {
        let (_, data) = self.contents.peek(&ino).filter(|(kept, _)| *kept == version)?;
        self.used += 1;
        Some(data)
    }

    /// How many files to ask for beside the one that is wanted. It grows while reading ahead pays.
    pub fn begin_batch(&mut self) -> usize {
        (2 * std::mem::take(&mut self.used)).clamp(MIN_AHEAD, MAX_SMALL_FILES - 1)
    }
}
