//! A volume at rest: a restic repository on storage that nobody trusts.
//!
//! Everything here blocks, and may be called from many threads, except [`Relay::carry`] and [`serve`]. Whatever is read
//! is checked against the hash that led to it, from the snapshot's ID down, so a store can fail but never lie.
//!
//! ```text
//! owner   sends a Ticket to the node, and runs serve(stream, objects, access) if the node asks for that
//! node    let objects = ticket.reach().unwrap_or_else(|_| relay.objects());     and relay.carry(stream).await
//!         let store = Store::open(objects, &ticket)?;
//!         store.list(store.root())?;  store.read(&chunk)?;
//!         store.write(bytes)?;  store.write_directory(&entries)?;  store.snapshot(root)?;
//! ```

mod blobs;
mod entry;
pub mod history;
mod id;
mod key;
pub mod lock;
mod objects;
mod pack;
mod repository;
pub mod upkeep;

use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
pub use rustic_core::jiff::Timestamp;
use rustic_core::repofile::BlobType;
use serde::{Deserialize, Serialize};

use crate::blobs::Blobs;
pub use crate::entry::{Chunk, Entry, HardLink, Kind, Tree};
use crate::history::Snapshot;
pub use crate::id::Id;
pub use crate::key::Key;
use crate::objects::Class;
pub use crate::objects::relay::{Access, Relay, serve};
pub use crate::objects::{Address, Location, Objects, is_full};
pub use crate::repository::Repository;

/// [`Store::write`] cuts its input at multiples of this.
pub const CHUNK_SIZE: usize = 1 << 20;

/// All that a node needs to open a volume. It holds secrets: it goes only to admitted nodes, and never to a disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub address: Address,
    pub key: Key,
    /// The snapshot to start from.
    pub snapshot: Id,
    /// Without it, the store is only read.
    pub writer: Option<Writer>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Writer {
    /// No snapshot is written once this lock has left the store.
    pub lock: Id,
    /// Stands in each snapshot, such as `job 1f0c33aa`.
    pub name: String,
}

impl Ticket {
    /// The store, if this machine can use the very one that the owner sees; otherwise why not. Takes seconds at most.
    ///
    /// A writer must find the owner's fresh lock there, and be able to write. For a reader any copy will do that has
    /// the snapshot.
    pub fn reach(&self) -> Result<Objects> {
        self.address.reach(self.snapshot, self.writer.as_ref().map(|writer| writer.lock))
    }
}

/// An open volume. It caches no contents; its index takes about 100 bytes of memory for each chunk in the store.
pub struct Store {
    repository: Repository,
    blobs: Blobs,
    writer: Option<Writer>,
    /// With its file, until the store has confirmed that: a write that failed may have arrived all the same.
    latest: Mutex<(Snapshot, Option<Bytes>)>,
    root: Tree,
}

impl Store {
    pub fn open(objects: Objects, ticket: &Ticket) -> Result<Self> {
        let repository = Repository::open(objects, &ticket.key)?;
        let latest = Snapshot::read(&repository, ticket.snapshot)?;
        let blobs = Blobs::load(repository.clone())?;
        Ok(Self {
            repository,
            blobs,
            writer: ticket.writer.clone(),
            root: latest.root,
            latest: Mutex::new((latest, None)),
        })
    }

    /// The top directory of the snapshot that was opened. The format gives it no mode or times.
    pub fn root(&self) -> Tree {
        self.root
    }

    /// One directory, sorted by name. No name is empty, `.` or `..`, holds `/` or NUL, or comes twice.
    pub fn list(&self, tree: Tree) -> Result<Vec<Entry>> {
        self.blobs.list(tree)
    }

    /// All `chunk.length` bytes. The error names the store's damaged file; the caller adds the user's.
    pub fn read(&self, chunk: &Chunk) -> Result<Vec<u8>> {
        self.blobs.read(BlobType::Data, chunk.id)
    }

    /// Stores `data` of any length, and returns its chunks in order, which can be read at once.
    ///
    /// Calls are batched here: chunks gather in a pack of 16 MiB, and the call that fills it sends it. So a call for
    /// each small file is cheap, and calls from several threads overlap their work. If sending fails, as on a full
    /// store, this call fails and the caller keeps its data; earlier chunks stay readable, and a later call tries again.
    pub fn write(&self, data: &[u8]) -> Result<Vec<Chunk>> {
        data.chunks(CHUNK_SIZE).map(|part| self.write_chunk(part)).collect()
    }

    /// The same for what fits in one chunk: from 1 to [`CHUNK_SIZE`] bytes.
    pub fn write_chunk(&self, data: &[u8]) -> Result<Chunk> {
        self.writer()?;
        ensure!((1..=CHUNK_SIZE).contains(&data.len()), "a chunk cannot have {} bytes", data.len());
        Ok(Chunk { id: self.blobs.write(BlobType::Data, data)?, length: data.len() as u32 })
    }

    /// The chunks of a hole, at the cost of writing two.
    pub fn zeros(&self, length: u64) -> Result<Vec<Chunk>> {
        let (whole, rest) = (length as usize / CHUNK_SIZE, length as usize % CHUNK_SIZE);
        let mut chunks = self.write(&vec![0; whole.min(1) * CHUNK_SIZE])?.repeat(whole);
        chunks.extend(self.write(&vec![0; rest])?);
        Ok(chunks)
    }

    /// Stores a directory, whose entries may come in any order. It reads none of their chunks or subtrees.
    pub fn write_directory(&self, entries: &[Entry]) -> Result<Tree> {
        self.writer()?;
        let id = self.blobs.write(BlobType::Tree, &entry::encode(entries)?)?;
        Ok(Tree { id, has_hard_links: entries.iter().any(Entry::has_hard_links) })
    }

    /// Makes all that was written durable, and then `root` the volume's newest state. Returns the snapshot's ID, which
    /// is the last one's if `root` has not changed. After a failure the last snapshot stands, and this may be retried.
    pub fn snapshot(&self, root: Tree) -> Result<Id> {
        let writer = self.writer()?;
        let (latest, unsent) = &mut *self.latest.lock().expect("nothing panics while it writes a snapshot");
        let is_locked = || {
            let stands = lock::stands(&self.repository, writer.lock)?;
            ensure!(stands, "{} has lost its lock on the volume, and may write no more snapshots", writer.name);
            Ok(())
        };
        is_locked()?;
        self.blobs.flush()?;
        loop {
            if let Some(file) = unsent {
                is_locked()?;
                self.repository.objects.add(Class::Snapshot, file.clone())?;
                *unsent = None;
            }
            if latest.root.id == root.id {
                return Ok(latest.id);
            }
            let (next, file) = latest.next(&self.repository, root, &writer.name, &[])?;
            (*latest, *unsent) = (next, Some(file));
        }
    }

    fn writer(&self) -> Result<&Writer> {
        self.writer.as_ref().context("the volume is open only for reading")
    }
}
