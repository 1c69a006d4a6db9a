//! The files that nodes have open, and every request's way to its answer.

use std::collections::HashMap;

use secmpi_store::Chunk;
use tokio::time::Instant;

use super::bounds::check_bounds;
use super::locks::Locks;
use super::mappings::{Mappings, MergeError};
use super::stall::{Attempt, Stall, require};
use super::tree::{Body, Tree};
use super::unfinished::Unfinished;
use crate::messages::{Changes, Handle, Ino, Kind, Lock, MAX_FILE, PIECE, Place, Reply, Request, SMALL_FILE, writes};

/// Every process that uses an SQLite database in WAL mode holds a lock on this byte of its `-shm` file.
const SQLITE_PRESENCE_BYTE: u64 = 128;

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
    pub mappings: Mappings,
    /// Nodes that are to be told to share a file.
    pub recalls: Vec<(usize, Ino)>,
    /// Something was given up that a request may wait for.
    pub has_released: bool,
}

impl Files {
    pub fn new(tree: Tree) -> Self {
        let (handles, open, unfinished) = Default::default();
        Self { tree, handles, open, unfinished, mappings: Mappings::new(), recalls: Vec::new(), has_released: false }
    }

    pub fn attempt(&mut self, node: usize, request: &Request) -> Attempt<Reply> {
        check_bounds(request)?;
        self.tree.sweep();
        for directory in request.directories().into_iter().flatten() {
            self.tree.observe(node, directory)?;
        }
        let outcome = self.carry_out(node, request);
        self.tree.report_changes(node);
        outcome
    }

