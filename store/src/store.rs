//! An open volume, as a file system or a command uses it.

use std::collections::HashSet;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, ensure};
use rustic_core::repofile::BlobType;
use serde::{Deserialize, Serialize};

use crate::blobs::Blobs;
use crate::chain::{Chain, Retention};
use crate::entry::{self, Chunk, Entry, Tree};
use crate::holes::ZEROS;
use crate::id::Id;
use crate::key::Key;
use crate::lock::Lock;
use crate::objects::{Address, Name, Objects};
use crate::repository::Repository;
use crate::snapshot::Snapshot;
use crate::walk::unreadable_files;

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
    /// The lock that was just taken for it.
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

struct Writing {
    lock: Lock,
    chain: Mutex<Chain>,
}

impl Writing {
    fn chain(&self) -> MutexGuard<'_, Chain> {
        self.chain.lock().expect("nothing panics while it writes a snapshot")
    }
}

/// An open volume. It caches no contents; its index takes about 100 bytes of memory for each chunk in the store.
pub struct Store {
    repository: Repository,
    blobs: Blobs,
    root: Tree,
    writing: Option<Writing>,
}

impl Store {
    pub fn open(objects: Objects, ticket: &Ticket) -> Result<Self> {
        let repository = Repository::open(objects, &ticket.key)?;
        let snapshot = Snapshot::read(&repository, ticket.snapshot)?;
        Self::at(&repository, snapshot, ticket.writer.clone())
    }

    /// Opens a snapshot that has been read already. Its file may be gone by now, as a commit's soon is.
    pub fn at(repository: &Repository, snapshot: Snapshot, writer: Option<Writer>) -> Result<Self> {
        let root = snapshot.root;
        let writing = match writer {
            Some(Writer { lock, name }) => Some(Writing {
                lock: Lock::adopt(repository, lock)?,
                chain: Mutex::new(Chain::new(repository.clone(), name, snapshot)),
            }),
            None => None,
        };
        let must_claim = writing.as_ref().is_some_and(|writing| writing.lock.holder().is_writing_job);
        Ok(Self { repository: repository.clone(), blobs: Blobs::load(repository.clone(), must_claim)?, root, writing })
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

    /// Fails if the whole store is out of reach. Only otherwise does a failed read mean damage.
    pub fn probe(&self) -> Result<()> {
        self.repository.objects.read(Name::CONFIG).map(drop).context("cannot reach the store")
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
        self.writing()?;
        ensure!((1..=CHUNK_SIZE).contains(&data.len()), "a chunk cannot have {} bytes", data.len());
        Ok(Chunk { id: self.blobs.write(BlobType::Data, data)?, length: data.len() as u32 })
    }

    /// The chunks of a hole. All but a short last one are [`Chunk::is_hole`].
    pub fn zeros(&self, length: u64) -> Result<Vec<Chunk>> {
        self.writing()?;
        let mut chunks = Vec::new();
        let mut rest = length;
        for zeros in ZEROS.iter() {
            let count = rest / u64::from(zeros.length);
            rest %= u64::from(zeros.length);
            if count > 0 {
                self.blobs.write_zeros(zeros)?;
                chunks.extend(std::iter::repeat_n(Chunk { id: zeros.id, length: zeros.length }, count as usize));
            }
        }
        chunks.extend(self.write(&vec![0; rest as usize])?);
        Ok(chunks)
    }

    /// Stores a directory, whose entries may come in any order. It reads none of their chunks or subtrees.
    pub fn write_directory(&self, entries: &[Entry]) -> Result<Tree> {
        self.writing()?;
        let id = self.blobs.write(BlobType::Tree, &entry::encode(entries)?)?;
        Ok(Tree { id, has_hard_links: entries.iter().any(Entry::has_hard_links) })
    }

    /// Makes all that was written durable, and then `root` the volume's newest state. Returns the snapshot's ID, which
    /// is the last one's if that will do. After a failure the last snapshot stands, and this may be retried.
    ///
    /// If the lock has been removed, a job's snapshots are set aside from then on, and any other writer fails.
    pub fn save(&self, root: Tree, retention: Retention) -> Result<Id> {
        let writing = self.writing()?;
        let mut chain = writing.chain();
        self.blobs.flush(chain.latest.number + 1)?;
        chain.extend(&writing.lock, root, retention)
    }

    /// The last snapshot, if this writer has lost its lock.
    pub fn snapshot_set_aside(&self) -> Option<Id> {
        let chain = self.writing.as_ref()?.chain();
        chain.latest.is_aside.then_some(chain.latest.id)
    }

    /// Describes what this writer's last snapshot lacks because packs have left the store, if anything.
    pub fn find_missing_data(&self) -> Result<Option<String>> {
        let Some(writing) = &self.writing else { return Ok(None) };
        let chain = writing.chain();
        if !self.blobs.look_for_missing_packs()? {
            return Ok(None);
        }
        let check = |chunk: &Chunk| match self.blobs.has_copy_in(chunk.id, |_| true) {
            true => Ok(()),
            false => self.read(chunk).map(drop),
        };
        let unreadable = unreadable_files(&self.blobs, chain.latest.root, &mut HashSet::new(), check);
        Ok(unreadable.first().map(|(path, error)| {
            format!(
                "snapshot {:.8} was saved, but {path:?} in it cannot be read: {error:#}. `secmpi volume check` names \
                 every such file; put each again, or remove it",
                chain.latest.id
            )
        }))
    }

    /// A writer calls this every [`crate::lock::REFRESH_INTERVAL`].
    pub fn refresh_lock(&self) -> Result<()> {
        self.writing.as_ref().map_or(Ok(()), |writing| writing.lock.refresh())
    }

    fn writing(&self) -> Result<&Writing> {
        self.writing.as_ref().context("the volume is open only for reading")
    }
}
