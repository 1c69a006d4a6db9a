//! Merging an owner's files into a volume, without undoing the work of jobs.
//!
//! Each snapshot records every file as an owner last put or staged it. Where the volume differs from that record, a job
//! has made the change. Only contents are compared, so no clock is trusted.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use secmpi_store::{Entry, Kind, Roots, Store, Tree};

use super::path;

/// How many of the files that were kept are named.
const MAX_NAMED: usize = 5;

/// What the owner wants at one name. The names in its entries do not count.
pub(super) enum Input {
    /// Anything but a directory.
    File(Entry),
    Directory {
        /// `None` for one that is only on the way to others.
        attributes: Option<Entry>,
        children: BTreeMap<Vec<u8>, Input>,
    },
    Removal,
}

impl Input {
    pub fn directory_on_the_way() -> Self {
        Self::Directory { attributes: None, children: BTreeMap::new() }
    }

    /// The volume's top directory, with only this at `path`.
    pub fn at(self, path: &Path) -> Self {
        let mut top = Self::directory_on_the_way();
        top.insert(path, self);
        top
    }

    /// A directory must be inserted before what it holds.
    pub fn insert(&mut self, path: &Path, input: Self) {
        let mut place = self;
        for name in path.iter().filter(|&name| name != "/") {
            if !matches!(place, Self::Directory { .. }) {
                *place = Self::directory_on_the_way();
            }
            let Self::Directory { children, .. } = place else { unreachable!("it was just made one") };
            place = children.entry(name.as_bytes().into()).or_insert_with(Self::directory_on_the_way);
        }
        match (place, input) {
            (Self::Directory { attributes: old, children }, Self::Directory { attributes, .. })
                if !children.is_empty() =>
            {
                *old = attributes;
            }
            (place, input) => *place = input,
        }
    }
}

/// One name in the volume, and in its record of inputs.
#[derive(Default)]
struct Slot {
    present: Option<Entry>,
    recorded: Option<Entry>,
}

impl Slot {
    fn was_changed_by_job(&self) -> bool {
        !have_same_contents(self.present.as_ref(), self.recorded.as_ref())
    }
}

/// Two directories count as the same, since what they hold is judged name by name.
fn have_same_contents(one: Option<&Entry>, other: Option<&Entry>) -> bool {
    match (one.map(|entry| &entry.kind), other.map(|entry| &entry.kind)) {
        (Some(Kind::File(one)), Some(Kind::File(other))) => {
            one.iter().map(|chunk| chunk.id).eq(other.iter().map(|chunk| chunk.id))
        }
        (Some(Kind::Directory(_)), Some(Kind::Directory(_))) => true,
        (one, other) => one == other,
    }
}

/// A name at which a job's work was left as it is.
pub(super) struct Kept {
    pub path: PathBuf,
    was_removed: bool,
    /// The owner's own file is not the one that it gave last, so something new was left out.
    pub is_conflict: bool,
}

/// The line that says what was kept, if anything was.
pub(super) fn describe(kept: &[Kept]) -> Option<String> {
    let name = |kept: &Kept| {
        let path = kept.path.strip_prefix("/").unwrap_or(&kept.path);
        format!("{path:?}{}", if kept.was_removed { " (removed)" } else { "" })
    };
    let mut names: Vec<_> = kept.iter().take(MAX_NAMED).map(name).collect();
    if kept.len() > MAX_NAMED {
        names.push(format!("and {} more", kept.len() - MAX_NAMED));
    }
    let names = names.join(", ");
    (!kept.is_empty())
        .then(|| format!("kept what a job has changed in the volume: {names}; --overwrite takes yours instead"))
}

pub(super) struct Merge<'a> {
    store: &'a Store,
    overwrites: bool,
    pub kept: Vec<Kept>,
}

impl<'a> Merge<'a> {
    pub fn new(store: &'a Store, overwrites: bool) -> Self {
        Self { store, overwrites, kept: Vec::new() }
    }

    /// Returns the volume's trees with `top` merged into them.
    pub fn apply(&mut self, roots: Roots, top: Input) -> Result<Roots> {
        let Input::Directory { children, .. } = top else { bail!("a file cannot replace the volume's top directory") };
        let slots = self.merge_children(Path::new("/"), children, Some(roots.files), roots.inputs)?;
        let (files, inputs) = self.write(slots)?;
        Ok(Roots { files, inputs: Some(inputs) })
    }

