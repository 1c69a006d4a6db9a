//! A rank's system calls on open files and standard streams.

use std::cell::RefCell;
use std::os::unix::ffi::OsStrExt;
use std::rc::Rc;

use libc::{EBADF, EINVAL, EISDIR, ESPIPE, O_ACCMODE, O_APPEND, O_RDONLY, O_WRONLY};
use secmpi_proto::launch::FromRank;
use secmpi_proto::stdio::Bytes;
use tokio::sync::mpsc::error::TryRecvError;

use super::descriptors::{MAX_DESCRIPTORS, OpenFile, Target};
use super::outcome::{CallError, CallResult};
use super::process::{Event, Rank};
use crate::files::{Body, InodeRef, Outcome, require};

/// What passes through the agent's memory at once.
const STEP: u64 = 32 << 10;
const TCGETS: u64 = 0x5401;

impl Rank {
    pub(super) fn read(&mut self, number: u64, address: u64, length: u64, at: Option<u64>) -> CallResult {
        let open = self.descriptors.get(number)?;
        let OpenFile { target, flags, offset } = &mut *open.borrow_mut();
        require(*flags & O_ACCMODE != O_WRONLY, EBADF)?;
        let inode = match target {
            Target::Inode(inode, ..) => inode.borrow(),
            Target::Input(unread) if at.is_none() => {
                while unread.is_empty() && length > 0 {
                    match self.outside.input.try_recv() {
                        Ok(data) => (*unread, self.has_news) = (data.into(), true),
                        Err(TryRecvError::Empty) => return Err(CallError::Blocked),
                        Err(TryRecvError::Disconnected) => return Ok(0),
                    }
                }
                let count = unread.len().min(length as usize);
                self.memory.write(address, &unread.make_contiguous()[..count])?;
                return Ok(unread.drain(..count).len() as u64);
            }
            _ => return Err(ESPIPE.into()),
        };
        let Body::File(content) = &inode.body else { return Ok(require(!inode.is_directory(), EISDIR).map(|()| 0)?) };
        let start = at.unwrap_or(*offset);
        let length = length.min(content.size.saturating_sub(start));
        for done in (0..length).step_by(STEP as usize) {
            self.memory.write(address + done, &content.read(start + done, STEP.min(length - done) as usize))?;
        }
        *offset += if at.is_none() { length } else { 0 };
        Ok(length)
    }

    pub(super) fn write(&mut self, number: u64, address: u64, length: u64, at: Option<u64>) -> CallResult {
        let open = self.descriptors.get(number)?;
        let OpenFile { target, flags, offset } = &mut *open.borrow_mut();
        require(*flags & O_ACCMODE != O_RDONLY, EBADF)?;
        let inode = match target {
            Target::Inode(inode, ..) => &mut *inode.borrow_mut(),
            Target::Output(kind) if at.is_none() => {
                let piece = |data| Event::ForLauncher(FromRank::Output(kind(Bytes(data))));
                self.tell(|memory| memory.read(address, length.min(STEP) as usize).map(piece))?;
                return Ok(length.min(STEP));
            }
            _ => return Err(ESPIPE.into()),
        };
        let Body::File(content) = &mut inode.body else { return Ok(length) };
        let (start, mut done) = (if *flags & O_APPEND == 0 { at.unwrap_or(*offset) } else { content.size }, 0);
        while done < length {
            let data = self.memory.read(address + done, STEP.min(length - done) as usize);
            match data.and_then(|data| content.write(self.vm.pool, start + done, &data)) {
                Ok(written) => done += written as u64,
                Err(errno) if done == 0 => return Err(errno.into()),
                Err(_) => break,
            }
        }
        inode.modified = self.files.borrow().now();
        *offset = if at.is_none() { start + done } else { *offset };
        Ok(done)
    }

    pub(super) fn vectored(
        &mut self,
        list: u64,
        count: u64,
        one: impl Fn(&mut Self, u64, u64) -> CallResult,
    ) -> CallResult {
        require(count <= libc::UIO_MAXIOV as u64, EINVAL)?;
        let mut total = 0;
        for index in 0..count {
            let [address, length] = self.memory.read_words(list.wrapping_add(16 * index))?;
            match one(self, address, length) {
                Ok(done) if done == length => total += done,
                Ok(done) => return Ok(total + done),
                Err(halt) if total == 0 => return Err(halt),
                Err(_) => break,
            }
        }
        Ok(total)
    }

    /// Only standard input is ever waited for.
    pub(super) fn poll(&mut self, list: u64, count: u64, time: u64) -> CallResult {
        require(count <= MAX_DESCRIPTORS as u64, EINVAL)?;
        let mut ready = 0;
        for place in (0..count).map(|index| list.wrapping_add(8 * index)) {
            let [entry] = self.memory.read_words(place)?;
            let is_awaited = self.outside.input.is_empty() && !self.outside.input.is_closed();
            let events = match self.descriptors.get(entry).as_deref().map(RefCell::borrow).as_deref() {
                _ if (entry as i32) < 0 => 0,
                Err(_) => libc::POLLNVAL,
                Ok(OpenFile { target: Target::Input(unread), .. }) if unread.is_empty() && is_awaited => 0,
                Ok(_) => (entry >> 32) as i16 & (libc::POLLIN | libc::POLLOUT),
            };
            self.memory.write(place + 6, &events.to_le_bytes())?;
            ready += u64::from(events != 0);
        }
        match (ready, time) {
            (0, 0) => Err(CallError::Blocked),
            (0, _) => self.sleep(time, None),
            _ => Ok(ready),
        }
    }

