//! What has changed in the tree, as it was at one instant, and its way into the store.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_store::{self as store, Chunk, Entry, HardLink, Id, Retention, Store};

use super::blocks::{Block, Data};
use super::content::Content;
use super::tree::{Body, Tree};
use crate::messages::{Ino, ROOT};

/// A file's bytes are an `F`.
pub(super) struct Cut<F = Content> {
    /// Each changed directory, before those below it.
    changed: Vec<Changed<F>>,
    /// The top directory, if nothing has changed.
    saved_root: Option<store::Tree>,
}

struct Changed<F> {
    ino: Ino,
    changes: u64,
    /// An entry's kind is a stand-in where something is missing.
    entries: Vec<(Entry, Missing<F>)>,
}

enum Missing<F> {
    Nothing,
    File(F),
    Directory(Ino),
}

/// Each chunk comes after a hole of that length, and a last hole after all.
pub(super) struct Chunks(Vec<(u64, Chunk)>, u64);

/// Each directory's new form, with its count of changes at the cut.
pub(super) struct Saved(HashMap<Ino, (u64, store::Tree)>);

impl Cut {
    pub fn of(tree: &Tree) -> Self {
        let (mut all, mut pending) = (Vec::new(), vec![ROOT]);
        while let Some(ino) = pending.pop() {
            let Some(Body::Directory(directory)) = tree.peek(ino).map(|inode| &inode.body) else { continue };
            if directory.saved.is_some() {
                continue;
            }
            let mut entries = Vec::with_capacity(directory.entries.len());
            for (name, &ino) in &directory.entries {
                let inode = tree.peek(ino).expect("a file with a name is kept");
                let (kind, missing) = match &inode.body {
                    Body::File(content) => (store::Kind::Fifo, Missing::File(content.clone())),
                    Body::Directory(below) => match below.saved {
                        Some(saved) => (store::Kind::Directory(saved), Missing::Nothing),
                        None => {
                            pending.push(ino);
                            (store::Kind::Fifo, Missing::Directory(ino))
                        }
                    },
                    Body::Symlink(target) => (store::Kind::Symlink(target.clone()), Missing::Nothing),
                    Body::Fifo => (store::Kind::Fifo, Missing::Nothing),
                    Body::Socket => (store::Kind::Socket, Missing::Nothing),
                };
                let [modified, accessed, changed] = [inode.modified, inode.accessed, inode.changed].map(Into::into);
                let hard_link = inode.hard_link.map(|link| HardLink { count: inode.links(), ..link });
                let (name, mode, hard_link) = (name.to_vec(), inode.mode, hard_link.filter(|link| link.count > 1));
                entries.push((Entry { name, kind, mode, modified, accessed, changed, hard_link }, missing));
            }
            all.push(Changed { ino, changes: directory.changes, entries });
        }
        Self { changed: all, saved_root: tree.saved(ROOT) }
    }

    pub fn dirty_blocks(&self) -> impl Iterator<Item = Rc<Block>> {
        let entries = self.changed.iter().flat_map(|changed| &changed.entries);
        let files =
            entries.filter_map(|(_, missing)| if let Missing::File(file) = missing { Some(file) } else { None });
        files.flat_map(|file| file.blocks.values()).filter(|block| block.is_dirty()).cloned()
    }

    /// Every block must have been stored.
    pub fn into_chunks(self) -> Cut<Chunks> {
        let convert = |(entry, missing)| match missing {
            Missing::Nothing => (entry, Missing::Nothing),
            Missing::Directory(ino) => (entry, Missing::Directory(ino)),
            Missing::File(content) => (entry, Missing::File(Chunks::of(&content))),
        };
        let convert_directory = |Changed { ino, changes, entries }| Changed {
            ino,
            changes,
            entries: entries.into_iter().map(convert).collect(),
        };
        Cut { changed: self.changed.into_iter().map(convert_directory).collect(), saved_root: self.saved_root }
    }
}

impl Chunks {
    fn of(content: &Content) -> Self {
        let (mut chunks, mut end) = (Vec::with_capacity(content.blocks.len()), 0);
        for (&at, block) in &content.blocks {
            let Data::Stored(chunk) = block.data() else { unreachable!("a held block stays stored") };
            chunks.push((at - end, chunk));
            end = at + block.len();
        }
        Self(chunks, content.size - end)
    }

    fn with_holes(self, store: &Store) -> Result<Vec<Chunk>> {
        let mut all = Vec::with_capacity(self.0.len());
        for (hole, chunk) in self.0.into_iter().map(|(hole, chunk)| (hole, Some(chunk))).chain([(self.1, None)]) {
            if hole > 0 {
                all.extend(store.zeros(hole)?);
            }
            all.extend(chunk);
        }
        Ok(all)
    }
}

impl Cut<Chunks> {
    /// Blocks until the snapshot is durable.
    pub fn write(self, store: &Store, retention: Retention) -> Result<(Id, Saved)> {
        let mut saved = HashMap::new();
        let find = |saved: &HashMap<Ino, (u64, store::Tree)>, ino| saved.get(&ino).map(|found| found.1);
        for Changed { ino, changes, entries } in self.changed.into_iter().rev() {
            let complete = |(entry, missing): (Entry, Missing<Chunks>)| {
                let kind = match missing {
                    Missing::Nothing => return Ok(entry),
                    Missing::File(chunks) => store::Kind::File(chunks.with_holes(store)?),
                    Missing::Directory(ino) => {
                        store::Kind::Directory(find(&saved, ino).context("a directory is missing")?)
                    }
                };
                Ok(Entry { kind, ..entry })
            };
            let entries: Vec<_> = entries.into_iter().map(complete).collect::<Result<_>>()?;
            saved.insert(ino, (changes, store.write_directory(&entries)?));
        }
        let root = self.saved_root.or(find(&saved, ROOT)).context("the top directory is missing")?;
        Ok((store.save(root, retention)?, Saved(saved)))
    }
}

impl Saved {
    /// Spares the next snapshot the directories that have not changed since.
    pub fn note_in(self, tree: &mut Tree) {
        for (ino, (changes, saved)) in self.0 {
            if let Some(directory) = tree.directory(ino).ok().filter(|directory| directory.changes == changes) {
                directory.saved = Some(saved);
            }
        }
    }
}
