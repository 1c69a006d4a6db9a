//! `secmpi volume get`: a volume's files onto the owner's disk. They appear once all are whole, and replace nothing.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use rustix::fs::{AtFlags, CWD, FileType, Mode, RenameFlags, Timespec, Timestamps};
use rustix::io::Errno;
use secmpi_store::{Chunk, Entry, Kind, Store};

use super::interrupt::Interrupts;
use super::{parallel, path};

/// Without the set-ID bits, which would lend the owner's rights to whatever a job wrote.
const KEPT_BITS: u32 = 0o1777;

/// How often the removal of a partial copy is begun again, because a thread has added a file meanwhile.
const REMOVAL_ATTEMPTS: usize = 100;

struct Item {
    /// In the volume.
    source: PathBuf,
    /// Below the directory that receives it.
    target: PathBuf,
    entry: Entry,
}

fn timespec(time: SystemTime) -> Timespec {
    let span = |duration| Timespec::try_from(duration).unwrap_or_default();
    time.duration_since(UNIX_EPOCH).map_or_else(|before| -span(before.duration()), span)
}

fn set_attributes(path: &Path, entry: &Entry) -> io::Result<()> {
    if !matches!(entry.kind, Kind::Symlink(_)) {
        fs::set_permissions(path, Permissions::from_mode(entry.mode & KEPT_BITS))?;
    }
    let times = Timestamps { last_access: timespec(entry.accessed), last_modification: timespec(entry.modified) };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

fn write_file(store: &Store, chunks: &[Chunk], path: &Path, parts_at_once: usize) -> Result<()> {
    let (file, mut end) = (File::create_new(path)?, 0);
    let mut place = |chunk| {
        let (start, Chunk { length, .. }) = (end, chunk);
        end += u64::from(length);
        (start, chunk)
    };
    let parts: Vec<_> = chunks.iter().copied().map(&mut place).collect();
    file.set_len(end)?;
    parts.into_par_iter().with_min_len(parts_at_once).try_for_each(|(start, chunk)| {
        if chunk.is_hole() {
            return Ok(());
        }
        let bytes = store.read(&chunk)?;
        let is_hole = bytes.iter().all(|&byte| byte == 0);
        anyhow::Ok(if is_hole { Ok(()) } else { file.write_all_at(&bytes, start) }?)
    })
}

/// Anything but a directory.
fn make(store: &Store, entry: &Entry, path: &Path, parts_at_once: usize) -> Result<()> {
    match &entry.kind {
        Kind::File(chunks) => write_file(store, chunks, path, parts_at_once)?,
        Kind::Symlink(target) => symlink(OsStr::from_bytes(target), path)?,
        Kind::Fifo => rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::empty(), 0)?,
        _ => rustix::fs::mknodat(CWD, path, FileType::Socket, Mode::empty(), 0)?,
    }
    Ok(set_attributes(path, entry)?)
}

fn ensure_free(path: &Path) -> Result<()> {
    ensure!(path.symlink_metadata().is_err(), "{path:?} exists already: move it away, or name another place");
    Ok(())
}

fn rename_to_free(from: &Path, to: &Path) -> Result<()> {
    match rustix::fs::renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS and others lack the flag.
        Err(Errno::INVAL | Errno::EXIST) => ensure_free(to).and_then(|()| Ok(fs::rename(from, to)?)),
        result => Ok(result?),
    }
}

/// The directory that receives something, and what it receives: inside `local` if that is one, and else as `local`.
fn destination(store: &Store, source: &Path, local: &Path) -> Result<(PathBuf, Vec<Item>)> {
    let entry = path::find(store, source)?;
    let item = |target: &OsStr, entry| Item { source: source.into(), target: target.into(), entry };
    if !local.is_dir() {
        let is_name = matches!(entry.kind, Kind::Directory(_)) || !local.as_os_str().as_bytes().ends_with(b"/");
        let name = local.file_name().filter(|_| is_name).with_context(|| format!("there is no directory {local:?}"))?;
        let parent = local.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."));
        return Ok((parent.into(), vec![item(name, entry)]));
    }
    Ok(match source.file_name() {
        Some(name) => (local.into(), vec![item(name, entry)]),
        None => (local.into(), below(store, &item("".as_ref(), entry))?),
    })
}

