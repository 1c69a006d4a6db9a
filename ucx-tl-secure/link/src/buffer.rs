//! Buffers for records. A connection borrows one only while bytes wait in it, so an idle one holds none, and busy
//! ones keep reusing the few that are already in the cache.

use secmpi_wire::record::{HEAD, MAX_BODY};

/// Room for a record that is on its way out and one more behind it. Pages that are never reached cost no memory.
pub(crate) const CAPACITY: usize = 2 * (HEAD + MAX_BODY);
const PAGE: usize = 4096;
const MAX_SPARE: usize = 4;

/// Bytes that are appended at one end and consumed at the other.
#[derive(Default)]
pub(crate) struct Buffer {
    /// Empty while no storage is borrowed.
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

    /// All of the borrowed storage.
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
pub(crate) struct Pool(Vec<Vec<u8>>);

impl Pool {
    /// Makes sure that `buffer` has storage.
    #[inline]
    pub(crate) fn lend(&mut self, buffer: &mut Buffer) {
        if buffer.storage.is_empty() {
            buffer.storage = self.0.pop().unwrap_or_else(|| vec![0; CAPACITY + PAGE]);
            buffer.base = buffer.storage.as_ptr().align_offset(PAGE);
        }
    }

    /// Takes the storage back if nothing waits in it.
    #[inline]
    pub(crate) fn reclaim(&mut self, buffer: &mut Buffer) {
        if buffer.is_empty() {
            let storage = std::mem::take(buffer).storage;
            if !storage.is_empty() && self.0.len() < MAX_SPARE {
                self.0.push(storage);
            }
        }
    }
}
