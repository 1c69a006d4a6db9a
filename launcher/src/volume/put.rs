//! `secmpi volume put`: the owner's files into a volume.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::fs::{self, File, Metadata};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, bail, ensure};
use rayon::prelude::*;
use secmpi_store::{CHUNK_SIZE, Chunk, Entry, HardLink, Kind, Location, Store, Tree};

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

fn store_file(store: &Store, path: &Path, seen: &Metadata, parts_at_once: usize) -> Result<Vec<Chunk>> {
    let unreadable = || format!("cannot read {path:?}");
    // It may have become a named pipe.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).with_context(unreadable)?;
    let length = seen.len() as usize;
    let parts = (0..length.div_ceil(CHUNK_SIZE)).into_par_iter().with_min_len(parts_at_once).map(|part| {
        let mut bytes = vec![0; CHUNK_SIZE.min(length - part * CHUNK_SIZE)];
        file.read_exact_at(&mut bytes, (part * CHUNK_SIZE) as u64).with_context(unreadable)?;
        store.write_chunk(&bytes)
    });
    let (chunks, now) = (parts.collect::<Result<Vec<_>>>(), file.metadata()?);
    let state = |metadata: &Metadata| (inode(metadata), metadata.len(), metadata.modified().ok());
    let is_same = state(&now) == state(seen) && file.read_at(&mut [0], seen.len()).with_context(unreadable)? == 0;
    ensure!(is_same, "{path:?} changed while it was read: put it when nothing writes to it");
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

    /// The volume's tree with all of this at `target`.
    pub fn put(&self, store: &Store, target: &Path) -> Result<Tree> {
        let size = |(_, metadata): &(_, Metadata)| metadata.len();
        let chunks =
            parallel::each_file(&self.files, size, |(path, seen), parts| store_file(store, path, seen, parts))?;
        let contents = self.files.iter().map(|(_, metadata)| inode(metadata)).zip(chunks).collect();
        path::replace(store, target, |old| self.entry(store, &contents, &self.top, target, old).map(Some))
    }

    fn entry(
        &self,
        store: &Store,
        contents: &HashMap<Inode, Vec<Chunk>>,
        Item { path, metadata, children }: &Item,
        target: &Path,
        old: Option<Entry>,
    ) -> Result<Entry> {
        let kind = metadata.file_type();
        if old.as_ref().is_some_and(|old| matches!(old.kind, Kind::Directory(_)) != kind.is_dir()) {
            bail!(
                "{path:?} cannot replace {target:?}, since only one of them is a directory: end PATH with / to put \
                 into a directory, or use `secmpi volume rm`"
            );
        }
        let kind = if kind.is_dir() {
            let old = old.map_or(Ok(Vec::new()), |old| path::children(store, &old, target))?;
            let mut entries: BTreeMap<_, _> = old.into_iter().map(|entry| (entry.name.clone(), entry)).collect();
            for (name, child) in children {
                let (target, name) = (target.join(name), name.clone().into_vec());
                let entry = self.entry(store, contents, child, &target, entries.remove(&name))?;
                entries.insert(name.clone(), Entry { name, ..entry });
            }
            Kind::Directory(store.write_directory(&entries.into_values().collect::<Vec<_>>())?)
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
