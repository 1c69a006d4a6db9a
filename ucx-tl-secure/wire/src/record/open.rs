//! The receiving half of the record layer.

use super::*;
use crate::keys::{Keys, Part};

/// An authenticated head whose lengths are within the limits.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    kind: RecordKind,
    plain: [u8; PLAIN_HEAD],
}

impl Head {
    fn parse(plain: [u8; PLAIN_HEAD]) -> Option<Self> {
        let head = Self { kind: *RecordKind::ALL.get(usize::from(plain[0]).checked_sub(1)?)?, plain };
        (fits(plain[2].into(), head.body_len()) && plain[3] & !FLAG_RATCHET == 0).then_some(head)
    }

    pub fn kind(&self) -> RecordKind {
        self.kind
    }

    pub fn id(&self) -> u8 {
        self.plain[1]
    }

    #[inline]
    pub fn inline(&self) -> &[u8] {
        &self.plain[INLINE_AT..][..self.plain[2].into()]
    }

    #[inline]
    pub fn body_len(&self) -> usize {
        u32::from_le_bytes(self.plain[BODY_LENGTH].try_into().expect("four bytes")) as usize
    }
}

/// Opens records, in order. After one error it opens nothing more.
pub struct Opener {
    keys: Keys,
    /// Records opened in this epoch.
    records: u64,
    expects: Expects,
}

#[derive(Clone, Copy)]
enum Expects {
    Head,
    Body(Head),
    Nothing(RecordError),
}

impl Opener {
    pub(crate) fn new(keys: Keys) -> Self {
        Self { keys, records: 0, expects: Expects::Head }
    }

    /// The head whose body must be opened next, if any.
    #[inline]
    pub fn awaited(&self) -> Option<Head> {
        if let Expects::Body(head) = self.expects { Some(head) } else { None }
    }

    /// Opens the next head. If it announces a body, [`Self::open_body`] must come next.
    #[inline]
    pub fn open_head(&mut self, sealed: &[u8; HEAD]) -> Result<Head, RecordError> {
        match self.expects {
            Expects::Head => {}
            Expects::Body(_) => panic!("a body is due"),
            Expects::Nothing(error) => return Err(error),
        }
        let mut plain = [0; PLAIN_HEAD];
        let tag = sealed.last_chunk().expect("a head ends with its tag");
        if !self.keys.open(self.records, Part::Head, Some(&sealed[..PLAIN_HEAD]), &mut plain, tag) {
            return Err(self.fail(RecordError::BadTag));
        }
        let head = Head::parse(plain).ok_or_else(|| self.fail(RecordError::Malformed))?;
        match head.body_len() {
            0 => self.advance(&head),
            _ => self.expects = Expects::Body(head),
        }
        Ok(head)
    }

    /// Opens the awaited body from `sealed`, or in place, into `out`. On a bad tag `out` is wiped.
    #[inline]
    pub fn open_body(&mut self, sealed: Option<&[u8]>, out: &mut [u8]) -> Result<(), RecordError> {
        let head = match self.expects {
            Expects::Body(head) if head.body_len() == out.len() => head,
            Expects::Nothing(error) => return Err(error),
            _ => panic!("no body of this length is due"),
        };
        let tag = head.plain.last_chunk().expect("a head ends with its body's tag");
        if !self.keys.open(self.records, Part::Body, sealed, out, tag) {
            return Err(self.fail(RecordError::BadTag));
        }
        self.advance(&head);
        Ok(())
    }

    #[inline]
    fn advance(&mut self, head: &Head) {
        self.expects = Expects::Head;
        self.records += 1;
        if head.plain[3] & FLAG_RATCHET != 0 {
            self.keys.ratchet();
            self.records = 0;
        }
    }

    #[cold]
    fn fail(&mut self, error: RecordError) -> RecordError {
        let error = if self.keys.exist() { error } else { RecordError::Forked };
        self.expects = Expects::Nothing(error);
        error
    }
}
