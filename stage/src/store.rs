//! Staging in, at a node's end.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame::receive;
use tokio::io::AsyncRead;

use crate::content;
use crate::disk::{self, cannot};
use crate::paths::{admit, link_end, parent};
use crate::protocol::{Entry, Kind, Time};

/// Writes a list of entries below `base`, and nowhere else.
pub(crate) async fn store(base: &Path, input: &mut (impl AsyncRead + Unpin)) -> Result<()> {
    let mut directories = Vec::new();
    while let Some(entry) = receive::<Option<Entry>>(input).await? {
        let name = admit(&entry.path)?;
        let (path, failed) = (base.join(&name), || cannot("write", &name));
        let mut above = parent(&name).ancestors().filter(|step| step.file_name().is_some());
        let mut is_inside = above.all(|step| !base.join(step).is_symlink());
        if let Kind::Link(target) = &entry.kind {
            is_inside &= link_end(Path::new(""), &name, target.as_ref()).is_some();
        }
        ensure!(is_inside, "refused {name:?}: it leads outside the staged paths");
        fs::create_dir_all(parent(&path)).with_context(failed)?;
        if path.symlink_metadata().is_ok_and(|found| !found.is_dir()) {
            fs::remove_file(&path).with_context(failed)?;
        }
        match &entry.kind {
            Kind::File { .. } => {
                content::receive(input, path.clone(), &name, |_| {}).await?.map_err(anyhow::Error::msg)?;
                disk::stamp(&path, &entry)
            }
            Kind::Link(target) => symlink(target, &path).and_then(|()| disk::set_time(&path, Time::STAGED)),
            Kind::Directory => fs::create_dir_all(&path).map(|()| directories.push((path, entry))),
            Kind::Special | Kind::Unfit(_) => Ok(()),
        }
        .with_context(failed)?;
    }
    // Only now, so that a read-only directory could be filled.
    directories.sort_by(|one, other| other.0.cmp(&one.0));
    for (path, mut entry) in directories {
        if fs::read_dir(&path)?.next().is_none() {
            entry.modified = Time::STAGED;
        }
        disk::stamp(&path, &entry).with_context(|| cannot("write", entry.path.as_ref()))?;
    }
    Ok(())
}
