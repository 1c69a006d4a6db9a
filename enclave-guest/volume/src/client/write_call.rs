//! Telling which of the kernel's write requests belong to one system call.
//!
//! The kernel cuts a long `write` or `writev` into pieces, and marks none as the last. But it counts each thread's
//! finished calls, so pieces that come with the same count are of one call, and that is over once the count has moved.

use std::time::{Duration, Instant};

use crate::messages::PIECE;

/// A request holds 256 pages or buffers, each of at least one byte, so a shorter piece than this was not cut off.
pub(super) const MIN_CUT_PIECE: usize = 256;
/// Linux writes no more than this in one call.
const MAX_LENGTH: u64 = 2 << 30;
/// `IOV_MAX`.
const MAX_BUFFERS: usize = 1024;
/// A buffer wastes less than a page at each of its ends.
const MAX_WASTE_PER_BUFFER: usize = 2 * 4096;
/// `splice`, AIO and io_uring are not counted. Such a call is taken to be over after this long without a piece.
const MAX_GAP: Duration = Duration::from_secs(5);

/// One of the kernel's write requests.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub thread: u32,
    /// How many writes that thread has finished, if Linux says.
    pub finished_calls: Option<u64>,
    pub offset: u64,
    pub length: usize,
}

/// A system call of which more pieces may come.
pub(super) struct WriteCall {
    last: Piece,
    length: u64,
    /// It must have had this many buffers for its pieces to be as short as they were.
    min_buffers: usize,
    /// When its last piece was answered. `None` until then.
    pub answered: Option<Instant>,
}

impl WriteCall {
    /// The call that has `piece` as its latest, unless that must be its last. `earlier` is the call that it continues.
    pub fn after(earlier: Option<Self>, piece: Piece) -> Option<Self> {
        let (length, min_buffers) = earlier.map_or((0, 0), |call| (call.length, call.min_buffers));
        let length = length + piece.length as u64;
        let min_buffers = min_buffers + PIECE.saturating_sub(piece.length) / MAX_WASTE_PER_BUFFER;
        let may_be_cut = match piece.finished_calls {
            Some(_) => piece.length >= MIN_CUT_PIECE,
            None => piece.length == PIECE,
        };
        // These limits end a run of calls that are not counted, which could otherwise hold a snapshot up for ever.
        let may_go_on = may_be_cut && length < MAX_LENGTH && min_buffers <= MAX_BUFFERS;
        may_go_on.then_some(Self { last: piece, length, min_buffers, answered: None })
    }

    pub fn thread(&self) -> u32 {
        self.last.thread
    }

    pub fn is_continued_by(&self, piece: &Piece) -> bool {
        let is_same_count = piece.finished_calls == self.last.finished_calls;
        let is_adjacent = piece.offset == self.last.offset + self.last.length as u64;
        piece.thread == self.last.thread && is_same_count && is_adjacent
    }

    /// `finished_calls` is its thread's count now.
    pub fn is_over(&self, finished_calls: Option<u64>) -> bool {
        finished_calls != self.last.finished_calls || self.answered.is_some_and(|when| when.elapsed() > MAX_GAP)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many pieces of this length, one after the other and all with one count, pass for one call.
    fn pieces_in_one_call(length: usize, finished_calls: Option<u64>) -> usize {
        let mut call = None;
        for count in 1.. {
            let piece = Piece { thread: 1, finished_calls, offset: (count * length) as u64, length };
            assert!(call.as_ref().is_none_or(|call: &WriteCall| call.is_continued_by(&piece)));
            call = WriteCall::after(call, piece);
            if call.is_none() {
                return count;
            }
        }
        unreachable!()
    }

    #[test]
    fn the_longest_writev_is_one_call_but_an_endless_run_is_not() {
        // 1024 buffers of two bytes that each lie on two pages come as 8 pieces.
        assert!((8..20).contains(&pieces_in_one_call(256, Some(7))));
        assert_eq!(pieces_in_one_call(PIECE, Some(7)), MAX_LENGTH.div_ceil(PIECE as u64) as usize);
        assert_eq!(pieces_in_one_call(255, Some(7)), 1);
        assert_eq!(pieces_in_one_call(PIECE - 1, None), 1);
    }
}
