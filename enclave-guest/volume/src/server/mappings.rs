//! Files that programs on several nodes have mapped into memory.
//!
//! A kernel writes a mapped page back whole, so it would undo what other nodes have changed in that page meanwhile.
//! The server therefore notes which pages each kernel has read. Before another node changes such a page, the server
//! keeps the page as it was, its *twin*, and tells that kernel to drop its copy. If the kernel then writes the page
//! back, only the bytes that differ from the twin are its programs' work, and only those are taken.

use std::collections::{BTreeMap, HashMap};
use std::num::NonZeroUsize;
use std::ops::Range;

use lru::LruCache;
use secmpi_store::Chunk;

use super::content::Content;
use crate::messages::Ino;

/// Every page size that Linux uses is a multiple of this.
const PAGE: u64 = 4096;
/// Twins take up to 64 MiB. One is needed only until its kernel has dropped the page, so the oldest go first.
const MAX_TWINS: NonZeroUsize = NonZeroUsize::new(16384).unwrap();

/// A set of page numbers, with one bit for each.
#[derive(Default)]
struct PageSet(BTreeMap<u64, u64>);

impl PageSet {
    fn insert(&mut self, page: u64) {
        *self.0.entry(page / 64).or_default() |= 1 << (page % 64);
    }

    fn remove(&mut self, page: u64) {
        *self.0.entry(page / 64).or_default() &= !(1 << (page % 64));
    }

    fn contains(&self, page: u64) -> bool {
        self.0.get(&(page / 64)).is_some_and(|bits| bits & (1 << (page % 64)) != 0)
    }

    fn within(&self, pages: Range<u64>) -> Vec<u64> {
        let words = self.0.range(pages.start / 64..pages.end.div_ceil(64));
        let candidates = words.flat_map(|(word, _)| word * 64..(word + 1) * 64);
        candidates.filter(|page| pages.contains(page) && self.contains(*page)).collect()
    }
}

/// What one node's kernel has of one file.
#[derive(Default)]
struct View {
    /// The pages that it has read, and that have not changed since except through it.
    current: PageSet,
    /// The number of the last recall that it was sent for this file, or 0.
    last_recall: u64,
}

/// Tells a node to write back and drop these bytes of a file.
pub(super) struct Recall {
    pub node: usize,
    pub ino: Ino,
    pub bytes: Range<u64>,
}

/// A node answers its recalls in order, so two counts tell which are open.
#[derive(Default)]
struct RecallCounts {
    sent: u64,
    answered: u64,
}

/// The recalls that a request waits for: each node, and how many it must have answered.
pub(super) struct OpenRecalls(Vec<(usize, u64)>);

pub(super) enum MergeError {
    /// This chunk must first be in the cache.
    Chunk(Chunk),
    /// Two nodes have changed the byte at this offset, or may have, and neither saw the other's change.
    Conflict(u64),
}

pub(super) struct Mappings {
    views: HashMap<Ino, HashMap<usize, View>>,
    /// By file, node and page.
    twins: LruCache<(Ino, usize, u64), Vec<u8>>,
    counts: HashMap<usize, RecallCounts>,
    pub unsent_recalls: Vec<Recall>,
}

fn pages_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / PAGE..bytes.end.div_ceil(PAGE)
}

/// As in a mapping, the part beyond the file's end holds zeros.
fn read_page(content: &Content, page: u64) -> Result<Vec<u8>, Chunk> {
    let mut bytes = content.read(page * PAGE, PAGE as u32)?;
    bytes.resize(PAGE as usize, 0);
    Ok(bytes)
}

impl Mappings {
    pub fn new() -> Self {
        let mut twins = LruCache::unbounded();
        twins.resize(MAX_TWINS);
        Self { views: HashMap::new(), twins, counts: HashMap::new(), unsent_recalls: Vec::new() }
    }

    /// The node's kernel has read these bytes into pages that a program may change.
    pub fn note_read(&mut self, node: usize, ino: Ino, bytes: Range<u64>) {
        let view = self.views.entry(ino).or_default().entry(node).or_default();
        for page in pages_of(&bytes) {
            view.current.insert(page);
            self.twins.pop(&(ino, node, page));
        }
    }

    /// These bytes of `content` are about to change. The error is a chunk that must first be in the cache.
    ///
    /// `source` is the node from whose pages the change comes, if it does. A `write` passes its own node's pages by, so
    /// those fall behind like any others.
    pub fn before_change(
        &mut self,
        source: Option<usize>,
        ino: Ino,
        bytes: Range<u64>,
        content: &Content,
    ) -> Result<(), Chunk> {
        for (node, pages) in self.current_copies(source, ino, &bytes) {
            let twins: Vec<_> = pages.iter().map(|&page| read_page(content, page)).collect::<Result<_, _>>()?;
            for (&page, twin) in pages.iter().zip(twins) {
                self.twins.put((ino, node, page), twin);
            }
            self.recall(node, ino, &pages);
        }
        Ok(())
    }

