//! The bundle: all that a node boots, under one signature of its owner.
//!
//! Numbers are big-endian. The body is the header, one table entry for each segment, the address of each
//! secondary's handover page, and the segments' data. The signature, over the body's SHA-256, follows the body.

use crate::board::{BUNDLE, BUNDLE_LIMIT, LOADER, LOADER_SIZE, RAM};
use crate::bytes::Reader;
use crate::handover;

pub const MAGIC: [u8; 8] = *b"secmpiAB";
pub const VERSION: u32 = 1;
/// Magic, version (4), the body's length (4), entry point (8), its argument (8), and the two tables' sizes (2 each).
pub const HEADER_SIZE: usize = 36;
/// Address (8), offset in the body (4) and length (4).
pub const SEGMENT_SIZE: usize = 16;
pub const SIGNATURE_SIZE: usize = 64;
pub const SIGNATURE_PURPOSE: &str = "arm bundle";
pub const MAX_SECONDARIES: usize = 8;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum BundleError {
    #[error("there is no bundle at {BUNDLE:#x}")]
    Absent,
    #[error("the bundle has format version {0}, and this loader reads version {VERSION}; upgrade secmpi")]
    Version(u32),
    #[error("the bundle is malformed")]
    Malformed,
    #[error("the bundle would write to {0:#x}, which is the loader's own memory or no RAM")]
    Reserved(u64),
}

/// Finds the body and its signature at the start of `memory`. Nothing else is read before the signature is checked.
pub fn split(memory: &[u8]) -> Result<(&[u8], [u8; SIGNATURE_SIZE]), BundleError> {
    let mut header = Reader(memory);
    if header.array() != Some(MAGIC) {
        return Err(BundleError::Absent);
    }
    match header.u32().ok_or(BundleError::Malformed)? {
        VERSION => {}
        other => return Err(BundleError::Version(other)),
    }
    let mut whole = Reader(memory);
    let body = header.u32().and_then(|length| whole.take(length as usize));
    body.zip(whole.array()).ok_or(BundleError::Malformed)
}

/// A body whose tables have been checked.
#[derive(Debug)]
pub struct Bundle<'a> {
    pub entry: u64,
    pub argument: u64,
    segments: &'a [u8],
    handovers: &'a [u8],
    body: &'a [u8],
}

impl<'a> Bundle<'a> {
    pub fn parse(body: &'a [u8]) -> Result<Self, BundleError> {
        let bundle = Self::read(body).ok_or(BundleError::Malformed)?;
        for entry in bundle.segments.chunks(SEGMENT_SIZE) {
            let (address, data) = bundle.segment(entry).ok_or(BundleError::Malformed)?;
            check_destination(address, data.len())?;
        }
        bundle.handovers().try_for_each(|address| check_destination(address, handover::SIZE))?;
        Ok(bundle)
    }

    /// What to copy, and where to.
    pub fn segments(&self) -> impl Iterator<Item = (u64, &'a [u8])> {
        self.segments.chunks(SEGMENT_SIZE).filter_map(|entry| self.segment(entry))
    }

    /// The address of each secondary's handover page.
    pub fn handovers(&self) -> impl Iterator<Item = u64> {
        self.handovers.chunks(8).filter_map(|entry| Reader(entry).u64())
    }

    fn read(body: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(body.get(16..)?);
        let (entry, argument) = (reader.u64()?, reader.u64()?);
        let (segments, secondaries) = (usize::from(reader.u16()?), usize::from(reader.u16()?));
        let (segments, handovers) = (reader.take(segments * SEGMENT_SIZE)?, reader.take(secondaries * 8)?);
        (secondaries <= MAX_SECONDARIES).then_some(Self { entry, argument, segments, handovers, body })
    }

    fn segment(&self, entry: &[u8]) -> Option<(u64, &'a [u8])> {
        let mut reader = Reader(entry);
        let (address, offset, length) = (reader.u64()?, reader.u32()?, reader.u32()?);
        Some((address, self.body.get(offset as usize..)?.get(..length as usize)?))
    }
}

fn check_destination(address: u64, length: usize) -> Result<(), BundleError> {
    let end = address.checked_add(length as u64).ok_or(BundleError::Malformed)?;
    let touches = |start: u64, size: u64| address < start + size && start < end;
    if address < RAM || touches(LOADER, LOADER_SIZE) || touches(BUNDLE, BUNDLE_LIMIT) {
        return Err(BundleError::Reserved(address));
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn body(address: u64, offset: u32) -> Vec<u8> {
        let header = [&MAGIC[..], &VERSION.to_be_bytes(), &56u32.to_be_bytes(), &[0; 16], &[0, 1, 0, 0]].concat();
        [&header[..], &address.to_be_bytes(), &offset.to_be_bytes(), &4u32.to_be_bytes(), b"data"].concat()
    }

    #[test]
    fn a_bundle_gives_its_segments() {
        let memory = [body(RAM, 52), vec![7; 100]].concat();
        let (body, signature) = split(&memory).unwrap();
        assert_eq!(signature, [7; 64]);
        assert_eq!(Bundle::parse(body).unwrap().segments().collect::<Vec<_>>(), [(RAM, &b"data"[..])]);
    }

    #[test]
    fn absent_newer_and_cut_bundles_are_refused() {
        assert_eq!(split(&[0; 200]), Err(BundleError::Absent));
        assert_eq!(split(&[&MAGIC[..], &2u32.to_be_bytes()].concat()), Err(BundleError::Version(2)));
        assert_eq!(split(&body(RAM, 52)), Err(BundleError::Malformed));
        assert_eq!(Bundle::parse(&body(RAM, 53)).unwrap_err(), BundleError::Malformed);
    }

    #[test]
    fn a_segment_cannot_overwrite_the_loader_the_bundle_or_a_device() {
        for address in [LOADER - 1, BUNDLE + BUNDLE_LIMIT - 1, crate::board::TPM] {
            assert_eq!(Bundle::parse(&body(address, 52)).unwrap_err(), BundleError::Reserved(address));
        }
    }
}
