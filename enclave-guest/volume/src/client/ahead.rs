//! Reading ahead of a program that reads a file in order. The kernel's own window is only 128 KiB.

use std::collections::BTreeMap;
use std::io::IoSlice;
use std::ops::RangeInclusive;
use std::sync::Arc;

use fuser::ReplyData;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::messages::Time;

pub(super) const WINDOW: u64 = 1 << 20;
/// The most windows ahead of one reader.
const DEPTH: u64 = 6;
/// The most windows on one node.
pub(super) const MAX_WINDOWS: usize = 64;
/// After so many bytes in a row, more are likely to be wanted.
const RUN: u64 = 512 << 10;

struct Window {
    /// With the file's version when they came. `None` while they are on their way.
    data: Option<(Time, Vec<u8>)>,
    _room: OwnedSemaphorePermit,
}

pub(super) struct Read {
    pub offset: u64,
    pub size: u32,
    pub reply: ReplyData,
}

#[derive(Default)]
pub(super) struct Ahead {
    /// Where the present run of reads began, and how far it has come.
    run: (u64, u64),
    windows: BTreeMap<u64, Window>,
    waiting: Vec<Read>,
}

impl Read {
    fn windows(&self) -> RangeInclusive<u64> {
        self.offset / WINDOW..=(self.offset + u64::from(self.size.max(1)) - 1) / WINDOW
    }
}

impl Ahead {
    /// Takes a read of a file of this `size`, and returns the windows to ask for.
    pub fn add(&mut self, read: Read, size: u64, room: &Arc<Semaphore>) -> Vec<u64> {
        let (first, end) = (*read.windows().start(), read.offset + u64::from(read.size));
        let is_in_order = read.offset.abs_diff(self.run.1) <= RUN / 2;
        self.run = if is_in_order { (self.run.0, self.run.1.max(end)) } else { (read.offset, end) };
        self.waiting.push(read);
        self.windows.retain(|index, window| window.data.is_none() || (first..=first + DEPTH).contains(index));
        let length = self.run.1 - self.run.0;
        let last = if length < RUN { 0 } else { (first + 1 + (length / RUN).min(DEPTH)).min(size.div_ceil(WINDOW)) };
        let missing = (first..last).filter(|index| !self.windows.contains_key(index));
        let wanted: Vec<_> = missing.map_while(|index| Some((index, room.clone().try_acquire_owned().ok()?))).collect();
        let indices = wanted.iter().map(|(index, _)| *index).collect();
        self.windows.extend(wanted.into_iter().map(|(index, _room)| (index, Window { data: None, _room })));
        indices
    }

    pub fn arrived(&mut self, index: u64, data: Option<(Time, Vec<u8>)>) {
        match data {
            Some(data) => _ = self.windows.entry(index).and_modify(|window| window.data = Some(data)),
            None => drop(self.windows.remove(&index)),
        }
    }

    /// Answers the reads that it can from windows of this `version`, and returns those that it never will.
    pub fn serve(&mut self, version: Time) -> Vec<Read> {
        // The end of a file is never taken from a window, since the kernel would cut the file there.
        let is_good = |(of, data): &(Time, Vec<u8>)| *of == version && !data.is_empty();
        self.windows.retain(|_, window| window.data.as_ref().is_none_or(is_good));
        let mut unserved = Vec::new();
        for read in std::mem::take(&mut self.waiting) {
            let Some(windows) = read.windows().map(|index| self.windows.get(&index)).collect::<Option<Vec<_>>>() else {
                unserved.push(read);
                continue;
            };
            let Some(parts) = windows.iter().map(|window| Some(&window.data.as_ref()?.1)).collect::<Option<Vec<_>>>()
            else {
                self.waiting.push(read);
                continue;
            };
            let (mut skip, mut left, mut slices) = ((read.offset % WINDOW) as usize, read.size as usize, Vec::new());
            for part in parts {
                let rest = part.get(std::mem::take(&mut skip)..).unwrap_or_default();
                slices.push(IoSlice::new(&rest[..left.min(rest.len())]));
                left -= left.min(rest.len());
            }
            if left == 0 { read.reply.data_vectored(&slices) } else { unserved.push(read) }
        }
        unserved
    }
}
