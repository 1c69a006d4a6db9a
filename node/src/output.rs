//! The program's output, kept in the first node's memory.
//!
//! A piece is dropped only after the job's driver has shown it. When there is no room, the program waits instead.
//! Other commands read along, and never slow the program down.

use std::collections::{HashMap, VecDeque};

use secmpi_proto::control::Follow;
use secmpi_proto::stdio::LogEntry;

use crate::commands::CommandId;

/// How far an attached program may run ahead of its driver, as it would be held up by a slow pipe.
const MAX_AHEAD: u64 = 2 << 20;
/// Of output that was shown, an attached job keeps this share of its limit, for `secmpi logs`.
const HISTORY_SHARE: u64 = 16;
/// What keeping a piece costs beyond its bytes.
const OVERHEAD: u64 = 64;

/// A place in the output: how many pieces and bytes come before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pieces: u64,
    bytes: u64,
}

impl Position {
    fn after(self, piece: &LogEntry) -> Self {
        let length = match piece {
            LogEntry::Stdout(data) | LogEntry::Stderr(data) => data.0.len() as u64,
            LogEntry::Skipped(_) | LogEntry::End => 0,
        };
        Self { pieces: self.pieces + 1, bytes: self.bytes + length }
    }

    /// The memory that the pieces from here to `end` take.
    fn cost_until(self, end: Self) -> u64 {
        (end.bytes - self.bytes) + (end.pieces - self.pieces) * OVERHEAD
    }
}

/// One reader's way through the output.
#[derive(Debug)]
pub struct Cursor {
    next: Position,
    /// Bytes before `next` that the reader has not had, and has not been told of.
    skipped: u64,
    /// Where the reader stops, if not at the program's end.
    end: Option<Position>,
}

impl Cursor {
    pub fn position(&self) -> Position {
        self.next
    }
}

pub struct OutputLog {
    pieces: VecDeque<LogEntry>,
    /// The start of the oldest piece that is kept, the end of what a driver has shown, and the end of the newest piece.
    oldest: Position,
    shown: Position,
    newest: Position,
    /// How far each reader has come. While there is room, what one of them still needs is kept.
    readers: HashMap<CommandId, Position>,
    limit: u64,
    is_detached: bool,
    is_complete: bool,
    /// The program has ended, so only what its pipes hold is still to come.
    takes_the_rest: bool,
}

impl OutputLog {
    /// `limit` is the most memory that the output may take.
    pub fn new(limit: u64) -> Self {
        Self {
            pieces: VecDeque::new(),
            oldest: Position::default(),
            shown: Position::default(),
            newest: Position::default(),
            readers: HashMap::new(),
            limit,
            is_detached: false,
            is_complete: false,
            takes_the_rest: false,
        }
    }

    /// From now on all that fits is kept, and no driver slows the program down.
    pub fn detach(&mut self) {
        self.is_detached = true;
    }

    /// The program has ended. Its last output is kept even if no reader makes room for it.
    pub fn take_the_rest(&mut self) {
        self.takes_the_rest = true;
    }

    /// Whether only a reader can let the program go on.
    pub fn is_full(&self) -> bool {
        self.shown.cost_until(self.newest) >= self.limit
    }

    /// Whether the program may write more, given the job's present driver.
    pub fn has_room(&self, driver: Option<CommandId>) -> bool {
        let sets_the_pace = !self.is_detached && driver.is_some_and(|driver| self.readers.contains_key(&driver));
        let is_far_ahead = self.shown.cost_until(self.newest) >= MAX_AHEAD;
        self.takes_the_rest || !(self.is_full() || sets_the_pace && is_far_ahead)
    }

    pub fn push(&mut self, piece: LogEntry) {
        self.newest = self.newest.after(&piece);
        self.pieces.push_back(piece);
        self.trim();
    }

    /// No piece will follow.
    pub fn complete(&mut self) {
        self.is_complete = true;
    }

    pub fn add_reader(&mut self, reader: CommandId, from: Follow) -> Cursor {
        let next = if from == Follow::Unshown && !self.is_detached { self.shown } else { self.oldest };
        self.readers.insert(reader, next);
        Cursor { next, skipped: next.bytes, end: (from == Follow::SoFar).then_some(self.newest) }
    }

    pub fn remove_reader(&mut self, reader: CommandId) {
        self.readers.remove(&reader);
        self.trim();
    }

