//! A store in a directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytes::Bytes;
use secmpi_proto::text::size;

use super::backend::{Backend, Class, MAX_OBJECT, Name};
use crate::id::Id;

pub(super) struct Directory(pub PathBuf);

fn unless<T>(kind: ErrorKind, result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == kind => Ok(None),
        result => result.map(Some),
    }
}

fn sync(directory: &Path) -> io::Result<()> {
    // Not every file system can sync a directory.
    unless(ErrorKind::InvalidInput, File::open(directory)?.sync_all()).map(drop)
}

fn entries(directory: &Path) -> io::Result<Vec<fs::DirEntry>> {
    unless(ErrorKind::NotFound, fs::read_dir(directory))?.into_iter().flatten().collect()
}

impl Directory {
    fn path(&self, name: Name) -> PathBuf {
        self.0.join(name.to_string())
    }

    /// Never makes the store itself: if that is gone, its file system may be too.
    fn make_parent<'a>(&self, path: &'a Path) -> io::Result<&'a Path> {
        let parent = path.parent().expect("the path is within the store");
        if parent != self.0 && !parent.is_dir() {
            let above = self.make_parent(parent)?;
            unless(ErrorKind::AlreadyExists, fs::create_dir(parent))?;
            sync(above)?;
        }
        Ok(parent)
    }
}

impl Backend for Directory {
    fn list(&self, class: Class) -> Result<Vec<(Id, u64)>> {
        let mut files = entries(&self.0.join(class.path()))?;
        if class == Class::Pack {
            let directories = files.iter().map(fs::DirEntry::path).filter(|path| path.is_dir());
            files =
                directories.map(|path| entries(&path)).collect::<io::Result<Vec<_>>>()?.into_iter().flatten().collect();
        }
        let mut list = Vec::new();
        for file in files {
            if let Ok(id) = file.file_name().to_string_lossy().parse()
                && let Some(metadata) = unless(ErrorKind::NotFound, fs::metadata(file.path()))?
            {
                list.push((id, metadata.len()));
            }
        }
        Ok(list)
    }

    fn read(&self, name: Name, range: Option<Range<u64>>) -> Result<Option<Vec<u8>>> {
        // Opening a named pipe would wait for ever.
        let opened = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(self.path(name));
        let Some(mut file) = unless(ErrorKind::NotFound, opened)? else { return Ok(None) };
        let metadata = file.metadata()?;
        ensure!(metadata.is_file(), "it is not a regular file");
        let Range { start, end } = range.unwrap_or(0..u64::MAX);
        let length = end.min(metadata.len()).saturating_sub(start);
        ensure!(length <= MAX_OBJECT, "it has {}, more than any file of a volume", size(length));
        let mut bytes = Vec::with_capacity(length as usize);
        file.seek(SeekFrom::Start(start))?;
        file.take(length).read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    fn write(&self, name: Name, bytes: Bytes) -> Result<()> {
        let (temporary, path) = (self.path(Class::Temporary.name(Id::random())), self.path(name));
        self.make_parent(&temporary)?;
        let parent = self.make_parent(&path)?;
        let write = || {
            let mut file = File::create_new(&temporary)?;
            file.write_all(&bytes)?;
            file.sync_data()?;
            fs::rename(&temporary, &path)
        };
        write().inspect_err(|_| drop(fs::remove_file(&temporary)))?;
        Ok(sync(parent)?)
    }

    fn remove(&self, name: Name) -> Result<()> {
        Ok(unless(ErrorKind::NotFound, fs::remove_file(self.path(name))).map(drop)?)
    }
}