fn below(store: &Store, directory: &Item) -> Result<Vec<Item>> {
    let item = |entry| {
        let name = path::name_of(&entry);
        Item { source: directory.source.join(name), target: directory.target.join(name), entry }
    };
    Ok(path::children(store, &directory.entry, &directory.source)?.into_iter().map(item).collect())
}

fn failed(item: &Item) -> String {
    format!("cannot get {:?}", item.source)
}

/// After an interrupt, the threads that fill it are still at work.
fn remove_partial(partial: &Path) -> io::Result<()> {
    for _ in 1..REMOVAL_ATTEMPTS {
        match fs::remove_dir_all(partial) {
            Err(error) if error.kind() == io::ErrorKind::DirectoryNotEmpty => {}
            outcome => return outcome,
        }
    }
    fs::remove_dir_all(partial)
}

pub(super) fn get(store: Store, source: &Path, local: &Path) -> Result<()> {
    let (receiver, items) = destination(&store, source, local)?;
    let tops: Vec<_> = items.iter().map(|item| item.target.clone()).collect();
    tops.iter().try_for_each(|top| ensure_free(&receiver.join(top)))?;

    let interrupts = Interrupts::catch()?;
    let mut builder = tempfile::Builder::new();
    let partial = builder.prefix(".secmpi-partial-").permissions(Permissions::from_mode(0o700)).tempdir_in(&receiver);
    let partial = partial.with_context(|| format!("cannot write in {receiver:?}"))?.keep();
    let copied = interrupts.run({
        let partial = partial.clone();
        move || copy(&store, items, &partial)
    });
    let outcome = copied.and_then(|directories| move_into_place(&partial, &receiver, &tops, &directories));
    let removed = remove_partial(&partial).with_context(|| format!("cannot remove {partial:?}"));
    outcome.and(removed)
}

/// Copies `pending` and all below into `partial`. Returns the directories, which lack their modes and times as yet.
fn copy(store: &Store, mut pending: Vec<Item>, partial: &Path) -> Result<Vec<Item>> {
    let (mut directories, mut files, mut links) = (Vec::new(), Vec::<Item>::new(), Vec::new());
    let mut first_names = HashMap::new();
    while let Some(item) = pending.pop() {
        let first = item.entry.hard_link.map(|link| *first_names.entry(link.id).or_insert(files.len()));
        if let Kind::Directory(_) = item.entry.kind {
            fs::create_dir(partial.join(&item.target)).with_context(|| failed(&item))?;
            pending.extend(below(store, &item)?);
            directories.push(item);
        } else if let Some(first) = first.and_then(|first| files.get(first)).filter(|f| f.entry.kind == item.entry.kind)
        {
            links.push((partial.join(&first.target), item));
        } else {
            files.push(item);
        }
    }
    let make =
        |item: &Item, parts| make(store, &item.entry, &partial.join(&item.target), parts).with_context(|| failed(item));
    parallel::each_file(&files, |item| item.entry.size(), make)?;
    for (first, item) in links {
        fs::hard_link(first, partial.join(&item.target)).with_context(|| failed(&item))?;
    }
    // Also where a network file system tells of a failed write.
    rustix::fs::syncfs(File::open(partial)?).with_context(|| format!("cannot write in {partial:?}"))?;
    Ok(directories)
}

fn move_into_place(partial: &Path, receiver: &Path, tops: &[PathBuf], directories: &[Item]) -> Result<()> {
    // A directory must be writable to be moved, so the top ones get their modes afterwards. Until then only their owner
    // may enter them.
    let (top, deeper): (Vec<_>, Vec<_>) = directories.iter().rev().partition(|item| item.target.iter().count() == 1);
    let finish = |base: &Path, item: &Item| set_attributes(&base.join(&item.target), &item.entry).context(failed(item));
    deeper.iter().try_for_each(|item| finish(partial, item))?;
    for item in &top {
        fs::set_permissions(partial.join(&item.target), Permissions::from_mode(0o700))?;
    }
    tops.iter().try_for_each(|top| rename_to_free(&partial.join(top), &receiver.join(top)))?;
    top.iter().try_for_each(|item| finish(receiver, item))
}
