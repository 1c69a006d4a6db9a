//! A file's bytes: blocks that become the store's chunks one for one, and holes between them.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use secmpi_store::{CHUNK_SIZE, Chunk};

use super::blocks::{Block, Bytes, Data, Memory};

/// New blocks end at multiples of this.
const CELL: u64 = CHUNK_SIZE as u64;
/// A stored block of this size is not fetched again only to make it longer.
const WORTH_KEEPING: u64 = CELL / 4;

/// Each error is a chunk that must first be in the cache, and nothing was changed.
#[derive(Clone, Default)]
pub(super) struct Content {
    pub size: u64,
    /// By their offsets. None is empty, overlaps another or ends beyond `size`.
    pub blocks: BTreeMap<u64, Rc<Block>>,
    /// The sum of the blocks' lengths.
    pub allocated: u64,
}

fn total_length(blocks: &BTreeMap<u64, Rc<Block>>) -> u64 {
    blocks.values().map(|block| block.len()).sum()
}

impl Content {
    pub fn stored(memory: &Rc<Memory>, chunks: Vec<Chunk>) -> Self {
        let mut content = Self::default();
        for chunk in chunks {
            if !chunk.is_hole() {
                content.blocks.insert(content.size, Block::new(memory, Data::Stored(chunk)));
                content.allocated += u64::from(chunk.length);
            }
            content.size += u64::from(chunk.length);
        }
        content
    }

    /// From the last to the first.
    fn within(&self, start: u64, end: u64) -> impl Iterator<Item = (u64, &Rc<Block>)> {
        let before_end = self.blocks.range(..end).rev().map(|(&at, block)| (at, block));
        before_end.take_while(move |(at, block)| at + block.len() > start)
    }

    /// A copy that holds this range, and may lack the rest.
    pub fn part(&self, range: &Range<u64>) -> Self {
        let blocks = self.within(range.start, range.end).map(|(at, block)| (at, block.clone()));
        let blocks: BTreeMap<_, _> = blocks.collect();
        Self { size: self.size, allocated: total_length(&blocks), blocks }
    }

    pub fn read(&self, offset: u64, size: u32) -> Result<Vec<u8>, Chunk> {
        let (start, end) = (offset.min(self.size), offset.saturating_add(size.into()).min(self.size));
        let parts = self.within(start, end).map(|(at, block)| Ok((at, block, block.base()?)));
        let parts: Vec<_> = parts.collect::<Result<_, _>>()?;
        let mut data = vec![0; (end - start) as usize];
        for (at, block, base) in parts {
            let (from, to) = (start.max(at), end.min(at + block.len()));
            block.read(&base, (from - at) as usize, &mut data[(from - start) as usize..(to - start) as usize]);
        }
        Ok(data)
    }

    /// Where the block begins that is to hold `position`, and how far it may reach.
    fn place_for(&self, position: u64) -> (u64, u64) {
        let cell = position - position % CELL;
        let reach = self.blocks.range(position + 1..cell + CELL).next().map_or(cell + CELL, |(&next, _)| next);
        let Some((&at, block)) = self.blocks.range(..=position).next_back() else { return (cell, reach) };
        let (end, may_grow) = (at + block.len(), at >= cell && (block.is_dirty() || block.len() < WORTH_KEEPING));
        match (may_grow, position < end) {
            (true, _) => (at, reach),
            (false, true) => (at, end),
            (false, false) => (cell.max(end), reach),
        }
    }

    pub fn write(&mut self, memory: &Rc<Memory>, offset: u64, data: &[u8]) -> Result<(), Chunk> {
        let (mut position, end, mut steps) = (offset, offset + data.len() as u64, Vec::new());
        while position < end {
            let (at, reach) = self.place_for(position);
            // Every old chunk must be in the cache before anything changes. Nothing below pushes one out.
            self.blocks.get(&at).map(|old| old.base()).transpose()?;
            steps.push((at, position..reach.min(end)));
            position = reach;
        }
        for (at, range) in steps {
            let block = self.blocks.entry(at).or_insert_with(|| Block::new(memory, Data::Dirty(Bytes::default())));
            let old_length = block.len();
            block.write(
                (range.start - at) as usize,
                &data[(range.start - offset) as usize..(range.end - offset) as usize],
            )?;
            self.allocated += block.len() - old_length;
            self.size = self.size.max(range.end);
        }
        Ok(())
    }

    pub fn resize(&mut self, size: u64) -> Result<(), Chunk> {
        if let Some((&at, block)) =
            self.blocks.range_mut(..size).next_back().filter(|(at, last)| *at + last.len() > size)
        {
            let old_length = block.len();
            block.truncate((size - at) as usize)?;
            self.allocated -= old_length - block.len();
        }
        self.allocated -= total_length(&self.blocks.split_off(&size));
        self.size = size;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use secmpi_store::Id;

    use super::*;

    #[test]
    fn scattered_small_writes_to_a_stored_file_can_wait_for_the_snapshot() {
        let memory = Memory::new(8 << 20);
        let chunk = Chunk { id: Id::random(), length: CELL as u32 };
        memory.keep(chunk, vec![0; CELL as usize].into());
        let mut content = Content::stored(&memory, vec![chunk; 100]);
        for step in 0..500 {
            content.write(&memory, step % 100 * CELL + step / 100 * 8192, &[1; 4096]).unwrap();
        }
        assert!(memory.next_to_store().is_none());
        assert_eq!(content.read(99 * CELL + 4095, 2).unwrap(), [1, 0]);
    }

    #[test]
    fn random_changes_match_a_plain_buffer_and_leave_a_copy_alone() {
        let (memory, mut seed) = (Memory::new(1 << 30), 1u64);
        let mut below = |limit: u64| {
            seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
            (seed >> 33) % limit
        };
        let (mut content, mut plain) = (Content::default(), Vec::new());
        let mut copy = (content.clone(), plain.clone());
        let grow = |plain: &mut Vec<u8>, size: u64| plain.extend(&vec![0; (size as usize).saturating_sub(plain.len())]);
        for step in 0..400 {
            let offset = if below(3) == 0 { below(6) * CELL } else { below(5 * CELL) };
            match below(8) {
                0 => {
                    content.resize(offset).unwrap();
                    grow(&mut plain, offset);
                    plain.truncate(offset as usize);
                }
                1 => content.blocks.values().filter(|block| block.is_dirty()).for_each(|block| {
                    let chunk = Chunk { id: Id::random(), length: block.len() as u32 };
                    let mut bytes = vec![0; chunk.length as usize];
                    block.read(&block.base().unwrap(), 0, &mut bytes);
                    block.set_stored(chunk);
                    memory.keep(chunk, bytes.into());
                }),
                2 => copy = (content.clone(), plain.clone()),
                _ => {
                    let longest = [10, CELL / 8, 2 * CELL][below(3) as usize];
                    let data = vec![step as u8 | 1; 1 + below(longest) as usize];
                    content.write(&memory, offset, &data).unwrap();
                    grow(&mut plain, offset + data.len() as u64);
                    plain[offset as usize..][..data.len()].copy_from_slice(&data);
                }
            }
            for (content, plain) in [(&content, &plain), (&copy.0, &copy.1)] {
                let from = below(plain.len() as u64 + 1);
                assert!(content.read(from, u32::MAX).unwrap() == plain[from as usize..], "at step {step}");
                assert_eq!(content.allocated, total_length(&content.blocks));
                assert!(content.blocks.values().all(|block| (1..=CELL).contains(&block.len())));
            }
        }
    }
}
