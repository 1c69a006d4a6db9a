//! The files that nodes have open, and every request's way to its answer.

use std::collections::HashMap;

use tokio::time::Instant;

use super::locks::Locks;
use super::stall::{Attempt, Stall, require};
use super::tree::{Body, Tree};
use super::unfinished::Unfinished;
use crate::messages::{Changes, Handle, Ino, Kind, Lock, MAX_FILE, PIECE, Place, Reply, Request, writes};

#[derive(Default)]
struct OpenFile {
    /// How many handles each node has.
    nodes: HashMap<usize, usize>,
    /// The node that answers writes early.
    alone: Option<usize>,
    /// That node was told to stop.
    is_recalled: bool,
    locks: Locks,
}

pub(super) struct Files {
    pub tree: Tree,
    /// With whether each writes.
    handles: HashMap<(usize, Handle), (Ino, bool)>,
    open: HashMap<Ino, OpenFile>,
    pub unfinished: Unfinished,
    /// Nodes that are to be told to share a file.
    pub recalls: Vec<(usize, Ino)>,
    /// Something was given up that a request may wait for.
    pub has_released: bool,
}

impl Files {
    pub fn new(tree: Tree) -> Self {
        let (handles, open, unfinished) = Default::default();
        Self { tree, handles, open, unfinished, recalls: Vec::new(), has_released: false }
    }

    pub fn attempt(&mut self, node: usize, request: &Request) -> Attempt<Reply> {
        let tree = &mut self.tree;
        tree.sweep();
        let described = match *request {
            Request::Lookup(ref place) => match tree.find(place)? {
                Some(ino) => ino,
                None => return tree.lease(node, place.parent).map(Reply::Absent),
            },
            Request::Attributes(ino) => ino,
            Request::Change(ino, ref changes) => self.change(node, ino, changes).map(|()| ino)?,
            Request::Extend(ino, size) if size <= tree.content(ino)?.size => {
                self.unfinished.extended(ino, size);
                ino
            }
            Request::Extend(ino, size) => self.resize(node, ino, size).map(|()| ino)?,
            Request::ReadLink(ino) => match &tree.get(ino)?.body {
                Body::Symlink(target) => return Ok(Reply::Data(target.clone().into())),
                _ => return Err(Stall::Refused(libc::EINVAL)),
            },
            Request::List(ino, ref after) => return tree.list(ino, after),
            Request::Make { ref place, kind, mode, ref target } => tree.make(node, place, kind, mode, target)?,
            Request::Link(ino, ref place) => tree.link(node, ino, place).map(|()| ino)?,
            Request::Remove { ref place, is_directory } => return tree.remove(node, place, is_directory).map(done),
            Request::Rename(ref from, ref to, replace) => return tree.rename(node, from, to, replace).map(done),
            Request::Create { ref place, mode, handle, flags } => return self.create(node, place, mode, handle, flags),
            Request::Open { ino, handle, flags } => return self.open(node, ino, handle, flags),
            Request::Read { ino, offset, size } => {
                let data = tree.content(ino)?.read(offset, size).map_err(|chunk| Stall::Chunk(ino, chunk))?;
                return Ok(Reply::Data(data.into()));
            }
            Request::Write { handle, offset, ref data } => return self.write(node, handle, offset, data).map(done),
            Request::Abandon(handle) => return self.unfinished.undo((node, handle), tree).map(done),
            Request::Close { handle, owner } => {
                let locks = self.locks(node, handle)?;
                let had_locks = !locks.is_empty();
                locks.close(node, handle, owner);
                self.has_released |= had_locks;
                return Ok(Reply::Done);
            }
            Request::Sync(handle) => {
                self.unfinished.finish((node, handle));
                self.ino(node, handle)?
            }
            Request::Release(handle) => return self.release(node, handle).map(done),
            Request::Lock { handle, lock, waits } => self.lock(node, handle, lock, waits)?,
            Request::TestLock(handle, lock) => {
                let Some(held) = self.locks(node, handle)?.conflict(node, &lock) else { return Ok(Reply::Done) };
                return Ok(Reply::Conflict(Lock {
                    pid: if held.node == node { held.lock.pid } else { 0 },
                    ..held.lock
                }));
            }
        };
        self.tree.attributes(node, described).map(Reply::Attributes)
    }

    pub fn ino(&self, node: usize, handle: Handle) -> Attempt<Ino> {
        self.handles.get(&(node, handle)).map(|&(ino, _)| ino).ok_or(Stall::Refused(libc::EBADF))
    }

    fn locks(&mut self, node: usize, handle: Handle) -> Attempt<&mut Locks> {
        let ino = self.ino(node, handle)?;
        Ok(&mut self.open.entry(ino).or_default().locks)
    }

    fn change(&mut self, node: usize, ino: Ino, changes: &Changes) -> Attempt<()> {
        self.tree.change(node, ino, changes)?;
        changes.size.into_iter().for_each(|size| self.unfinished.resized(ino, size));
        Ok(())
    }

    fn resize(&mut self, node: usize, ino: Ino, size: u64) -> Attempt<()> {
        self.change(node, ino, &Changes { size: Some(size), ..Changes::default() })
    }

