//! The job's threads, as its own `/proc` shows them.

use std::fs::File;
use std::io::Read;
use std::os::fd::OwnedFd;

use rustix::fs::{Mode, OFlags, openat};

/// In the flags of a thread that a signal is ending.
const PF_SIGNALED: u64 = 0x400;
/// The places of its flags and its pending signals in `stat`, after its name.
const FLAGS: usize = 6;
const PENDING: usize = 28;

pub(super) struct Threads(pub OwnedFd);

impl Threads {
    /// The kernel does not say that it has given a write up, so this is the only sign.
    pub fn is_being_killed(&self, id: u32) -> bool {
        let look = || {
            let file = openat(&self.0, format!("{id}/stat"), OFlags::CLOEXEC, Mode::empty()).ok()?;
            let mut stat = Vec::new();
            File::from(file).read_to_end(&mut stat).ok()?;
            let stat = String::from_utf8_lossy(&stat);
            let field = |index| stat.rsplit_once(") ")?.1.split(' ').nth(index)?.parse::<u64>().ok();
            // Whatever signal ends a process, each of its threads gets `SIGKILL`.
            Some(field(FLAGS)? & PF_SIGNALED != 0 || field(PENDING)? & 1 << (libc::SIGKILL - 1) != 0)
        };
        look().unwrap_or(false)
    }
}
