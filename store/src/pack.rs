//! Packs, and the index files that list them: "Pack Format" and "Indexing" in restic's design document.
//!
//! `rustic_core` makes packs only within a whole backup, which reads every file and cannot read what it has written.

use bytes::Bytes;
use rustic_core::repofile::BlobType;
use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::key::{Key, OVERHEAD};

const FULL_SIZE: usize = 16 << 20;
const FULL_COUNT: usize = 20_000;

#[derive(Serialize, Deserialize)]
pub(crate) struct IndexFile<Packs = Vec<Listing>> {
    pub packs: Packs,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub id: Id,
    pub blobs: Vec<Blob>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Blob {
    pub id: Id,
    #[serde(rename = "type")]
    pub kind: BlobType,
    pub offset: u32,
    pub length: u32,
    /// Set if it is compressed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub uncompressed_length: Option<u32>,
}

impl Blob {
    fn header_entry(&self) -> Vec<u8> {
        let kind = u8::from(self.kind == BlobType::Tree) | u8::from(self.uncompressed_length.is_some()) << 1;
        let uncompressed = self.uncompressed_length.map(u32::to_le_bytes);
        [&[kind][..], &self.length.to_le_bytes(), uncompressed.as_slice().as_flattened(), &self.id.0].concat()
    }
}

impl Listing {
    /// The size that its file must have.
    pub fn size(&self) -> u64 {
        let blobs = self.blobs.iter().map(|blob| u64::from(blob.length) + blob.header_entry().len() as u64);
        blobs.sum::<u64>() + u64::from(OVERHEAD) + size_of::<u32>() as u64
    }
}

/// A pack that is being filled.
pub(crate) struct Builder {
    pub bytes: Vec<u8>,
    blobs: Vec<Blob>,
}

impl Builder {
    pub fn new() -> Self {
        Self { bytes: Vec::with_capacity(FULL_SIZE + FULL_SIZE / 8), blobs: Vec::new() }
    }

    pub fn add(&mut self, kind: BlobType, id: Id, sealed: &[u8], uncompressed_length: Option<u32>) -> Blob {
        let blob = Blob { id, kind, offset: self.bytes.len() as u32, length: sealed.len() as u32, uncompressed_length };
        self.bytes.extend_from_slice(sealed);
        self.blobs.push(blob);
        blob
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() >= FULL_SIZE || self.blobs.len() >= FULL_COUNT
    }

    pub fn finish(mut self, key: &Key) -> (Bytes, Vec<Blob>) {
        let header = key.seal(&self.blobs.iter().flat_map(Blob::header_entry).collect::<Vec<_>>());
        self.bytes.extend_from_slice(&header);
        self.bytes.extend_from_slice(&(header.len() as u32).to_le_bytes());
        (self.bytes.into(), self.blobs)
    }
}
