//! A store together with its key, and the sealed JSON files in it: "Unpacked Data Format" in restic's design document.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::id::Id;
use crate::key::Key;
use crate::objects::{Class, MAX_OBJECT, Name, Objects, altered};
use crate::pack::{Extent, Listing};

/// The first byte of a compressed file.
const COMPRESSED: u8 = 2;

/// A few KiB of zstd can stand for any amount, so this stops at `limit` bytes.
fn decompress(compressed: &[u8], limit: u64) -> Result<Vec<u8>> {
    let mut clear = Vec::new();
    zstd::Decoder::with_buffer(compressed)?.take(limit + 1).read_to_end(&mut clear)?;
    ensure!(clear.len() as u64 <= limit, "it is larger than the limit of {} MiB", limit >> 20);
    Ok(clear)
}

/// Enough for locks and snapshots; unlike a `Store`, it has not read the index.
#[derive(Clone)]
pub struct Repository {
    pub(crate) objects: Objects,
    pub(crate) key: Key,
}

impl Repository {
    /// Makes a repository without snapshots, whose new key stock restic gets with `password`.
    #[cfg(feature = "create")]
    pub fn create(objects: Objects, password: &str) -> Result<Self> {
        let is_empty = objects.find(Name::CONFIG)?.is_none() && objects.list(Class::Snapshot)?.is_empty();
        ensure!(is_empty, "it already holds a volume");
        let key = Key::from_bytes(crate::objects::rustic::create_repository(&objects, password)?);
        Ok(Self { objects, key })
    }

    pub fn open(objects: Objects, key: &Key) -> Result<Self> {
        let config = objects.find(Name::CONFIG)?.context("it holds no volume: the store's file config is missing")?;
        ensure!(
            key.unseal(config).is_some(),
            "the key does not fit: the store has been swapped for another, or its file config has been altered"
        );
        Ok(Self { objects, key: key.clone() })
    }

    /// Without a look at the store, which may be out of reach at present.
    pub fn unchecked(objects: Objects, key: &Key) -> Self {
        Self { objects, key: key.clone() }
    }

    /// The first of `keys` that fits the store, by its position.
    pub fn find_key<'a>(objects: &Objects, mut keys: impl Iterator<Item = &'a Key>) -> Result<Option<usize>> {
        let Some(config) = objects.find(Name::CONFIG)? else { return Ok(None) };
        Ok(keys.position(|key| key.unseal(config.clone()).is_some()))
    }

    /// Removes the marks that a job has left on packs. The caller holds the lock of the whole volume.
    pub fn remove_claims(&self) -> Result<()> {
        self.objects.list(Class::Claim)?.into_iter().try_for_each(|(id, _)| self.objects.remove(Class::Claim.name(id)))
    }

    pub fn key(&self) -> &Key {
        &self.key
    }

    pub(crate) fn find<T: DeserializeOwned>(&self, name: Name) -> Result<Option<T>> {
        let parse = |sealed| {
            let clear =
                self.key.unseal(sealed).with_context(|| format!("the store's file {name} is not this volume's"))?;
            let json = match clear.split_first() {
                Some((&COMPRESSED, rest)) => {
                    decompress(rest, MAX_OBJECT).with_context(|| format!("cannot unpack the store's file {name}"))?
                }
                _ => clear,
            };
            serde_json::from_slice(&json).with_context(|| format!("the store's file {name} is not in its place"))
        };
        self.objects.find(name)?.map(parse).transpose()
    }

    /// A blob in clear, checked against its ID.
    pub(crate) fn read_blob(&self, pack: Id, id: Id, extent: Extent) -> Result<Vec<u8>> {
        let name = Class::Pack.name(pack);
        let sealed = self.objects.read_part(name, extent.offset, extent.length)?;
        extent.open(&self.key, id, sealed).with_context(|| altered(name))
    }

    /// A blob as it is stored, checked against its ID.
    pub(crate) fn read_sealed_blob(&self, pack: Id, id: Id, extent: Extent) -> Result<Vec<u8>> {
        let name = Class::Pack.name(pack);
        let sealed = self.objects.read_part(name, extent.offset, extent.length)?;
        extent.open(&self.key, id, sealed.clone()).with_context(|| altered(name))?;
        Ok(sealed)
    }

    /// Whether the end of a pack's file, which lists its blobs for restic, can be read and is as it was written.
    pub(crate) fn has_whole_header(&self, listing: &Listing) -> bool {
        let Ok(size) = u32::try_from(listing.size()) else { return false };
        let start: u32 = listing.blobs.iter().map(|blob| blob.length).sum();
        let length = size - start;
        let Ok(end) = self.objects.read_part(Class::Pack.name(listing.id), start, length) else { return false };
        let Some((header, stated_length)) = end.split_last_chunk() else { return false };
        u32::from_le_bytes(*stated_length) as usize == header.len() && self.key.unseal(header.to_vec()).is_some()
    }

    pub(crate) fn seal(&self, value: &impl Serialize) -> Result<Bytes> {
        let compressed = zstd::bulk::compress(&serde_json::to_vec(value)?, 1)?;
        Ok(self.key.seal(&[&[COMPRESSED], &compressed[..]].concat()).into())
    }

    pub(crate) fn add(&self, class: Class, value: &impl Serialize) -> Result<Id> {
        self.objects.add(class, self.seal(value)?)
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_compressed_file_is_unpacked_only_up_to_the_limit() {
        let compressed = zstd::bulk::compress(&vec![b' '; 2 << 20], 1).unwrap();
        assert_eq!(super::decompress(&compressed, 2 << 20).unwrap().len(), 2 << 20);
        let error = super::decompress(&compressed, 1 << 20).unwrap_err();
        assert_eq!(error.to_string(), "it is larger than the limit of 1 MiB");
    }
}
