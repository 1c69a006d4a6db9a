//! The attributes and names on which this node has a lease.
//!
//! It is kept true by acting on the server's messages in the order in which they come.

use std::collections::{BTreeMap, HashMap};
use std::ops::Bound;
use std::time::{Duration, Instant};

use crate::messages::{Attributes, Ino, Kind, LEASE, Listing, Name, Place, SMALL_FILE, Time};

/// Beyond either limit, that part of the cache is emptied.
const MAX_FILES: usize = 50_000;
const MAX_NAMES: usize = 250_000;
/// What a directory costs beyond its names, counted in names.
const DIRECTORY_COST: usize = 8;
/// How many names are looked through for small files to read ahead.
const MAX_SEARCH: usize = 256;

/// What a name leads to, or `None` if the name is known not to exist.
pub(super) type Target = Option<(Ino, Kind)>;

struct Leased {
    attributes: Attributes,
    until: Instant,
}

/// Anything but a directory.
struct File {
    leased: Leased,
    /// Where a program last found it.
    place: Option<Place>,
}

struct Directory {
    leased: Leased,
    parent: Option<Ino>,
    names: BTreeMap<Name, Target>,
    /// A name that is not in `names` does not exist.
    is_whole: bool,
}

#[derive(Default)]
pub(super) struct Cache {
    files: HashMap<Ino, File>,
    directories: HashMap<Ino, Directory>,
}

impl Leased {
    /// With what is left of the lease.
    fn current(&self) -> Option<Attributes> {
        let lease = self.until.saturating_duration_since(Instant::now());
        (!lease.is_zero()).then_some(Attributes { lease, ..self.attributes })
    }
}

impl Directory {
    fn set(&mut self, name: Name, target: Target) {
        if target.is_none() && self.is_whole {
            self.names.remove(&name);
        } else {
            self.names.insert(name, target);
        }
    }

    /// What the cache has already is never older than an answer, and is newer if a file was made early meanwhile.
    fn add_if_unknown(&mut self, name: &Name, target: Target) {
        if !self.is_whole && !self.names.contains_key(name) {
            self.names.insert(name.clone(), target);
        }
    }

    /// The entries after a name, and then those before it.
    fn neighbours(&self, name: &Name) -> impl Iterator<Item = (Ino, Kind)> {
        let after = self.names.range::<Name, _>((Bound::Excluded(name), Bound::Unbounded));
        let before = self.names.range::<Name, _>(..name);
        after.chain(before).take(MAX_SEARCH).filter_map(|(_, target)| *target)
    }
}

impl Cache {
    /// With what is left of the lease.
    pub fn attributes(&self, ino: Ino) -> Option<Attributes> {
        match self.files.get(&ino) {
            Some(file) => file.leased.current(),
            None => self.directories.get(&ino)?.leased.current(),
        }
    }

    /// What is left of the lease on an inode.
    pub fn lease(&self, ino: Ino) -> Duration {
        self.attributes(ino).map_or(Duration::ZERO, |attributes| attributes.lease)
    }

    fn leased_directory(&self, ino: Ino) -> Option<&Directory> {
        self.directories.get(&ino).filter(|directory| Instant::now() < directory.leased.until)
    }

    /// `None` if the server must be asked.
    pub fn target(&self, place: &Place) -> Option<Target> {
        let directory = self.leased_directory(place.parent)?;
        directory.names.get(&place.name).copied().or(directory.is_whole.then_some(None))
    }

    /// The directory's parent and all its entries, if they are known.
    pub fn whole_directory(&self, ino: Ino) -> Option<(Ino, impl Iterator<Item = (Name, Ino, Kind)>)> {
        let directory = self.leased_directory(ino).filter(|directory| directory.is_whole)?;
        let entries = directory.names.iter().filter_map(|(name, target)| target.map(|to| (name.clone(), to.0, to.1)));
        Some((directory.parent?, entries))
    }

    /// Whether a lookup at the server should also bring the entries around this name.
    pub fn lacks_neighbours(&self, place: &Place) -> bool {
        let Some(directory) = self.leased_directory(place.parent).filter(|_| self.target(place).is_some()) else {
            return true;
        };
        let is_unknown = |(ino, _): &(Ino, Kind)| self.attributes(*ino).is_none();
        // A few may be open for writing, and asking again would not bring those.
        directory.neighbours(&place.name).take(4).filter(is_unknown).count() > 2
    }

