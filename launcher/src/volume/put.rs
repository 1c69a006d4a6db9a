//! `secmpi volume put`: the owner's files into a volume.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use secmpi_store::{CHUNK_SIZE, Chunk, Entry, HardLink, Kind, Location, Store};

use super::merge::Input;
use super::{parallel, path};
use crate::console;

type Inode = (u64, u64);

fn inode(metadata: &Metadata) -> Inode {
    (metadata.dev(), metadata.ino())
}

struct Item {
    path: PathBuf,
    metadata: Metadata,
    children: Vec<(OsString, Item)>,
}

/// What is to be put. All of it is seen before any is read, so that a bad file stops the command early.
pub(super) struct Source {
    top: Item,
    /// Each regular file once.
    files: Vec<(PathBuf, Metadata)>,
    /// Counts the names that each has within the source.
    links: HashMap<Inode, HardLink>,
}

struct Scan {
    store: Option<Inode>,
    files: Vec<(PathBuf, Metadata)>,
    links: HashMap<Inode, HardLink>,
}

impl Scan {
    fn item(&mut self, path: PathBuf, metadata: Metadata) -> Result<Item> {
        let (kind, mut children) = (metadata.file_type(), Vec::new());
        ensure!(!kind.is_block_device() && !kind.is_char_device(), "{path:?} is a device, which a volume cannot hold");
        if kind.is_dir() {
            let entries = fs::read_dir(&path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
            for entry in entries.with_context(|| format!("cannot read {path:?}"))? {
                let metadata = entry.metadata().with_context(|| format!("cannot read {:?}", entry.path()))?;
                if self.store == Some(inode(&metadata)) {
                    console::note(format_args!("leaving out {:?}, which is the store itself", entry.path()));
                } else {
                    children.push((entry.file_name(), self.item(entry.path(), metadata)?));
                }
            }
        } else if kind.is_file() {
            let link = self.links.entry(inode(&metadata)).or_insert(HardLink { id: HardLink::new_id(), count: 0 });
            link.count += 1;
            if link.count == 1 {
                self.files.push((path.clone(), metadata.clone()));
            }
        }
        Ok(Item { path, metadata, children })
    }
}

/// `progress` is told of the bytes of each part.
pub(super) fn store_file(
    store: &Store,
    path: &Path,
    seen: &Metadata,
    parts_at_once: usize,
    progress: impl Fn(u64) + Sync,
) -> Result<Vec<Chunk>> {
    let unreadable = || format!("cannot read {path:?}");
    // It may have become a named pipe.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).with_context(unreadable)?;
    let length = seen.len() as usize;
    let parts = (0..length.div_ceil(CHUNK_SIZE)).into_par_iter().with_min_len(parts_at_once).map(|part| {
        let mut bytes = vec![0; CHUNK_SIZE.min(length - part * CHUNK_SIZE)];
        file.read_exact_at(&mut bytes, (part * CHUNK_SIZE) as u64).with_context(unreadable)?;
        store.write_chunk(&bytes).inspect(|chunk| progress(chunk.length.into()))
    });
    let (chunks, now) = (parts.collect::<Result<Vec<_>>>(), file.metadata()?);
    let state = |metadata: &Metadata| (inode(metadata), metadata.len(), metadata.modified().ok());
    let is_same = state(&now) == state(seen) && file.read_at(&mut [0], seen.len()).with_context(unreadable)? == 0;
    ensure!(is_same, "{path:?} changed while it was read: try again when nothing writes to it");
    chunks
}

impl Source {
    pub fn scan(local: &Path, store: &Location) -> Result<Self> {
        let store = if let Location::Directory(path) = store { fs::metadata(path).ok() } else { None };
        let mut scan = Scan { store: store.as_ref().map(inode), files: Vec::new(), links: HashMap::new() };
        let metadata = fs::metadata(local).with_context(|| format!("cannot read {local:?}"))?;
        ensure!(scan.store != Some(inode(&metadata)), "{local:?} is the store itself");
        ensure!(metadata.is_dir() || metadata.is_file(), "{local:?} is neither a file nor a directory");
        let top = scan.item(local.into(), metadata)?;
        Ok(Self { top, files: scan.files, links: scan.links })
    }

    /// How many regular files it has, and their bytes.
    pub fn size(&self) -> (usize, u64) {
        (self.files.len(), self.files.iter().map(|(_, metadata)| metadata.len()).sum())
    }

    /// Stores the files' contents, and returns what is to be merged into the volume for them to be at `target`.
    pub fn store(&self, store: &Store, target: &Path) -> Result<Input> {
        // Whatever keeps `target` from being found is reported by the merge.
        let is_directory_there = path::find(store, target).ok().map(|old| old.tree().is_some());
        ensure!(
            is_directory_there.is_none_or(|is_directory| is_directory == self.top.metadata.is_dir()),
            "{:?} cannot replace {target:?}, since only one of them is a directory: end PATH with / to put into a \
             directory, or use `secmpi volume rm`",
            self.top.path
        );
        let size = |(_, metadata): &(_, Metadata)| metadata.len();
        let store_one = |(path, seen): &(PathBuf, Metadata), parts| store_file(store, path, seen, parts, drop);
        let chunks = parallel::each_file(&self.files, size, store_one)?;
        let contents = self.files.iter().map(|(_, metadata)| inode(metadata)).zip(chunks).collect();
        Ok(self.input(store, &contents, &self.top)?.at(target))
    }

    fn input(&self, store: &Store, contents: &HashMap<Inode, Vec<Chunk>>, item: &Item) -> Result<Input> {
        let entry = self.entry(store, contents, item)?;
        if !item.metadata.is_dir() {
            return Ok(Input::File(entry));
        }
        let mut children = BTreeMap::new();
        for (name, child) in &item.children {
            children.insert(name.clone().into_vec(), self.input(store, contents, child)?);
        }
        Ok(Input::Directory { attributes: Some(entry), children })
    }

    /// A directory's tree is only a stand-in, which the merge replaces.
    fn entry(&self, store: &Store, contents: &HashMap<Inode, Vec<Chunk>>, item: &Item) -> Result<Entry> {
        let Item { path, metadata, .. } = item;
        let kind = metadata.file_type();
        let kind = if kind.is_dir() {
            Kind::Directory(store.root())
        } else if kind.is_file() {
            Kind::File(contents[&inode(metadata)].clone())
        } else if kind.is_symlink() {
            let link = fs::read_link(path).with_context(|| format!("cannot read {path:?}"))?;
            Kind::Symlink(link.into_os_string().into_vec())
        } else if kind.is_fifo() {
            Kind::Fifo
        } else {
            Kind::Socket
        };
        Ok(Entry {
            name: Vec::new(),
            kind,
            mode: metadata.mode() & 0o7777,
            modified: metadata.modified()?,
            accessed: metadata.accessed()?,
            changed: UNIX_EPOCH + Duration::new(metadata.ctime().max(0) as u64, metadata.ctime_nsec() as u32),
            hard_link: self.links.get(&inode(metadata)).copied().filter(|link| link.count > 1),
        })
    }
}
