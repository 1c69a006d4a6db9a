//! Chunks and directories by their hashes: where each lies, and the way of new ones into the store.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, RwLock};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rayon::prelude::*;
use rustic_core::repofile::BlobType;

use crate::entry::{self, Entry, Tree};
use crate::id::Id;
use crate::key::OVERHEAD;
use crate::objects::{Class, missing};
use crate::pack::{Blob, Builder, IndexFile, Listing};
use crate::repository::Repository;

/// An index file takes no further pack once it lists this many blobs, which keeps it within restic's 8 MiB.
const INDEX_BLOBS: usize = 30_000;

/// zstd's negative levels skip entropy coding, so they pass quickly over floating-point numbers, and still shrink text.
const DATA_LEVEL: i32 = -1;
const TREE_LEVEL: i32 = 1;

#[derive(Clone, Copy)]
struct Place {
    /// In `State::packs`.
    pack: u32,
    offset: u32,
    length: u32,
    uncompressed_length: Option<u32>,
}

enum Pack {
    Filling(Builder),
    Sending(Bytes),
    Stored(Id),
    /// It is missing, or its size is wrong. What it held is written anew if it comes again.
    Damaged(Id),
}

/// A finished pack on its way to the store.
struct Parcel {
    pack: u32,
    bytes: Bytes,
    blobs: Vec<Blob>,
}

#[derive(Default)]
struct State {
    places: HashMap<(BlobType, Id), Place>,
    packs: Vec<Pack>,
    /// Trees and data never share a pack.
    filling: HashMap<BlobType, u32>,
    /// What the store has refused, and nobody is sending.
    unsent: Vec<Parcel>,
    unindexed: Vec<Listing>,
}

impl State {
    fn has(&self, kind: BlobType, id: Id) -> bool {
        self.places.get(&(kind, id)).is_some_and(|place| !matches!(self.packs[place.pack as usize], Pack::Damaged(_)))
    }

    fn note(&mut self, pack: u32, Blob { id, kind, offset, length, uncompressed_length }: Blob) {
        if !self.has(kind, id) {
            self.places.insert((kind, id), Place { pack, offset, length, uncompressed_length });
        }
    }

    fn place(&self, kind: BlobType, id: Id) -> Result<Place> {
        let place = self.places.get(&(kind, id)).copied();
        place.context("no file in the store's index/ lists it, so one of them is missing")
    }
}

pub(crate) struct Blobs {
    repository: Repository,
    state: Mutex<State>,
    /// Writes share it, so that a flush can wait for the packs that they are sending.
    writing: RwLock<()>,
}

impl Blobs {
    pub fn load(repository: Repository) -> Result<Self> {
        // A pack is written before its index, so it must be looked for after.
        let indexes = repository.objects.list(Class::Index)?;
        let sizes: HashMap<_, _> = repository.objects.list(Class::Pack)?.into_iter().collect();
        let blobs = Self { repository, state: Mutex::default(), writing: RwLock::default() };
        indexes.into_par_iter().try_for_each(|(id, _)| {
            let name = Class::Index.name(id);
            let index: IndexFile = blobs.repository.find(name)?.with_context(|| missing(name))?;
            let mut state = blobs.state();
            for listing in index.packs {
                let (pack, is_whole) = (state.packs.len() as u32, sizes.get(&listing.id) == Some(&listing.size()));
                state.packs.push(if is_whole { Pack::Stored(listing.id) } else { Pack::Damaged(listing.id) });
                listing.blobs.into_iter().for_each(|blob| state.note(pack, blob));
            }
            anyhow::Ok(())
        })?;
        Ok(blobs)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the state")
    }

    pub fn list(&self, tree: Tree) -> Result<Vec<Entry>> {
        entry::decode(&self.read(BlobType::Tree, tree.id)?, |id| self.length(id))
    }

    /// A chunk's length in clear.
    fn length(&self, id: Id) -> Result<u32> {
        let place = self.state().place(BlobType::Data, id)?;
        Ok(place.uncompressed_length.unwrap_or(place.length.saturating_sub(OVERHEAD)))
    }

    /// The file that holds a chunk, if that looks whole from outside.
    pub fn pack_of(&self, id: Id) -> Option<Id> {
        let state = self.state();
        match state.packs[state.place(BlobType::Data, id).ok()?.pack as usize] {
            Pack::Stored(pack) => Some(pack),
            _ => None,
        }
    }

    pub fn has_chunk_that_is_a_tree(&self) -> bool {
        let places = &self.state().places;
        places.keys().any(|&(kind, id)| kind == BlobType::Tree && places.contains_key(&(BlobType::Data, id)))
    }