    /// Another node may have made the file since this one looked for it.
    fn create(&mut self, node: usize, place: &Place, mode: u32, handle: Handle, flags: i32) -> Attempt<Reply> {
        let ino = match self.tree.find(place)? {
            Some(ino) if flags & libc::O_EXCL == 0 => {
                let inode = self.tree.get(ino)?;
                // On this error the kernel looks again, and judges by itself what is not an ordinary case.
                require(inode.kind() == Kind::File && inode.mode & 0o600 == 0o600, libc::ESTALE)?;
                self.await_sharing(node, ino)?;
                if flags & libc::O_TRUNC != 0 {
                    self.resize(node, ino, 0)?;
                }
                ino
            }
            _ => self.tree.make(node, place, Kind::File, mode, &[])?,
        };
        self.open(node, ino, handle, flags)
    }

    fn await_sharing(&mut self, node: usize, ino: Ino) -> Attempt<()> {
        let Some(file) = self.open.get_mut(&ino) else { return Ok(()) };
        let Some(other) = file.alone.filter(|&alone| alone != node) else { return Ok(()) };
        if !std::mem::replace(&mut file.is_recalled, true) {
            self.recalls.push((other, ino));
        }
        Err(Stall::Others(None))
    }

    fn open(&mut self, node: usize, ino: Ino, handle: Handle, flags: i32) -> Attempt<Reply> {
        let writes = writes(flags);
        self.tree.content(ino)?;
        self.await_sharing(node, ino)?;
        if writes {
            self.tree.claim(node, [ino])?;
        }
        let (inode, file) = (self.tree.get(ino)?, self.open.entry(ino).or_default());
        inode.openers += 1;
        inode.writers += u32::from(writes);
        *file.nodes.entry(node).or_default() += 1;
        if writes && file.nodes.len() == 1 {
            file.alone = Some(node);
        }
        self.handles.insert((node, handle), (ino, writes));
        let (is_alone, has_writers) = (file.alone.is_some() && !file.is_recalled, inode.writers > 0);
        Ok(Reply::Opened { attributes: self.tree.attributes(node, ino)?, is_alone, has_writers })
    }

    pub fn shared(&mut self, node: usize, ino: Ino) {
        if let Some(file) = self.open.get_mut(&ino).filter(|file| file.alone == Some(node)) {
            (file.alone, file.is_recalled, self.has_released) = (None, false, true);
            if file.nodes.is_empty() {
                self.open.remove(&ino);
            }
        }
    }

    fn write(&mut self, node: usize, handle: Handle, offset: Option<u64>, data: &[u8]) -> Attempt<()> {
        let (ino, memory) = (self.ino(node, handle)?, self.tree.memory.clone());
        if !memory.has_room() {
            return Err(Stall::Room);
        }
        self.tree.claim(node, [ino])?;
        let content = self.tree.content(ino)?;
        let offset = offset.unwrap_or(content.size);
        require(offset.saturating_add(data.len() as u64) <= MAX_FILE, libc::EFBIG)?;
        let range = offset..offset + data.len() as u64;
        let before = (data.len() == PIECE).then(|| content.part(&range));
        content.write(&memory, offset, data).map_err(|chunk| Stall::Chunk(ino, chunk))?;
        match before {
            Some(before) => self.unfinished.add((node, handle), ino, range, before),
            None => self.unfinished.add_last((node, handle), ino, range),
        }
        self.tree.touch(ino, true)
    }

    fn lock(&mut self, node: usize, handle: Handle, lock: Lock, waits: bool) -> Attempt<Ino> {
        // As on Linux, changing an `flock` first gives it up, or two readers that both want to write would deadlock.
        if lock.is_flock {
            self.has_released |= self.locks(node, handle)?.set(node, handle, Lock { kind: libc::F_UNLCK, ..lock });
        }
        let locks = self.locks(node, handle)?;
        match locks.conflict(node, &lock).map(|held| held.may_go_until) {
            None => self.has_released |= locks.set(node, handle, lock),
            Some(_) if waits => return Err(Stall::Others(None)),
            Some(Some(until)) if Instant::now() < until => return Err(Stall::Others(Some(until))),
            Some(_) => return Err(Stall::Refused(libc::EAGAIN)),
        }
        self.ino(node, handle)
    }

    fn release(&mut self, node: usize, handle: Handle) -> Attempt<()> {
        let (ino, writes) = self.handles.remove(&(node, handle)).ok_or(Stall::Refused(libc::EBADF))?;
        self.unfinished.finish((node, handle));
        let (inode, file) = (self.tree.get(ino)?, self.open.entry(ino).or_default());
        inode.openers -= 1;
        inode.writers -= u32::from(writes);
        self.has_released |= !file.locks.is_empty();
        file.locks.release(node, handle);
        if *file.nodes.entry(node).and_modify(|count| *count -= 1).or_default() == 0 {
            file.nodes.remove(&node);
        }
        // A recall is kept until its answer has come, which could otherwise be taken for that of a later one.
        if file.nodes.is_empty() && !file.is_recalled {
            self.open.remove(&ino);
        }
        self.tree.note_orphan(ino);
        Ok(())
    }

    /// The node has no process left, and has told of each that was killed amid a write.
    pub fn settle(&mut self, node: usize) {
        self.unfinished.handles_of(node).into_iter().for_each(|handle| self.unfinished.finish((node, handle)));
    }

    /// Gives up all that a node held.
    pub fn forget(&mut self, node: usize) {
        for (_, handle) in Vec::from_iter(self.handles.keys().copied().filter(|(by, _)| *by == node)) {
            let _ = self.release(node, handle);
        }
        Vec::from_iter(self.open.keys().copied()).into_iter().for_each(|ino| self.shared(node, ino));
    }
}

fn done((): ()) -> Reply {
    Reply::Done
}