    /// The small files that lie beside this one, nearest first, each with its version.
    pub fn small_neighbours(&self, ino: Ino) -> impl Iterator<Item = (Ino, Time)> {
        let place = self.files.get(&ino).and_then(|file| file.place.as_ref());
        let neighbours = place.and_then(|place| Some(self.leased_directory(place.parent)?.neighbours(&place.name)));
        let files = neighbours.into_iter().flatten().filter(|(_, kind)| *kind == Kind::File);
        let known = files.filter_map(|(ino, _)| self.attributes(ino));
        known.filter(|file| (1..=SMALL_FILE).contains(&file.size)).map(|file| (file.ino, file.changed))
    }

    pub fn has_room_for_name(&self, directory: Ino) -> bool {
        self.directories.get(&directory).is_some_and(|directory| directory.names.len() < MAX_NAMES)
    }

    /// Takes attributes from an answer. Their lease counts from now.
    pub fn learn(&mut self, attributes: &Attributes) {
        if attributes.lease.is_zero() {
            self.files.remove(&attributes.ino);
            return;
        }
        let leased = Leased { attributes: *attributes, until: Instant::now() + attributes.lease };
        if attributes.kind != Kind::Directory {
            if self.files.len() >= MAX_FILES {
                self.files.clear();
            }
            self.files.insert(attributes.ino, File { leased, place: None });
            return;
        }
        match self.directories.get_mut(&attributes.ino) {
            // Even if the last lease has run out, nobody has changed a name since.
            Some(known) if known.leased.attributes.changed == attributes.changed => known.leased = leased,
            _ => {
                let directory = Directory { leased, parent: None, names: BTreeMap::new(), is_whole: false };
                self.directories.insert(attributes.ino, directory);
            }
        }
    }

    /// Takes only the lease from attributes that are older than what this node has done to their directory.
    pub fn renew(&mut self, attributes: &Attributes) {
        if let Some(directory) = self.directories.get_mut(&attributes.ino) {
            directory.leased.until = directory.leased.until.max(Instant::now() + attributes.lease);
        }
    }

    fn leased_directory_mut(&mut self, ino: Ino) -> Option<&mut Directory> {
        self.directories.get_mut(&ino).filter(|directory| Instant::now() < directory.leased.until)
    }

    pub fn learn_listing(&mut self, listing: &Listing) {
        let Some(directory) = self.leased_directory_mut(listing.directory.ino) else { return };
        directory.parent = Some(listing.parent);
        for entry in &listing.entries {
            directory.add_if_unknown(&entry.name, Some((entry.ino, entry.kind)));
        }
        directory.is_whole |= listing.is_whole;
    }

    pub fn learn_name(&mut self, place: &Place, target: Target) {
        if let Some(directory) = self.leased_directory_mut(place.parent) {
            directory.add_if_unknown(&place.name, target);
        }
    }

    /// This node has just made the directory, so it is empty.
    pub fn learn_new_directory(&mut self, ino: Ino, parent: Ino) {
        if let Some(directory) = self.leased_directory_mut(ino) {
            directory.parent = Some(parent);
            directory.is_whole = true;
        }
    }

    pub fn note_place(&mut self, ino: Ino, place: Place) {
        if let Some(file) = self.files.get_mut(&ino) {
            file.place = Some(place);
        }
    }

    /// This node has changed the inode.
    pub fn note_change(&mut self, attributes: &Attributes) {
        match self.leased_directory_mut(attributes.ino) {
            Some(directory) => directory.leased.attributes = *attributes,
            None => self.forget(attributes.ino),
        }
    }

    /// This node has made or removed the name.
    pub fn note_name_change(&mut self, place: Place, target: Target) {
        if let Some(moved) = target.and_then(|(ino, _)| self.directories.get_mut(&ino)) {
            moved.parent = Some(place.parent);
        }
        match self.leased_directory_mut(place.parent) {
            Some(directory) => directory.set(place.name, target),
            None => self.forget(place.parent),
        }
    }

    pub fn forget(&mut self, ino: Ino) {
        self.files.remove(&ino);
        self.directories.remove(&ino);
    }

    /// Frees memory. A directory is kept for a while after its lease, since its names may prove to be still true.
    pub fn sweep(&mut self) {
        let now = Instant::now();
        self.files.retain(|_, file| now < file.leased.until);
        self.directories.retain(|_, directory| now < directory.leased.until + LEASE);
        let names: usize = self.directories.values().map(|directory| DIRECTORY_COST + directory.names.len()).sum();
        if names > MAX_NAMES {
            self.directories.clear();
        }
    }
}