    /// The next entry for a reader, or `None` if it has to wait for the program.
    pub fn read(&self, cursor: &mut Cursor) -> Option<LogEntry> {
        if cursor.next < self.oldest {
            cursor.skipped += self.oldest.bytes - cursor.next.bytes;
            cursor.next = self.oldest;
        }
        if cursor.skipped > 0 {
            return Some(LogEntry::Skipped(std::mem::take(&mut cursor.skipped)));
        }
        if cursor.end.is_some_and(|end| cursor.next >= end) {
            return Some(LogEntry::End);
        }
        let Some(piece) = self.pieces.get((cursor.next.pieces - self.oldest.pieces) as usize) else {
            return self.is_complete.then_some(LogEntry::End);
        };
        cursor.next = cursor.next.after(piece);
        Some(piece.clone())
    }

    /// A reader has shown all up to `position`. Only the driver's word lets a piece be dropped.
    pub fn acknowledge(&mut self, reader: CommandId, position: Position, is_driver: bool) {
        self.readers.insert(reader, position);
        if is_driver {
            self.shown = self.shown.max(position);
        }
        self.trim();
    }

    fn trim(&mut self) {
        let history = if self.is_detached { self.limit } else { self.limit / HISTORY_SHARE };
        let slowest_reader = self.readers.values().min().copied().unwrap_or(self.newest);
        while self.oldest < self.shown {
            let needs_room = self.oldest.cost_until(self.newest) >= self.limit;
            let is_unwanted = self.oldest < slowest_reader && self.oldest.cost_until(self.shown) > history;
            if !needs_room && !is_unwanted {
                return;
            }
            let dropped = self.pieces.pop_front().expect("a piece lies between the oldest and the newest position");
            self.oldest = self.oldest.after(&dropped);
        }
    }
}

#[cfg(test)]
mod tests {
    use secmpi_proto::stdio::Bytes;

    use super::*;

    const MIB: u64 = 1 << 20;
    const DRIVER: CommandId = CommandId(1);
    const WATCHER: CommandId = CommandId(2);

    /// Returns how many pieces of 1 MiB there was room for.
    fn fill(log: &mut OutputLog, driver: Option<CommandId>) -> usize {
        let mut count = 0;
        while log.has_room(driver) {
            log.push(LogEntry::Stdout(Bytes(vec![0; MIB as usize])));
            count += 1;
        }
        count
    }

    fn show(log: &mut OutputLog, reader: CommandId, cursor: &mut Cursor, pieces: usize) {
        for _ in 0..pieces {
            assert!(matches!(log.read(cursor), Some(LogEntry::Stdout(_))));
            log.acknowledge(reader, cursor.position(), reader == DRIVER);
        }
    }

    #[test]
    fn only_what_the_driver_has_shown_makes_room() {
        let mut log = OutputLog::new(32 * MIB);
        assert_eq!(fill(&mut log, None), 32);
        let mut watcher = log.add_reader(WATCHER, Follow::All);
        show(&mut log, WATCHER, &mut watcher, 32);
        assert!(log.is_full());

        let mut driver = log.add_reader(DRIVER, Follow::Unshown);
        show(&mut log, DRIVER, &mut driver, 10);
        assert_eq!(fill(&mut log, None), 10);
        show(&mut log, DRIVER, &mut driver, 32);
    }

    #[test]
    fn only_the_driver_of_an_attached_job_sets_the_pace() {
        for (reader, is_detached, pieces) in [(DRIVER, false, 2), (DRIVER, true, 32), (WATCHER, false, 32)] {
            let mut log = OutputLog::new(32 * MIB);
            if is_detached {
                log.detach();
            }
            log.add_reader(reader, Follow::Unshown);
            assert_eq!(fill(&mut log, Some(DRIVER)), pieces);
        }
    }

    #[test]
    fn a_watcher_that_falls_behind_is_told_what_it_missed() {
        let mut log = OutputLog::new(32 * MIB);
        let mut watcher = log.add_reader(WATCHER, Follow::All);
        let mut driver = log.add_reader(DRIVER, Follow::Unshown);
        for _ in 0..20 {
            assert_eq!(fill(&mut log, Some(DRIVER)), 2);
            show(&mut log, DRIVER, &mut driver, 2);
        }
        assert!(matches!(log.read(&mut watcher), Some(LogEntry::Skipped(bytes)) if bytes == 9 * MIB));
        show(&mut log, WATCHER, &mut watcher, 31);
        assert!(log.read(&mut watcher).is_none());
    }

    #[test]
    fn a_reader_of_the_output_so_far_does_not_wait_for_more() {
        let mut log = OutputLog::new(MIB);
        log.push(LogEntry::Stdout(Bytes(b"one".into())));
        let mut cursor = log.add_reader(WATCHER, Follow::SoFar);
        log.push(LogEntry::Stdout(Bytes(b"two".into())));
        show(&mut log, WATCHER, &mut cursor, 1);
        assert!(matches!(log.read(&mut cursor), Some(LogEntry::End)));
    }
}
