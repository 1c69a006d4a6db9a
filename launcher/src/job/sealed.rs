//! The store into which a submitted job's nodes seal their output and results, as the owner makes and reads it.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use secmpi_proto::frame;
use secmpi_proto::gateway::OpenStore;
use secmpi_proto::sealed::{self, SealedStatus};
use secmpi_proto::status::Status;
use secmpi_proto::stdio::LogEntry;
use secmpi_stage::{RecordedContents, Recording};
use secmpi_store::history::{History, Pin};
use secmpi_store::lock::{self, Holder};
use secmpi_store::{Chunk, Id, Key, Kind, Repository, Store, Ticket, Tree, Writer, upkeep};
use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};
use tokio::io::DuplexStream;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::console::note;
use crate::nodes::Allocation;

/// How many chunks are on their way at once, so that a long link stays busy.
const READ_AHEAD: usize = 8;
const BUFFER: usize = 1 << 20;

/// Making a store's key takes much memory, and the tasks of an array may all start at once.
static CREATING: Semaphore = Semaphore::const_new(2);

/// It holds the store's key, which serves this job alone. Only the job's record and its admitted nodes have that.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct SealedStore {
    key: Key,
    /// The empty snapshot that each node's follows.
    first: Pin,
    /// All nodes write under this one lock.
    lock: Id,
}

impl SealedStore {
    pub async fn create(allocation: &Allocation) -> Result<Self> {
        let location = allocation.results();
        allocation.gateway.open(OpenStore { path: allocation.task.results(), is_new: true }).await?;
        let create = move || {
            let repository = Repository::create(location.address()?.objects()?, &Id::random().to_string())?;
            let first = upkeep::start(&repository, "create")?.pin();
            let lock = lock::add(&repository, &Holder { writes: true, token: Id::random(), ..Holder::default() })?;
            Ok(Self { key: repository.key().clone(), first, lock })
        };
        let _turn = CREATING.acquire().await?;
        spawn_blocking(create).await?
    }

    /// For the admitted node that has this key.
    pub fn ticket(&self, allocation: &Allocation, node: PublicKey) -> Result<Ticket> {
        Ok(Ticket {
            address: allocation.results().address()?,
            key: self.key.clone(),
            snapshot: self.first.snapshot,
            other_snapshots: Vec::new(),
            staged: None,
            readers_lock: None,
            writer: Some(Writer { lock: self.lock, name: node.to_string() }),
        })
    }

    /// What each of the nodes with these keys has sealed, if it has.
    pub async fn read(&self, allocation: &Allocation, nodes: Vec<PublicKey>) -> Result<Vec<Option<Arc<SealedNode>>>> {
        let location = allocation.results();
        let this = self.clone();
        let read = move || {
            let repository = Repository::open(location.address()?.objects()?, &this.key)?;
            let snapshots = History::read(&repository, &[this.first])?.snapshots;
            let any = snapshots.first().context("the store has lost its snapshots")?;
            let store = Arc::new(Store::at(&repository, any.clone().into(), None)?);
            let roots: HashMap<_, _> = snapshots.into_iter().map(|snapshot| (snapshot.name, snapshot.root)).collect();
            let open = |node: PublicKey| roots.get(&node.to_string()).map(|&root| SealedNode::open(&store, root));
            nodes.into_iter().map(|node| open(node).transpose()).collect::<Result<Vec<_>>>()
        };
        spawn_blocking(read)
            .await?
            .with_context(|| format!("cannot read the sealed results in {}", allocation.results()))
    }
}

/// What one node has left.
pub(super) struct SealedNode {
    pub status: Status,
    store: Arc<Store>,
    files: HashMap<Vec<u8>, Vec<Chunk>>,
}

impl SealedNode {
    fn open(store: &Arc<Store>, root: Tree) -> Result<Arc<Self>> {
        let mut node = Self { status: Status::default(), store: store.clone(), files: HashMap::new() };
        for entry in store.list(root)? {
            if let Kind::File(chunks) = entry.kind {
                node.files.insert(entry.name, chunks);
            }
        }
        let status: serde_json::Value = serde_json::from_slice(&node.read_whole(sealed::STATUS)?)?;
        let is_known = status["version"].as_u64().is_some_and(|version| version <= sealed::VERSION);
        ensure!(is_known, "a newer secmpi has sealed them; upgrade secmpi");
        node.status = serde_json::from_value::<SealedStatus>(status)?.status;
        Ok(Arc::new(node))
    }

