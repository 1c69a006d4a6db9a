//! The table in which a host hands certificates to its guest.

use crate::bytes::{Bytes, Reader};

/// The blobs of the host's certificate table (GHCB specification, 4.1.8.1), up to the first bad entry.
///
/// Their GUIDs are passed over, since the verifier tells certificates apart by what AMD signed in them.
pub(crate) fn table_entries(table: &[u8]) -> Vec<Bytes> {
    let mut reader = Reader::new("certificate table", table);
    let next = || {
        let (guid, offset, length) = (reader.array::<16>().ok()?, reader.u32_le().ok()?, reader.u32_le().ok()?);
        table.get(offset as usize..)?.get(..length as usize).filter(|_| guid != [0; 16]).map(Bytes::from)
    };
    std::iter::from_fn(next).take(crate::evidence::MAX_HOST_TABLE).collect()
}