    /// `writer` has cut these bytes off. They get no twins, since no change to them could be merged.
    pub fn note_truncation(&mut self, writer: usize, ino: Ino, bytes: Range<u64>) {
        for (node, pages) in self.current_copies(Some(writer), ino, &bytes) {
            self.recall(node, ino, &pages);
        }
    }

    /// Each node but `except` that has current copies of these bytes, with its pages in order.
    fn current_copies(&self, except: Option<usize>, ino: Ino, bytes: &Range<u64>) -> Vec<(usize, Vec<u64>)> {
        let others = self.views.get(&ino).into_iter().flatten().filter(|(node, _)| Some(**node) != except);
        let copies = others.map(|(&node, view)| (node, view.current.within(pages_of(bytes))));
        copies.filter(|(_, pages)| !pages.is_empty()).collect()
    }

    fn recall(&mut self, node: usize, ino: Ino, pages: &[u64]) {
        let (Some(first), Some(last)) = (pages.first(), pages.last()) else { return };
        let counts = self.counts.entry(node).or_default();
        counts.sent += 1;
        let view = self.views.entry(ino).or_default().entry(node).or_default();
        view.last_recall = counts.sent;
        for &page in pages {
            view.current.remove(page);
        }
        self.unsent_recalls.push(Recall { node, ino, bytes: first * PAGE..(last + 1) * PAGE });
    }

    /// What the file must hold from `offset` on, once the node has written back `pages` there.
    pub fn merge(
        &self,
        node: usize,
        ino: Ino,
        offset: u64,
        pages: &[u8],
        content: &Content,
    ) -> Result<Vec<u8>, MergeError> {
        let mut merged = pages.to_vec();
        let view = self.views.get(&ino).and_then(|views| views.get(&node));
        let Some(view) = view.filter(|view| view.last_recall > 0) else { return Ok(merged) };
        for (page, bytes) in (offset / PAGE..).zip(merged.chunks_mut(PAGE as usize)) {
            if view.current.contains(page) {
                continue;
            }
            let twin = self.twins.peek(&(ino, node, page)).ok_or(MergeError::Conflict(page * PAGE))?;
            let in_file = read_page(content, page).map_err(MergeError::Chunk)?;
            for (index, byte) in bytes.iter_mut().enumerate() {
                let changed_here = *byte != twin[index];
                let changed_elsewhere = in_file[index] != twin[index];
                // Equal values conflict too: two nodes that each add 1 to a counter write the same.
                if changed_here && changed_elsewhere {
                    return Err(MergeError::Conflict(page * PAGE + index as u64));
                }
                if changed_elsewhere {
                    *byte = in_file[index];
                }
            }
        }
        Ok(merged)
    }

    /// The node's changes to `pages` are in the file, so its next ones are judged from here.
    pub fn note_write_back(&mut self, node: usize, ino: Ino, offset: u64, pages: &[u8]) {
        for (page, bytes) in (offset / PAGE..).zip(pages.chunks(PAGE as usize)) {
            if let Some(twin) = self.twins.get_mut(&(ino, node, page)) {
                twin[..bytes.len()].copy_from_slice(bytes);
            }
        }
    }

    pub fn note_answer(&mut self, node: usize) {
        self.counts.entry(node).or_default().answered += 1;
    }

    /// The recalls of this file that nodes have yet to answer, if there are any.
    pub fn open_recalls(&self, ino: Ino) -> Option<OpenRecalls> {
        let recalls = OpenRecalls(self.views.get(&ino)?.iter().map(|(&node, view)| (node, view.last_recall)).collect());
        (!self.are_answered(&recalls)).then_some(recalls)
    }

    pub fn are_answered(&self, recalls: &OpenRecalls) -> bool {
        recalls.0.iter().all(|(node, count)| self.counts.get(node).is_none_or(|counts| counts.answered >= *count))
    }

    /// The node has closed the file for the last time, so it has no mapping of it.
    pub fn forget_file(&mut self, node: usize, ino: Ino) {
        let Some(views) = self.views.get_mut(&ino) else { return };
        views.remove(&node);
        if views.is_empty() {
            self.views.remove(&ino);
        }
    }

    /// The node is lost, and nobody is to wait for it.
    pub fn forget_node(&mut self, node: usize) {
        self.counts.remove(&node);
    }
}
