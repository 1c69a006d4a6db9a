//! Frames in one direction between two VMs that own cores, through memory that both map. Both ends poll, so a frame
//! passes neither a kernel, the hypervisor nor the primary.
//!
//! The other VM may write anything there at any time. So each end keeps its own position, reads a length once, and only
//! copies whole frames, which TLS and sectcp's records then check.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use secmpi_stream::calls::RING_PAGES;
use secmpi_stream::frame::MAILBOX_SIZE;

const SLOTS: usize = RING_PAGES - 1;

/// The first page. Each counter has a cache line.
#[repr(C)]
struct Head {
    pushed: [AtomicU32; 32],
    popped: [AtomicU32; 32],
    lengths: [AtomicU32; SLOTS],
}

pub(crate) struct Ring {
    address: usize,
    position: u32,
}

impl Ring {
    /// # Safety
    /// [`RING_PAGES`] pages at `address` stay mapped, and began as zeros.
    pub unsafe fn at(address: usize) -> Self {
        Self { address, position: 0 }
    }

    fn parts(&self) -> (&'static Head, usize, *mut u8) {
        let slot = self.position as usize % SLOTS;
        // SAFETY: by the contract of `at`, and any bytes make a `Head`.
        (unsafe { &*(self.address as *const Head) }, slot, (self.address + (1 + slot) * MAILBOX_SIZE) as *mut u8)
    }

    /// A full ring drops the frame.
    pub fn push(&mut self, frame: &[u8]) {
        let (head, slot, place) = self.parts();
        if frame.len() <= MAILBOX_SIZE && self.position.wrapping_sub(head.popped[0].load(Acquire)) < SLOTS as u32 {
            // SAFETY: the frame fits its slot.
            unsafe { place.copy_from_nonoverlapping(frame.as_ptr(), frame.len()) };
            head.lengths[slot].store(frame.len() as u32, Relaxed);
            self.position = self.position.wrapping_add(1);
            head.pushed[0].store(self.position, Release);
        }
    }

    pub fn pop(&mut self, frame: &mut [u8; MAILBOX_SIZE]) -> Option<usize> {
        let (head, slot, place) = self.parts();
        if head.pushed[0].load(Acquire) == self.position {
            return None;
        }
        let length = (head.lengths[slot].load(Relaxed) as usize).min(MAILBOX_SIZE);
        // SAFETY: both places have that many bytes.
        unsafe { place.copy_to_nonoverlapping(frame.as_mut_ptr(), length) };
        self.position = self.position.wrapping_add(1);
        head.popped[0].store(self.position, Release);
        Some(length)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_keep_their_order_and_a_lying_neighbour_moves_no_copy_out_of_bounds() {
        let address = vec![0u64; RING_PAGES * 512].leak().as_mut_ptr() as usize;
        // SAFETY: the memory is leaked.
        let (mut writer, mut reader, mut frame) = unsafe { (Ring::at(address), Ring::at(address), [0; _]) };
        (0..100).for_each(|count| writer.push(&vec![count; usize::from(count) + 1]));
        for count in 0..SLOTS {
            assert_eq!((reader.pop(&mut frame), frame[count]), (Some(count + 1), count as u8));
        }
        assert_eq!(reader.pop(&mut frame), None);

        let (head, ..) = reader.parts();
        head.lengths.iter().chain(&head.pushed).for_each(|word| word.store(u32::MAX, Relaxed));
        assert!((0..3 * SLOTS).all(|_| reader.pop(&mut frame) == Some(MAILBOX_SIZE)));
    }
}
