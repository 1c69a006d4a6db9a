//! Staying awake for a moment after a request was answered, since the program's next one often follows at once.
//!
//! Waking a thread on an idle core takes longer than answering from the cache, above all in a virtual machine.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// Long enough for the program to wake up and make its next call.
const MAX_WAIT: Duration = Duration::from_micros(100);
/// Where polling does not pay, it is tried after one request in this many.
const MAX_BACKOFF: u32 = 256;

pub(super) struct BusyPoll {
    device: OwnedFd,
    /// After how many requests it is tried again if it fails now.
    backoff: u32,
    requests_to_skip: u32,
}

impl BusyPoll {
    pub fn new(device: OwnedFd) -> Self {
        Self { device, backoff: 0, requests_to_skip: 0 }
    }

    /// Returns once the kernel has another request, or after a short time.
    pub fn await_request(&mut self) {
        if self.requests_to_skip > 0 {
            self.requests_to_skip -= 1;
            return;
        }
        let began = Instant::now();
        while began.elapsed() < MAX_WAIT {
            if self.has_request() {
                self.backoff /= 2;
                return;
            }
        }
        // The program is computing, or needs this very core.
        self.requests_to_skip = self.backoff;
        self.backoff = (2 * self.backoff + 1).min(MAX_BACKOFF);
    }

    /// An error counts as a request, so that the read which follows meets it.
    fn has_request(&self) -> bool {
        let mut devices = [PollFd::new(&self.device, PollFlags::IN)];
        poll(&mut devices, Some(&Timespec::default())) != Ok(0)
    }
}
