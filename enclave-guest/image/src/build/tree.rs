//! A file tree in memory. It has no times or owners, so equal inputs give equal archives.

use std::collections::BTreeMap;
use std::io::Read;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use anyhow::{Context, Result};
use tar::EntryType;

#[derive(Clone)]
pub(super) enum Content {
    Directory,
    File { data: Rc<[u8]>, executable: bool },
    Link(PathBuf),
}

#[derive(Clone)]
pub(super) struct Entry {
    pub(super) content: Content,
    /// The package that it came from.
    pub(super) package: Option<Rc<str>>,
}

/// Entries by absolute path. A parent sorts before its children.
#[derive(Default)]
pub(super) struct Tree(pub(super) BTreeMap<PathBuf, Entry>);

/// The directories that Debian merges into `/usr`.
pub(super) const MERGED: [&str; 4] = ["bin", "lib", "lib64", "sbin"];

/// The absolute form of a path in the guest, without `..` and with `/usr` merged.
pub(super) fn normal(path: &Path) -> PathBuf {
    let mut result = PathBuf::from("/");
    for component in path.components() {
        match component {
            Component::ParentDir => drop(result.pop()),
            Component::Normal(name) => {
                if result.parent().is_none() && MERGED.iter().any(|merged| name == *merged) {
                    result.push("usr");
                }
                result.push(name);
            }
            _ => {}
        }
    }
    result
}

impl Tree {
    pub(super) fn insert(&mut self, path: impl AsRef<Path>, content: Content) {
        self.0.insert(normal(path.as_ref()), Entry { content, package: None });
    }

    pub(super) fn file(&mut self, path: impl AsRef<Path>, data: impl AsRef<[u8]>, executable: bool) {
        self.insert(path, Content::File { data: data.as_ref().into(), executable });
    }

    /// Where the link at `path` points, if it is one.
    pub(super) fn target(&self, path: &Path) -> Option<PathBuf> {
        let Content::Link(target) = &self.0.get(path)?.content else { return None };
        Some(normal(&path.parent()?.join(target)))
    }

    /// The bytes of the file at `path`, through any links.
    pub(super) fn read(&self, path: &Path) -> Option<&[u8]> {
        const MAX_LINKS: usize = 40;
        let last = std::iter::successors(Some(normal(path)), |path| self.target(path)).take(MAX_LINKS).last()?;
        match &self.0.get(&last)?.content {
            Content::File { data, .. } => Some(data),
            _ => None,
        }
    }

    /// Adds a package's tar archive. Set-user-ID bits and devices are left out.
    pub(super) fn unpack(&mut self, package: &str, archive: &[u8]) -> Result<()> {
        let package = Rc::<str>::from(package);
        for member in tar::Archive::new(archive).entries()? {
            let mut member = member?;
            let path = normal(&member.path()?);
            let link = member.link_name()?.unwrap_or_default().into_owned();
            let content = match member.header().entry_type() {
                EntryType::Directory => Content::Directory,
                EntryType::Symlink => Content::Link(link),
                EntryType::Link => self.0.get(&normal(&link)).context("a hard link leads nowhere")?.content.clone(),
                EntryType::Regular => {
                    let mut data = Vec::new();
                    member.read_to_end(&mut data)?;
                    Content::File { data: data.into(), executable: member.header().mode()? & 0o100 != 0 }
                }
                _ => continue,
            };
            let entry = Entry { content, package: Some(package.clone()) };
            // Some packages link /usr/bin/x to /bin/x, which is one path here.
            let to_itself =
                matches!(&entry.content, Content::Link(to) if normal(&path.with_file_name("").join(to)) == path);
            if !to_itself {
                self.0.insert(path, entry);
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn paths_are_merged_and_stay_inside() {
        for (given, expected) in [("./lib/a", "/usr/lib/a"), ("/../../etc/x", "/etc/x"), ("/opt/bin", "/opt/bin")] {
            assert_eq!(normal(Path::new(given)), Path::new(expected));
        }
    }

    #[test]
    fn reading_follows_links_and_survives_a_loop() {
        let mut tree = Tree::default();
        tree.file("/usr/lib/a.1", "data", false);
        tree.insert("/usr/lib/x/a", Content::Link("../a.1".into()));
        tree.insert("/loop", Content::Link("/loop".into()));
        assert_eq!(tree.read(Path::new("/lib/x/a")), Some(&b"data"[..]));
        assert_eq!(tree.read(Path::new("/loop")), None);
    }
}
