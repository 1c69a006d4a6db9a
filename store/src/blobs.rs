//! Chunks and directories by their hashes: reading them, and the way of new ones into the store.

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::{Mutex, MutexGuard, RwLock};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;

use crate::catalog::{Catalog, Indexed, Pack, PackNumber, Place};
use crate::entry::{self, Entry, Tree};
use crate::holes::Zeros;
use crate::id::Id;
use crate::objects::{Class, Name};
use crate::pack::{BLOB_LIMIT, Blob, BlobType, Builder, Listing};
use crate::repository::Repository;
use crate::{index, lock};

/// zstd's negative levels skip entropy coding, so they pass quickly over floating-point numbers, and still shrink text.
const DATA_LEVEL: i32 = -1;
const TREE_LEVEL: i32 = 1;

const UNLISTED: &str = "no file in the store's index/ lists it, so one of them is missing";

/// A pack on its way to the store.
struct FinishedPack {
    number: PackNumber,
    bytes: Bytes,
    blobs: Vec<Blob>,
}

#[derive(Default)]
struct State {
    catalog: Catalog,
    /// Trees and data never share a pack.
    filling: HashMap<BlobType, PackNumber>,
    /// What the store has refused, and nobody is sending.
    unsent: Vec<FinishedPack>,
    unindexed: Vec<(PackNumber, Listing)>,
    /// The directories that a reader has put together from several snapshots.
    trees_in_memory: HashMap<Id, Vec<u8>>,
}

pub(crate) struct Blobs {
    repository: Repository,
    state: Mutex<State>,
    /// Those that have been read.
    index_files: Mutex<HashSet<Id>>,
    /// Writes share it, so that a flush can wait for the packs that they are sending.
    writing: RwLock<()>,
    /// `prune` may run beside this writer, which therefore claims each pack whose contents it uses again.
    must_claim: bool,
}

impl Blobs {
    pub fn load(repository: Repository, must_claim: bool) -> Result<Self> {
        let blobs = Self {
            repository,
            state: Mutex::default(),
            index_files: Mutex::default(),
            writing: RwLock::default(),
            must_claim,
        };
        blobs.read_new_index_files()?;
        // A pack is written before its index, so it must be looked for after.
        blobs.look_for_missing_packs()?;
        Ok(blobs)
    }

    /// Learns of what other writers have stored.
    pub fn read_new_index_files(&self) -> Result<()> {
        let mut done = self.index_files.lock().expect("nothing panics while it reads the index");
        index::read_others(&self.repository, &mut done, |listing| self.state().catalog.add_listing(&listing))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the state")
    }

    /// Returns whether any pack that the index lists is gone or has the wrong size. No flush may run meanwhile.
    pub fn look_for_missing_packs(&self) -> Result<bool> {
        let sizes = self.repository.objects.list(Class::Pack)?.into_iter().collect();
        Ok(self.state().catalog.note_files(&sizes))
    }

    pub fn list(&self, tree: Tree) -> Result<Vec<Entry>> {
        entry::decode(&self.read(BlobType::Tree, tree.id)?, |id| self.length(id))
    }

    /// A directory in the record of the owner's inputs. The record holds no data, so its chunks may have no length.
    ///
    /// restic's `prune` does not know the record, and removes it. A directory that is gone counts as empty.
    pub fn list_inputs(&self, tree: Tree) -> Result<Vec<Entry>> {
        let read = || self.read(BlobType::Tree, tree.id);
        // The first failure may have been an outage.
        let bytes = match read() {
            Ok(bytes) => Ok(bytes),
            Err(_) => self.repository.objects.read(Name::CONFIG).map(|_| read())?,
        };
        bytes.map_or(Ok(Vec::new()), |bytes| entry::decode(&bytes, |id| Ok(self.length(id).unwrap_or(0))))
    }

    /// Makes a directory readable without storing it.
    pub fn keep_tree_in_memory(&self, clear: Vec<u8>) -> Id {
        let id = Id::of(&clear);
        self.state().trees_in_memory.insert(id, clear);
        id
    }

    /// A chunk's length in clear.
    pub fn length(&self, id: Id) -> Result<u32> {
        let place = self.state().catalog.places(BlobType::Data, id).next();
        Ok(place.context(UNLISTED)?.extent.clear_length())
    }

