//! Giving the results their names: all of them, or none. What had such a name is moved, never overwritten.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs::{self, DirBuilder, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::merge::{Content, Item};
use super::partial_files::PartialFiles;
use super::plan::Plan;
use super::select::FetchContext;
use crate::disk::{Disk, REPLACED};
use crate::file::File;
use crate::file_system::{FileSystem, set_attributes};
use crate::paths::parent;
use crate::protocol::EntryKind;
use crate::text::cannot;

enum Step {
    Made(PathBuf),
    Moved { from: PathBuf, to: PathBuf },
}

struct Commit<'a> {
    context: &'a FetchContext,
    steps: Vec<Step>,
    /// The read-only directories that were opened for writing, and how they were.
    opened: Vec<(PathBuf, Permissions)>,
    /// For each anchor, its directory for what is replaced.
    shelters: BTreeMap<PathBuf, PathBuf>,
    /// The name of each thing that was moved to a shelter, the shelter, and its path there.
    replaced: Vec<(PathBuf, PathBuf, PathBuf)>,
}

/// Returns how many of the owner's files went to which directory.
pub(super) fn commit(
    context: &FetchContext,
    plan: &Plan,
    partial_files: &PartialFiles,
    supersedes_inputs: bool,
) -> Result<BTreeMap<PathBuf, usize>> {
    let mut commit =
        Commit { context, steps: Vec::new(), opened: Vec::new(), shelters: BTreeMap::new(), replaced: Vec::new() };
    let placed = commit.place(plan, partial_files).and_then(|()| commit.sync(plan));
    let result = placed.inspect_err(|_| commit.undo()).map(|()| commit.finish(plan, supersedes_inputs));
    for (path, permissions) in commit.opened.into_iter().rev() {
        let _ = fs::set_permissions(path, permissions);
    }
    result
}

impl Commit<'_> {
    fn place(&mut self, plan: &Plan, partial_files: &PartialFiles) -> Result<()> {
        if let Some(beside) =
            plan.beside.as_ref().map(|name| self.context.into.join(name)).filter(|path| !path.exists())
        {
            self.make(&beside).with_context(|| cannot("write", &beside))?;
        }
        for (name, item) in &plan.items {
            self.put(name, item, partial_files).with_context(|| cannot("write", &self.context.into.join(name)))?;
        }
        Ok(())
    }

    fn put(&mut self, name: &Path, item: &Item, partial_files: &PartialFiles) -> io::Result<()> {
        let path = self.context.into.join(name);
        if item.content == Content::Directory && path.is_dir() {
            let before = path.metadata()?.permissions();
            if before.mode() & 0o700 != 0o700 {
                fs::set_permissions(&path, Permissions::from_mode(before.mode() | 0o700))?;
                self.opened.push((path, before));
            }
            return Ok(());
        }
        let spot = partial_files.files.get(name);
        if path.symlink_metadata().is_ok() {
            self.shelter(name, spot.map_or(parent(&path), |spot| &spot.anchor))?;
        }
        let Some(spot) = spot else { return self.make(&path) };
        if let EntryKind::Link(target) = &item.entry.kind {
            symlink(target, &spot.waiting)?;
            Disk.set_time(&spot.waiting, item.entry.modified)?;
        }
        self.rename(&spot.waiting, &path)
    }

    /// It is private until it is filled.
    fn make(&mut self, directory: &Path) -> io::Result<()> {
        DirBuilder::new().mode(0o700).create(directory)?;
        self.steps.push(Step::Made(directory.to_owned()));
        Ok(())
    }

    fn rename(&mut self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)?;
        self.steps.push(Step::Moved { from: from.to_owned(), to: to.to_owned() });
        Ok(())
    }

    fn shelter(&mut self, name: &Path, anchor: &Path) -> io::Result<()> {
        if !self.shelters.contains_key(anchor) {
            let first = format!("{REPLACED}{}", self.context.label);
            let names = [first.clone()].into_iter().chain((2u64..).map(|number| format!("{first}.{number}")));
            let shelter = names.map(|name| anchor.join(name)).find(|path| path.symlink_metadata().is_err());
            let shelter = shelter.expect("names abound");
            self.make(&shelter)?;
            self.shelters.insert(anchor.to_owned(), shelter);
        }
        let (path, shelter) = (self.context.into.join(name), self.shelters[anchor].clone());
        let mut to = shelter.clone();
        for part in path.strip_prefix(anchor).expect("an anchor is above its names") {
            if to.symlink_metadata().is_err() {
                self.make(&to)?;
            }
            to.push(part);
        }
        self.rename(&path, &to)?;
        self.replaced.push((name.to_owned(), shelter, to));
        Ok(())
    }

    /// The nodes erase their copies once these are reported as written.
    fn sync(&self, plan: &Plan) -> Result<()> {
        let changed = self.steps.iter().map(|(Step::Made(path) | Step::Moved { to: path, .. })| path.clone());
        let paths = changed.chain(plan.present.keys().map(|name| self.context.into.join(name)));
        for directory in paths.map(|path| parent(&path).to_owned()).collect::<BTreeSet<_>>() {
            match fs::File::open(&directory).and_then(|opened| opened.sync_all()) {
                // Some file systems cannot sync a directory, and need not.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                synced => synced.with_context(|| cannot("write in", &directory))?,
            }
        }
        Ok(())
    }

    fn undo(&mut self) {
        for step in self.steps.drain(..).rev() {
            let _ = match step {
                Step::Made(directory) => fs::remove_dir(directory),
                Step::Moved { from, to } => fs::rename(to, from),
            };
        }
    }

    /// Nothing that fails here costs any data.
    fn finish(&self, plan: &Plan, supersedes_inputs: bool) -> BTreeMap<PathBuf, usize> {
        let mut kept = BTreeMap::new();
        let staged: HashSet<&str> = self.context.known.inputs.iter().map(|file| file.path.as_str()).collect();
        for (name, shelter, path) in &self.replaced {
            // The job was given this very file, and has changed it as it would have here.
            let is_superseded = supersedes_inputs
                && staged.contains(&*name.to_string_lossy())
                && !path.is_symlink()
                && File::measure(path, name).is_ok_and(|file| self.context.known.inputs.contains(&file));
            if is_superseded && fs::remove_file(path).is_ok() {
                let mut above = parent(path).ancestors().take_while(|directory| directory.starts_with(shelter));
                let _ = above.try_for_each(fs::remove_dir);
            } else {
                *kept.entry(shelter.clone()).or_default() += 1;
            }
        }
        for step in self.steps.iter().rev() {
            if let Step::Made(path) = step
                && let Some(item) = path.strip_prefix(&self.context.into).ok().and_then(|name| plan.items.get(name))
            {
                let _ = set_attributes(&Disk, path, &item.entry);
            }
        }
        // A result that came out the same as last time is new all the same, to `make` for one.
        for (name, item) in plan.present.iter().filter(|_| self.context.is_whole) {
            if matches!(item.content, Content::File(_)) {
                let _ = set_attributes(&Disk, &self.context.into.join(name), &item.entry);
            }
        }
        kept
    }
}
