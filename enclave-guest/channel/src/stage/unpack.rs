//! Receiving trees of files. The sender is not trusted with their paths.

use std::ffi::OsString;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tokio::fs;
use tokio::io::AsyncRead;

use super::{CopyError, Entry, Error, File, MODE_BITS, Manifest, confined, copy, link_stays_in};
use crate::receive;

/// Writes what [`super::pack`] sent below `base`, and refuses anything outside the trees `roots`.
///
/// `place` gets each complete file with the path that it was sent for, and says where it goes, or that it is not wanted.
pub async fn unpack(
    input: &mut (impl AsyncRead + Unpin),
    base: &Path,
    roots: &[PathBuf],
    progress: impl Fn(u64),
    mut place: impl FnMut(&File, PathBuf) -> Option<PathBuf>,
) -> Result<Manifest, Error> {
    let destination = Destination { base, roots };
    let mut manifest = Manifest::default();
    let (mut modes, mut failure) = (Vec::new(), None);
    loop {
        match receive(input).await? {
            Entry::Directory { path, mode } => {
                let name = destination.admit(path).await?;
                let path = base.join(&name);
                destination.refuse_links(&name).await?;
                // One that was here keeps its mode. Until the end, a new one is private, and all can be filled.
                let before = fs::metadata(&path).await.ok().map(|found| found.permissions().mode());
                fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).await.map_err(writing(&path))?;
                match before {
                    None => modes.push((path, mode & MODE_BITS)),
                    Some(before) if before & 0o700 != 0o700 && path != base => {
                        set_mode(&path, before | 0o700).await?;
                        modes.push((path, before));
                    }
                    Some(_) => {}
                }
                manifest.directories.push(name);
            }
            Entry::File { path, mode, size } => {
                let name = destination.admit(path).await?;
                let path = base.join(&name);
                let partial = Partial::beside(&path);
                let sha256 = partial.fill(input, size, &progress, &path).await?;
                set_mode(&partial.0, mode & MODE_BITS).await?;
                let mut file = File { path: name.to_string_lossy().into_owned(), size, sha256 };
                if let Some(name) = place(&file, name) {
                    fs::rename(&partial.0, base.join(&name)).await.map_err(writing(&path))?;
                    file.path = name.to_string_lossy().into_owned();
                    manifest.files.push(file);
                }
            }
            Entry::Link { path, target } => destination.link(path, Path::new(&target)).await?,
            Entry::Skipped(why) => manifest.skipped.push(why),
            Entry::Failed(why) => failure = failure.or(Some(Error::Sender(why))),
            Entry::End => break,
        }
    }
    for (path, mode) in modes.iter().rev() {
        set_mode(path, *mode).await?;
    }
    failure.map_or(Ok(manifest), Err)
}

fn writing(path: &Path) -> impl Fn(io::Error) -> Error + '_ {
    |error| Error::Write(path.to_owned(), error)
}

async fn set_mode(path: &Path, mode: u32) -> Result<(), Error> {
    fs::set_permissions(path, Permissions::from_mode(mode)).await.map_err(writing(path))
}

struct Destination<'a> {
    base: &'a Path,
    roots: &'a [PathBuf],
}

impl Destination<'_> {
    /// Checks a path that was sent, and makes the directories above it.
    async fn admit(&self, path: OsString) -> Result<PathBuf, Error> {
        let name = confined(Path::new(&path)).filter(|name| self.roots.iter().any(|root| name.starts_with(root)));
        let name = name.ok_or_else(|| Error::Outside(path.into()))?;
        if let Some(parent) = name.parent() {
            self.refuse_links(parent).await?;
            let parent = self.base.join(parent);
            fs::create_dir_all(&parent).await.map_err(writing(&parent))?;
        }
        Ok(name)
    }

    /// Whether the receiver itself named this path, and so means whatever it leads to.
    fn is_named(&self, name: &Path) -> bool {
        self.roots.iter().any(|root| root.starts_with(name))
    }

    async fn refuse_links(&self, name: &Path) -> Result<(), Error> {
        for step in name.ancestors().take_while(|step| !self.is_named(step)) {
            if fs::symlink_metadata(self.base.join(step)).await.is_ok_and(|found| found.is_symlink()) {
                return Err(Error::Outside(step.to_owned()));
            }
        }
        Ok(())
    }

    async fn link(&self, path: OsString, target: &Path) -> Result<(), Error> {
        let name = self.admit(path).await?;
        if self.is_named(&name) || !self.roots.iter().any(|root| link_stays_in(root, &name, target)) {
            return Err(Error::Outside(name));
        }
        let path = self.base.join(name);
        let partial = Partial::beside(&path);
        fs::symlink(target, &partial.0).await.map_err(writing(&path))?;
        fs::rename(&partial.0, &path).await.map_err(writing(&path))
    }
}

/// A file under a temporary name, which is removed unless it was renamed.
struct Partial(PathBuf);

impl Partial {
    fn beside(path: &Path) -> Self {
        Self(path.with_file_name(format!(".secmpi-partial-{}", hex::encode(secmpi_wire::random::<8>()))))
    }

    async fn fill(
        &self,
        input: &mut (impl AsyncRead + Unpin),
        size: u64,
        progress: &impl Fn(u64),
        path: &Path,
    ) -> Result<String, Error> {
        let created = fs::OpenOptions::new().write(true).create_new(true).mode(0o600).open(&self.0).await;
        let mut file = created.map_err(writing(path))?;
        let sha256 = copy(input, &mut file, size, progress).await.map_err(|error| match error {
            CopyError::Read(error) => Error::Stream(error),
            CopyError::Write(error) => writing(path)(error),
        })?;
        // The sender erases its copy once this one is reported as written.
        file.sync_data().await.map_err(writing(path))?;
        Ok(sha256)
    }
}

impl Drop for Partial {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(&self.0);
    }
}
