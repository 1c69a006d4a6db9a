//! The volume's files and directories, as far as the job has looked at them.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::{Duration, SystemTime};

use secmpi_store::{self as store, Entry, HardLink};
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::blocks::Memory;
use super::confinement::{Links, is_within};
use super::content::Content;
use super::delegations::Delegations;
use super::evictions::{Evictions, Listed};
use super::grants::Grants;
use super::stall::{Attempt, Stall, require};
use crate::messages::{Attributes, Ino, Kind, MAX_NAME, Name, Place, ROOT, Time, ToClient};

/// A node that has just looked a file up can still open it for this long after its name was removed or replaced.
const LINGER: Duration = Duration::from_secs(5);
/// How many files a node may make under one delegation.
const DELEGATED_NUMBERS: Ino = 1024;
/// Beyond this many inodes, unchanged directories are dropped from memory, to be read again when they are wanted.
const MAX_INODES: usize = 100_000;
/// A directory stays at least this long, so that a request that needs several finds them all.
const MIN_STAY: Duration = Duration::from_secs(2);
/// A program that only lists directories reads them so fast that beyond this many inodes, they stay more briefly.
/// Above 114,688 entries that come and go, the table of inodes would double in size.
const MAX_INODES_IN_A_HURRY: usize = 110_000;
const MIN_STAY_IN_A_HURRY: Duration = Duration::from_millis(100);
/// How many directories are considered each time that one is read.
const EVICTION_STEPS: usize = 16;

pub(super) struct Inode {
    pub body: Body,
    pub mode: u32,
    pub accessed: Time,
    pub modified: Time,
    pub changed: Time,
    /// The directory of each name that is known so far.
    pub parents: Vec<Ino>,
    /// Its count is 0 once `parents` is known to be complete.
    pub hard_link: Option<HardLink>,
    pub openers: u32,
    pub writers: u32,
}

pub(super) enum Body {
    File(Content),
    Directory(Directory),
    Symlink(Vec<u8>),
    Fifo,
    Socket,
}

#[derive(Default)]
pub(super) struct Directory {
    pub entries: BTreeMap<Name, Ino>,
    /// While `entries` is still only in the store. Those who want them wait for each other here.
    pub unlisted: Option<Rc<OnceCell<()>>>,
    /// Unless something below it has changed since.
    pub saved: Option<store::Tree>,
    pub changes: u64,
    /// When the server last learnt of a file that was made early in it. Its own times are then those of the node.
    pub changed_early: Time,
}

pub(super) struct Tree {
    inodes: HashMap<Ino, Inode>,
    last_ino: Ino,
    clock: Time,
    hard_links: HashMap<u64, Ino>,
    unlisted_with_hard_links: BTreeSet<Ino>,
    /// Files that lost a name or an opener, and may have no other.
    orphans: VecDeque<(Instant, Ino)>,
    evictions: Evictions,
    pub memory: Rc<Memory>,
    pub is_writable: bool,
    /// Only what is below this may be changed.
    pub confined_to: Option<PathBuf>,
    pub grants: Grants,
    pub delegations: Delegations,
    /// What each node is to be told before it gets another answer.
    pub unsent: Vec<(usize, ToClient)>,
    /// What the present request may change, and its node has a lease on.
    claimed: Vec<Ino>,
}

impl Inode {
    pub fn new(body: Body, mode: u32, time: Time) -> Self {
        let (accessed, modified, changed) = (time, time, time);
        Self { body, mode, accessed, modified, changed, parents: Vec::new(), hard_link: None, openers: 0, writers: 0 }
    }

    pub fn kind(&self) -> Kind {
        match self.body {
            Body::File(_) => Kind::File,
            Body::Directory(_) => Kind::Directory,
            Body::Symlink(_) => Kind::Symlink,
            Body::Fifo => Kind::Fifo,
            Body::Socket => Kind::Socket,
        }
    }

    /// Whether anything would be lost with it: an open file, or a directory's entries.
    fn is_in_use(&self) -> bool {
        let has_entries = matches!(&self.body, Body::Directory(directory) if !directory.entries.is_empty());
        self.openers > 0 || has_entries
    }

    pub fn links(&self) -> u32 {
        (self.parents.len() as u32).max(self.hard_link.map_or(0, |link| link.count))
    }
}

