//! Where the results go, and which of them are there already.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::iter::once;
use std::path::{Path, PathBuf};

use super::merge::{Content, Item, Merged, merge};
use super::select::FetchContext;
use crate::disk::Disk;
use crate::protocol::EntryKind;
use crate::walk::walk;

/// Leads the name of a directory for a set that may be torn, or lacks a node.
const INCOMPLETE: &str = "secmpi-incomplete-";

pub(super) struct Plan {
    /// The directory that the set goes to instead, if it is incomplete and would meet the owner's files.
    pub beside: Option<PathBuf>,
    /// The results that are not there yet, and all directories, by their names below the owner's directory.
    pub items: BTreeMap<PathBuf, Item>,
    /// The files and links that are there already.
    pub present: BTreeMap<PathBuf, Item>,
    pub warnings: Vec<String>,
    pub omitted: Vec<String>,
}

pub(super) fn plan(context: &FetchContext) -> Plan {
    let results = context.results();
    let others = (1u64..).map(|number| match number {
        1 => format!("{INCOMPLETE}{}", context.label),
        _ => format!("{INCOMPLETE}{}.{number}", context.label),
    });
    let try_place = |beside: Option<PathBuf>| {
        let prefix = beside.clone().unwrap_or_default();
        let base = context.into.join(&prefix);
        if beside.is_some() && base.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            return None;
        }
        let Merged { items, warnings, omitted } = merge(context, &results, &base);
        let (present, items) = items.into_iter().partition(|(name, item)| is_at(item, &base.join(name)));
        if !context.is_whole && !stands_alone(context, &base, &items, &present) {
            return None;
        }
        let moved =
            |items: BTreeMap<PathBuf, Item>| items.into_iter().map(|(name, it)| (prefix.join(name), it)).collect();
        Some(Plan { beside, items: moved(items), present: moved(present), warnings, omitted })
    };
    once(None).chain(others.map(|name| Some(name.into()))).find_map(try_place).expect("names abound")
}

fn is_at(item: &Item, path: &Path) -> bool {
    match (&item.content, &item.entry.kind) {
        (Content::File(file), _) => file.is_at(path),
        (_, EntryKind::Link(target)) => fs::read_link(path).is_ok_and(|found| found == *target),
        _ => false,
    }
}

/// Whether the new `items` replace nothing in `base`, and join no tree that holds anything but this same set. Even a
/// new name can spoil a checkpoint, if its program takes the latest step that it finds.
fn stands_alone(
    context: &FetchContext,
    base: &Path,
    items: &BTreeMap<PathBuf, Item>,
    present: &BTreeMap<PathBuf, Item>,
) -> bool {
    let mut roots = BTreeSet::new();
    for (name, item) in items {
        let (path, is_directory) = (base.join(name), item.content == Content::Directory);
        if path.symlink_metadata().is_ok() && !(is_directory && path.is_dir()) {
            return false;
        }
        roots.extend(context.patterns.root(item.entry.path.as_ref()).filter(|_| !is_directory));
    }
    let held = roots.into_iter().flat_map(|root| walk(&Disk, &base.join(root), root, &[]).unwrap_or_default());
    held.into_iter()
        .all(|found| found.entry.kind == EntryKind::Directory || present.contains_key(Path::new(&found.entry.path)))
}
