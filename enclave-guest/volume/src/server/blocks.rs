//! The pieces that files are made of, and those of them that are in memory.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::sync::Arc;

use lru::LruCache;
use secmpi_store::{CHUNK_SIZE, Chunk};
use tokio::sync::{Notify, OnceCell};

use super::patches::Patches;

/// What keeping a block costs beyond its bytes.
const OVERHEAD: usize = 256;

pub(super) type Bytes = Arc<Vec<u8>>;

#[derive(Clone)]
pub(super) enum Data {
    Dirty(Bytes),
    Stored(Chunk),
    Patched(Chunk, Arc<Patches>),
}

/// Its bytes change only while nothing else holds it, so a snapshot takes it by holding it.
pub(super) struct Block {
    data: RefCell<Data>,
    memory: Rc<Memory>,
}

pub(super) struct Memory {
    /// The size of the cache. Writers wait while as much again has not been stored, which begins at half of that.
    budget: usize,
    dirty: Cell<usize>,
    /// Blocks that were dirty, oldest first.
    backlog: RefCell<VecDeque<Weak<Block>>>,
    /// `dirty` has changed.
    pub changed: Notify,
    cached: Cell<usize>,
    /// A slot is empty while its chunk is on its way.
    cache: RefCell<LruCache<Chunk, Rc<OnceCell<Bytes>>>>,
}

impl Data {
    fn cost(&self) -> usize {
        match self {
            Self::Dirty(bytes) => bytes.capacity() + OVERHEAD,
            Self::Stored(_) => 0,
            Self::Patched(_, patches) => patches.cost() + OVERHEAD,
        }
    }
}

impl Block {
    pub fn new(memory: &Rc<Memory>, data: Data) -> Rc<Self> {
        let cost = data.cost();
        let block = Rc::new(Self { data: RefCell::new(data), memory: memory.clone() });
        if cost > 0 {
            memory.account(0, cost);
            memory.queue(&block);
        }
        block
    }

    pub fn data(&self) -> Data {
        self.data.borrow().clone()
    }

    pub fn len(&self) -> u64 {
        match &*self.data.borrow() {
            Data::Dirty(bytes) => bytes.len() as u64,
            Data::Stored(chunk) | Data::Patched(chunk, _) => chunk.length.into(),
        }
    }

    /// Whether it has bytes that the store lacks.
    pub fn is_dirty(&self) -> bool {
        !matches!(*self.data.borrow(), Data::Stored(_))
    }

    /// Its bytes without any patches. The error is the chunk that must first be in the cache.
    pub fn base(&self) -> Result<Bytes, Chunk> {
        match self.data() {
            Data::Dirty(bytes) => Ok(bytes),
            Data::Stored(chunk) | Data::Patched(chunk, _) => self.memory.cached(chunk).ok_or(chunk),
        }
    }

    /// Fills `part` with its bytes from `offset` on. `base` is what [`Self::base`] gave.
    pub fn read(&self, base: &[u8], offset: usize, part: &mut [u8]) {
        part.copy_from_slice(&base[offset..][..part.len()]);
        if let Data::Patched(_, patches) = &*self.data.borrow() {
            patches.apply(offset, part);
        }
    }

    /// Changes its data in place, or that of a new block with `copy` if there is one.
    fn replace_or_edit(self: &mut Rc<Self>, copy: Option<Data>, change: impl FnOnce(&mut Data)) {
        if let Some(copy) = copy {
            *self = Self::new(&self.memory, copy);
        }
        let data = &mut *self.data.borrow_mut();
        let before = data.cost();
        change(data);
        self.memory.account(before, data.cost());
    }

    fn edit(self: &mut Rc<Self>, change: impl FnOnce(&mut Vec<u8>)) -> Result<(), Chunk> {
        let copy = match self.data() {
            Data::Dirty(_) if Rc::strong_count(self) == 1 => None,
            Data::Dirty(_) | Data::Stored(_) => Some(Data::Dirty(self.base()?)),
            Data::Patched(_, patches) => {
                let mut bytes = self.base()?.to_vec();
                patches.apply(0, &mut bytes);
                Some(Data::Dirty(Arc::new(bytes)))
            }
        };
        self.replace_or_edit(copy, |data| {
            if let Data::Dirty(bytes) = data {
                change(Arc::make_mut(bytes));
            }
        });
        Ok(())
    }

