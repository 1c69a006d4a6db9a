//! A node's end of synchronising. It works on the disk, with the job's rights.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame::{receive, send};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

use super::protocol::{Stamp, SyncRequest};
use crate::content::{self, NoDigest};
use crate::disk::Disk;
use crate::file::File;
use crate::file_system::FileSystem;
use crate::paths::{admit, parent};
use crate::protocol::{Time, answer, receive_answer, receive_list, send_list};
use crate::text::cannot;

const PERMISSIONS: u32 = 0o7777;
/// What the owner of a directory needs in order to change its entries.
const OWNER_MAY_CHANGE: u32 = 0o700;

/// Serves one request, in the working directory `base`.
pub async fn serve(base: &Path, stream: impl AsyncRead + AsyncWrite + Unpin) -> Result<()> {
    let stream = &mut BufReader::new(stream);
    match receive(stream).await? {
        SyncRequest::List => match list(base) {
            Ok(listing) => {
                send(stream, &answer(Ok(()))).await?;
                send_list(stream, listing).await?;
            }
            Err(error) => send(stream, &answer::<()>(Err(error))).await?,
        },
        SyncRequest::Digest => {
            for name in receive_list::<OsString>(stream).await? {
                let name = admit(&name)?;
                let file = File::measure(&base.join(&name), &name).with_context(|| cannot("read", &name));
                send(stream, &answer(file.map(|file| file.sha256))).await?;
            }
        }
        SyncRequest::Send => {
            for name in receive_list::<OsString>(stream).await? {
                send_path(base, &admit(&name)?, stream).await?;
            }
        }
        SyncRequest::Receive => match receive_paths(base, stream).await {
            Ok(stamps) => {
                send(stream, &answer(Ok(()))).await?;
                send_list(stream, stamps).await?;
            }
            Err(error) => {
                send(stream, &answer::<()>(Err(error))).await?;
                // The other end is still writing, and must see the cause before it sees a broken stream.
                tokio::io::copy(stream, &mut tokio::io::sink()).await?;
            }
        },
    }
    Ok(stream.shutdown().await?)
}

/// `None` if nothing is there. Sockets and pipes mean something only on their own node, and count as nothing.
fn stamp(path: &Path) -> io::Result<Option<Stamp>> {
    let found = match path.symlink_metadata() {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => return Ok(None),
        found => found?,
    };
    let mode = found.mode() & PERMISSIONS;
    if found.is_dir() {
        return Ok(Some(Stamp::Directory { mode }));
    }
    if found.is_symlink() {
        return Ok(Some(Stamp::Link(fs::read_link(path)?.into())));
    }
    let modified = Time { seconds: found.mtime(), nanoseconds: found.mtime_nsec() as u32 };
    let changed = Time { seconds: found.ctime(), nanoseconds: found.ctime_nsec() as u32 };
    Ok(found.is_file().then_some(Stamp::File { mode, size: found.len(), modified, changed, inode: found.ino() }))
}

/// As [`stamp`], for a name below `base`. What lies behind a link is known by another name, and counts as nothing.
fn stamp_below(base: &Path, name: &Path) -> Result<Option<Stamp>> {
    let is_behind_link =
        name.ancestors().skip(1).any(|above| above.file_name().is_some() && base.join(above).is_symlink());
    if is_behind_link {
        return Ok(None);
    }
    stamp(&base.join(name)).with_context(|| cannot("read", name))
}

fn list(base: &Path) -> Result<Vec<(OsString, Stamp)>> {
    let mut listing = Vec::new();
    let mut directories = vec![PathBuf::new()];
    while let Some(directory) = directories.pop() {
        let children = match Disk.read_directory(&base.join(&directory)) {
            // A process in the background may remove it at any moment.
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            children => children.with_context(|| cannot("read", &directory))?,
        };
        for name in children.into_iter().map(|child| directory.join(child)) {
            let Some(stamp) = stamp(&base.join(&name)).with_context(|| cannot("read", &name))? else { continue };
            if matches!(stamp, Stamp::Directory { .. }) {
                directories.push(name.clone());
            }
            listing.push((name.into(), stamp));
        }
    }
    Ok(listing)
}

