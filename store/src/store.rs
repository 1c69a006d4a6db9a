//! An open volume, as a file system or a command uses it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::{Mutex, MutexGuard};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

use crate::blobs::Blobs;
use crate::chain::{Chain, Retention};
use crate::directory_writer::DirectoryWriter;
use crate::entry::{self, Chunk, Entry, Tree};
use crate::graft::NewTrees;
use crate::holes::ZEROS;
use crate::id::Id;
use crate::key::Key;
use crate::lock::Lock;
use crate::newest::Newest;
use crate::objects::{Address, Name, Objects};
use crate::pack::BlobType;
use crate::repository::Repository;
use crate::snapshot::{Roots, Snapshot};
use crate::walk::unreadable_files;

/// [`Store::write`] cuts its input at multiples of this.
pub const CHUNK_SIZE: usize = 1 << 20;

const READ_ONLY: &str = "the volume is open only for reading";

/// All that a node needs to open a volume. It holds secrets: it goes only to admitted nodes, and never to a disk.
#[derive(Clone, Serialize, Deserialize)]
pub struct Ticket {
    pub address: Address,
    pub key: Key,
    /// The snapshot to start from.
    pub snapshot: Id,
    /// The other snapshots of the state to start from: see [`Newest::others`].
    pub other_snapshots: Vec<Id>,
    /// What the job sees instead, if its owner has added to that state. The job's first snapshot stores it.
    pub staged: Option<Roots>,
    /// Without it, the store is only read.
    pub writer: Option<Writer>,
    /// The lock of a job that only reads, if this node is to keep it fresh.
    pub readers_lock: Option<Id>,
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

/// The snapshots that a writer makes.
enum Snapshots {
    OfVolume(Box<Chain>),
    OfDirectory(Box<DirectoryWriter>),
}

/// An open volume. It caches no contents; its index takes about 100 bytes of memory for each chunk in the store.
pub struct Store {
    repository: Repository,
    blobs: Blobs,
    roots: Roots,
    /// What was opened is in no snapshot.
    is_staged: bool,
    /// A writer has one, and a reader may.
    lock: Option<Lock>,
    /// Only a writer has these.
    snapshots: Option<Mutex<Snapshots>>,
}

impl Store {
    pub fn open(objects: Objects, ticket: &Ticket) -> Result<Self> {
        let repository = Repository::open(objects, &ticket.key)?;
        let base = Snapshot::read(&repository, ticket.snapshot)?;
        let others = ticket.other_snapshots.iter().map(|&id| Snapshot::read(&repository, id)).collect::<Result<_>>()?;
        let mut store = Self::at(&repository, Newest { base, others }, ticket.writer.clone())?;
        if let Some(staged) = ticket.staged {
            store.is_staged = !staged.are_same_as(&store.roots);
            store.roots = staged;
        }
        if let Some(lock) = ticket.readers_lock {
            // A reader may use a copy of the store, which has no lock to keep fresh.
            store.lock = Lock::adopt(&repository, lock).inspect_err(|error| tracing::warn!("{error:#}")).ok();
        }
        Ok(store)
    }

    /// Opens snapshots that have been read already. Their files may be gone by now, as a commit's soon is.
    pub fn at(repository: &Repository, start: Newest, writer: Option<Writer>) -> Result<Self> {
        let repository = repository.clone();
        let Some(Writer { lock, name }) = writer else {
            let blobs = Blobs::load(repository.clone(), false)?;
            let roots = start.roots(&blobs, NewTrees::InMemory)?;
            return Ok(Self { repository, blobs, roots, is_staged: false, lock: None, snapshots: None });
        };
        let lock = Lock::adopt(&repository, lock)?;
        let blobs = Blobs::load(repository.clone(), lock.holder().is_writing_job)?;
        let roots = start.roots(&blobs, NewTrees::ToStore)?;
        let snapshots = match lock.holder().directory.clone() {
            Some(directory) => {
                Snapshots::OfDirectory(Box::new(DirectoryWriter::new(repository.clone(), name, directory, &start)))
            }
            None => Snapshots::OfVolume(Box::new(Chain::new(repository.clone(), name, start))),
        };
        Ok(Self {
            repository,
            blobs,
            roots,
            is_staged: false,
            lock: Some(lock),
            snapshots: Some(Mutex::new(snapshots)),
        })
    }

    /// The top directory of what was opened. The format gives it no mode or times.
    pub fn root(&self) -> Tree {
        self.roots.files
    }

    pub fn roots(&self) -> Roots {
        self.roots
    }

    /// Whether what was opened has yet to be saved, even if nothing is changed.
    pub fn is_staged(&self) -> bool {
        self.is_staged
    }

    /// The directory outside which this writer's changes are not saved, as a path from the volume's top.
    pub fn confined_to(&self) -> Option<&Path> {
        self.lock.as_ref()?.holder().directory.as_deref()
    }

