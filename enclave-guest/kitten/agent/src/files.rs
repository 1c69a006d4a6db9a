//! A job's files, in memory. An error is an `errno`, unless its type says otherwise.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::io;
use std::ops::Bound::{Excluded, Unbounded};
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};

use libc::{EBUSY, EEXIST, EFBIG, EINVAL, EISDIR, ELOOP, ENAMETOOLONG, ENOENT, ENOSPC, ENOTDIR, ENOTEMPTY, EROFS};

use crate::pool::{PAGE, Page, Pool, parts};

/// Where a rank starts. Staging fills it and fetches it.
pub(crate) const WORK: &str = "/work";
/// The names are in the agent's own memory.
const MAX_NAMES: usize = 16_384;
const MAX_FILE: u64 = 1 << 40;
const MAX_NAME: usize = 255;
const MAX_LINKS: usize = 40;

pub(crate) type Outcome<T> = Result<T, i32>;
pub(crate) type InodeRef = Rc<RefCell<Inode>>;

pub(crate) struct Inode {
    pub body: Body,
    pub mode: u32,
    pub modified: Duration,
}

pub(crate) enum Body {
    File(Content),
    Directory,
    Link(PathBuf),
    /// `/dev/null`.
    Null,
}

#[derive(Default)]
pub(crate) struct Content {
    pub size: u64,
    /// By their offsets. What lies beyond `size` is zero.
    pub pages: BTreeMap<u64, Page>,
}

pub(crate) struct Files {
    /// By their real paths, so that each directory comes just before all that is below it.
    names: BTreeMap<PathBuf, InodeRef>,
    pub pool: &'static Pool,
    /// The owner's time, and when that was.
    clock: (Duration, Instant),
}

pub(crate) fn require(condition: bool, errno: i32) -> Outcome<()> {
    condition.then_some(()).ok_or(errno)
}

impl Content {
    pub fn read(&self, offset: u64, length: usize) -> Vec<u8> {
        let mut data = vec![0; self.size.saturating_sub(offset).min(length as u64) as usize];
        for (at, in_page, in_data) in parts(offset, data.len()) {
            self.pages
                .get(&at)
                .into_iter()
                .for_each(|page| data[in_data.clone()].copy_from_slice(&page.bytes()[in_page.clone()]));
        }
        data
    }

    /// Returns how much there was room for.
    pub fn write(&mut self, pool: &'static Pool, offset: u64, data: &[u8]) -> Outcome<usize> {
        require(offset < MAX_FILE, EFBIG)?;
        for (at, in_page, in_data) in parts(offset, data.len()) {
            let Some(mut page) = self.pages.remove(&at).or_else(|| pool.take()) else {
                return require(in_data.start > 0, ENOSPC).map(|()| in_data.start);
            };
            self.size = self.size.max(offset + in_data.end as u64);
            page.bytes_mut()[in_page].copy_from_slice(&data[in_data]);
            self.pages.insert(at, page);
        }
        Ok(data.len())
    }

    pub fn resize(&mut self, size: u64) -> Outcome<()> {
        require(size <= MAX_FILE, EFBIG)?;
        self.pages.split_off(&size);
        let rest = size as usize % PAGE;
        self.pages.get_mut(&(size - rest as u64)).into_iter().for_each(|last| last.bytes_mut()[rest..].fill(0));
        self.size = size;
        Ok(())
    }
}

impl Inode {
    pub fn is_directory(&self) -> bool {
        matches!(self.body, Body::Directory)
    }
}

impl Files {
    pub fn new(pool: &'static Pool, now: SystemTime) -> Self {
        let modified = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        let inode = |body, mode| Rc::new(RefCell::new(Inode { body, mode, modified }));
        let directories = [("/", 0o555), ("/dev", 0o555), ("/tmp", 0o700), (WORK, 0o700)];
        let mut names = BTreeMap::from(directories.map(|(path, mode)| (path.into(), inode(Body::Directory, mode))));
        names.insert("/dev/null".into(), inode(Body::Null, 0o666));
        Self { names, pool, clock: (modified, Instant::now()) }
    }

    pub fn clear(&mut self) {
        self.names.clear();
    }