async fn send_path(base: &Path, name: &Path, output: &mut (impl AsyncWrite + Unpin)) -> Result<()> {
    let mut stamp = stamp_below(base, name);
    let mut opened = None;
    if matches!(stamp, Ok(Some(Stamp::File { .. }))) {
        match Disk.open(&base.join(name)).await {
            // It has been removed in this very moment.
            Err(error) if error.kind() == ErrorKind::NotFound => stamp = Ok(None),
            file => opened = Some(file),
        }
    }
    send(output, &answer(stamp)).await?;
    if let Some(opened) = opened {
        // If the file cannot be read, the receiver has been told, and fails.
        let _unreadable = content::send(output, opened, NoDigest, |_| {}).await?;
    }
    Ok(())
}

async fn receive_paths(base: &Path, input: &mut (impl AsyncRead + Unpin)) -> Result<Vec<Option<Stamp>>> {
    let mut names = Vec::new();
    for (name, expected) in receive_list::<(OsString, Option<Stamp>)>(input).await? {
        let name = admit(&name)?;
        let is_as_listed = stamp_below(base, &name)? == expected;
        ensure!(is_as_listed, "two nodes are changing {} at the same time", name.display());
        names.push(name);
    }

    let mut directory_modes = BTreeMap::new();
    let mut stamps = Vec::new();
    for name in &names {
        let wanted = receive_answer::<Option<Stamp>>(input).await?;
        let written = write_path(base, name, wanted.clone(), &mut directory_modes, input).await;
        written.with_context(|| cannot("write", name))?;
        stamps.push(match wanted {
            Some(Stamp::File { .. }) => stamp_below(base, name)?,
            other => other,
        });
    }
    // Last, and from the bottom up, so that a read-only directory could be changed.
    for (directory, mode) in directory_modes.into_iter().rev() {
        Disk.set_mode(&directory, mode).with_context(|| cannot("write", &directory))?;
    }
    Ok(stamps)
}

/// `directory_modes` collects the permissions that directories are to have in the end.
async fn write_path(
    base: &Path,
    name: &Path,
    wanted: Option<Stamp>,
    directory_modes: &mut BTreeMap<PathBuf, u32>,
    input: &mut (impl AsyncRead + Unpin),
) -> Result<()> {
    let path = base.join(name);
    let present = stamp_below(base, name)?;
    // It has gone with the directory that it was in.
    if wanted.is_none() && present.is_none() {
        return Ok(());
    }
    if let Some(Stamp::Directory { mode }) = stamp(parent(&path))?
        && mode & OWNER_MAY_CHANGE != OWNER_MAY_CHANGE
    {
        directory_modes.insert(parent(&path).to_owned(), mode);
        Disk.set_mode(parent(&path), mode | OWNER_MAY_CHANGE)?;
    }

    match (present, wanted) {
        (Some(Stamp::Directory { .. }), Some(Stamp::Directory { mode })) => _ = directory_modes.insert(path, mode),
        (present, Some(Stamp::File { mode, modified, .. })) => {
            let file = match open_in_place(&path, present.as_ref()) {
                Some(file) => file,
                None => {
                    remove(&path)?;
                    Disk.create(&path).await?
                }
            };
            content::receive(input, file, name, NoDigest, |_| {}).await?.map_err(anyhow::Error::msg)?;
            Disk.set_time(&path, modified)?;
            Disk.set_mode(&path, mode)?;
        }
        (_, wanted) => {
            remove(&path)?;
            match wanted {
                Some(Stamp::Link(target)) => symlink(target, &path)?,
                Some(Stamp::Directory { mode }) => {
                    fs::create_dir(&path)?;
                    directory_modes.insert(path, mode);
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// Empties a file that is there, so that a process which has it open sees the new content, as in a shared directory.
/// That cannot be done to one that is read-only or being executed, and must not be done to one with a second name.
fn open_in_place(path: &Path, present: Option<&Stamp>) -> Option<fs::File> {
    let has_one_name = matches!(present, Some(Stamp::File { .. })) && path.metadata().ok()?.nlink() == 1;
    has_one_name.then(|| fs::File::options().write(true).truncate(true).open(path).ok())?
}

fn remove(path: &Path) -> io::Result<()> {
    let found = match path.symlink_metadata() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => found?,
    };
    if !found.is_dir() {
        return fs::remove_file(path);
    }
    Disk.set_mode(path, OWNER_MAY_CHANGE)?;
    for child in Disk.read_directory(path)? {
        remove(&path.join(child))?;
    }
    fs::remove_dir(path)
}