    pub fn read(&self, kind: BlobType, id: Id) -> Result<Vec<u8>> {
        let state = self.state();
        let place = state.place(kind, id)?;
        let held = |bytes: &[u8]| bytes[place.offset as usize..][..place.length as usize].to_vec();
        let (sealed, pack) = match &state.packs[place.pack as usize] {
            Pack::Filling(builder) => (held(&builder.bytes), None),
            Pack::Sending(bytes) => (held(bytes), None),
            Pack::Stored(pack) | Pack::Damaged(pack) => (Vec::new(), Some(Class::Pack.name(*pack))),
        };
        drop(state);
        let stored = pack.map(|name| self.repository.objects.read_part(name, place.offset, place.length));
        let clear = self.repository.key.unseal(stored.unwrap_or(Ok(sealed))?);
        let clear = match place.uncompressed_length {
            Some(length) => clear.and_then(|compressed| zstd::bulk::decompress(&compressed, length as usize).ok()),
            None => clear,
        };
        // The tag alone would pass any other blob of the volume in this one's place.
        clear.filter(|clear| Id::of(clear) == id).with_context(|| match pack {
            Some(name) => format!("the store's file {name} has been altered"),
            None => "data has changed in memory".into(),
        })
    }

    pub fn write(&self, kind: BlobType, clear: &[u8]) -> Result<Id> {
        ensure!(clear.len() < 1 << 31, "a directory has too many entries: spread them over several");
        let id = Id::of(clear);
        if self.state().has(kind, id) {
            return Ok(id);
        }
        let compressed = zstd::bulk::compress(clear, if kind == BlobType::Tree { TREE_LEVEL } else { DATA_LEVEL })?;
        let uncompressed_length = (compressed.len() < clear.len() - clear.len() / 16).then_some(clear.len() as u32);
        let sealed = self.repository.key.seal(if uncompressed_length.is_some() { &compressed } else { clear });

        let _writing = self.writing.read().expect("nothing panics while it flushes");
        self.send_unsent()?;
        let mut guard = self.state();
        let state = &mut *guard;
        if state.has(kind, id) {
            return Ok(id);
        }
        let pack = *state.filling.entry(kind).or_insert_with(|| {
            state.packs.push(Pack::Filling(Builder::new()));
            state.packs.len() as u32 - 1
        });
        let Pack::Filling(builder) = &mut state.packs[pack as usize] else { unreachable!("it is being filled") };
        let (blob, is_full) = (builder.add(kind, id, &sealed, uncompressed_length), builder.is_full());
        state.note(pack, blob);
        let parcel = if is_full { self.finish(state, kind) } else { None };
        drop(guard);
        parcel.map_or(Ok(()), |parcel| self.send(parcel)).map(|()| id)
    }

    fn finish(&self, state: &mut State, kind: BlobType) -> Option<Parcel> {
        let pack = state.filling.remove(&kind)?;
        let slot = &mut state.packs[pack as usize];
        let Pack::Filling(builder) = std::mem::replace(slot, Pack::Sending(Bytes::new())) else {
            unreachable!("it was being filled")
        };
        let (bytes, blobs) = builder.finish(&self.repository.key);
        *slot = Pack::Sending(bytes.clone());
        Some(Parcel { pack, bytes, blobs })
    }

    fn send(&self, parcel: Parcel) -> Result<()> {
        let sent = self.repository.objects.add(Class::Pack, parcel.bytes.clone());
        let mut state = self.state();
        match sent {
            Ok(id) => {
                state.packs[parcel.pack as usize] = Pack::Stored(id);
                state.unindexed.push(Listing { id, blobs: parcel.blobs });
            }
            Err(_) => state.unsent.push(parcel),
        }
        sent.map(drop)
    }

    fn send_unsent(&self) -> Result<()> {
        std::iter::from_fn(|| self.state().unsent.pop()).try_for_each(|parcel| self.send(parcel))
    }

    /// Puts all that was written into the store, and into its index.
    pub fn flush(&self) -> Result<()> {
        let _alone = self.writing.write().expect("nothing panics while it flushes");
        for kind in [BlobType::Data, BlobType::Tree] {
            let mut state = self.state();
            let parcel = self.finish(&mut state, kind);
            state.unsent.extend(parcel);
        }
        self.send_unsent()?;
        loop {
            let (mut packs, mut count) = (Vec::new(), 0);
            while count < INDEX_BLOBS
                && let Some(listing) = self.state().unindexed.pop()
            {
                count += listing.blobs.len();
                packs.push(listing);
            }
            if packs.is_empty() {
                return Ok(());
            }
            if let Err(error) = self.repository.add(Class::Index, &IndexFile { packs: &packs }) {
                self.state().unindexed.extend(packs);
                return Err(error);
            }
        }
    }
}
