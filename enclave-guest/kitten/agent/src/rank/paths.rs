//! A rank's system calls that name files. Most take a directory's descriptor and the address of a path.

use std::cell::RefCell;
use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::PathBuf;
use std::rc::Rc;

use libc::{EACCES, ENOENT, ENOTDIR, O_ACCMODE, O_CREAT, O_EXCL, O_RDONLY, O_TRUNC, O_WRONLY};

use super::descriptors::{OpenFile, Target};
use super::outcome::CallResult;
use super::process::Rank;
use crate::files::{Body, Content, InodeRef, Outcome, require};

// These differ between processors.
const O_DIRECTORY: i32 = 0o40000;
const O_NOFOLLOW: i32 = 0o100000;
const O_TMPFILE: i32 = 0o20000000;

impl Rank {
    fn path(&mut self, directory: u64, address: u64, follows: bool) -> Outcome<PathBuf> {
        let path = PathBuf::from(OsString::from_vec(self.memory.read_string(address)?));
        require(!path.as_os_str().is_empty(), ENOENT)?;
        let start = match directory as i32 {
            _ if path.is_absolute() => PathBuf::new(),
            libc::AT_FDCWD => self.directory.clone(),
            _ => match &self.descriptors.get(directory)?.borrow().target {
                Target::Inode(_, path, _) => path.clone(),
                _ => return Err(ENOTDIR),
            },
        };
        self.files.borrow().resolve(&start.join(path), follows)
    }

    pub(super) fn find(&mut self, directory: u64, address: u64, follows: bool) -> Outcome<InodeRef> {
        let path = self.path(directory, address, follows)?;
        self.files.borrow().get(&path)
    }

    pub(super) fn open(&mut self, directory: u64, address: u64, flags: i32, mode: u32) -> CallResult {
        let (has, access) = (|wanted| flags & wanted == wanted, flags & O_ACCMODE);
        require(!has(O_TMPFILE), libc::EOPNOTSUPP)?;
        let path = self.path(directory, address, !has(O_NOFOLLOW) && !has(O_CREAT | O_EXCL))?;
        let found = self.files.borrow().get(&path);
        let file = match found {
            Ok(file) if !has(O_CREAT | O_EXCL) => {
                let (is_directory, mode) = (file.borrow().is_directory(), file.borrow().mode);
                require(!matches!(file.borrow().body, Body::Link(_)), libc::ELOOP)?;
                require(is_directory || !has(O_DIRECTORY), ENOTDIR)?;
                require(!is_directory || access == O_RDONLY, libc::EISDIR)?;
                require(
                    (access == O_WRONLY || mode & 0o400 != 0) && (access == O_RDONLY || mode & 0o200 != 0),
                    EACCES,
                )?;
                if has(O_TRUNC) && access != O_RDONLY && matches!(file.borrow().body, Body::File(_)) {
                    self.resize(&file, 0)?;
                }
                file
            }
            _ if has(O_CREAT) => self.make(&path, Body::File(Content::default()), mode)?,
            _ => return Err(ENOENT.into()),
        };
        let open = OpenFile { target: Target::Inode(file, path, OsString::new()), flags, offset: 0 };
        self.descriptors.add(Rc::new(RefCell::new(open)), 0)
    }

    fn make(&self, path: &std::path::Path, body: Body, mode: u32) -> Outcome<InodeRef> {
        self.files.borrow_mut().make(path, body, mode & !self.umask)
    }

    pub(super) fn mkdir(&mut self, directory: u64, address: u64, mode: u32) -> Outcome<()> {
        let path = self.path(directory, address, false)?;
        self.make(&path, Body::Directory, mode).map(drop)
    }

    pub(super) fn symlink(&mut self, target: u64, directory: u64, address: u64) -> Outcome<()> {
        let (target, path) = (self.memory.read_string(target)?, self.path(directory, address, false)?);
        require(!target.is_empty(), ENOENT)?;
        self.make(&path, Body::Link(OsString::from_vec(target).into()), 0o777).map(drop)
    }

    pub(super) fn unlink(&mut self, directory: u64, address: u64, is_directory: bool) -> Outcome<()> {
        let path = self.path(directory, address, false)?;
        self.files.borrow_mut().remove(&path, is_directory)
    }

    pub(super) fn rename(&mut self, from: [u64; 2], to: [u64; 2]) -> Outcome<()> {
        let (from, to) = (self.path(from[0], from[1], false)?, self.path(to[0], to[1], false)?);
        self.files.borrow_mut().rename(&from, &to)
    }

    pub(super) fn access(&mut self, directory: u64, address: u64, wanted: u32) -> Outcome<()> {
        require(self.find(directory, address, true)?.borrow().mode >> 6 & wanted == wanted, EACCES)
    }

    pub(super) fn readlink(&mut self, directory: u64, address: u64, buffer: u64, capacity: usize) -> CallResult {
        let link = self.find(directory, address, false)?;
        let Body::Link(target) = &link.borrow().body else { return Err(libc::EINVAL.into()) };
        let text = &target.as_os_str().as_bytes()[..capacity.min(target.as_os_str().len())];
        Ok(self.memory.write(buffer, text).map(|()| text.len() as u64)?)
    }

    pub(super) fn chdir(&mut self, address: u64) -> Outcome<()> {
        let path = self.path(libc::AT_FDCWD as u64, address, true)?;
        require(self.files.borrow().get(&path)?.borrow().is_directory(), ENOTDIR)?;
        self.directory = path;
        Ok(())
    }

    pub(super) fn getcwd(&mut self, buffer: u64, capacity: u64) -> CallResult {
        let text = [self.directory.as_os_str().as_bytes(), b"\0"].concat();
        require(text.len() as u64 <= capacity, libc::ERANGE)?;
        Ok(self.memory.write(buffer, &text).map(|()| text.len() as u64)?)
    }
}