    /// Whether a copy of a chunk lies in a pack that is there, and of which `is_good` approves.
    pub fn has_copy_in(&self, id: Id, is_good: impl Fn(Id) -> bool) -> bool {
        let catalog = &self.state().catalog;
        let mut packs = catalog.places(BlobType::Data, id).filter_map(|place| catalog.indexed(&place));
        packs.any(|pack| !pack.is_missing && is_good(pack.id))
    }

    /// From the first copy that is whole.
    pub fn read(&self, kind: BlobType, id: Id) -> Result<Vec<u8>> {
        if let Some(tree) = self.state().trees_in_memory.get(&id) {
            return Ok(tree.clone());
        }
        let places: Vec<_> = self.state().catalog.places(kind, id).collect();
        let mut last_error = None;
        for place in places {
            match self.read_copy(kind, id, place) {
                Ok(clear) => return Ok(clear),
                Err(error) => last_error = Some(error),
            }
        }
        Err(last_error.unwrap_or_else(|| anyhow!(UNLISTED)))
    }

    fn read_copy(&self, kind: BlobType, id: Id, place: Place) -> Result<Vec<u8>> {
        let mut state = self.state();
        let pack = match state.catalog.pack(place.pack) {
            Pack::Filling(Builder { bytes, .. }) => {
                let sealed = place.extent.part_of(bytes).to_vec();
                drop(state);
                return place.extent.open(&self.repository.key, id, sealed).context("data has changed in memory");
            }
            Pack::Sending(bytes) => {
                let sealed = place.extent.part_of(bytes).to_vec();
                drop(state);
                return place.extent.open(&self.repository.key, id, sealed).context("data has changed in memory");
            }
            Pack::Unindexed(id) | Pack::Indexed(Indexed { id, .. }) => *id,
        };
        drop(state);
        let clear = self.repository.read_blob(pack, id, place.extent);
        if clear.is_err() {
            self.state().catalog.set_verified(kind, id, place.pack, false);
        }
        clear
    }

    /// Whether the store has a copy of this blob that is whole and will stay. Only reading it can tell, since a file
    /// may rot and keep its size.
    fn can_reuse(&self, kind: BlobType, id: Id) -> bool {
        let places: Vec<_> = self.state().catalog.places(kind, id).collect();
        for place in places {
            let pack = self.state().catalog.indexed(&place).map(|pack| (pack.id, pack.is_missing, pack.is_claimed));
            let Some((pack, is_missing, is_claimed)) = pack else { return true };
            let will_stay = !is_missing && (is_claimed || self.claim(place.pack, pack));
            if will_stay && (place.is_verified || self.read_copy(kind, id, place).is_ok()) {
                self.state().catalog.set_verified(kind, id, place.pack, true);
                return true;
            }
        }
        false
    }

    /// Returns whether `prune` will leave this pack from now on. `prune` takes its lock before it looks for claims, and
    /// this looks for its lock after making one, so at least one of the two sees the other.
    fn claim(&self, number: PackNumber, pack: Id) -> bool {
        if !self.must_claim {
            return true;
        }
        let written = self.repository.objects.write(Class::Claim.name(pack), Bytes::new());
        let locks = written.and_then(|()| lock::all(&self.repository));
        // After an error the blob is stored anew, which reports the store's trouble if that lasts.
        let is_claimed =
            locks.is_ok_and(|locks| locks.iter().all(|(_, holder)| !holder.exclusive && !holder.is_unreadable));
        if let Pack::Indexed(pack) = self.state().catalog.pack(number) {
            pack.is_claimed |= is_claimed;
        }
        is_claimed
    }

    pub fn write(&self, kind: BlobType, clear: &[u8]) -> Result<Id> {
        ensure!(clear.len() < BLOB_LIMIT, "a directory has too many entries: spread them over several");
        let id = Id::of(clear);
        if self.can_reuse(kind, id) {
            return Ok(id);
        }
        let level = if kind == BlobType::Tree { TREE_LEVEL } else { DATA_LEVEL };
        let compressed = zstd::bulk::compress(clear, level)?;
        let is_worth_compressing = compressed.len() < clear.len() - clear.len() / 16;
        if is_worth_compressing {
            self.add(kind, id, &compressed, Some(clear.len() as u32))?;
        } else {
            self.add(kind, id, clear, None)?;
        }
        Ok(id)
    }