    fn carry_out(&mut self, node: usize, request: &Request) -> Attempt<Reply> {
        let tree = &mut self.tree;
        let described = match *request {
            Request::Lookup { ref place, wants_neighbours } => return tree.look_up(node, place, wants_neighbours),
            Request::Attributes(ino) | Request::Sync(ino) => ino,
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
            Request::List(ino, ref after) => return tree.list(node, ino, after),
            Request::Make { ref place, kind, mode, ref target } => tree.make(node, place, kind, mode, target)?,
            Request::Link(ino, ref place) => tree.link(node, ino, place).map(|()| ino)?,
            Request::Remove { ref place, is_directory } => return tree.remove(node, place, is_directory).map(done),
            Request::Rename(ref from, ref to, replace) => return tree.rename(node, from, to, replace).map(done),
            Request::Create { ref place, mode, handle, flags } => return self.create(node, place, mode, handle, flags),
            Request::CreateEarly { ref place, ino, mode, handle, time } => {
                tree.make_early(node, place, ino, mode, time)?;
                return self.add_handle(node, ino, handle, true).map(done);
            }
            Request::Announce { ino, handle } => return self.announce(node, ino, handle).map(done),
            Request::ReadSmallFiles(ref inos) => return Ok(self.read_small_files(inos).0),
            Request::Open { ino, handle, flags } => return self.open(node, ino, handle, flags),
            Request::Read { ino, offset, size, may_be_mapped } => {
                let data = tree.content(ino)?.read(offset, size).map_err(|chunk| Stall::Chunk(ino, chunk))?;
                if may_be_mapped {
                    self.mappings.note_read(node, ino, offset..offset.saturating_add(size.into()));
                }
                return Ok(Reply::Data(data.into()));
            }
            Request::Write { handle, offset, ref data, is_promised } => {
                self.require_room(is_promised)?;
                return self.write(node, handle, offset, data).map(done);
            }
            Request::WriteBack { ino, offset, ref pages } => {
                return self.write_back(node, ino, offset, pages).map(done);
            }
            Request::Abandon(handle) => return self.unfinished.undo((node, handle), tree).map(done),
            Request::Close { handle, owner } => {
                let locks = self.locks(node, handle)?;
                let had_locks = !locks.is_empty();
                locks.close(node, handle, owner);
                self.has_released |= had_locks;
                return Ok(Reply::Done);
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

    /// Whether the node may have told its programs of changes that the server lacks.
    pub fn has_writer_on(&self, node: usize) -> bool {
        let has_open_file = self.handles.iter().any(|(&(holder, _), &(_, writes))| holder == node && writes);
        has_open_file || self.tree.delegations.has_any(node)
    }

    /// Those of these files that are small and in memory, and the chunks that the other small ones need.
    pub fn read_small_files(&mut self, inos: &[Ino]) -> (Reply, Vec<Chunk>) {
        let mut files = Vec::new();
        let mut missing = Vec::new();
        for &ino in inos {
            let Some(inode) = self.tree.peek(ino) else { continue };
            let Body::File(content) = &inode.body else { continue };
            if content.size > SMALL_FILE {
                continue;
            }
            match content.read(0, SMALL_FILE as u32) {
                Ok(data) => files.push((ino, inode.changed, data.into())),
                Err(chunk) => missing.push(chunk),
            }
        }
        (Reply::SmallFiles(files), missing)
    }

    /// A promised write is taken even without room, and the nodes are then kept from promising more.
    fn require_room(&mut self, is_promised: bool) -> Attempt<()> {
        if self.tree.memory.has_room() {
            return Ok(());
        }
        self.tree.delegations.recall_all(&mut self.tree.unsent);
        if is_promised { Ok(()) } else { Err(Stall::Room) }
    }

    fn locks(&mut self, node: usize, handle: Handle) -> Attempt<&mut Locks> {
        let ino = self.ino(node, handle)?;
        Ok(&mut self.open.entry(ino).or_default().locks)
    }

    fn change(&mut self, node: usize, ino: Ino, changes: &Changes) -> Attempt<()> {
        let Some(size) = changes.size else { return self.tree.change(node, ino, changes) };
        let old_size = self.tree.content(ino)?.size;
        self.tree.change(node, ino, changes)?;
        self.unfinished.resized(ino, size);
        if size < old_size {
            self.mappings.note_truncation(node, ino, size..old_size);
        }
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
            _ => {
                let ino = self.tree.make(node, place, Kind::File, mode, &[])?;
                self.tree.offer_delegation(node, place.parent);
                ino
            }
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
        self.add_handle(node, ino, handle, writes)?;
        let is_alone = self.open.get(&ino).is_some_and(|file| file.alone.is_some() && !file.is_recalled);
        let has_writers = self.tree.get(ino)?.writers > 0;
        Ok(Reply::Opened { attributes: self.tree.attributes(node, ino)?, is_alone, has_writers })
    }

    /// The file is open already, so nothing is waited for. While the node had its lease, nobody was writing.
    fn announce(&mut self, node: usize, ino: Ino, handle: Handle) -> Attempt<()> {
        self.add_handle(node, ino, handle, false)?;
        match self.await_sharing(node, ino) {
            Err(Stall::Others(_)) => Ok(()),
            outcome => outcome,
        }
    }

    fn add_handle(&mut self, node: usize, ino: Ino, handle: Handle, writes: bool) -> Attempt<()> {
        let (inode, file) = (self.tree.get(ino)?, self.open.entry(ino).or_default());
        inode.openers += 1;
        inode.writers += u32::from(writes);
        *file.nodes.entry(node).or_default() += 1;
        if writes && file.nodes.len() == 1 {
            file.alone = Some(node);
        }
        self.handles.insert((node, handle), (ino, writes));
        Ok(())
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
        self.tree.claim(node, [ino])?;
        let content = self.tree.content(ino)?;
        let offset = offset.unwrap_or(content.size);
        require(offset.saturating_add(data.len() as u64) <= MAX_FILE, libc::EFBIG)?;
        let range = offset..offset + data.len() as u64;
        self.mappings.before_change(None, ino, range.clone(), content).map_err(|chunk| Stall::Chunk(ino, chunk))?;
        let before = (data.len() == PIECE).then(|| content.part(&range));
        content.write(&memory, offset, data).map_err(|chunk| Stall::Chunk(ino, chunk))?;
        match before {
            Some(before) => self.unfinished.add((node, handle), ino, range, before),
            None => {
                self.unfinished.finish((node, handle));
                self.unfinished.overwritten(ino, range);
            }
        }
        self.tree.touch(ino, true)
    }

    fn write_back(&mut self, node: usize, ino: Ino, offset: u64, pages: &[u8]) -> Attempt<()> {
        let memory = self.tree.memory.clone();
        if !memory.has_room() {
            return Err(Stall::Room);
        }
        self.tree.claim(node, [ino])?;
        let content = self.tree.content(ino)?;
        let merged = match self.mappings.merge(node, ino, offset, pages, content) {
            Ok(merged) => merged,
            Err(MergeError::Chunk(chunk)) => return Err(Stall::Chunk(ino, chunk)),
            Err(MergeError::Conflict(byte)) => {
                let path = self.tree.path(ino);
                let fault = format!(
                    "two nodes changed {path:?} in the volume at once, at byte {byte}, and the change to a mapping \
                     was lost. Nodes share no memory: give each its own bytes, or call msync before another node \
                     changes the same ones, or hold a lock on the file meanwhile"
                );
                return Err(Stall::Unsafe(libc::EIO, fault));
            }
        };
        let range = offset..offset + pages.len() as u64;
        self.mappings
            .before_change(Some(node), ino, range.clone(), content)
            .map_err(|chunk| Stall::Chunk(ino, chunk))?;
        content.write(&memory, offset, &merged).map_err(|chunk| Stall::Chunk(ino, chunk))?;
        self.mappings.note_write_back(node, ino, offset, pages);
        self.unfinished.overwritten(ino, range);
        self.tree.touch(ino, true)
    }

    /// SQLite's WAL mode uses a mapped file as shared memory, which it also reads without a lock. A conflict in that
    /// would show only after the database was damaged, so a second node is refused as it arrives.
    fn refuse_shared_sqlite_log(&mut self, node: usize, handle: Handle, lock: &Lock) -> Attempt<()> {
        let announces_presence = lock.kind != libc::F_UNLCK && [lock.first, lock.last] == [SQLITE_PRESENCE_BYTE; 2];
        if !announces_presence || !self.locks(node, handle)?.has_holder_other_than(node) {
            return Ok(());
        }
        let path = self.tree.path(self.ino(node, handle)?);
        let path = path.to_string_lossy();
        let Some(database) = path.strip_suffix("-shm") else { return Ok(()) };
        let fault = format!(
            "two nodes opened the SQLite database {database:?} in WAL mode, which needs memory that they do not \
             share: use `PRAGMA journal_mode=DELETE`, or open it on one node at a time"
        );
        Err(Stall::Unsafe(libc::ENOLCK, fault))
    }

    fn lock(&mut self, node: usize, handle: Handle, lock: Lock, waits: bool) -> Attempt<Ino> {
        self.refuse_shared_sqlite_log(node, handle, &lock)?;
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
            self.mappings.forget_file(node, ino);
        }
        // A recall is kept until its answer has come, which could otherwise be taken for that of a later one.
        if file.nodes.is_empty() && !file.is_recalled {
            self.open.remove(&ino);
        }
        self.tree.note_orphan(ino);
        Ok(())
    }

    /// The node has no write under way, and has told of each that a kill cut short.
    pub fn finish_writes(&mut self, node: usize) {
        self.unfinished.handles_of(node).into_iter().for_each(|handle| self.unfinished.finish((node, handle)));
    }

    /// Gives up all that a node held, but for its leases: it may not know that it is lost, so they must run out.
    pub fn forget(&mut self, node: usize) {
        self.tree.delegations.forget_node(node);
        self.mappings.forget_node(node);
        for (_, handle) in Vec::from_iter(self.handles.keys().copied().filter(|(by, _)| *by == node)) {
            let _ = self.release(node, handle);
        }
        Vec::from_iter(self.open.keys().copied()).into_iter().for_each(|ino| self.shared(node, ino));
    }
}

fn done((): ()) -> Reply {
    Reply::Done
}

#[cfg(test)]
mod tests {
    use serde_bytes::ByteBuf;

    use super::super::blocks::Memory;
    use super::super::content::Content;
    use super::super::tree::Inode;
    use super::*;
    use crate::messages::Time;

    /// The runs of equal bytes in a file, after writes of `(writer, byte, offset, length)` of which some are killed.
    fn after(writes: &[(u64, u8, usize, usize)], killed: &[u64]) -> Vec<(u8, usize)> {
        let root = secmpi_store::Tree { id: secmpi_store::Id::random(), has_hard_links: false };
        let mut files = Files::new(Tree::new(root, Memory::new(1 << 30), true, false));
        let ino = files.tree.add(Inode::new(Body::File(Content::default()), 0o600, Time::default()));
        let opens = (0..3).map(|handle| Request::Open { ino, handle, flags: libc::O_WRONLY });
        let writes = writes.iter().map(|&(handle, byte, offset, length)| Request::Write {
            handle,
            offset: Some(offset as u64),
            data: ByteBuf::from(vec![byte; length]),
            is_promised: false,
        });
        for request in opens.chain(writes).chain(killed.iter().copied().map(Request::Abandon)) {
            assert!(files.attempt(0, &request).is_ok());
        }
        assert!(files.unfinished.handles_of(0).is_empty());
        let data = files.tree.content(ino).ok().unwrap().read(0, u32::MAX).unwrap();
        data.chunk_by(u8::eq).map(|run| (run[0], run.len())).collect()
    }

    #[test]
    fn what_others_wrote_meanwhile_stays() {
        let writes = [(0, 1, 0, 50), (1, 2, 10, PIECE), (0, 3, 70, 5), (1, 2, 10 + PIECE, PIECE)];
        assert_eq!(after(&writes, &[1]), [(1, 50), (0, 20), (3, 5)]);
    }

    #[test]
    fn two_killed_writers_leave_the_file_as_it_was() {
        for killed in [[1, 2], [2, 1]] {
            assert_eq!(after(&[(0, 1, 0, 50), (1, 2, 0, PIECE), (2, 3, 4 * PIECE, PIECE)], &killed), [(1, 50)]);
        }
    }

    #[test]
    fn a_write_that_ends_beyond_a_killed_one_keeps_the_file_long() {
        let writes = [(1, 2, 0, PIECE), (2, 3, 2 * PIECE, PIECE), (2, 3, 3 * PIECE, 7)];
        assert_eq!(after(&writes, &[1]), [(0, 2 * PIECE), (3, PIECE + 7)]);
    }

    /// Two nodes that have both mapped the one page of a file, which holds zeros.
    fn mapped_on_two_nodes() -> (Files, Ino) {
        let root = secmpi_store::Tree { id: secmpi_store::Id::random(), has_hard_links: false };
        let mut files = Files::new(Tree::new(root, Memory::new(1 << 30), true, false));
        let content = Content { size: 4, ..Content::default() };
        let ino = files.tree.add(Inode::new(Body::File(content), 0o600, Time::default()));
        for node in 0..2 {
            assert!(files.attempt(node, &Request::Open { ino, handle: 1, flags: libc::O_RDWR }).is_ok());
            files.shared(node, ino);
            assert!(files.attempt(node, &Request::Read { ino, offset: 0, size: 4096, may_be_mapped: true }).is_ok());
        }
        (files, ino)
    }

    fn write_back(files: &mut Files, node: usize, ino: Ino, page: [u8; 4]) -> Attempt<Reply> {
        files.attempt(node, &Request::WriteBack { ino, offset: 0, pages: ByteBuf::from(page) })
    }

    #[test]
    fn a_page_that_is_written_back_twice_undoes_nothing_of_another_node() {
        let (mut files, ino) = mapped_on_two_nodes();
        for (node, page) in [(0, [1, 0, 0, 0]), (1, [0, 0, 2, 0]), (0, [0, 3, 0, 0]), (1, [0, 0, 4, 5])] {
            assert!(write_back(&mut files, node, ino, page).is_ok());
        }
        assert_eq!(files.tree.content(ino).ok().unwrap().read(0, 9).unwrap(), [0, 3, 4, 5]);
    }

    #[test]
    fn a_page_that_is_written_back_undoes_no_write_of_its_own_node() {
        let (mut files, ino) = mapped_on_two_nodes();
        let write = Request::Write { handle: 1, offset: Some(0), data: ByteBuf::from([1]), is_promised: false };
        assert!(files.attempt(0, &write).is_ok());
        assert!(write_back(&mut files, 0, ino, [0, 2, 0, 0]).is_ok());
        assert_eq!(files.tree.content(ino).ok().unwrap().read(0, 9).unwrap(), [1, 2, 0, 0]);
    }

    #[test]
    fn a_page_that_another_node_has_cut_off_is_not_written_back() {
        let (mut files, ino) = mapped_on_two_nodes();
        assert!(files.resize(0, ino, 0).is_ok());
        assert!(matches!(write_back(&mut files, 1, ino, [1; 4]), Err(Stall::Unsafe(..))));
    }
}
