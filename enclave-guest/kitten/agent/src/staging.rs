//! A job's files in memory, as a file system for staging. The exchange itself is `secmpi_stage`'s.

use std::cell::RefCell;
use std::ffi::OsString;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, ensure};
use secmpi_stage::protocol::{EntryKind, Time};
use secmpi_stage::{FileSystem, Metadata, OpenFile, Program};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::consume_budget;

use crate::files::{Body, Content, Files, InodeRef, Outcome, WORK, require};
use crate::launch;
use crate::pool::{PAGE, Pool};

/// Serves one exchange with the owner.
pub(crate) async fn serve(files: &RefCell<Files>, stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> Result<()> {
    secmpi_stage::serve_from(&MemoryFileSystem(files), WORK.as_ref(), stream).await
}

/// The regular file at `name`, which may be relative to the working directory.
pub(crate) fn open(files: &RefCell<Files>, name: &Path) -> io::Result<InodeRef> {
    files.borrow().open_regular(name)
}

struct MemoryFileSystem<'a>(&'a RefCell<Files>);

struct MemoryFile {
    inode: InodeRef,
    pool: &'static Pool,
}

fn to_io<T>(outcome: Outcome<T>) -> io::Result<T> {
    outcome.map_err(io::Error::from_raw_os_error)
}

impl MemoryFileSystem<'_> {
    /// Follows the links on the way to `path`, but not `path` itself.
    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        to_io(self.0.borrow().resolve(path, false))
    }

    fn inode(&self, path: &Path) -> io::Result<InodeRef> {
        to_io(self.0.borrow().get(&self.locate(path)?))
    }

    fn make(&self, path: &Path, body: Body, mode: u32) -> io::Result<InodeRef> {
        let path = self.locate(path)?;
        to_io(self.0.borrow_mut().make(&path, body, mode))
    }
}

impl FileSystem for MemoryFileSystem<'_> {
    type File = MemoryFile;

    /// Kitten has no threads, so the agent's sessions get their turn before the work instead of during it.
    async fn run<T: Send + 'static>(&self, work: impl FnOnce(&Self) -> T + Send + 'static) -> T {
        consume_budget().await;
        work(self)
    }

    fn check_room(&self, _directory: &Path, bytes: u64) -> Result<()> {
        let free = self.0.borrow().pool.free_bytes();
        ensure!(
            bytes <= free,
            "staging needs {}, and the VM has {} free: stage less, or start the cluster with more memory for each VM",
            secmpi_proto::text::size(bytes),
            secmpi_proto::text::size(free)
        );
        Ok(())
    }

    fn canonicalize(&self, path: &Path) -> io::Result<PathBuf> {
        let files = self.0.borrow();
        let real = to_io(files.resolve(path, true))?;
        to_io(files.get(&real))?;
        Ok(real)
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        let inode = self.inode(path)?;
        let inode = inode.borrow();
        let kind = match &inode.body {
            Body::File(content) => {
                let in_pages = (content.pages.len() * PAGE) as u64;
                EntryKind::File { size: content.size, stored: content.size.min(in_pages) }
            }
            Body::Directory => EntryKind::Directory,
            Body::Link(target) => EntryKind::Link(target.into()),
            Body::Null => EntryKind::Special,
        };
        let modified = Time { seconds: inode.modified.as_secs() as i64, nanoseconds: inode.modified.subsec_nanos() };
        Ok(Metadata { kind, mode: inode.mode, modified })
    }

    fn read_directory(&self, path: &Path) -> io::Result<Vec<OsString>> {
        let directory = self.canonicalize(path)?;
        let files = self.0.borrow();
        let children = files.below(&directory).filter(|(below, _)| below.parent() == Some(&directory));
        Ok(children.filter_map(|(child, _)| child.file_name()).map(OsString::from).collect())
    }

    async fn open(&self, path: &Path) -> io::Result<MemoryFile> {
        Ok(MemoryFile { inode: open(self.0, path)?, pool: self.0.borrow().pool })
    }

    async fn create(&self, path: &Path) -> io::Result<MemoryFile> {
        let inode = self.make(path, Body::File(Content::default()), 0o600)?;
        Ok(MemoryFile { inode, pool: self.0.borrow().pool })
    }

    fn create_directories(&self, path: &Path) -> io::Result<()> {
        let mut directory = PathBuf::new();
        for part in path {
            directory.push(part);
            let inode = self.inode(&directory).or_else(|_| self.make(&directory, Body::Directory, 0o700))?;
            to_io(require(inode.borrow().is_directory(), libc::ENOTDIR))?;
        }
        Ok(())
    }

    fn create_link(&self, path: &Path, target: &Path) -> io::Result<()> {
        self.make(path, Body::Link(target.into()), 0o777).map(drop)
    }

    fn remove_file(&self, path: &Path) -> io::Result<()> {
        let path = self.locate(path)?;
        to_io(self.0.borrow_mut().remove(&path, false))
    }

    fn set_mode(&self, path: &Path, mode: u32) -> io::Result<()> {
        self.inode(path)?.borrow_mut().mode = mode;
        Ok(())
    }

    fn set_time(&self, path: &Path, time: Time) -> io::Result<()> {
        let since_1970 = Duration::new(time.seconds.max(0) as u64, time.nanoseconds.min(999_999_999));
        self.inode(path)?.borrow_mut().modified = since_1970;
        Ok(())
    }

    /// A rank always starts in the working directory. A wrong command line is refused when it is launched.
    fn find_programs(&self, base: &Path, _directory: Option<&Path>, arguments: &[OsString]) -> Vec<Program> {
        let launches = launch::programs(arguments).unwrap_or_default();
        let names = launches.iter().map(|launch| PathBuf::from(&launch.arguments[0]));
        let present = names.filter(|name| open(self.0, name).is_ok());
        present.map(|name| Program { path: base.join(&name), name }).collect()
    }
}