    fn chunks(&self, name: &str) -> Result<&[Chunk]> {
        self.files.get(name.as_bytes()).map(Vec::as_slice).with_context(|| format!("a node's {name} is missing"))
    }

    /// This blocks.
    fn read_whole(&self, name: &str) -> Result<Vec<u8>> {
        Ok(self.chunks(name)?.iter().map(|chunk| self.store.read(chunk)).collect::<Result<Vec<_>>>()?.concat())
    }

    fn reader(&self, name: &str) -> Result<FileReader> {
        let mut end = 0;
        let with_start = |&chunk: &Chunk| {
            let start = end;
            end += u64::from(chunk.length);
            (start, chunk)
        };
        let chunks = self.chunks(name)?.iter().map(with_start).collect();
        Ok(FileReader { store: self.store.clone(), chunks, current: None, ahead: VecDeque::new() })
    }

    pub fn output(&self) -> Result<OutputReader> {
        Ok(OutputReader { file: self.reader(sealed::OUTPUT)?, offset: 0, unread: Vec::new() })
    }

    /// A stream on which the node's files are served, as the node itself would have served them.
    pub async fn open_files(self: Arc<Self>) -> Result<DuplexStream> {
        let contents = self.reader(sealed::CONTENTS)?;
        let listing = spawn_blocking(move || self.read_whole(sealed::LISTING)).await??;
        let recording: Recording = serde_json::from_slice(&listing)?;
        let (near, mut far) = tokio::io::duplex(BUFFER);
        tokio::spawn(async move {
            // The fetch sees only that its stream ends, so the cause is said first. An I/O error is that stream's own.
            if let Err(error) = secmpi_stage::replay(&recording, contents, &mut far).await {
                match error.chain().count() == 1 && error.is::<std::io::Error>() {
                    true => tracing::debug!(%error, "a fetch has left"),
                    false => note(format_args!("cannot read the sealed results: {error:#}")),
                }
            }
        });
        Ok(near)
    }
}

/// Reads one of a node's files, mostly from front to back.
struct FileReader {
    store: Arc<Store>,
    /// Each with its offset in the file.
    chunks: Vec<(u64, Chunk)>,
    /// The chunk that was read last, with its index.
    current: Option<(usize, Vec<u8>)>,
    /// The chunks after it, which are on their way.
    ahead: VecDeque<(usize, JoinHandle<Result<Vec<u8>>>)>,
}

impl FileReader {
    async fn load(&mut self, index: usize) -> Result<Vec<u8>> {
        self.ahead.retain(|(asked, _)| (index..index + READ_AHEAD).contains(asked));
        if self.ahead.front().is_some_and(|(asked, _)| *asked != index) {
            self.ahead.clear();
        }
        for next in index + self.ahead.len()..self.chunks.len().min(index + READ_AHEAD) {
            let store = self.store.clone();
            let (_, chunk) = self.chunks[next];
            self.ahead.push_back((next, spawn_blocking(move || store.read(&chunk))));
        }
        let (_, reading) = self.ahead.pop_front().expect("it was asked for above");
        reading.await?
    }
}

impl RecordedContents for FileReader {
    async fn read(&mut self, offset: u64, limit: u64) -> Result<Vec<u8>> {
        let index = self.chunks.partition_point(|(start, chunk)| start + u64::from(chunk.length) <= offset);
        let &(start, _) = self.chunks.get(index).context("a sealed file ends early")?;
        let bytes = match self.current.take() {
            Some((current, bytes)) if current == index => bytes,
            _ => self.load(index).await?,
        };
        let rest = bytes.get((offset - start) as usize..).context("a sealed file ends early")?;
        let piece = rest[..rest.len().min(usize::try_from(limit).unwrap_or(usize::MAX))].to_vec();
        self.current = Some((index, bytes));
        Ok(piece)
    }
}

pub(super) struct OutputReader {
    file: FileReader,
    offset: u64,
    unread: Vec<u8>,
}

impl OutputReader {
    pub async fn next(&mut self) -> Result<LogEntry> {
        /// Each entry is cut from the front of `unread`, so that is kept short.
        const STEP: u64 = 16 << 10;
        loop {
            if let Some(entry) = frame::take(&mut self.unread, BUFFER)? {
                return Ok(entry);
            }
            let piece = self.file.read(self.offset, STEP).await?;
            self.offset += piece.len() as u64;
            self.unread.extend(piece);
        }
    }
}
