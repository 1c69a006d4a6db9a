//! Which of the nodes' files are results, and what the owner is told of the rest.

use secmpi_proto::text::counted;
use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use super::pattern::Patterns;
use super::survey::{Known, Listed, Survey};
use crate::protocol::EntryKind;
use crate::text::shortened;

/// What a fetch is about, before any name is given out.
pub(super) struct FetchContext {
    pub surveys: Vec<Survey>,
    pub patterns: Patterns,
    pub known: Known,
    pub into: PathBuf,
    pub label: String,
    /// Every node was reached, and no file can be torn.
    pub is_whole: bool,
}

impl FetchContext {
    /// For each node, its results and the directories above them.
    pub fn results(&self) -> Vec<BTreeSet<&Path>> {
        let all = self.surveys.iter().flat_map(|survey| &survey.tree);
        let changed: HashSet<_> = all.filter(|(_, listed)| !listed.is_input).map(|(name, _)| name).collect();
        // An input that is asked for by name comes back only if the owner would lack it.
        let is_missed = |name: &PathBuf| {
            self.is_whole
                && !self.patterns.names.is_empty()
                && !changed.contains(name)
                && self.into.join(name).symlink_metadata().is_err()
        };
        let mut results = Vec::new();
        for survey in &self.surveys {
            let is_result = |(name, listed): &(&PathBuf, &Listed)| {
                let is_carried = match listed.entry.kind {
                    EntryKind::Directory => survey.below(name).next().is_none(),
                    EntryKind::File { .. } | EntryKind::Link(_) => true,
                    EntryKind::Special | EntryKind::Unfit(_) => false,
                };
                is_carried && self.patterns.root(name).is_some() && (!listed.is_input || is_missed(name))
            };
            let names = survey.tree.iter().filter(is_result).flat_map(|(name, _)| name.ancestors());
            results.push(names.filter(|name| name.file_name().is_some()).collect());
        }
        results
    }

    /// What was asked for and cannot be carried, with why.
    pub fn unfit(&self) -> Vec<String> {
        let mut lines = Vec::new();
        for survey in &self.surveys {
            for (name, listed) in &survey.tree {
                let why = match &listed.entry.kind {
                    EntryKind::Unfit(why) if self.patterns.root(name).is_some() || self.patterns.is_named(name) => why,
                    // It holds no data, so it counts only where it was asked for.
                    EntryKind::Special if !self.patterns.names.is_empty() && self.patterns.root(name).is_some() => {
                        "is not a file, a directory or a link"
                    }
                    _ => continue,
                };
                lines.push(format!("{} on {} {why}", name.display(), survey.name));
            }
        }
        lines
    }

    /// The numbers of the patterns that match nothing on any node.
    pub fn unmatched(&self) -> Vec<usize> {
        let names = || self.surveys.iter().flat_map(|survey| survey.tree.keys());
        let is_unmatched = |&number: &usize| {
            self.patterns.names[number].file_name().is_some()
                && names().all(|name| self.patterns.matched(number, name).is_none())
        };
        (0..self.patterns.names.len()).filter(is_unmatched).collect()
    }

    /// The new and changed files that no pattern takes. A directory with several stands for them.
    pub fn left_behind(&self) -> Vec<String> {
        let mut tops = BTreeMap::<_, BTreeSet<&Path>>::new();
        for (name, listed) in self.surveys.iter().flat_map(|survey| &survey.tree) {
            let is_had = listed.is_input || listed.file.as_ref().is_some_and(|file| self.known.earlier.contains(file));
            let holds_data = !matches!(listed.entry.kind, EntryKind::Directory | EntryKind::Special);
            if holds_data && !is_had && self.patterns.root(name).is_none() {
                tops.entry(name.iter().next()).or_default().insert(name);
            }
        }
        let lines = tops.into_iter().flat_map(|(top, names)| match names.len() {
            ..=3 => names.iter().map(|name| name.display().to_string()).collect(),
            count => vec![format!("{}/ ({})", top.unwrap_or_default().display(), counted(count, "file"))],
        });
        shortened(lines.collect())
    }
}
