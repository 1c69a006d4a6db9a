//! Packs, the files that hold blobs: "Pack Format" in restic's design document.
//!
//! `rustic_core` makes packs only within a whole backup, which reads every file and cannot read what it has written.

use std::num::NonZeroU32;
use std::path::PathBuf;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::id::Id;
use crate::key::{Key, OVERHEAD};

pub(crate) const FULL_SIZE: usize = 16 << 20;
const FULL_COUNT: usize = 20_000;
/// Every blob is shorter than this in clear. Only a directory can come near it.
pub(crate) const BLOB_LIMIT: usize = 1 << 31;

#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum BlobType {
    Data,
    Tree,
}

/// A pack's entry in the index.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listing {
    pub id: Id,
    pub blobs: Vec<Blob>,
    /// The number of the snapshot that was being made when it was indexed, or 0. restic does not have this field.
    #[serde(default)]
    pub snapshot_number: u64,
    /// The directory to which its writer was confined, if any. restic does not have this field either.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub directory: Option<PathBuf>,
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

/// Where in its pack a blob lies, and in which form.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub offset: u32,
    pub length: u32,
    /// Set if it is compressed.
    uncompressed_length: Option<NonZeroU32>,
}

impl Extent {
    pub fn clear_length(&self) -> u32 {
        self.uncompressed_length.map_or(self.length.saturating_sub(OVERHEAD), NonZeroU32::get)
    }

    pub fn part_of<'a>(&self, pack: &'a [u8]) -> &'a [u8] {
        &pack[self.offset as usize..][..self.length as usize]
    }

    /// The blob in clear, if `sealed` is the one with this ID.
    pub fn open(&self, key: &Key, id: Id, sealed: Vec<u8>) -> Option<Vec<u8>> {
        let mut clear = key.unseal(sealed)?;
        if let Some(length) = self.uncompressed_length {
            let capacity = (length.get() as usize).min(BLOB_LIMIT - 1);
            clear = zstd::bulk::decompress(&clear, capacity).ok()?;
        }
        // The tag alone would pass any other blob of the volume in this one's place.
        (Id::of(&clear) == id).then_some(clear)
    }
}

impl Blob {
    pub fn extent(&self) -> Extent {
        let uncompressed_length = self.uncompressed_length.and_then(NonZeroU32::new);
        Extent { offset: self.offset, length: self.length, uncompressed_length }
    }

    fn header_entry(&self) -> Vec<u8> {
        let kind = u8::from(self.kind == BlobType::Tree) | u8::from(self.uncompressed_length.is_some()) << 1;
        let uncompressed = self.uncompressed_length.map(u32::to_le_bytes);
        [&[kind][..], &self.length.to_le_bytes(), uncompressed.as_slice().as_flattened(), &self.id.0].concat()
    }
}

impl Listing {
    pub fn new(id: Id, blobs: Vec<Blob>) -> Self {
        Self { id, blobs, snapshot_number: 0, directory: None }
    }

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
