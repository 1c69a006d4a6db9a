//! Which paths the owner asked for.

use std::path::{Path, PathBuf};

use anyhow::Result;
use globset::{GlobBuilder, GlobMatcher};

use crate::paths::Paths;

/// Each is a name as it stands, and also a glob if it reads as one. It takes a directory with all that is in it.
pub(super) struct Patterns {
    pub names: Vec<PathBuf>,
    globs: Vec<Option<GlobMatcher>>,
}

impl Patterns {
    pub fn new(patterns: &[PathBuf]) -> Result<Self> {
        let names = Paths::check(&[], patterns)?.outputs;
        let glob = |name: &PathBuf| {
            let text = name.to_str().filter(|text| text.contains(['*', '?', '[', '{', '\\']))?;
            Some(GlobBuilder::new(text).literal_separator(true).build().ok()?.compile_matcher())
        };
        Ok(Self { globs: names.iter().map(glob).collect(), names })
    }

    /// The topmost part of `path` that the pattern with this number matches.
    pub fn matched<'a>(&self, number: usize, path: &'a Path) -> Option<&'a Path> {
        let is_globbed = |part: &Path| self.globs[number].as_ref().is_some_and(|glob| glob.is_match(part));
        path.ancestors()
            .filter(|part| *part == self.names[number] || part.file_name().is_some() && is_globbed(part))
            .last()
    }

    /// The file or tree that `path` was asked for as a part of. Without patterns, all is asked for.
    pub fn root<'a>(&self, path: &'a Path) -> Option<&'a Path> {
        let top = path.iter().next().map_or(path, Path::new);
        if self.names.is_empty() {
            return Some(top);
        }
        let root = (0..self.names.len()).filter_map(|number| self.matched(number, path)).min()?;
        Some(if root.file_name().is_some() { root } else { top })
    }

    /// Whether the owner spelt out this path, and so means whatever it leads to.
    pub fn is_named(&self, path: &Path) -> bool {
        self.names.iter().any(|name| name.starts_with(path))
    }
}
