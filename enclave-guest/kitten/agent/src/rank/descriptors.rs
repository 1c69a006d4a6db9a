//! A rank's open files and standard streams.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::OsString;
use std::path::PathBuf;
use std::rc::Rc;

use libc::{EBADF, EINVAL, O_RDONLY, O_WRONLY};
use secmpi_proto::stdio::{Bytes, Output};

use super::outcome::CallResult;
use crate::files::{InodeRef, Outcome, require};

pub(super) const MAX_DESCRIPTORS: usize = 1024;

pub(super) struct OpenFile {
    pub target: Target,
    pub flags: i32,
    pub offset: u64,
}

pub(super) enum Target {
    /// With what has come and was not yet read.
    Input(VecDeque<u8>),
    Output(fn(Bytes) -> Output),
    /// With its path, and if it is a directory the last name that was listed.
    Inode(InodeRef, PathBuf, OsString),
}

pub(super) struct Descriptors(BTreeMap<u64, Rc<RefCell<OpenFile>>>);

impl Descriptors {
    pub fn standard() -> Self {
        let targets = [Target::Input(VecDeque::new()), Target::Output(Output::Stdout), Target::Output(Output::Stderr)];
        let open = |(target, flags)| Rc::new(RefCell::new(OpenFile { target, flags, offset: 0 }));
        Self((0..).zip(targets.into_iter().zip([O_RDONLY, O_WRONLY, O_WRONLY]).map(open)).collect())
    }

    pub fn get(&self, number: u64) -> Outcome<Rc<RefCell<OpenFile>>> {
        self.0.get(&u64::from(number as u32)).cloned().ok_or(EBADF)
    }

    pub fn inode(&self, number: u64) -> Outcome<InodeRef> {
        if let Target::Inode(inode, ..) = &self.get(number)?.borrow().target { Ok(inode.clone()) } else { Err(EINVAL) }
    }

    pub fn add(&mut self, open: Rc<RefCell<OpenFile>>, least: u64) -> CallResult {
        let number = (least..MAX_DESCRIPTORS as u64).find(|number| !self.0.contains_key(number)).ok_or(libc::EMFILE)?;
        self.0.insert(number, open);
        Ok(number)
    }

    pub fn duplicate(&mut self, number: u64, least: u64) -> CallResult {
        self.add(self.get(number)?, least)
    }

    pub fn replace(&mut self, number: u64, new: u64) -> CallResult {
        require(new < MAX_DESCRIPTORS as u64, EBADF)?;
        self.0.insert(new, self.get(number)?);
        Ok(new)
    }

    pub fn close(&mut self, number: u64) -> Outcome<()> {
        self.0.remove(&u64::from(number as u32)).map(drop).ok_or(EBADF)
    }
}
