//! What a node has. It is not trusted with the paths.

use std::collections::{BTreeMap, HashSet};
use std::ops::Bound::{Excluded, Unbounded};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame::receive;
use tokio::io::BufReader;
use tokio::task::consume_budget;

use super::pattern::Patterns;
use crate::file::File;
use crate::nodes::{Nodes, ask};
use crate::paths::{admit, link_end, parent};
use crate::protocol::{Answer, Entry, EntryKind, StagingRequest, Time, receive_list, send_list};

/// As many links in a row as Linux follows.
const MAX_LINKS: usize = 40;

pub(super) struct Survey {
    pub node: usize,
    pub name: String,
    /// In this order, a directory is followed by all that is in it.
    pub tree: BTreeMap<PathBuf, Listed>,
}

pub(super) struct Listed {
    pub entry: Entry,
    /// Of a file that was asked for, or that the owner may have.
    pub file: Option<File>,
    /// Whether it is as it was staged in.
    pub is_input: bool,
}

/// The files that the owner has had.
pub(super) struct Known {
    pub inputs: HashSet<File>,
    pub earlier: HashSet<File>,
    sizes: HashSet<(String, u64)>,
}

impl Known {
    pub fn new(inputs: &[File], earlier: &[File]) -> Self {
        let sizes = inputs.iter().chain(earlier).map(|file| (file.path.clone(), file.size)).collect();
        Self { inputs: inputs.iter().cloned().collect(), earlier: earlier.iter().cloned().collect(), sizes }
    }
}

impl Survey {
    pub async fn take(nodes: &impl Nodes, node: usize, patterns: &Patterns, known: &Known) -> Result<Self> {
        let named = patterns.names.iter().map(Into::into).collect();
        let stream = &mut BufReader::new(ask(nodes, node, StagingRequest::Survey { named }).await?);
        let (mut tree, mut measured) = (BTreeMap::<PathBuf, Listed>::new(), Vec::new());
        for entry in receive_list::<Entry>(stream).await.context("the listing broke off")? {
            let name = admit(&entry.path)?;
            let above = tree.get(parent(&name)).map(|above| &above.entry.kind);
            let is_rooted = above == Some(&EntryKind::Directory) || parent(&name).file_name().is_none();
            ensure!(is_rooted && !tree.contains_key(&name), "refused {name:?}: it leads outside the staged paths");
            if let EntryKind::File { size, .. } = entry.kind
                && (patterns.root(&name).is_some() || known.sizes.contains(&(name.to_string_lossy().into(), size)))
            {
                measured.push(name.clone());
            }
            let is_input =
                matches!(entry.kind, EntryKind::Link(_) | EntryKind::Directory) && entry.modified == Time::STAGED;
            tree.insert(name, Listed { entry, file: None, is_input });
            consume_budget().await;
        }
        send_list(stream, measured.iter().map(|name| name.as_os_str())).await?;
        for name in measured {
            let listed = tree.get_mut(&name).expect("it was listed");
            match receive::<Answer<File>>(stream).await.context("the listing broke off")? {
                Ok(file) => {
                    let file = File { path: name.to_string_lossy().into(), ..file };
                    (listed.is_input, listed.file) = (known.inputs.contains(&file), Some(file));
                }
                Err(why) => listed.entry.kind = EntryKind::Unfit(format!("cannot be read: {why}")),
            }
            consume_budget().await;
        }
        Ok(Self { node, name: nodes.name(node).to_owned(), tree })
    }

    pub fn below<'a>(&'a self, directory: &'a Path) -> impl Iterator<Item = &'a Listed> {
        let after = self.tree.range::<Path, _>((Excluded(directory), Unbounded));
        after.take_while(move |(name, _)| name.starts_with(directory)).map(|(_, listed)| listed)
    }

    /// Every path that the link `name` leads through on this node. The last has no link in it, and may not exist.
    pub fn follow(&self, name: &Path) -> Option<Vec<PathBuf>> {
        let mut way = vec![name.to_owned()];
        while way.len() <= MAX_LINKS {
            let path = way.last()?;
            let link = path.ancestors().find_map(|part| match &self.tree.get(part)?.entry.kind {
                EntryKind::Link(target) => Some((part, target)),
                _ => None,
            });
            let Some((link, target)) = link else { return Some(way) };
            let end = link_end(Path::new(""), link, target.as_ref())?;
            way.push(end.iter().chain(path.strip_prefix(link).ok()?).collect());
        }
        None
    }
}
