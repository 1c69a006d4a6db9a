//! The sending half of the record layer.

use super::*;
use crate::keys::{Keys, Part};

/// Where a record's body comes from.
#[derive(Clone, Copy)]
pub enum Body<'a> {
    From(&'a [u8]),
    /// This many bytes already stand in the output, after the room for the head.
    InPlace(usize),
}

impl Body<'_> {
    pub const NONE: Self = Self::InPlace(0);
}

/// Seals records. Only a completed handshake makes one.
pub struct Sealer {
    keys: Keys,
    /// Records and bytes sealed in this epoch.
    records: u64,
    bytes: u64,
    epoch_bytes: u64,
}

impl Sealer {
    pub(crate) fn new(keys: Keys) -> Self {
        Self { keys, records: 0, bytes: 0, epoch_bytes: MAX_EPOCH }
    }

    /// Changes keys after every `bytes` bytes, if that is sooner than [`MAX_EPOCH`].
    pub fn ratchet_every(&mut self, bytes: u64) {
        self.epoch_bytes = bytes.min(MAX_EPOCH);
    }

    /// Writes one record to the start of `out` and returns its length.
    ///
    /// # Panics
    /// If the parts exceed this module's limits, or `out` is too short.
    #[inline]
    pub fn seal(
        &mut self,
        kind: RecordKind,
        id: u8,
        inline: &[u8],
        body: Body<'_>,
        out: &mut [u8],
    ) -> Result<usize, RecordError> {
        let (from, length) = match body {
            Body::From(bytes) => (Some(bytes), bytes.len()),
            Body::InPlace(length) => (None, length),
        };
        self.bytes += (HEAD + length) as u64;
        let last = self.bytes >= self.epoch_bytes;
        seal_record(
            &self.keys,
            self.records,
            [kind as u8, id, 0, u8::from(last)],
            inline,
            from,
            &mut out[..HEAD + length],
        )?;
        self.records += 1;
        if last {
            self.keys.ratchet();
            (self.records, self.bytes) = (0, 0);
        }
        Ok(HEAD + length)
    }

    /// The next `count` records, each with a body of `body` bytes, for other threads to seal. All must be sealed and
    /// sent in order. `None` if the keys are due to change among them.
    pub fn reserve(&mut self, count: usize, body: usize) -> Option<impl Iterator<Item = Reserved<'_>>> {
        self.bytes = Some(self.bytes + (count * (HEAD + body)) as u64).filter(|&bytes| bytes < self.epoch_bytes)?;
        let (first, keys) = (self.records, &self.keys);
        self.records += count as u64;
        Some((first..self.records).map(move |number| Reserved { keys, number, body }))
    }
}

/// The right to seal one record. Sealing consumes it, so no nonce is used twice.
pub struct Reserved<'a> {
    keys: &'a Keys,
    number: u64,
    body: usize,
}

impl Reserved<'_> {
    pub fn seal(self, kind: RecordKind, inline: &[u8], body: &[u8], out: &mut [u8]) -> Result<(), RecordError> {
        seal_record(self.keys, self.number, [kind as u8, 0, 0, 0], inline, Some(body), &mut out[..HEAD + self.body])
    }
}

/// `start` is the head's first four bytes, but for the inline length. `out` is exactly as long as the record.
#[inline]
fn seal_record(
    keys: &Keys,
    number: u64,
    start: [u8; 4],
    inline: &[u8],
    from: Option<&[u8]>,
    out: &mut [u8],
) -> Result<(), RecordError> {
    let (head, body) = out.split_at_mut(HEAD);
    assert!(fits(inline.len(), body.len()));
    let mut plain = [0; PLAIN_HEAD];
    plain[..4].copy_from_slice(&start);
    plain[2] = inline.len() as u8;
    plain[BODY_LENGTH].copy_from_slice(&(body.len() as u32).to_le_bytes());
    plain[INLINE_AT..][..inline.len()].copy_from_slice(inline);
    if !body.is_empty() {
        let tag = keys.seal(number, Part::Body, from, body).ok_or(RecordError::Forked)?;
        plain[PLAIN_HEAD - TAG..].copy_from_slice(&tag);
    }
    let (text, tag) = head.split_at_mut(PLAIN_HEAD);
    tag.copy_from_slice(&keys.seal(number, Part::Head, Some(&plain), text).ok_or(RecordError::Forked)?);
    Ok(())
}
