//! What the owner is told of a transfer.

use std::cell::Cell;
use std::io::IsTerminal;
use std::time::Duration;

use secmpi_proto::text::{self, counted};
use tokio::time::Instant;

use crate::file::File;

/// Says how far a long transfer has come: often on a terminal, seldom in a log.
pub struct Progress<'a> {
    note: &'a dyn Fn(&str),
    what: &'static str,
    total: u64,
    done: Cell<u64>,
    shown: Cell<Instant>,
    pause: Duration,
}

impl<'a> Progress<'a> {
    pub fn new(note: &'a dyn Fn(&str), what: &'static str, total: u64) -> Self {
        let pause = Duration::from_secs(if std::io::stderr().is_terminal() { 2 } else { 10 });
        Self { note, what, total, done: Cell::new(0), shown: Cell::new(Instant::now()), pause }
    }

    pub fn add(&self, bytes: u64) {
        let done = self.done.get() + bytes;
        self.done.set(done);
        if self.shown.get().elapsed() >= self.pause {
            self.shown.set(Instant::now());
            let total = self.total.max(done).max(1);
            (self.note)(&format!(
                "{}: {} of {} ({}%)",
                self.what,
                text::size(done),
                text::size(total),
                done * 100 / total
            ));
        }
    }
}

pub fn summary(files: &[File]) -> String {
    let bytes = files.iter().map(|file| file.size).sum();
    format!("{}, {}", counted(files.len(), "file"), text::size(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_long_transfer_is_shown_against_its_total() {
        let shown = std::cell::RefCell::new(Vec::new());
        let note = |line: &str| shown.borrow_mut().push(line.to_owned());
        let progress = Progress::new(&note, "staging out", 2 << 30);
        progress.add(500 << 20);
        tokio::time::advance(Duration::from_secs(10)).await;
        progress.add(12 << 20);
        progress.add(1);
        assert_eq!(*shown.borrow(), ["staging out: 512 MiB of 2 GiB (25%)"]);
    }
}
