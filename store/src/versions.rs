//! How new each directory of a snapshot is.
//!
//! Jobs that write separate directories take no turns: each adds its directory to the newest state that it can see. Two
//! that do so at once each miss the other's work. Their versions then tell which snapshot has the newer form of what.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// A directory's version is the number of the last snapshot that the directory's own writer made of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Versions {
    /// The work of every snapshot up to this number is included.
    pub floor: u64,
    /// The directories whose versions are above the floor, by their paths from the top, such as `/results/7`.
    pub directories: BTreeMap<PathBuf, u64>,
}

impl Versions {
    /// Those of a snapshot whose writer had the whole volume to itself.
    pub fn of_whole_volume(number: u64) -> Self {
        Self { floor: number, directories: BTreeMap::new() }
    }

    pub fn of(&self, directory: &Path) -> u64 {
        let with_those_above = directory.ancestors().filter_map(|path| self.directories.get(path));
        with_those_above.copied().fold(self.floor, u64::max)
    }

    /// Keeps the list short.
    pub fn raise_floor(&mut self, floor: u64) {
        self.floor = self.floor.max(floor);
        self.directories.retain(|_, version| *version > self.floor);
    }
}