    /// One directory of [`Roots::inputs`]. Its files' chunks can be compared by their IDs, but not read.
    pub fn list_inputs(&self, tree: Tree) -> Result<Vec<Entry>> {
        self.blobs.list_inputs(tree)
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
        self.ensure_writable()?;
        ensure!((1..=CHUNK_SIZE).contains(&data.len()), "a chunk cannot have {} bytes", data.len());
        Ok(Chunk { id: self.blobs.write(BlobType::Data, data)?, length: data.len() as u32 })
    }

    /// The chunks of a hole. All but a short last one are [`Chunk::is_hole`].
    pub fn zeros(&self, length: u64) -> Result<Vec<Chunk>> {
        self.ensure_writable()?;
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
        self.ensure_writable()?;
        let id = self.blobs.write(BlobType::Tree, &entry::encode(entries)?)?;
        Ok(Tree { id, has_hard_links: entries.iter().any(Entry::has_hard_links) })
    }

    /// Makes all that was written durable, and then `root` the volume's newest state. Returns the snapshot's ID, which
    /// is the last one's if that will do. After a failure the last snapshot stands, and this may be retried.
    ///
    /// If the lock has been removed, a job's snapshots are set aside from then on, and any other writer fails.
    pub fn save(&self, root: Tree, retention: Retention) -> Result<Id> {
        self.save_with_inputs(Roots { files: root, ..self.roots }, retention)
    }

    /// The same for an owner, who also changes the record of inputs.
    pub fn save_with_inputs(&self, roots: Roots, retention: Retention) -> Result<Id> {
        let (Some(lock), Some(mut snapshots)) = (&self.lock, self.snapshots()) else { bail!(READ_ONLY) };
        match &mut *snapshots {
            Snapshots::OfDirectory(writer) => writer.save(&self.blobs, lock, roots, retention),
            Snapshots::OfVolume(chain) => {
                self.blobs.flush(chain.next_number(), None)?;
                chain.extend(lock, roots, retention)
            }
        }
    }

    /// Writes a lasting snapshot of what was opened, even if that is one already. Returns its ID.
    pub fn settle(&self) -> Result<Id> {
        match &mut *self.snapshots().context(READ_ONLY)? {
            Snapshots::OfDirectory(writer) => writer.forget_last_saved(),
            Snapshots::OfVolume(chain) => chain.require_another(),
        }
        self.save(self.root(), Retention::UntilPruned)
    }

    /// Makes all that was written readable for the node that takes over this lock, without a snapshot.
    pub fn flush(&self) -> Result<()> {
        match &*self.snapshots().context(READ_ONLY)? {
            Snapshots::OfDirectory(writer) => writer.flush(&self.blobs),
            Snapshots::OfVolume(chain) => self.blobs.flush(chain.next_number(), None),
        }
    }

    /// The last snapshot, if this writer has lost its lock.
    pub fn snapshot_set_aside(&self) -> Option<Id> {
        match &*self.snapshots()? {
            Snapshots::OfDirectory(writer) => writer.last_saved().filter(|_| writer.is_aside()).map(|(id, _)| id),
            Snapshots::OfVolume(chain) => chain.latest.is_aside.then_some(chain.latest.id),
        }
    }

    /// Describes what this writer's last snapshot lacks because packs have left the store, if anything.
    pub fn find_missing_data(&self) -> Result<Option<String>> {
        let Some(snapshots) = self.snapshots() else { return Ok(None) };
        let last_saved = match &*snapshots {
            Snapshots::OfDirectory(writer) => writer.last_saved(),
            Snapshots::OfVolume(chain) => Some((chain.latest.id, chain.latest.roots())),
        };
        let Some((snapshot, roots)) = last_saved else { return Ok(None) };
        if !self.blobs.look_for_missing_packs()? {
            return Ok(None);
        }
        let check = |chunk: &Chunk| match self.blobs.has_copy_in(chunk.id, |_| true) {
            true => Ok(()),
            false => self.read(chunk).map(drop),
        };
        let unreadable = unreadable_files(&self.blobs, roots.files, &mut HashSet::new(), check);
        Ok(unreadable.first().map(|(path, error)| {
            format!(
                "snapshot {snapshot:.8} was saved, but {path:?} in it cannot be read: {error:#}. `secmpi volume check` names \
                 every such file; put each again, or remove it"
            )
        }))
    }

    /// A job calls this every [`crate::lock::REFRESH_INTERVAL`].
    pub fn refresh_lock(&self) -> Result<()> {
        self.lock.as_ref().map_or(Ok(()), Lock::refresh)
    }

    fn snapshots(&self) -> Option<MutexGuard<'_, Snapshots>> {
        Some(self.snapshots.as_ref()?.lock().expect("nothing panics while it writes a snapshot"))
    }

    fn ensure_writable(&self) -> Result<()> {
        ensure!(self.snapshots.is_some(), READ_ONLY);
        Ok(())
    }
}
