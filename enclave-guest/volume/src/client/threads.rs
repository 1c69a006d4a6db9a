//! The job's threads, as its own `/proc` shows them.

use std::fs::File;
use std::io::Read;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use lru::LruCache;
use rustix::fs::{Mode, OFlags, openat};

/// In the flags of a thread that a signal is ending.
const PF_SIGNALED: u64 = 0x400;
/// The places of its flags and its pending signals in `stat`, after its name.
const FLAGS: usize = 6;
const PENDING: usize = 28;
/// A thread that has sent a request is about to sleep. It is given this long to get there.
const MAX_TIME_TO_SLEEP: Duration = Duration::from_secs(1);
const SLEEP_POLL: Duration = Duration::from_micros(100);
const MAX_OPEN_FILES: NonZeroUsize = NonZeroUsize::new(64).unwrap();

pub(super) struct Threads {
    proc: OwnedFd,
    /// The `io` files of the threads that wrote last, since each write needs a look at one.
    io_files: LruCache<u32, File>,
}

fn read_write_count(io_file: &File) -> Option<u64> {
    let mut text = [0; 256];
    let length = io_file.read_at(&mut text, 0).ok()?;
    str::from_utf8(&text[..length]).ok()?.lines().find_map(|line| line.strip_prefix("syscw: "))?.parse().ok()
}

impl Threads {
    pub fn new(proc: OwnedFd) -> Self {
        Self { proc, io_files: LruCache::new(MAX_OPEN_FILES) }
    }

    /// How many of a thread's `write` calls have returned. `None` if it has ended, or Linux does not say.
    pub fn finished_writes(&mut self, id: u32) -> Option<u64> {
        if let Some(count) = self.io_files.get(&id).and_then(read_write_count) {
            return Some(count);
        }
        // The file at the top counts for the whole process.
        let io_file = openat(&self.proc, format!("{id}/task/{id}/io"), OFlags::CLOEXEC, Mode::empty()).ok()?.into();
        let count = read_write_count(&io_file);
        self.io_files.put(id, io_file);
        count
    }

    /// The length of the `write` or `pwrite` in which a thread waits. `None` for another call, or if Linux does not say.
    pub fn length_of_write(&self, id: u32) -> Option<u64> {
        let began = Instant::now();
        let call = loop {
            let file = openat(&self.proc, format!("{id}/syscall"), OFlags::CLOEXEC, Mode::empty()).ok()?;
            let call = std::io::read_to_string(File::from(file)).ok()?;
            if !call.starts_with("running") || began.elapsed() > MAX_TIME_TO_SLEEP {
                break call;
            }
            std::thread::sleep(SLEEP_POLL);
        };
        // The call's number is followed by its arguments: the descriptor, the buffer and the length.
        let mut fields = call.split(' ');
        let number: libc::c_long = fields.next()?.parse().ok()?;
        let length = u64::from_str_radix(fields.nth(2)?.strip_prefix("0x")?, 16).ok()?;
        [libc::SYS_write, libc::SYS_pwrite64].contains(&number).then_some(length)
    }

    /// The kernel does not say that it has given a write up, so this is the only sign.
    pub fn is_being_killed(&self, id: u32) -> bool {
        let look = || {
            let file = openat(&self.proc, format!("{id}/stat"), OFlags::CLOEXEC, Mode::empty()).ok()?;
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