impl MemoryFile {
    fn with_content<T>(&self, action: impl FnOnce(&mut Content) -> T) -> T {
        let Body::File(content) = &mut self.inode.borrow_mut().body else { unreachable!("a file stays a file") };
        action(content)
    }
}

impl OpenFile for MemoryFile {
    /// Small, since the agent's sessions get a turn only between two steps.
    const STEP: usize = 64 << 10;

    async fn run<T: Send + 'static>(self, work: impl FnOnce(&Self) -> T + Send + 'static) -> (Self, T) {
        consume_budget().await;
        let result = work(&self);
        (self, result)
    }

    fn size(&self) -> io::Result<u64> {
        Ok(self.with_content(|content| content.size))
    }

    fn next_data(&self, offset: u64) -> io::Result<Option<Range<u64>>> {
        let page_of_offset = offset - offset % PAGE as u64;
        Ok(self.with_content(|content| {
            let mut pages = content.pages.range(page_of_offset..).map(|(&page, _)| page);
            let first = pages.next()?;
            let mut end = first + PAGE as u64;
            while end - first < Self::STEP as u64 && pages.next() == Some(end) {
                end += PAGE as u64;
            }
            Some(first.max(offset)..end)
        }))
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let data = self.with_content(|content| content.read(offset, buffer.len()));
        buffer[..data.len()].copy_from_slice(&data);
        Ok(data.len())
    }

    fn write_all_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        match self.with_content(|content| content.write(self.pool, offset, data)) {
            Ok(written) if written == data.len() => Ok(()),
            Ok(_) | Err(libc::ENOSPC) => {
                Err(io::Error::other("the VM's memory is full: start the cluster with more for each VM"))
            }
            Err(errno) => Err(io::Error::from_raw_os_error(errno)),
        }
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        to_io(self.with_content(|content| content.resize(size)))
    }
}
