//! The nodes' results as one tree, in which every name has one meaning.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::iter::once;
use std::path::{Path, PathBuf};

use super::select::FetchContext;
use super::survey::Survey;
use crate::file::File;
use crate::paths::{link_to, parent, suffixed};
use crate::protocol::{Entry, EntryKind};

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Content {
    Directory,
    File(File),
    /// With the name of what it leads to in the end.
    Link(PathBuf),
}

pub(super) struct Item {
    pub node: usize,
    /// As that node has it, but that a link has the target that it needs here.
    pub entry: Entry,
    pub content: Content,
}

/// The results, by their names below one directory.
#[derive(Default)]
pub(super) struct Merged {
    pub items: BTreeMap<PathBuf, Item>,
    pub warnings: Vec<String>,
    pub omitted: Vec<String>,
}

struct Merger<'a> {
    context: &'a FetchContext,
    base: &'a Path,
    merged: Merged,
    /// The name that each node's result got.
    names: HashMap<(usize, &'a Path), PathBuf>,
    /// The name of each content that has asked for a name, so that equal copies become one.
    given: HashMap<(PathBuf, Content), PathBuf>,
}

/// Names the `results` of each node for the directory `base`. The earliest node's copy keeps a contested name.
pub(super) fn merge<'a>(context: &'a FetchContext, results: &[BTreeSet<&'a Path>], base: &'a Path) -> Merged {
    let mut merger = Merger { context, base, merged: Merged::default(), names: HashMap::new(), given: HashMap::new() };
    let mut links = Vec::new();
    for (survey, names) in context.surveys.iter().zip(results) {
        for &name in names {
            match &survey.tree[name].file {
                Some(file) => merger.add(survey, name, Content::File(file.clone())),
                None if survey.tree[name].entry.kind == EntryKind::Directory => {
                    merger.add(survey, name, Content::Directory)
                }
                None => links.push((survey, name)),
            }
        }
    }
    // Links come last, since each must lead to its own node's copy, whatever name that got.
    let mut ways = Vec::new();
    for (survey, name) in links {
        match merger.way(survey, name) {
            Ok(way) => {
                merger.add(survey, name, Content::Link(merger.name_here(survey, &way[way.len() - 1])));
                ways.push((survey, name, way));
            }
            Err(why) => merger.merged.omitted.push(format!("{} on {} is a link {why}", name.display(), survey.name)),
        }
    }
    for (survey, name, way) in ways {
        let is_as_there = way.iter().all(|step| merger.name_here(survey, step) == *step && merger.stands(survey, step));
        let here = merger.name_here(survey, name);
        let item = merger.merged.items.get_mut(&here).expect("it was added");
        if let (Content::Link(end), false) = (&item.content, is_as_there) {
            item.entry.kind = EntryKind::Link(link_to(&here, end).into());
        }
    }
    merger.merged
}

impl<'a> Merger<'a> {
    fn name_here(&self, survey: &Survey, name: &Path) -> PathBuf {
        let renamed = name.ancestors().find_map(|part| {
            Some(self.names.get(&(survey.node, part))?.iter().chain(name.strip_prefix(part).ok()?).collect())
        });
        renamed.unwrap_or_else(|| name.to_owned())
    }

    fn add(&mut self, survey: &Survey, name: &'a Path, content: Content) {
        let wanted = self.name_here(survey, name);
        let key = (wanted.clone(), content.clone());
        if !self.given.contains_key(&key) {
            let is_free = |here: &PathBuf| {
                let is_a_nodes = || self.context.surveys.iter().any(|survey| survey.tree.contains_key(here));
                !self.merged.items.contains_key(here)
                    && (*here == wanted || !is_a_nodes())
                    && !self.is_held(here, &content)
            };
            let here = once(wanted.clone()).chain(suffixed(&wanted, &survey.name)).find(is_free).expect("names abound");
            if here != wanted {
                let is_contested = self.merged.items.contains_key(&wanted);
                let why =
                    if is_contested { "differs between nodes" } else { "already exists here as another kind of file" };
                self.merged.warnings.push(format!("{} {why}; {}'s is {}", name.display(), survey.name, here.display()));
            }
            let item = Item { node: survey.node, entry: survey.tree[name].entry.clone(), content };
            self.merged.items.insert(here.clone(), item);
            self.given.insert(key.clone(), here);
        }
        self.names.insert((survey.node, name), self.given[&key].clone());
    }

    /// A directory of the owner's never gives way, and nothing is written through a link that the owner did not name.
    fn is_held(&self, name: &Path, content: &Content) -> bool {
        let path = self.base.join(name);
        match content {
            Content::Directory => path.is_symlink() && !(self.context.patterns.is_named(name) && path.is_dir()),
            _ => path.symlink_metadata().is_ok_and(|found| found.is_dir()),
        }
    }

    /// The paths that the link `name` leads through, if it can mean here what it means on its node.
    fn way(&self, survey: &Survey, name: &Path) -> Result<Vec<PathBuf>, String> {
        let way = survey.follow(name).ok_or("that leads outside the staged path, or in a circle")?;
        let end = &way[way.len() - 1];
        let is_dangling = !survey.tree.contains_key(end) && self.context.patterns.root(end).is_some();
        // From behind a link of the owner's, `..` leads elsewhere.
        let here = self.name_here(survey, name);
        let mut above = parent(&here).ancestors().filter(|part| part.file_name().is_some());
        let is_astray =
            above.any(|part| !way.iter().all(|step| step.starts_with(part)) && self.base.join(part).is_symlink());
        if is_astray || !(is_dangling || self.stands(survey, end)) {
            return Err(format!("to {}, outside the staged path", Path::new(".").join(end).display()));
        }
        Ok(way)
    }

    /// Whether the owner will have what this node has at `name`: as a result, or as an input that is still here.
    fn stands(&self, survey: &Survey, name: &Path) -> bool {
        let Some(listed) = survey.tree.get(name) else {
            let is_in_link =
                |part: &&Path| survey.tree.get(*part).is_some_and(|it| matches!(it.entry.kind, EntryKind::Link(_)));
            return match name.ancestors().find(is_in_link) {
                Some(link) => self.stands(survey, link),
                None => name.file_name().is_none() && self.context.patterns.root(name).is_some(),
            };
        };
        if self.names.contains_key(&(survey.node, name)) {
            return true;
        }
        let is_unchanged =
            once(listed).chain(survey.below(name)).all(|it| it.is_input || it.entry.kind == EntryKind::Directory);
        let is_replaced = self.merged.items.get(name).is_some_and(|item| item.content != Content::Directory);
        is_unchanged && !is_replaced && self.base.join(self.name_here(survey, name)).exists()
    }
}
