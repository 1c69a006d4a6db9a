//! The directories in which this node makes new files without waiting for the server.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use crate::messages::{Ino, Time};

/// A directory in which no file was made for this long is returned, so that nobody has to ask for it.
const MAX_IDLE: Duration = Duration::from_secs(1);

struct Delegation {
    numbers: Range<Ino>,
    /// The server's clock when it sent the delegation, and this node's when that came.
    clocks: (Time, Instant),
    last_used: Instant,
}

#[derive(Default)]
pub(super) struct Delegations {
    held: HashMap<Ino, Delegation>,
    /// For each directory, how many of its new files the server has yet to confirm.
    unconfirmed: HashMap<Ino, usize>,
}

impl Delegations {
    pub fn add(&mut self, directory: Ino, numbers: Range<Ino>, server_time: Time) {
        let now = Instant::now();
        self.held.insert(directory, Delegation { numbers, clocks: (server_time, now), last_used: now });
    }

    /// Returns whether this node had the directory.
    pub fn remove(&mut self, directory: Ino) -> bool {
        self.held.remove(&directory).is_some()
    }

    pub fn is_used_up(&self, directory: Ino) -> bool {
        self.held.get(&directory).is_some_and(|delegation| delegation.numbers.is_empty())
    }

    pub fn idle(&self) -> Vec<Ino> {
        let idle = self.held.iter().filter(|(_, delegation)| delegation.last_used.elapsed() > MAX_IDLE);
        idle.map(|(&directory, _)| directory).collect()
    }

    /// A number for a new file, and a time that the server's clock has passed.
    pub fn begin_file(&mut self, directory: Ino) -> Option<(Ino, Time)> {
        let delegation = self.held.get_mut(&directory)?;
        let ino = delegation.numbers.next()?;
        delegation.last_used = Instant::now();
        *self.unconfirmed.entry(directory).or_default() += 1;
        let (Time(server_time), received) = delegation.clocks;
        Some((ino, Time(server_time + received.elapsed().as_nanos() as i128)))
    }

    pub fn confirm_file(&mut self, directory: Ino) {
        match self.unconfirmed.get_mut(&directory) {
            Some(count) if *count > 1 => *count -= 1,
            _ => _ = self.unconfirmed.remove(&directory),
        }
    }

    /// Whether what the server says of this directory is behind what has happened in it.
    pub fn is_ahead_in(&self, directory: Ino) -> bool {
        self.unconfirmed.contains_key(&directory)
    }
}
