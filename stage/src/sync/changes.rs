//! Which nodes have changed which paths, and whether those changes fit together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Error, Result, anyhow};

use super::protocol::Stamp;
use crate::nodes::Nodes;

/// One node's directory. In this order, a directory comes before all that is in it.
pub(super) type Listing = BTreeMap<PathBuf, Stamp>;

/// For each path that was made, changed or removed, the nodes that did so, in their order.
pub(super) struct Changes(BTreeMap<PathBuf, Vec<usize>>);

impl Changes {
    pub fn between(before: &[Listing], now: &[Listing]) -> Self {
        let mut changes = BTreeMap::<PathBuf, Vec<usize>>::new();
        for (node, (before, now)) in before.iter().zip(now).enumerate() {
            let changed = now.iter().filter(|(path, stamp)| before.get(*path) != Some(stamp));
            let removed = before.iter().filter(|(path, _)| !now.contains_key(*path));
            for (path, _) in changed.chain(removed) {
                changes.entry(path.clone()).or_default().push(node);
            }
        }
        Self(changes)
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The paths that no earlier node than this one has changed. Its version of them is the one that counts.
    pub fn first_made_on(&self, node: usize) -> Vec<PathBuf> {
        self.paths_where(|nodes| nodes[0] == node)
    }

    /// The paths that other nodes have changed, and this one has not.
    pub fn missing_on(&self, node: usize) -> Vec<PathBuf> {
        self.paths_where(|nodes| !nodes.contains(&node))
    }

    fn paths_where(&self, condition: impl Fn(&[usize]) -> bool) -> Vec<PathBuf> {
        self.0.iter().filter(|(_, nodes)| condition(nodes)).map(|(path, _)| path.clone()).collect()
    }

    /// Fails if nodes disagree on what kind of thing a path is, or one has written into a directory that another removed.
    pub fn check_kinds(&self, nodes: &impl Nodes, listings: &[Listing]) -> Result<()> {
        for (path, changers) in &self.0 {
            let first = changers[0];
            let version = listings[first].get(path);
            if let Some(&other) = changers.iter().find(|&&other| !may_be_equal(version, listings[other].get(path))) {
                return Err(conflict(nodes, path, first, other));
            }
            let parent = path.parent().unwrap_or(path);
            if let (Some(_), Some(&[remover, ..])) = (version, self.0.get(parent).map(Vec::as_slice))
                && !matches!(listings[remover].get(parent), Some(Stamp::Directory { .. }))
            {
                return Err(conflict(nodes, parent, remover, first));
            }
        }
        Ok(())
    }

    /// For each node, the files that both it and another have written. They must turn out to be equal.
    pub fn contested_files(&self, listings: &[Listing]) -> Vec<Vec<PathBuf>> {
        let mut contested = vec![Vec::new(); listings.len()];
        for (path, changers) in self.0.iter().filter(|(_, changers)| changers.len() > 1) {
            if matches!(listings[changers[0]].get(path), Some(Stamp::File { .. })) {
                changers.iter().for_each(|&node| contested[node].push(path.clone()));
            }
        }
        contested
    }

    /// `digests` are those of the `contested` files, in the same order.
    pub fn check_contents(
        &self,
        nodes: &impl Nodes,
        contested: &[Vec<PathBuf>],
        digests: &[Vec<String>],
    ) -> Result<()> {
        let mut first_digests = BTreeMap::new();
        for (node, (paths, digests)) in contested.iter().zip(digests).enumerate() {
            for (path, digest) in paths.iter().zip(digests) {
                if *first_digests.entry(path).or_insert(digest) != digest {
                    return Err(conflict(nodes, path, self.0[path][0], node));
                }
            }
        }
        Ok(())
    }
}

fn may_be_equal(one: Option<&Stamp>, other: Option<&Stamp>) -> bool {
    match (one, other) {
        (Some(Stamp::File { size, .. }), Some(Stamp::File { size: other_size, .. })) => size == other_size,
        _ => one == other,
    }
}

fn conflict(nodes: &impl Nodes, path: &Path, one: usize, other: usize) -> Error {
    anyhow!("{} and {} have each changed {} in their own way", nodes.name(one), nodes.name(other), path.display())
}
