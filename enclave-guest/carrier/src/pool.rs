//! The slots into which the device receives. A slot is free, posted to the device, or holds a segment.
//!
//! Ranks read their segments straight from the slots. But some slots always stay with the device, so that ranks which
//! do not read cannot stop the node from receiving. Segments are copied out of the pool instead.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_fabric::layout::{ENVELOPE, POOL_SIZE, SLOT_SIZE, SLOTS, segment_in_slot};
use secmpi_fabric::shared::SharedMemory;

use crate::device::{Buffer, Device};
use crate::envelope::Envelope;

/// The receives that are kept posted.
pub(crate) const POSTED: usize = 32;

/// A segment that has arrived. Pass it to [`Pool::discard`] or [`Pool::copy_out`], or its slot is lost.
#[must_use]
pub(crate) enum Segment {
    InSlot { slot: u16, length: usize },
    Copied(Vec<u8>),
}

impl Segment {
    pub fn len(&self) -> usize {
        match self {
            Self::InSlot { length, .. } => *length,
            Self::Copied(bytes) => bytes.len(),
        }
    }
}

pub(crate) struct Pool<R> {
    memory: Rc<SharedMemory>,
    file: OwnedFd,
    region: Rc<R>,
    free: Vec<u16>,
    posted: usize,
    pub bytes_copied: u64,
}

impl<R> Pool<R> {
    pub fn new(device: &mut impl Device<Region = R>) -> Result<Self> {
        let (memory, file) = SharedMemory::create(c"secmpi-pool", POOL_SIZE).context("cannot make shared memory")?;
        let memory = Rc::new(memory);
        let region = device.register(&memory, 0..POOL_SIZE)?;
        Ok(Self { memory, file, region, free: (0..SLOTS as u16).rev().collect(), posted: 0, bytes_copied: 0 })
    }

    pub fn file(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }

    #[inline]
    pub fn post_receives(&mut self, device: &mut impl Device<Region = R>) -> Result<()> {
        while self.posted < POSTED
            && let Some(&slot) = self.free.last()
        {
            let buffer = Buffer { region: &self.region, offset: usize::from(slot) * SLOT_SIZE, length: SLOT_SIZE };
            if !device.receive(buffer, slot)? {
                break;
            }
            self.free.pop();
            self.posted += 1;
        }
        Ok(())
    }

    /// Takes a slot back from the device. Returns its datagram, unless that has no envelope.
    #[inline]
    pub fn open(&mut self, slot: u16, length: usize) -> Option<(Envelope, Segment)> {
        self.posted -= 1;
        let is_whole = (ENVELOPE..=SLOT_SIZE).contains(&length);
        let envelope = Envelope::decode(self.memory.read_array(usize::from(slot) * SLOT_SIZE)).filter(|_| is_whole);
        if envelope.is_none() {
            self.free.push(slot);
        }
        Some((envelope?, Segment::InSlot { slot, length: length - ENVELOPE }))
    }

    /// Whether the device has enough slots without those that hold segments now.
    #[inline]
    pub fn has_spare(&self) -> bool {
        self.free.len() + self.posted >= POSTED
    }

    #[inline]
    pub fn free(&mut self, slot: u16) {
        self.free.push(slot);
    }

    pub fn discard(&mut self, segment: Segment) {
        if let Segment::InSlot { slot, .. } = segment {
            self.free(slot);
        }
    }

    pub fn copy_out(&mut self, segment: Segment) -> Vec<u8> {
        match segment {
            Segment::Copied(bytes) => bytes,
            Segment::InSlot { slot, length } => {
                let mut bytes = vec![0; length];
                self.memory.read(segment_in_slot(slot), &mut bytes);
                self.bytes_copied += length as u64;
                self.free(slot);
                bytes
            }
        }
    }
}