impl Tree {
    pub fn new(root: store::Tree, memory: Rc<Memory>, is_writable: bool, has_several_nodes: bool) -> Self {
        let mut tree = Self {
            inodes: HashMap::new(),
            last_ino: ROOT - 1,
            clock: Time::default(),
            hard_links: HashMap::new(),
            unlisted_with_hard_links: BTreeSet::new(),
            orphans: VecDeque::new(),
            evictions: Evictions::default(),
            memory,
            is_writable,
            confined_to: None,
            grants: Grants::new(is_writable && has_several_nodes),
            delegations: Delegations::default(),
            unsent: Vec::new(),
            claimed: Vec::new(),
        };
        let (body, now) = (tree.body_of(store::Kind::Directory(root)), tree.now());
        tree.add(Inode::new(body, 0o755, now));
        tree
    }

    /// Never the same twice: a kernel drops its cached pages when a file's time differs.
    pub fn now(&mut self) -> Time {
        self.clock = Time::from(SystemTime::now()).max(Time(self.clock.0 + 1));
        self.clock
    }

    pub fn add(&mut self, inode: Inode) -> Ino {
        self.last_ino += 1;
        self.insert(self.last_ino, inode);
        self.last_ino
    }

    pub fn insert(&mut self, ino: Ino, inode: Inode) {
        if let Body::Directory(Directory { saved: Some(store::Tree { has_hard_links: true, .. }), .. }) = inode.body {
            self.unlisted_with_hard_links.insert(ino);
        }
        self.inodes.insert(ino, inode);
    }

    pub fn peek(&self, ino: Ino) -> Option<&Inode> {
        self.inodes.get(&ino)
    }

    /// A directory as the store has it, unless something below it has changed since.
    pub fn saved(&self, ino: Ino) -> Option<store::Tree> {
        match &self.peek(ino)?.body {
            Body::Directory(directory) => directory.saved,
            _ => None,
        }
    }

    pub fn get(&mut self, ino: Ino) -> Attempt<&mut Inode> {
        if self.inodes.contains_key(&ino) {
            return Ok(self.inodes.get_mut(&ino).expect("it was just found"));
        }
        // Of the evicted directories above it, only the topmost is itself in memory.
        let above = std::iter::successors(self.evictions.directory_of(ino), |&it| self.evictions.directory_of(it));
        Err(above.last().map_or(Stall::Refused(libc::ESTALE), Stall::Listing))
    }

    pub fn content(&mut self, ino: Ino) -> Attempt<&mut Content> {
        match &mut self.get(ino)?.body {
            Body::File(content) => Ok(content),
            _ => Err(Stall::Refused(libc::EINVAL)),
        }
    }

    /// It may be unlisted.
    pub fn directory(&mut self, ino: Ino) -> Attempt<&mut Directory> {
        match &mut self.get(ino)?.body {
            Body::Directory(directory) => Ok(directory),
            _ => Err(Stall::Refused(libc::ENOTDIR)),
        }
    }

    pub fn entries(&mut self, ino: Ino) -> Attempt<&mut BTreeMap<Name, Ino>> {
        let directory = self.directory(ino)?;
        if directory.unlisted.is_some() { Err(Stall::Listing(ino)) } else { Ok(&mut directory.entries) }
    }

    pub fn find(&mut self, place: &Place) -> Attempt<Option<Ino>> {
        require(place.name.len() <= MAX_NAME, libc::ENAMETOOLONG)?;
        require(place.parent == ROOT || !self.get(place.parent)?.parents.is_empty(), libc::ENOENT)?;
        Ok(self.entries(place.parent)?.get(&place.name).copied())
    }

    fn body_of(&self, kind: store::Kind) -> Body {
        match kind {
            store::Kind::File(chunks) => Body::File(Content::stored(&self.memory, chunks)),
            store::Kind::Directory(tree) => {
                Body::Directory(Directory { unlisted: Some(Rc::default()), saved: Some(tree), ..Directory::default() })
            }
            store::Kind::Symlink(target) => Body::Symlink(target),
            store::Kind::Fifo => Body::Fifo,
            store::Kind::Socket => Body::Socket,
        }
    }

