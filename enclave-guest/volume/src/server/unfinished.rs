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

    /// Notes bytes that are there to stay: a short write, the last piece of a long one, or a mapping's pages.
    pub fn overwritten(&mut self, ino: Ino, range: Range<u64>) {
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