    pub(super) fn seek(&mut self, number: u64, distance: i64, whence: i32) -> CallResult {
        let open = self.descriptors.get(number)?;
        let OpenFile { target: Target::Inode(inode, _, listed), offset, .. } = &mut *open.borrow_mut() else {
            return Err(ESPIPE.into());
        };
        let size = if let Body::File(content) = &inode.borrow().body { content.size } else { 0 };
        let from = *[0, *offset, size].get(whence as usize).ok_or(EINVAL)?;
        *offset = from.checked_add_signed(distance).filter(|&place| place <= i64::MAX as u64).ok_or(EINVAL)?;
        listed.clear();
        Ok(*offset)
    }

    pub(super) fn list(&mut self, number: u64, address: u64, capacity: usize) -> CallResult {
        let open = self.descriptors.get(number)?;
        let Target::Inode(inode, path, listed) = &mut open.borrow_mut().target else {
            return Err(libc::ENOTDIR.into());
        };
        require(inode.borrow().is_directory(), libc::ENOTDIR)?;
        let (files, mut records) = (self.files.borrow(), Vec::new());
        for (below, inode) in files.below(path).filter(|(below, _)| below.parent() == Some(path)) {
            let Some(name) = below.file_name().filter(|name| *name > listed.as_os_str()) else { continue };
            let (start, length) = (records.len(), (20 + name.len()).next_multiple_of(8));
            if start + length > capacity.min(STEP as usize) {
                require(start > 0, EINVAL)?;
                break;
            }
            let (id, kind) = (Rc::as_ptr(inode) as u64, (kind_of(&inode.borrow().body) >> 12) as u8);
            records.extend(
                [&id.to_le_bytes()[..], &[0; 8], &(length as u16).to_le_bytes(), &[kind], name.as_bytes()].concat(),
            );
            records.resize(start + length, 0);
            *listed = name.into();
        }
        Ok(self.memory.write(address, &records).map(|()| records.len() as u64)?)
    }

    pub(super) fn ftruncate(&mut self, number: u64, size: u64) -> Outcome<()> {
        require(self.descriptors.get(number)?.borrow().flags & O_ACCMODE != O_RDONLY, EINVAL)?;
        self.resize(&self.descriptors.inode(number)?, size)
    }

    pub(super) fn resize(&self, file: &InodeRef, size: u64) -> Outcome<()> {
        let inode = &mut *file.borrow_mut();
        inode.modified = self.files.borrow().now();
        match &mut inode.body {
            Body::File(content) => content.resize(size),
            Body::Directory => Err(EISDIR),
            _ => Err(EINVAL),
        }
    }

    pub(super) fn fstat(&mut self, number: u64, address: u64) -> Outcome<()> {
        self.descriptors.get(number)?;
        self.stat(self.descriptors.inode(number).ok().as_ref(), address)
    }

    /// Without a file, of a standard stream.
    pub(super) fn stat(&mut self, file: Option<&InodeRef>, address: u64) -> Outcome<()> {
        let mut words =
            [1, 0, u64::from(libc::S_IFCHR | 0o600) | 1 << 32, 1000 | 1000 << 32, 0, 0, 0, 4096, 0].to_vec();
        words.resize(16, 0);
        if let Some((file, inode)) = file.map(|file| (file, file.borrow())) {
            (words[1], words[2]) = (Rc::as_ptr(file) as u64, u64::from(kind_of(&inode.body) | inode.mode) | 1 << 32);
            (words[6], words[8]) = match &inode.body {
                Body::File(content) => (content.size, 8 * content.pages.len() as u64),
                Body::Link(target) => (target.as_os_str().len() as u64, 0),
                _ => (0, 0),
            };
            words[9..15].copy_from_slice(&[inode.modified.as_secs(), inode.modified.subsec_nanos().into()].repeat(3));
        }
        self.memory.write_words(address, &words)
    }

    pub(super) fn fcntl(&mut self, number: u64, command: i32, argument: u64) -> CallResult {
        let open = self.descriptors.get(number)?;
        let flags = &mut open.borrow_mut().flags;
        match command {
            libc::F_DUPFD | libc::F_DUPFD_CLOEXEC => return self.descriptors.duplicate(number, argument),
            libc::F_GETFL => return Ok(*flags as u64),
            libc::F_SETFL => *flags = *flags & O_ACCMODE | argument as i32 & !O_ACCMODE,
            // No other process could hold a lock, or inherit a descriptor.
            libc::F_GETLK => self.memory.write(argument, &(libc::F_UNLCK as i16).to_le_bytes())?,
            libc::F_SETLK | libc::F_SETLKW | libc::F_GETFD | libc::F_SETFD => {}
            _ => return Err(EINVAL.into()),
        }
        Ok(0)
    }

    /// As under mpirun, output passes for a terminal, so that it comes line by line.
    pub(super) fn ioctl(&mut self, number: u64, request: u64, address: u64) -> CallResult {
        let is_output = matches!(self.descriptors.get(number)?.borrow().target, Target::Output(_));
        require(is_output && request == TCGETS, libc::ENOTTY)?;
        Ok(self.memory.write(address, &[0; 36]).map(|()| 0)?)
    }
}

fn kind_of(body: &Body) -> u32 {
    match body {
        Body::File(_) => libc::S_IFREG,
        Body::Directory => libc::S_IFDIR,
        Body::Link(_) => libc::S_IFLNK,
        Body::Null => libc::S_IFCHR,
    }
}
