//! The server's dealings with the store, which blocks.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::{join_all, try_join_all};
use secmpi_store::{CHUNK_SIZE, Chunk, Store, lock};
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::blocks::{Block, Data, Memory};
use super::report::{Report, Trouble};

/// How many threads compress, encrypt and send at once.
const WORKERS: usize = 4;
/// The cache, and what waits to be stored, each get a sixteenth of the memory, within these bounds.
const BUDGET: (usize, usize) = (32 << 20, 128 << 20);
/// The most requests that wait for chunks at once. Theirs must fit in the cache together.
const MAX_LOADING: usize = 16;
/// The pause before the store is tried again.
pub(super) const RETRY: Duration = Duration::from_secs(2);
/// For this long, writes and `fsync` wait for a store that fails.
const PATIENCE: Duration = Duration::from_secs(600);

#[derive(Clone, Copy)]
struct Outage {
    since: Instant,
    is_full: bool,
}

pub(super) struct Storage {
    store: Arc<Store>,
    pub memory: Rc<Memory>,
    pub report: Report,
    /// A request holds a permit while it gathers its chunks.
    pub loading: Semaphore,
    outage: Cell<Option<Outage>>,
}

impl Storage {
    pub fn new(store: Store) -> Self {
        let machine = rustix::system::sysinfo();
        let budget = (machine.totalram as usize * machine.mem_unit as usize / 16).clamp(BUDGET.0, BUDGET.1);
        Self {
            store: Arc::new(store),
            memory: Memory::new(budget),
            report: Report::default(),
            loading: Semaphore::new(MAX_LOADING),
            outage: Cell::new(None),
        }
    }

    pub async fn call<T: Send + 'static>(&self, call: impl FnOnce(&Store) -> Result<T> + Send + 'static) -> Result<T> {
        let store = self.store.clone();
        spawn_blocking(move || call(&store)).await?
    }

    /// Reads from the store, and waits for that if it is out of reach.
    pub async fn read<T: Send + 'static>(
        &self,
        read: impl Fn(&Store) -> Result<T> + Copy + Send + 'static,
    ) -> Result<T> {
        let began = Instant::now();
        let mut outcome = self.call(read).await;
        if outcome.is_err() {
            while let Err(error) = self.call(Store::probe).await {
                self.report.set_trouble(Trouble::StoreOutOfReach, Some(format!("{error:#}")));
                if began.elapsed() > PATIENCE {
                    return Err(error);
                }
                sleep(RETRY).await;
            }
            outcome = self.call(read).await;
        }
        self.report.set_trouble(Trouble::StoreOutOfReach, None);
        outcome
    }

    /// Brings a chunk into the cache.
    pub async fn load(&self, chunk: Chunk) -> Result<()> {
        let slot = self.memory.slot(chunk);
        let bytes = slot.get_or_try_init(|| self.read(move |store| store.read(&chunk).map(Arc::new))).await?;
        self.memory.keep(chunk, bytes.clone());
        Ok(())
    }

    /// Notes whether the store took what it was given.
    pub fn note_outcome<T>(&self, outcome: &Result<T>) {
        let error = outcome.as_ref().err();
        let since = self.outage.get().map_or_else(Instant::now, |outage| outage.since);
        self.outage.set(error.map(|error| Outage { since, is_full: secmpi_store::is_full(error) }));
        self.report.set_trouble(Trouble::StoreFails, error.map(describe_failure));
        self.memory.changed.notify_waiters();
    }

    /// The `errno` for a write that needs the store now, unless it is to wait.
    pub fn refusal(&self) -> Option<i32> {
        let outage = self.outage.get()?;
        if outage.is_full { Some(libc::ENOSPC) } else { (outage.since.elapsed() > PATIENCE).then_some(libc::EIO) }
    }

    /// It never returns.
    pub async fn keep_lock_fresh(&self) {
        loop {
            sleep(lock::REFRESH_INTERVAL).await;
            if let Err(error) = self.call(Store::refresh_lock).await {
                // The old lock still stands, and there are several more attempts before restic calls it stale.
                tracing::warn!("cannot refresh the volume's lock: {error:#}");
            }
        }
    }

    async fn without_patches(&self, data: Data) -> Result<Data> {
        let Data::Patched(chunk, patches) = data else { return Ok(data) };
        let stored = match self.memory.cached(chunk) {
            Some(bytes) => Ok(bytes.to_vec()),
            None => self.read(move |store| store.read(&chunk)).await,
        };
        match stored {
            Ok(mut bytes) => {
                patches.apply(0, &mut bytes);
                Ok(Data::Dirty(Arc::new(bytes)))
            }
            // The chunk was whole when it was patched. Its file is lost, which must not keep all others from the store.
            Err(error) => {
                self.call(Store::probe).await?;
                self.report.fail(|| {
                    format!("changes to a file were lost, since {error:#}; `secmpi volume check` names the file")
                });
                Ok(Data::Stored(chunk))
            }
        }
    }

    async fn store_batch(&self, batch: &[Rc<Block>]) -> Result<()> {
        let mut data = Vec::with_capacity(batch.len());
        for block in batch {
            data.push(self.without_patches(block.data()).await?);
        }
        let write = |store: &Store, data| match data {
            Data::Dirty(bytes) => store.write_chunk(&bytes),
            Data::Stored(chunk) => Ok(chunk),
            Data::Patched(..) => unreachable!("its patches were applied"),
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
            self.note_outcome(&stored);
            if stored.is_err() {
                batch.into_iter().for_each(|block| self.memory.queue(&block));
                sleep(RETRY).await;
            }
        };
        join_all((0..WORKERS).map(work)).await;
    }
}

pub(super) fn describe_failure(error: &anyhow::Error) -> String {
    if secmpi_store::is_full(error) {
        format!(
            "{error:#}; make room in the store, for example with `secmpi volume prune STORE --keep 1`, which works \
             while the job runs"
        )
    } else {
        format!("{error:#}")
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