    /// Takes an unlisted directory's entries from the store.
    pub fn fill(&mut self, parent: Ino, listing: Vec<Entry>) -> Attempt<()> {
        // While the listing was on its way, the directory may have been evicted with its own parent, and read again.
        if !self.directory(parent).is_ok_and(|directory| directory.unlisted.is_some()) {
            return Ok(());
        }
        let first = self.evictions.remove(parent).unwrap_or(self.last_ino + 1);
        let numbers = first..first + listing.len() as Ino;
        self.last_ino = self.last_ino.max(numbers.end - 1);

        let mut entries = BTreeMap::new();
        for (number, Entry { name, kind, mode, modified, accessed, changed, hard_link }) in numbers.clone().zip(listing)
        {
            let ino = hard_link.map_or(number, |link| *self.hard_links.entry(link.id).or_insert(number));
            if ino == number {
                let inode = Inode::new(self.body_of(kind), mode, changed.into());
                self.insert(ino, Inode { accessed: accessed.into(), modified: modified.into(), hard_link, ..inode });
            }
            self.get(ino)?.parents.push(parent);
            entries.insert(name.into(), ino);
        }
        self.unlisted_with_hard_links.remove(&parent);
        let directory = self.directory(parent)?;
        directory.entries = entries;
        directory.unlisted = None;
        if !numbers.is_empty() {
            self.evictions.candidates.push_back(Listed { directory: parent, entries: numbers, since: Instant::now() });
        }
        self.evict(MAX_INODES, MIN_STAY);
        self.evict(MAX_INODES_IN_A_HURRY, MIN_STAY_IN_A_HURRY);
        Ok(())
    }

    /// Drops the entries of some of the directories that were read first, while there are more than `max_inodes`.
    fn evict(&mut self, max_inodes: usize, min_stay: Duration) {
        for _ in 0..EVICTION_STEPS {
            let is_due = |listed: &mut Listed| self.inodes.len() > max_inodes && listed.since.elapsed() >= min_stay;
            let Some(listed) = self.evictions.candidates.pop_front_if(is_due) else { return };
            if !self.is_as_it_was_read(listed.directory) {
                continue;
            }
            if listed.entries.clone().any(|ino| self.peek(ino).is_some_and(Inode::is_in_use)) {
                self.evictions.candidates.push_back(listed);
                continue;
            }
            let Ok(directory) = self.directory(listed.directory) else { continue };
            directory.entries.clear();
            directory.unlisted = Some(Rc::default());
            for ino in listed.entries.clone() {
                self.inodes.remove(&ino);
            }
            self.evictions.add(listed);
        }
    }

    /// Whether the store could give all of this directory back. A file with several names is not one directory's alone.
    fn is_as_it_was_read(&self, ino: Ino) -> bool {
        let Some(Body::Directory(directory)) = self.peek(ino).map(|inode| &inode.body) else { return false };
        directory.changes == 0 && directory.saved.is_some_and(|saved| !saved.has_hard_links)
    }

    /// Passes once `node` may look at this inode.
    pub fn observe(&mut self, node: usize, ino: Ino) -> Attempt<()> {
        self.delegations.recall_from_others(node, ino, &mut self.unsent)
    }

    /// With a lease for `node`, if it can have one.
    pub fn attributes(&mut self, node: usize, ino: Ino) -> Attempt<Attributes> {
        self.observe(node, ino)?;
        let mut attributes = self.describe(ino)?;
        // A file that is open for writing may change with no further notice.
        if self.get(ino)?.writers == 0 {
            attributes.lease = self.grants.grant(node, ino, attributes.kind == Kind::Directory);
        }
        Ok(attributes)
    }

    fn describe(&mut self, ino: Ino) -> Attempt<Attributes> {
        let inode = self.get(ino)?;
        let (size, allocated) = match &inode.body {
            Body::File(content) => (content.size, content.allocated),
            Body::Symlink(target) => (target.len() as u64, 0),
            _ => (0, 0),
        };
        Ok(Attributes {
            ino,
            kind: inode.kind(),
            mode: inode.mode,
            links: inode.links().max((ino == ROOT).into()),
            size,
            allocated,
            accessed: inode.accessed,
            modified: inode.modified,
            changed: inode.changed,
            lease: Duration::ZERO,
        })
    }

    /// Passes once `node` may change all of these.
    pub fn claim(&mut self, node: usize, inos: impl IntoIterator<Item = Ino>) -> Attempt<()> {
        self.claim_names(node, &[], inos)
    }