    /// Keeps a write as a patch if it is small enough. Returns whether it did.
    fn patch(self: &mut Rc<Self>, offset: usize, bytes: &[u8]) -> bool {
        let length = self.len() as usize;
        let fits = |patches: &Patches| offset + bytes.len() <= length && patches.have_room_for(bytes.len(), length);
        let copy = match self.data() {
            Data::Stored(chunk) if fits(&Patches::default()) => Some(Data::Patched(chunk, Arc::default())),
            // A snapshot that holds this block replaces its chunk, which `prune` may then remove.
            Data::Patched(_, patches) if fits(&patches) && Rc::strong_count(self) == 1 => None,
            _ => return false,
        };
        self.replace_or_edit(copy, |data| {
            if let Data::Patched(_, patches) = data {
                Arc::make_mut(patches).add(offset, bytes);
            }
        });
        true
    }

    pub fn write(self: &mut Rc<Self>, offset: usize, data: &[u8]) -> Result<(), Chunk> {
        if self.patch(offset, data) {
            return Ok(());
        }
        self.edit(|bytes| {
            let end = offset + data.len();
            if end > bytes.capacity() {
                bytes.reserve_exact(end.next_power_of_two().min(CHUNK_SIZE).max(end) - bytes.len());
            }
            // Unlike `resize`, this is as quick in a build without optimisation.
            bytes.extend_from_slice(&vec![0; offset.saturating_sub(bytes.len())]);
            let (inside, beyond) = data.split_at(data.len().min(bytes.len() - offset));
            bytes[offset..][..inside.len()].copy_from_slice(inside);
            bytes.extend_from_slice(beyond);
        })
    }

    pub fn truncate(self: &mut Rc<Self>, length: usize) -> Result<(), Chunk> {
        self.edit(|bytes| bytes.truncate(length))
    }

    pub fn set_stored(&self, chunk: Chunk) {
        let before = self.data.replace(Data::Stored(chunk));
        self.memory.account(before.cost(), 0);
        if let Data::Dirty(bytes) = before {
            self.memory.keep(chunk, bytes);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.memory.account(self.data.borrow().cost(), 0);
    }
}

impl Memory {
    pub fn new(budget: usize) -> Rc<Self> {
        Rc::new(Self {
            budget,
            dirty: Cell::new(0),
            backlog: RefCell::default(),
            changed: Notify::new(),
            cached: Cell::new(0),
            cache: RefCell::new(LruCache::unbounded()),
        })
    }

    fn account(&self, before: usize, after: usize) {
        if before != after {
            self.dirty.set(self.dirty.get() + after - before);
            if self.dirty.get() + before >= self.budget / 2 {
                self.changed.notify_waiters();
            }
        }
    }

    pub fn has_room(&self) -> bool {
        self.dirty.get() < self.budget
    }

    pub fn queue(&self, block: &Rc<Block>) {
        let mut backlog = self.backlog.borrow_mut();
        if backlog.len() == backlog.capacity() {
            backlog.retain(|block| block.upgrade().is_some_and(|block| block.is_dirty()));
            let length = backlog.len();
            backlog.reserve(length);
        }
        backlog.push_back(Rc::downgrade(block));
    }

    /// The oldest dirty block, if it is time to store it.
    pub fn next_to_store(&self) -> Option<Rc<Block>> {
        let mut backlog = self.backlog.borrow_mut();
        let mut due = std::iter::from_fn(|| backlog.pop_front_if(|_| self.dirty.get() >= self.budget / 2));
        due.find_map(|block| block.upgrade().filter(|block| block.is_dirty()))
    }

    /// This pushes nothing out of the cache.
    pub fn cached(&self, chunk: Chunk) -> Option<Bytes> {
        self.cache.borrow_mut().get(&chunk)?.get().cloned()
    }

    pub fn slot(&self, chunk: Chunk) -> Rc<OnceCell<Bytes>> {
        let mut cache = self.cache.borrow_mut();
        if let Some(slot) = cache.get(&chunk) {
            return slot.clone();
        }
        let cost = |chunk: Chunk| chunk.length as usize + OVERHEAD;
        self.cached.set(self.cached.get() + cost(chunk));
        while self.cached.get() > self.budget
            && let Some((old, _)) = cache.pop_lru()
        {
            self.cached.set(self.cached.get() - cost(old));
        }
        cache.get_or_insert(chunk, Rc::default).clone()
    }

    pub fn keep(&self, chunk: Chunk, mut bytes: Bytes) {
        Arc::get_mut(&mut bytes).into_iter().for_each(Vec::shrink_to_fit);
        let _ = self.slot(chunk).set(bytes);
    }
}
