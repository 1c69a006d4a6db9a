//! Giving one state of a volume a directory as another state has it.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::Result;

use crate::blobs::Blobs;
use crate::entry::{self, Entry, Kind, Tree};
use crate::pack::BlobType;
use crate::snapshot::Roots;

/// Where the directories above the grafted one go.
#[derive(Clone, Copy)]
pub(crate) enum NewTrees {
    ToStore,
    /// For a reader.
    InMemory,
}

/// `onto`, with all that is at `directory` taken from `from`.
pub(crate) fn graft(blobs: &Blobs, new_trees: NewTrees, onto: Roots, from: Roots, directory: &Path) -> Result<Roots> {
    let names: Vec<_> = directory.iter().skip(1).collect();
    let files = Grafter { blobs, new_trees, list: Blobs::list };
    let inputs = Grafter { blobs, new_trees, list: Blobs::list_inputs };
    Ok(Roots {
        files: files.graft(Some(onto.files), Some(from.files), &names)?.unwrap_or(onto.files),
        inputs: inputs.graft(onto.inputs, from.inputs, &names)?,
    })
}

struct Grafter<'a> {
    blobs: &'a Blobs,
    new_trees: NewTrees,
    list: fn(&Blobs, Tree) -> Result<Vec<Entry>>,
}

impl Grafter<'_> {
    /// A tree that is `None` does not exist.
    fn graft(&self, onto: Option<Tree>, from: Option<Tree>, names: &[&OsStr]) -> Result<Option<Tree>> {
        let Some((name, names_below)) = names.split_first() else { return Ok(from) };
        if onto.map(|tree| tree.id) == from.map(|tree| tree.id) {
            return Ok(onto);
        }
        let has_name = |entry: &Entry| entry.name == name.as_bytes();
        let mut entries = self.entries(onto)?;
        let old = entries.iter().position(has_name).map(|index| entries.remove(index));
        let source = self.entries(from)?.into_iter().find(has_name);

        let new = if names_below.is_empty() { source } else { self.graft_below(old.clone(), source, names_below)? };
        if new == old {
            return Ok(onto);
        }
        entries.extend(new);
        self.write(&entries).map(Some)
    }

    /// For a directory on the way, which keeps its own permissions and times if it is there already.
    fn graft_below(&self, old: Option<Entry>, source: Option<Entry>, names: &[&OsStr]) -> Result<Option<Entry>> {
        let old_tree = old.as_ref().and_then(Entry::tree);
        let source_tree = source.as_ref().and_then(Entry::tree);
        let Some(tree) = self.graft(old_tree, source_tree, names)? else { return Ok(old) };
        let attributes = if old_tree.is_some() { old } else { source };
        Ok(attributes.map(|entry| Entry { kind: Kind::Directory(tree), ..entry }))
    }

    fn entries(&self, tree: Option<Tree>) -> Result<Vec<Entry>> {
        tree.map_or(Ok(Vec::new()), |tree| (self.list)(self.blobs, tree))
    }

    fn write(&self, entries: &[Entry]) -> Result<Tree> {
        let bytes = entry::encode(entries)?;
        let id = match self.new_trees {
            NewTrees::ToStore => self.blobs.write(BlobType::Tree, &bytes)?,
            NewTrees::InMemory => self.blobs.keep_tree_in_memory(bytes),
        };
        Ok(Tree { id, has_hard_links: entries.iter().any(Entry::has_hard_links) })
    }
}