    /// Passes once `node` may change all of these names, their directories, and these other inodes.
    pub fn claim_names(&mut self, node: usize, places: &[&Place], inos: impl IntoIterator<Item = Ino>) -> Attempt<()> {
        require(self.is_writable, libc::EROFS)?;
        let inos: Vec<_> = places.iter().map(|place| place.parent).chain(inos).collect();
        let mut end = None;
        for &ino in &inos {
            self.observe(node, ino)?;
            // Each name of a file carries all of it in the store, so all of them must be known.
            let unlisted = self.unlisted_with_hard_links.first().copied();
            let inode = self.get(ino)?;
            if let Some(link) = &mut inode.hard_link {
                if let Some(directory) = unlisted.filter(|_| inode.parents.len() < link.count as usize) {
                    return Err(Stall::Listing(directory));
                }
                link.count = 0;
            }
            require(self.confined_to.as_ref().is_none_or(|directory| is_within(self, ino, directory)), libc::EROFS)?;
            let places_here = places.iter().filter(|place| place.parent == ino);
            let names: Vec<_> = places_here.map(|place| place.name.clone()).collect();
            end = end.max(self.grants.recall_from_others(node, ino, &names, &mut self.unsent));
        }
        if let Some(end) = end {
            return Err(Stall::Lease(end));
        }

        for ino in inos {
            // The node dropped a file from its cache when that was opened for writing.
            let may_be_cached = self.get(ino)?.writers == 0 && self.grants.has_lease(node, ino);
            if may_be_cached && !self.claimed.contains(&ino) {
                self.claimed.push(ino);
            }
        }
        Ok(())
    }

    /// Ends a request. A node keeps its leases when it makes a change itself, so it is told what has become of them.
    pub fn report_changes(&mut self, node: usize) {
        for ino in std::mem::take(&mut self.claimed) {
            if let Ok(attributes) = self.describe(ino) {
                self.unsent.push((node, ToClient::Changed(attributes)));
            }
        }
    }

    /// Lets a node make files in this directory by itself, if no other node is using it.
    pub fn offer_delegation(&mut self, node: usize, directory: Ino) {
        let is_free = self.delegations.holder(directory).is_none() && self.grants.is_sole_holder(node, directory);
        if !is_free || !self.memory.has_room() {
            return;
        }
        let numbers = self.last_ino + 1..self.last_ino + 1 + DELEGATED_NUMBERS;
        self.last_ino += DELEGATED_NUMBERS;
        self.delegations.add(node, directory, numbers.clone());
        let now = self.now();
        self.unsent.push((node, ToClient::Delegate { directory, numbers, now }));
    }

    /// When it last changed by the server's own clock.
    pub fn last_change(&mut self, ino: Ino) -> Attempt<Time> {
        let inode = self.get(ino)?;
        Ok(match &inode.body {
            Body::Directory(directory) => inode.changed.max(directory.changed_early),
            _ => inode.changed,
        })
    }

    /// Notes a change of its attributes, or if `is_modified` of its contents too.
    pub fn touch(&mut self, ino: Ino, is_modified: bool) -> Attempt<()> {
        let (now, inode) = (self.now(), self.get(ino)?);
        inode.changed = now;
        if is_modified {
            inode.modified = now;
        }
        let mut above = if is_modified && inode.kind() == Kind::Directory { vec![ino] } else { inode.parents.clone() };
        while let Some(ino) = above.pop() {
            let directory = self.directory(ino)?;
            (directory.saved, directory.changes) = (None, directory.changes + 1);
            above.extend(&self.get(ino)?.parents);
        }
        Ok(())
    }

    pub fn attach(&mut self, place: &Place, ino: Ino) -> Attempt<()> {
        self.entries(place.parent)?.insert(place.name.clone(), ino);
        self.get(ino)?.parents.push(place.parent);
        self.touch(place.parent, true)?;
        self.touch(ino, false)
    }

    pub fn detach(&mut self, place: &Place, ino: Ino) -> Attempt<()> {
        self.entries(place.parent)?.remove(&place.name);
        let parents = &mut self.get(ino)?.parents;
        parents.iter().position(|&parent| parent == place.parent).map(|at| parents.swap_remove(at));
        self.note_orphan(ino);
        self.touch(place.parent, true)?;
        self.touch(ino, false)
    }