    fn merge(&mut self, path: &Path, input: Input, slot: Slot) -> Result<Slot> {
        match input {
            Input::Removal => Ok(Slot::default()),
            Input::File(entry) => self.merge_file(path, entry, slot),
            Input::Directory { attributes, children } => self.merge_directory(path, attributes, children, slot),
        }
    }

    fn merge_file(&mut self, path: &Path, new: Entry, slot: Slot) -> Result<Slot> {
        let was_changed = slot.was_changed_by_job();
        let is_there_already = have_same_contents(slot.present.as_ref(), Some(&new));
        if was_changed && !is_there_already && !self.overwrites {
            return Ok(self.keep(path, &new, slot));
        }
        if !was_changed && slot.present.as_ref().and_then(Entry::tree).is_some() {
            bail!("a file cannot replace the directory {path:?}: remove that first, with `secmpi volume rm`");
        }
        Ok(Slot { present: Some(new.clone()), recorded: Some(new) })
    }

    fn merge_directory(
        &mut self,
        path: &Path,
        attributes: Option<Entry>,
        children: BTreeMap<Vec<u8>, Input>,
        mut slot: Slot,
    ) -> Result<Slot> {
        let is_something_else = slot.present.as_ref().is_some_and(|present| present.tree().is_none());
        if is_something_else {
            let Some(new) = &attributes else { bail!("{path:?} is not a directory") };
            if slot.was_changed_by_job() && !self.overwrites {
                return Ok(self.keep(path, new, slot));
            }
            slot = Slot::default();
        }
        let present_tree = slot.present.as_ref().and_then(Entry::tree);
        let recorded_tree = slot.recorded.as_ref().and_then(Entry::tree);
        let was_removed_by_job = present_tree.is_none() && slot.recorded.is_some();
        let is_wanted_in_any_case = self.overwrites || attributes.is_none() && children.is_empty();

        let kept_before = self.kept.len();
        let slots = self.merge_children(path, children, present_tree, recorded_tree)?;
        let stays_empty = slots.values().all(|child| child.present.is_none());
        if was_removed_by_job && stays_empty && !is_wanted_in_any_case {
            // The directory's name stands for all that it held.
            if attributes.is_some() {
                let is_conflict = self.kept.drain(kept_before..).fold(false, |any, kept| any | kept.is_conflict);
                self.kept.push(Kept { path: path.into(), was_removed: true, is_conflict });
            }
            return Ok(slot);
        }

        let (files, inputs) = self.write(slots)?;
        let attributes = attributes.or(slot.present).unwrap_or_else(|| path::plain_directory(files));
        let with_tree = |tree| Some(Entry { kind: Kind::Directory(tree), ..attributes.clone() });
        Ok(Slot { present: with_tree(files), recorded: with_tree(inputs) })
    }

    /// Returns every name of the directory, also those that the owner does not have.
    fn merge_children(
        &mut self,
        path: &Path,
        children: BTreeMap<Vec<u8>, Input>,
        present: Option<Tree>,
        recorded: Option<Tree>,
    ) -> Result<BTreeMap<Vec<u8>, Slot>> {
        let mut slots: BTreeMap<_, Slot> = BTreeMap::new();
        for entry in present.map_or(Ok(Vec::new()), |tree| path::list(self.store, tree, path))? {
            let slot = slots.entry(entry.name.clone()).or_default();
            slot.present = Some(entry);
        }
        for entry in recorded.map_or(Ok(Vec::new()), |tree| self.store.list_inputs(tree))? {
            let slot = slots.entry(entry.name.clone()).or_default();
            slot.recorded = Some(entry);
        }
        for (name, input) in children {
            let slot = slots.remove(&name).unwrap_or_default();
            let merged = self.merge(&path.join(OsStr::from_bytes(&name)), input, slot)?;
            slots.insert(name, merged);
        }
        Ok(slots)
    }

    /// Stores a directory, and its record.
    fn write(&self, slots: BTreeMap<Vec<u8>, Slot>) -> Result<(Tree, Tree)> {
        let mut present = Vec::new();
        let mut recorded = Vec::new();
        for (name, slot) in slots {
            let named = |entry| Entry { name: name.clone(), ..entry };
            present.extend(slot.present.map(named));
            recorded.extend(slot.recorded.map(named));
        }
        Ok((self.store.write_directory(&present)?, self.store.write_directory(&recorded)?))
    }

    fn keep(&mut self, path: &Path, new: &Entry, slot: Slot) -> Slot {
        let is_conflict = !have_same_contents(slot.recorded.as_ref(), Some(new));
        self.kept.push(Kept { path: path.into(), was_removed: slot.present.is_none(), is_conflict });
        slot
    }
}