    /// Since 1970.
    pub fn now(&self) -> Duration {
        self.clock.0 + self.clock.1.elapsed()
    }

    /// The real path of `path`, whose last part need not exist.
    pub fn resolve(&self, path: &Path, follows_last: bool) -> Outcome<PathBuf> {
        let steps = |path: &Path| Vec::from_iter(path.components().rev().map(|part| PathBuf::from(part.as_os_str())));
        let (mut real, mut left, mut links) = (PathBuf::from("/"), steps(path), 0);
        while let Some(step) = left.pop() {
            require(self.get(&real)?.borrow().is_directory(), ENOTDIR)?;
            require(step.as_os_str().len() <= MAX_NAME, ENAMETOOLONG)?;
            match step.components().next() {
                Some(Component::ParentDir) => _ = real.pop(),
                Some(Component::CurDir) | None => {}
                _ => real.push(step),
            }
            if let Some(inode) = self.names.get(&real).filter(|_| follows_last || !left.is_empty())
                && let Body::Link(target) = &inode.borrow().body
            {
                links += 1;
                require(links <= MAX_LINKS, ELOOP)?;
                left.extend(steps(target));
                real.pop();
            }
        }
        Ok(real)
    }

    /// The regular file at `name`, which may be relative to [`WORK`].
    pub fn open_regular(&self, name: &Path) -> io::Result<InodeRef> {
        let path = self.resolve(&Path::new(WORK).join(name), true).map_err(io::Error::from_raw_os_error)?;
        let file = self.get(&path).map_err(io::Error::from_raw_os_error)?;
        let is_regular = matches!(file.borrow().body, Body::File(_));
        if is_regular { Ok(file) } else { Err(io::Error::other("it is not a file")) }
    }

    /// This and all that follow take real paths.
    pub fn get(&self, path: &Path) -> Outcome<InodeRef> {
        self.names.get(path).cloned().ok_or(ENOENT)
    }

    /// All that is below a directory, at any depth.
    pub fn below<'a>(&'a self, top: &'a Path) -> impl Iterator<Item = (&'a PathBuf, &'a InodeRef)> {
        self.names.range::<Path, _>((Excluded(top), Unbounded)).take_while(move |(path, _)| path.starts_with(top))
    }

    fn change_directory_of(&self, path: &Path) -> Outcome<()> {
        let parent = path.parent().ok_or(EBUSY)?;
        require(parent != OsStr::new("/") && parent != OsStr::new("/dev"), EROFS)?;
        self.get(parent)?.borrow_mut().modified = self.now();
        Ok(())
    }

    pub fn make(&mut self, path: &Path, body: Body, mode: u32) -> Outcome<InodeRef> {
        require(!self.names.contains_key(path), EEXIST)?;
        require(self.names.len() < MAX_NAMES, ENOSPC)?;
        self.change_directory_of(path)?;
        let inode = Rc::new(RefCell::new(Inode { body, mode: mode & 0o777, modified: self.now() }));
        self.names.insert(path.into(), inode.clone());
        Ok(inode)
    }

    pub fn remove(&mut self, path: &Path, is_directory: bool) -> Outcome<()> {
        require(self.get(path)?.borrow().is_directory() == is_directory, if is_directory { ENOTDIR } else { EISDIR })?;
        require(self.below(path).next().is_none(), ENOTEMPTY)?;
        self.change_directory_of(path)?;
        self.names.remove(path);
        Ok(())
    }

    pub fn rename(&mut self, from: &Path, to: &Path) -> Outcome<()> {
        let is_directory = self.get(from)?.borrow().is_directory();
        if from == to {
            return Ok(());
        }
        require(!to.starts_with(from), EINVAL)?;
        [from, to].into_iter().try_for_each(|path| self.change_directory_of(path))?;
        if self.names.contains_key(to) {
            self.remove(to, is_directory)?;
        }
        let moved = Vec::from_iter(self.names.extract_if(from.to_owned().., |path, _| path.starts_with(from)));
        let renamed = |path: PathBuf| to.iter().chain(path.iter().skip(from.iter().count())).collect();
        self.names.extend(moved.into_iter().map(|(path, inode)| (renamed(path), inode)));
        Ok(())
    }
}
