//! Moving the needed blobs of partly needed packs into new ones.

use anyhow::Result;

use super::plan::{PartlyNeeded, Plan};
use crate::index;
use crate::objects::Class;
use crate::pack::{Blob, BlobType, Builder, FULL_SIZE, Listing};
use crate::repository::Repository;

/// A pack's needed blobs as they are stored, each checked against its hash.
fn read_needed(repository: &Repository, pack: &PartlyNeeded) -> Result<Vec<(Blob, Vec<u8>)>> {
    let read = |blob: &Blob| Ok((*blob, repository.read_sealed_blob(pack.listing.id, blob.id, blob.extent())?));
    pack.needed.iter().map(read).collect()
}

fn write_packs(repository: &Repository, blobs: &[(Blob, Vec<u8>)]) -> Result<Vec<Listing>> {
    let mut listings = Vec::new();
    for kind in [BlobType::Data, BlobType::Tree] {
        let mut rest = blobs.iter().filter(|(blob, _)| blob.kind == kind).peekable();
        while rest.peek().is_some() {
            let mut builder = Builder::new();
            while let Some((blob, sealed)) = rest.next_if(|_| !builder.is_full()) {
                builder.add(kind, blob.id, sealed, blob.uncompressed_length);
            }
            let (bytes, blobs) = builder.finish(&repository.key);
            listings.push(Listing::new(repository.objects.add(Class::Pack, bytes)?, blobs));
        }
    }
    Ok(listings)
}

/// Works through `plan.repack`, and returns why any pack could not be read. Whether it succeeds or fails, the plan then
/// lists the packs and index files that there are.
///
/// The store may have no more room than the `freed` bytes, so the packs with least to move come first, and no more is
/// moved at once than has been freed.
pub(super) fn repack(repository: &Repository, plan: &mut Plan, mut freed: u64) -> Result<Vec<String>> {
    plan.repack.sort_by_key(|pack| std::cmp::Reverse(pack.needed_size()));
    let mut unreadable = Vec::new();
    while !plan.repack.is_empty() {
        let room = freed.min(FULL_SIZE as u64);
        let mut sources = Vec::new();
        let mut blobs = Vec::new();
        let mut size = 0;
        while let Some(pack) = plan.repack.pop_if(|pack| sources.is_empty() || size + pack.needed_size() <= room) {
            match read_needed(repository, &pack) {
                Ok(read) => {
                    blobs.extend(read);
                    size += pack.needed_size();
                    sources.push(pack.listing.id);
                    freed += pack.listing.size() - pack.needed_size();
                }
                Err(error) => unreadable.push(format!("{error:#}")),
            }
            plan.keep.push(pack.listing);
        }
        let written = write_packs(repository, &blobs)?;
        plan.index_files.extend(index::write_all(repository, &written)?);
        plan.keep.extend(written);
        for source in sources {
            repository.objects.remove(Class::Pack.name(source))?;
            plan.keep.retain(|listing| listing.id != source);
        }
    }
    Ok(unreadable)
}
