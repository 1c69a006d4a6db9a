//! Long writes, which come in pieces, and how one is taken back if its writer dies before the last piece.

use std::collections::HashMap;
use std::ops::Range;

use super::content::Content;
use super::stall::{Attempt, Stall};
use super::tree::Tree;
use crate::messages::{Handle, Ino};

/// A node, and one of its open files.
pub(super) type Writer = (usize, Handle);

struct Write {
    ino: Ino,
    /// The bytes that are still this write's, each with the blocks that held them before.
    pieces: Vec<(Range<u64>, Content)>,
    /// The file's size without any unfinished write.
    size: u64,
}

#[derive(Default)]
pub(super) struct Unfinished(HashMap<Writer, Write>);

impl Write {
    fn end(&self) -> u64 {
        self.pieces.iter().map(|(range, _)| range.end).max().unwrap_or(0)
    }

    fn give_up(&mut self, taken: &Range<u64>) {
        let overlaps = |(range, _): &mut (Range<u64>, Content)| range.start < taken.end && taken.start < range.end;
        for (range, before) in Vec::from_iter(self.pieces.extract_if(.., overlaps)) {
            let rest = [range.start..taken.start, taken.end..range.end].into_iter().filter(|part| !part.is_empty());
            self.pieces.extend(rest.map(|part| (part, before.clone())));
        }
    }
}

impl Unfinished {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn handles_of(&self, node: usize) -> Vec<Handle> {
        self.0.keys().filter(|(by, _)| *by == node).map(|&(_, handle)| handle).collect()
    }

    fn of(&mut self, ino: Ino) -> impl Iterator<Item = &mut Write> {
        self.0.values_mut().filter(move |write| write.ino == ino)
    }

    /// Notes a piece that more may follow. `before` is what it has replaced.
    pub fn add(&mut self, writer: Writer, ino: Ino, range: Range<u64>, before: Content) {
        self.of(ino).for_each(|write| write.give_up(&range));
        let size = self.of(ino).map(|write| write.size).next().unwrap_or(before.size);
        self.0.entry(writer).or_insert(Write { ino, pieces: Vec::new(), size }).pieces.push((range, before));
    }

    /// Notes a short write, or the last piece of a long one.
    pub fn add_last(&mut self, writer: Writer, ino: Ino, range: Range<u64>) {
        self.finish(writer);
        self.of(ino).for_each(|write| write.give_up(&range));
        self.extended(ino, range.end);
    }

    /// The write, if there is one, is whole as it stands.
    pub fn finish(&mut self, writer: Writer) {
        if let Some(write) = self.0.remove(&writer) {
            self.extended(write.ino, write.end());
        }
    }

    pub fn extended(&mut self, ino: Ino, size: u64) {
        self.of(ino).for_each(|write| write.size = write.size.max(size));
    }

    pub fn resized(&mut self, ino: Ino, size: u64) {
        for write in self.of(ino) {
            write.give_up(&(size..u64::MAX));
            write.size = size;
        }
    }

    /// A stall leaves it partly done, but the write counts as unfinished until all is.
    pub fn undo(&mut self, writer: Writer, tree: &mut Tree) -> Attempt<()> {
        let Some(&Write { ino, size, .. }) = self.0.get(&writer) else { return Ok(()) };
        let others = self.0.iter().filter(|(by, write)| **by != writer && write.ino == ino);
        let (size, memory) = (others.map(|(_, write)| write.end()).fold(size, u64::max), tree.memory.clone());
        tree.claim(writer.0, [ino])?;
        tree.touch(ino, true)?;
        let (content, missing) = (tree.content(ino)?, |chunk| Stall::Chunk(ino, chunk));
        content.resize(size.min(content.size)).map_err(missing)?;
        let write = self.0.get_mut(&writer).expect("it was just found");
        write.give_up(&(content.size..u64::MAX));
        while let Some((range, before)) = write.pieces.last() {
            if !memory.has_room() {
                return Err(Stall::Room);
            }
            let length = range.end - range.start;
            let mut data = before.read(range.start, length as u32).map_err(missing)?;
            data.resize(length as usize, 0);
            content.write(&memory, range.start, &data).map_err(missing)?;
            write.pieces.pop();
        }
        self.0.remove(&writer);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use serde_bytes::ByteBuf;

    use super::super::blocks::Memory;
    use super::super::files::Files;
    use super::super::tree::{Body, Inode};
    use super::*;
    use crate::messages::{PIECE, Request, Time};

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
        });
        for request in opens.chain(writes).chain(killed.iter().copied().map(Request::Abandon)) {
            assert!(files.attempt(0, &request).is_ok());
        }
        assert!(files.unfinished.is_empty());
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
}
