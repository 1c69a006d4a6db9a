//! The program's output, kept in memory until the owner has shown it. None is dropped: the program waits instead.

use std::collections::VecDeque;
use std::io;

use secmpi_proto::control::Output;
use secmpi_proto::frame::{receive, send};
use tokio::sync::watch;

use crate::pipe::{Health, Pipe};
use crate::streams::{Stream, reply};

/// The most that is usually kept for an owner who is away.
const MAX_KEPT: usize = 256 << 20;
/// How far the program may run ahead of an owner who is there, as it would be held up by a slow pipe.
const MAX_AHEAD: usize = 2 << 20;

pub struct Log(watch::Sender<Kept>);

#[derive(Default)]
struct Kept {
    pieces: VecDeque<Output>,
    /// The number of pieces that were dropped from the front, all of them shown.
    dropped: usize,
    /// The number of pieces that were shown.
    shown: usize,
    bytes: usize,
    limit: usize,
    /// What was shown is kept too while there is room, and no reader slows the program.
    is_detached: bool,
    readers: usize,
}

fn size(piece: &Output) -> usize {
    match piece {
        Output::Stdout(data) | Output::Stderr(data) => 2 * size_of::<Output>() + data.0.len(),
        Output::Exit(_) => 0,
    }
}

impl Kept {
    fn has_room(&self) -> bool {
        self.bytes < if self.readers > 0 && !self.is_detached { MAX_AHEAD } else { self.limit }
    }

    fn trim(&mut self) {
        while self.dropped < self.shown && !(self.is_detached && self.has_room()) {
            self.bytes -= self.pieces.pop_front().as_ref().map_or(0, size);
            self.dropped += 1;
        }
    }

    fn push(&mut self, piece: Output) {
        self.bytes += size(&piece);
        self.pieces.push_back(piece);
        self.trim();
    }

    /// The end is never counted as shown, so that every reader comes to it.
    fn mark_shown(&mut self, count: usize) {
        let is_output = |piece: &&Output| !matches!(piece, Output::Exit(_));
        if count > self.shown && self.pieces.get(count - 1 - self.dropped).filter(is_output).is_some() {
            self.shown = count;
            self.trim();
        }
    }
}

/// A reader that is there, for as long as this lives.
struct Present<'a>(&'a Log);

impl Drop for Present<'_> {
    fn drop(&mut self) {
        self.0.0.send_modify(|kept| kept.readers -= 1);
    }
}

impl Default for Log {
    fn default() -> Self {
        Self::keeping(MAX_KEPT)
    }
}

impl Log {
    pub fn keeping(limit: usize) -> Self {
        Self(watch::Sender::new(Kept { limit, ..Kept::default() }))
    }

    pub fn keep_what_was_shown(&self) {
        self.0.send_modify(|kept| kept.is_detached = true);
    }

    pub fn is_full(&self) -> bool {
        let kept = self.0.borrow();
        kept.bytes >= kept.limit
    }

    pub async fn push(&self, piece: Output) {
        let _ = self.0.subscribe().wait_for(Kept::has_room).await;
        self.0.send_modify(|kept| kept.push(piece));
    }

    /// Sends the kept output and whatever follows it, and learns what was shown, until the owner ends the stream.
    pub async fn follow(&self, mut stream: Stream, owner: &Pipe) -> io::Result<()> {
        let start = self.0.borrow().dropped;
        reply(&mut stream, io::Result::Ok(start == 0)).await?;
        let (mut from_owner, mut to_owner) = tokio::io::split(stream);
        let feed = async {
            let mut kept = self.0.subscribe();
            for position in start.. {
                let piece = |kept: &Kept| kept.pieces.get(position.checked_sub(kept.dropped)?).cloned();
                let next = piece(
                    &*kept
                        .wait_for(|kept| position < kept.dropped + kept.pieces.len())
                        .await
                        .map_err(io::Error::other)?,
                );
                let Some(next) = next else { break };
                send(&mut to_owner, &next).await?;
            }
            Ok(())
        };
        let count = async {
            let mut shown = start;
            while receive::<()>(&mut from_owner).await.is_ok() {
                shown += 1;
                self.0.send_modify(|kept| kept.mark_shown(shown));
            }
        };
        let attend = async {
            while owner.until(|health| *health == Health::Up).await.is_ok() {
                self.0.send_modify(|kept| kept.readers += 1);
                let _present = Present(self);
                let _ = owner.until(|health| *health != Health::Up).await;
            }
        };
        // What the owner said before it left must still be counted.
        tokio::select! {
            biased;
            () = count => Ok(()),
            (fed, ()) = async { tokio::join!(feed, attend) } => fed,
        }
    }
}

#[cfg(test)]
mod tests {
    use secmpi_proto::control::Bytes;

    use super::*;

    fn filled(mut kept: Kept) -> Kept {
        kept.limit = MAX_KEPT;
        while kept.has_room() {
            kept.push(Output::Stdout(Bytes(vec![0; 1 << 20])));
        }
        kept
    }

    #[test]
    fn only_what_was_shown_makes_room() {
        for is_detached in [false, true] {
            let mut kept = filled(Kept { is_detached, ..Kept::default() });
            assert_eq!((kept.pieces.len(), kept.dropped), (256, 0));
            kept.mark_shown(10);
            assert!(kept.has_room());
            assert_eq!(kept.dropped, if is_detached { 1 } else { 10 });
            assert_eq!(filled(kept).dropped, 10);
        }
    }

    #[test]
    fn a_reader_that_is_there_holds_up_an_attached_program_alone() {
        let pieces = |is_detached| filled(Kept { is_detached, readers: 1, ..Kept::default() }).pieces.len();
        assert_eq!((pieces(false), pieces(true)), (2, 256));
    }
}