    /// These are so small in the store and so large in clear that writing them again is cheaper than verifying them.
    pub fn write_zeros(&self, zeros: &Zeros) -> Result<()> {
        if self.state().catalog.has_unindexed_copy(BlobType::Data, zeros.id) {
            return Ok(());
        }
        self.add(BlobType::Data, zeros.id, zeros.compressed(), Some(zeros.length))
    }

    /// Puts a blob into the pack that is being filled, and sends that if it is then full.
    fn add(&self, kind: BlobType, id: Id, stored_form: &[u8], uncompressed_length: Option<u32>) -> Result<()> {
        let sealed = self.repository.key.seal(stored_form);
        let _writing = self.writing.read().expect("nothing panics while it flushes");
        self.send_unsent()?;

        let mut guard = self.state();
        let state = &mut *guard;
        // Another thread may have written the same meanwhile.
        if state.catalog.has_unindexed_copy(kind, id) {
            return Ok(());
        }
        let number =
            *state.filling.entry(kind).or_insert_with(|| state.catalog.add_pack(Pack::Filling(Builder::new())));
        let Pack::Filling(builder) = state.catalog.pack(number) else { unreachable!("it is being filled") };
        let blob = builder.add(kind, id, &sealed, uncompressed_length);
        let is_full = builder.is_full();
        state.catalog.add_blob(number, &blob);
        let finished = if is_full { self.finish_pack(state, kind) } else { None };
        drop(guard);
        finished.map_or(Ok(()), |pack| self.send(pack))
    }

    fn finish_pack(&self, state: &mut State, kind: BlobType) -> Option<FinishedPack> {
        let number = state.filling.remove(&kind)?;
        let pack = state.catalog.pack(number);
        let Pack::Filling(builder) = std::mem::replace(pack, Pack::Sending(Bytes::new())) else {
            unreachable!("it was being filled")
        };
        let (bytes, blobs) = builder.finish(&self.repository.key);
        *pack = Pack::Sending(bytes.clone());
        Some(FinishedPack { number, bytes, blobs })
    }

    fn send(&self, pack: FinishedPack) -> Result<()> {
        let sent = self.repository.objects.add(Class::Pack, pack.bytes.clone());
        let mut state = self.state();
        match sent {
            Ok(id) => {
                *state.catalog.pack(pack.number) = Pack::Unindexed(id);
                state.unindexed.push((pack.number, Listing::new(id, pack.blobs)));
            }
            Err(_) => state.unsent.push(pack),
        }
        sent.map(drop)
    }

    fn send_unsent(&self) -> Result<()> {
        std::iter::from_fn(|| self.state().unsent.pop()).try_for_each(|pack| self.send(pack))
    }

    /// Puts all that was written into the store and its index, for the snapshot that will have this number.
    /// `directory` is the one to which the writer is confined, if any.
    pub fn flush(&self, snapshot_number: u64, directory: Option<&Path>) -> Result<()> {
        let _alone = self.writing.write().expect("nothing panics while it flushes");
        for kind in [BlobType::Data, BlobType::Tree] {
            let mut state = self.state();
            let finished = self.finish_pack(&mut state, kind);
            state.unsent.extend(finished);
        }
        self.send_unsent()?;

        let (mut numbers, mut listings): (Vec<_>, Vec<_>) = self.state().unindexed.drain(..).unzip();
        for listing in &mut listings {
            listing.snapshot_number = snapshot_number;
            listing.directory = directory.map(Path::to_owned);
        }
        while !listings.is_empty() {
            let written = index::write_some(&self.repository, &listings);
            let mut state = self.state();
            let Ok((_, count)) = written else {
                state.unindexed.extend(numbers.into_iter().zip(listings));
                return written.map(drop);
            };
            for (number, listing) in numbers.drain(..count).zip(listings.drain(..count)) {
                state.catalog.set_indexed(number, &listing);
            }
        }
        Ok(())
    }
}
