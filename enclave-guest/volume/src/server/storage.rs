//! The server's dealings with the store, which blocks, and what the owner is told of them.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use secmpi_proto::status::VolumeStatus;
use secmpi_store::{CHUNK_SIZE, Chunk, Store};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::blocks::{Block, Data, Memory};

/// How many threads compress, encrypt and send at once.
const WORKERS: usize = 4;
/// The cache, and what waits to be stored, each get a sixteenth of the memory, within these bounds.
const BUDGET: (usize, usize) = (32 << 20, 128 << 20);
const RETRY: Duration = Duration::from_secs(2);

pub(super) struct Storage {
    store: Arc<Store>,
    pub memory: Rc<Memory>,
    pub status: watch::Sender<VolumeStatus>,
    /// The `errno` for writers, while the store fails.
    pub error: Cell<Option<i32>>,
}

impl Storage {
    pub fn new(store: Store) -> Self {
        let machine = rustix::system::sysinfo();
        let budget = (machine.totalram as usize * machine.mem_unit as usize / 16).clamp(BUDGET.0, BUDGET.1);
        Self {
            store: Arc::new(store),
            memory: Memory::new(budget),
            status: watch::Sender::default(),
            error: Cell::new(None),
        }
    }

    pub async fn call<T: Send + 'static>(&self, call: impl FnOnce(&Store) -> Result<T> + Send + 'static) -> Result<T> {
        let store = self.store.clone();
        spawn_blocking(move || call(&store)).await?
    }

    /// Brings a chunk into the cache.
    pub async fn load(&self, chunk: Chunk) -> Result<()> {
        let slot = self.memory.slot(chunk);
        let bytes = slot.get_or_try_init(|| self.call(move |store| store.read(&chunk).map(Arc::new))).await?;
        self.memory.keep(chunk, bytes.clone());
        Ok(())
    }

    /// Notes whether the store took what it was given.
    pub fn note<T>(&self, result: &Result<T>) {
        let error = result.as_ref().err();
        self.error.set(error.map(|error| if secmpi_store::is_full(error) { libc::ENOSPC } else { libc::EIO }));
        self.memory.changed.notify_waiters();
        let trouble = error.map(|error| format!("{error:#}"));
        self.status
            .send_if_modified(|status| std::mem::replace(&mut status.trouble, trouble).is_some() != error.is_some());
    }

    /// The job was refused something that it asked for. Only the first counts.
    pub fn note_fault(&self, fault: impl FnOnce() -> String) {
        if self.status.borrow().fault.is_none() {
            let fault = Some(fault());
            self.status.send_modify(|status| status.fault = fault);
        }
    }

    async fn store_batch(&self, batch: &[Rc<Block>]) -> Result<()> {
        let data: Vec<_> = batch.iter().map(|block| block.data()).collect();
        let write = |store: &Store, data| match data {
            Data::Dirty(bytes) => store.write_chunk(&bytes),
            Data::Stored(chunk) => Ok(chunk),
        };
        let chunks: Vec<_> = self.call(move |store| data.into_iter().map(|data| write(store, data)).collect()).await?;
        batch.iter().zip(chunks).for_each(|(block, chunk)| block.set_stored(chunk));
        Ok(())
    }

    pub async fn store_all(&self, blocks: impl Iterator<Item = Rc<Block>>) -> Result<()> {
        let blocks = std::cell::RefCell::new(blocks.fuse());
        let work = async |_| loop {
            let batch = batch_of(|| blocks.borrow_mut().next());
            if batch.is_empty() {
                return anyhow::Ok(());
            }
            self.store_batch(&batch).await?;
        };
        try_join_all((0..WORKERS).map(work)).await.map(drop)
    }

    /// Keeps room for writers. It never returns.
    pub async fn drain(&self) {
        let work = async |_| loop {
            let batch = batch_of(|| self.memory.next_to_store());
            if batch.is_empty() {
                self.memory.changed.notified().await;
                continue;
            }
            let stored = self.store_batch(&batch).await;
            self.note(&stored);
            if stored.is_err() {
                batch.into_iter().for_each(|block| self.memory.queue(&block));
                sleep(RETRY).await;
            }
        };
        join_all((0..WORKERS).map(work)).await;
    }
}

/// Small files go to a thread many at a time.
fn batch_of(mut next: impl FnMut() -> Option<Rc<Block>>) -> Vec<Rc<Block>> {
    let (mut batch, mut size) = (Vec::new(), 0);
    while size < CHUNK_SIZE as u64
        && let Some(block) = next()
    {
        size += block.len();
        batch.push(block);
    }
    batch
}
