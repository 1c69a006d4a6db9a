//! Buffers for records. A connection borrows one only while bytes wait in it, so an idle one holds none, and busy
//! ones keep reusing the few that are already in the cache.

use secmpi_wire::record::{HEAD, MAX_BODY};

/// Room for a record that is on its way out and one more behind it. Pages that are never reached cost no memory.
pub(crate) const CAPACITY: usize = 2 * (HEAD + MAX_BODY);
const PAGE: usize = 4096;
/// So many buffers are made before small contents move out of them, and so many are kept while nothing needs them.
const USUAL: usize = 4;
const SMALL: usize = 8 << 10;

/// Bytes that are appended at one end and consumed at the other.
#[derive(Default)]
pub(crate) struct Buffer {
    /// Either borrowed, or just as long as the waiting bytes.
    storage: Vec<u8>,
    /// Where the storage's first aligned byte is. The other offsets count from there.
    base: usize,
    pub(crate) start: usize,
    pub(crate) end: usize,
}

impl Buffer {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.start == self.end
    }

    #[inline]
    fn is_borrowed(&self) -> bool {
        self.storage.len() > SMALL
    }

    /// All of the storage. Only after [`Pool::lend`] is there room beyond the waiting bytes.
    #[inline]
    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        &mut self.storage[self.base..]
    }

    /// Moves the waiting bytes to `offset`.
    pub(crate) fn move_to(&mut self, offset: usize) {
        let waiting = self.start..self.end;
        (self.start, self.end) = (offset, offset + waiting.len());
        if waiting.start != offset {
            self.bytes().copy_within(waiting, offset);
        }
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    spare: Vec<Vec<u8>>,
    made: usize,
}

impl Pool {
    /// Makes sure that `buffer` has all its room.
    #[inline]
    pub(crate) fn lend(&mut self, buffer: &mut Buffer) {
        if !buffer.is_borrowed() {
            let storage = self.spare.pop().unwrap_or_else(|| {
                self.made += 1;
                vec![0; CAPACITY + PAGE]
            });
            buffer.base = storage.as_ptr().align_offset(PAGE);
            let waiting = std::mem::replace(&mut buffer.storage, storage);
            if !waiting.is_empty() {
                buffer.bytes()[..waiting.len()].copy_from_slice(&waiting);
            }
        }
    }

    /// Takes the storage back if nothing waits in it, or little does and it would otherwise have to make more. A rank
    /// that sends a few bytes to each of many peers in one poll then needs no buffer for each.
    #[inline]
    pub(crate) fn reclaim(&mut self, buffer: &mut Buffer) {
        let is_scarce = self.spare.is_empty() && self.made >= USUAL;
        if buffer.is_empty() || is_scarce && buffer.is_borrowed() && buffer.len() <= SMALL {
            let waiting = buffer.start..buffer.end;
            let small = Buffer { storage: buffer.bytes()[waiting].to_vec(), base: 0, start: 0, end: buffer.len() };
            let old = std::mem::replace(buffer, small);
            if old.is_borrowed() {
                self.spare.push(old.storage);
            }
        }
    }

    /// Frees what a busy time has left. Doing that at once would have the allocator clear them again and again.
    pub(crate) fn trim(&mut self) {
        self.spare.drain(..self.spare.len().saturating_sub(USUAL));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_small_contents_share_a_few_buffers_and_keep_their_bytes() {
        let (mut pool, mut buffers) = (Pool::default(), Vec::from_iter((0..200).map(|_| Buffer::default())));
        for round in 0..2 {
            for (index, buffer) in buffers.iter_mut().enumerate() {
                pool.lend(buffer);
                let at = buffer.end;
                buffer.bytes()[at..at + 1000].fill(index as u8 + round);
                buffer.end += 1000;
                pool.reclaim(buffer);
            }
        }
        assert_eq!(pool.made, USUAL);
        for (index, buffer) in (0..).zip(&mut buffers) {
            let waiting = buffer.start..buffer.end;
            assert_eq!(buffer.bytes()[waiting], [[index; 1000], [index + 1; 1000]].concat());
        }
    }
}