    pub fn note_orphan(&mut self, ino: Ino) {
        if self.is_orphan(ino) {
            self.orphans.push_back((Instant::now() + LINGER, ino));
        }
    }

    fn is_orphan(&self, ino: Ino) -> bool {
        self.peek(ino).is_some_and(|inode| inode.parents.is_empty() && inode.openers == 0)
    }

    pub fn sweep(&mut self) {
        self.grants.sweep();
        while let Some((_, ino)) = self.orphans.pop_front_if(|(until, _)| *until < Instant::now()) {
            if self.is_orphan(ino) {
                self.inodes.remove(&ino);
            }
        }
    }

    /// It, and the directories above it.
    pub fn ancestors(&self, ino: Ino) -> impl Iterator<Item = Ino> {
        std::iter::successors(Some(ino), |&ino| self.peek(ino)?.parents.first().copied())
    }

    /// For a message. It is slow.
    pub fn path(&self, ino: Ino) -> PathBuf {
        let name = |ino: Ino| match &self.peek(*self.peek(ino)?.parents.first()?)?.body {
            Body::Directory(parent) => Some(OsStr::from_bytes(parent.entries.iter().find(|entry| *entry.1 == ino)?.0)),
            _ => None,
        };
        let names: Vec<_> = self.ancestors(ino).filter_map(name).collect();
        if names.is_empty() { ".".into() } else { names.into_iter().rev().collect() }
    }
}

impl Links for Tree {
    fn child(&self, directory: Ino, name: &Name) -> Option<Ino> {
        let Body::Directory(directory) = &self.peek(directory)?.body else { return None };
        directory.entries.get(name).copied()
    }

    fn parents(&self, ino: Ino) -> &[Ino] {
        self.peek(ino).map_or(&[], |inode| &inode.parents)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stored(has_hard_links: bool) -> store::Tree {
        store::Tree { id: store::Id::default(), has_hard_links }
    }

    fn entry(name: &str, kind: store::Kind) -> Entry {
        let time = SystemTime::UNIX_EPOCH;
        Entry { name: name.into(), kind, mode: 0o644, modified: time, accessed: time, changed: time, hard_link: None }
    }

    /// Reads a directory that holds a file, and another directory unless it is the `last`. Returns both numbers.
    fn fill(tree: &mut Tree, directory: Ino, is_last: bool) -> [Ino; 2] {
        let other = if is_last { store::Kind::Fifo } else { store::Kind::Directory(stored(false)) };
        assert!(tree.fill(directory, vec![entry("file", store::Kind::File(vec![])), entry("other", other)]).is_ok());
        ["file", "other"].map(|name| tree.entries(directory).ok().unwrap()[&Name::from(name)])
    }

    /// The top, `upper` in it, and `lower` in that. Returns the tree, those two, and the file in `lower`.
    fn three_levels() -> (Tree, [Ino; 3]) {
        let mut tree = Tree::new(stored(true), Memory::new(1 << 20), true, false);
        let [_, upper] = fill(&mut tree, ROOT, false);
        let [_, lower] = fill(&mut tree, upper, false);
        let [file, _] = fill(&mut tree, lower, true);
        (tree, [upper, lower, file])
    }

    #[test]
    fn evicted_files_come_back_with_their_numbers() {
        let (mut tree, [upper, lower, file]) = three_levels();
        tree.evict(0, Duration::ZERO);
        assert_eq!(tree.inodes.len(), 3);
        assert!(matches!(tree.get(file), Err(Stall::Listing(directory)) if directory == upper));
        assert_eq!(fill(&mut tree, upper, false)[1], lower);
        assert!(matches!(tree.get(file), Err(Stall::Listing(directory)) if directory == lower));
        assert_eq!(fill(&mut tree, lower, true)[0], file);
        assert!(matches!(tree.get(file + 2), Err(Stall::Refused(libc::ESTALE))));
    }

    #[test]
    fn nothing_is_evicted_above_a_file_that_is_open_or_has_changed() {
        let (mut tree, [.., file]) = three_levels();
        tree.get(file).ok().unwrap().openers = 1;
        tree.evict(0, Duration::ZERO);
        tree.get(file).ok().unwrap().openers = 0;
        assert!(tree.touch(file, true).is_ok());
        tree.evict(0, Duration::ZERO);
        assert_eq!(tree.inodes.len(), 7);
    }
}
