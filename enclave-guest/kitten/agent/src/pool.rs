//! The pages that a job's rank and files are made of. Each is wiped when it is given back.

use std::cell::{Cell, RefCell};

pub(crate) const PAGE: usize = 4096;

pub struct Pool {
    pages: *mut [u8; PAGE],
    physical: u64,
    count: usize,
    /// The pages from here on were never used.
    fresh: Cell<usize>,
    returned: RefCell<Vec<u32>>,
}

pub(crate) struct Page {
    pool: &'static Pool,
    index: u32,
}

/// Pages in a row, which are never given back.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    pub physical: u64,
    first: *mut [u8; PAGE],
    count: usize,
}

impl Pool {
    /// `physical` is where `memory` lies, all in one piece.
    pub fn new(memory: &'static mut [u8], physical: u64) -> &'static Self {
        let skip = memory.as_ptr().align_offset(PAGE);
        let (pages, _) = memory[skip..].as_chunks_mut();
        let (count, physical) = (pages.len(), physical + skip as u64);
        let (fresh, returned) = Default::default();
        Box::leak(Box::new(Self { pages: pages.as_mut_ptr(), physical, count, fresh, returned }))
    }

    pub(crate) fn total_bytes(&self) -> u64 {
        (self.count * PAGE) as u64
    }

    pub(crate) fn free_bytes(&self) -> u64 {
        ((self.count - self.fresh.get() + self.returned.borrow().len()) * PAGE) as u64
    }

    fn take_fresh(&self, count: usize) -> Option<usize> {
        let first = Some(self.fresh.get()).filter(|first| first + count <= self.count)?;
        self.fresh.set(first + count);
        // SAFETY: the pages are within the pool, and nobody has them.
        unsafe { self.pages.add(first).write_bytes(0, count) };
        Some(first)
    }

    /// A page of zeros.
    pub(crate) fn take(&'static self) -> Option<Page> {
        let index = self.returned.borrow_mut().pop().or_else(|| Some(self.take_fresh(1)? as u32))?;
        Some(Page { pool: self, index })
    }

    pub(crate) fn take_run(&self, count: usize) -> Option<Run> {
        let first = self.take_fresh(count)?;
        Some(Run { physical: self.physical + (first * PAGE) as u64, first: self.pages.wrapping_add(first), count })
    }
}

impl Run {
    pub fn wipe(self) {
        // SAFETY: no reference to these pages is ever made.
        unsafe { self.first.write_bytes(0, self.count) };
    }
}

impl Page {
    pub fn physical(&self) -> u64 {
        self.pool.physical + u64::from(self.index) * PAGE as u64
    }

    pub fn bytes(&self) -> &[u8; PAGE] {
        // SAFETY: only this value has the page, and a rank that maps it does not run while the agent does.
        unsafe { &*self.pool.pages.add(self.index as usize) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8; PAGE] {
        // SAFETY: as above.
        unsafe { &mut *self.pool.pages.add(self.index as usize) }
    }
}

impl Drop for Page {
    fn drop(&mut self) {
        self.bytes_mut().fill(0);
        self.pool.returned.borrow_mut().push(self.index);
    }
}

/// Cuts `length` bytes from `start` at the ends of pages. Gives each part's page, and its range in that and in the whole.
pub(crate) fn parts(start: u64, length: usize) -> impl Iterator<Item = (u64, Within, Within)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let at = start.wrapping_add(done as u64);
        let offset = at as usize % PAGE;
        let size = (PAGE - offset).min(length - done);
        done += size;
        (size > 0).then_some((at - offset as u64, offset..offset + size, done - size..done))
    })
}

type Within = std::ops::Range<usize>;
