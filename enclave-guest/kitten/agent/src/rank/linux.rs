//! The system calls of Linux on arm64 that a rank has. Any other fails with `ENOSYS`.

use libc::{AT_EMPTY_PATH, AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, EINVAL};

use super::load::STACK;
use super::memory::whole_pages;
use super::numbers as sys;
use super::outcome::{CallError, CallResult, End};
use super::process::Rank;
use crate::files::require;
use crate::pool::PAGE;

/// A rank is the only process of the only user.
const PROCESS: u64 = 1;
const USER: u64 = 1000;
const TMPFS: u64 = 0x0102_1994;

impl Rank {
    pub(super) fn call(&mut self, number: u64, arguments: [u64; 6]) -> CallResult {
        let [a, b, c, d, ..] = arguments;
        let has = |flags: u64, flag: i32| flags as i32 & flag != 0;
        let done = |outcome: Result<(), i32>| Ok(outcome.map(|()| 0)?);
        match number {
            sys::GETCWD => self.getcwd(a, b),
            sys::DUP => self.descriptors.duplicate(a, 0),
            sys::DUP3 => self.descriptors.replace(a, b),
            sys::FCNTL => self.fcntl(a, b as i32, c),
            sys::IOCTL => self.ioctl(a, b, c),
            // Nobody else has these files, and there is no disk.
            sys::FLOCK | sys::FSYNC | sys::FDATASYNC => done(self.descriptors.get(a).map(drop)),
            sys::MKDIRAT => done(self.mkdir(a, b, c as u32)),
            sys::UNLINKAT => done(self.unlink(a, b, has(c, AT_REMOVEDIR))),
            sys::SYMLINKAT => done(self.symlink(a, b, c)),
            // As on a file system without hard links.
            sys::LINKAT => Err(libc::EPERM.into()),
            sys::RENAMEAT => done(self.rename([a, b], [c, d])),
            sys::STATFS | sys::FSTATFS => done(self.statfs(b)),
            sys::TRUNCATE => done(self.find(libc::AT_FDCWD as u64, a, true).and_then(|file| self.resize(&file, b))),
            sys::FTRUNCATE => done(self.ftruncate(a, b)),
            sys::FACCESSAT => done(self.access(a, b, c as u32)),
            sys::CHDIR => done(self.chdir(a)),
            sys::FCHMOD => done(self.descriptors.inode(a).map(|file| file.borrow_mut().mode = b as u32 & 0o777)),
            sys::FCHMODAT => done(self.find(a, b, true).map(|file| file.borrow_mut().mode = c as u32 & 0o777)),
            sys::OPENAT => self.open(a, b, c as i32, d as u32),
            sys::CLOSE => done(self.descriptors.close(a)),
            sys::GETDENTS64 => self.list(a, b, c as usize),
            sys::LSEEK => self.seek(a, b as i64, c as i32),
            sys::READ => self.read(a, b, c, None),
            sys::WRITE => self.write(a, b, c, None),
            sys::READV => self.vectored(b, c, |rank, address, length| rank.read(a, address, length, None)),
            sys::WRITEV => self.vectored(b, c, |rank, address, length| rank.write(a, address, length, None)),
            sys::PREAD64 => self.read(a, b, c, Some(d)),
            sys::PWRITE64 => self.write(a, b, c, Some(d)),
            // Only as a way to sleep.
            sys::PSELECT6 if a == 0 && arguments[4] != 0 => self.sleep(arguments[4], None),
            sys::PPOLL => self.poll(a, b, c),
            sys::READLINKAT => self.readlink(a, b, c, d as usize),
            sys::NEWFSTATAT if has(d, AT_EMPTY_PATH) && self.memory.read_string(b)?.is_empty() => {
                done(self.fstat(a, c))
            }
            sys::NEWFSTATAT => {
                done(self.find(a, b, !has(d, AT_SYMLINK_NOFOLLOW)).and_then(|file| self.stat(Some(&file), c)))
            }
            sys::FSTAT => done(self.fstat(a, b)),

            sys::EXIT => Err(self.end_thread(a as u8)),
            sys::EXIT_GROUP => Err(CallError::Ended(End::Exit(a as u8))),
            sys::SET_TID_ADDRESS => {
                self.threads[0].id_address = a;
                Ok(self.threads[0].id.into())
            }
            sys::FUTEX => self.futex(a, b as i32, c as u32, d),
            sys::NANOSLEEP => self.sleep(a, None),
            sys::CLOCK_GETTIME => {
                done(self.time(a as i32).and_then(|now| self.give(b, &[now.as_secs(), now.subsec_nanos().into()])))
            }
            sys::CLOCK_GETRES => done(self.time(a as i32).and_then(|_| self.give(b, &[0, 1]))),
            sys::CLOCK_NANOSLEEP => self.sleep(c, has(b, libc::TIMER_ABSTIME).then_some(a as i32)),
            // There is one process on one core, and no signal handler ever runs.
            sys::SET_ROBUST_LIST | sys::SCHED_SETAFFINITY | sys::SIGALTSTACK => Ok(0),
            // The only core has the number 0.
            sys::SCHED_GETAFFINITY => Ok(self.give(c, &[1]).map(|()| 8)?),
            sys::GETCPU => {
                done([a, b].into_iter().filter(|&at| at != 0).try_for_each(|at| self.memory.write(at, &[0; 4])))
            }
            sys::SCHED_YIELD => self.give_way(),
            sys::KILL | sys::TKILL => self.signal(b as i32).map_or(Ok(0), |end| Err(CallError::Ended(end))),
            sys::TGKILL => self.signal(c as i32).map_or(Ok(0), |end| Err(CallError::Ended(end))),
            sys::RT_SIGACTION => done(self.sigaction(a, b, c)),
            sys::RT_SIGPROCMASK => done(self.give(c, &[0])),
            sys::TIMES => done(self.give(a, &[self.ticks(), 0, 0, 0])).map(|_| self.ticks()),
            sys::UNAME => done(self.uname(a)),
            sys::GETRUSAGE => done(self.usage(b)),
            sys::UMASK => Ok(std::mem::replace(&mut self.umask, a as u32 & 0o777).into()),
            sys::GETTIMEOFDAY => {
                done(self.time(0).and_then(|now| self.give(a, &[now.as_secs(), now.subsec_micros().into()])))
            }
            sys::GETPID | sys::GETPPID => Ok(PROCESS),
            sys::GETUID | sys::GETEUID | sys::GETGID | sys::GETEGID => Ok(USER),
            sys::GETTID => Ok(self.threads[0].id.into()),
            sys::SYSINFO => done(self.system(a)),
            sys::SOCKET | sys::SOCKETPAIR => Err(libc::EAFNOSUPPORT.into()),
            sys::CLONE => self.clone_thread(arguments),
            sys::PRLIMIT64 => done(self.limits(b, d)),
            sys::GETRANDOM => {
                Ok(self.memory.write(a, &secmpi_wire::random::<256>()[..b.min(256) as usize]).map(|()| b.min(256))?)
            }

            sys::BRK => Ok(self.move_break(a)),
            sys::MUNMAP => done(whole_pages(a, b).and_then(|range| self.memory.unmap(range))),
            sys::MMAP => self.mmap(arguments),
            sys::MPROTECT => done(whole_pages(a, b).and_then(|range| self.memory.protect(range, c as i32 & 7))),
            sys::MADVISE if c as i32 == libc::MADV_DONTNEED => {
                done(whole_pages(a, b).and_then(|range| self.memory.clear(range)))
            }
            // There is no swap, no dump and no fork.
            sys::MLOCK | sys::MUNLOCK | sys::MADVISE => Ok(0),
            _ => self.network_call(number, a, b),
        }
    }

    /// Fills in what the caller may do without.
    pub(super) fn give(&mut self, address: u64, words: &[u64]) -> Result<(), i32> {
        if address == 0 { Ok(()) } else { self.memory.write_words(address, words) }
    }

    fn ticks(&self) -> u64 {
        self.started.elapsed().as_millis() as u64 / 10
    }

    fn sigaction(&mut self, number: u64, new: u64, old: u64) -> Result<(), i32> {
        require((1..=64).contains(&number) && (new == 0 || number != libc::SIGKILL as u64), EINVAL)?;
        if new != 0 {
            let ([handler], bit) = (self.memory.read_words(new)?, 1 << (number - 1));
            self.caught = if handler == 0 { self.caught & !bit } else { self.caught | bit };
        }
        self.give(old, &[0; 4])
    }

    /// glibc refuses to start on anything older than Linux 3.7.
    fn uname(&mut self, address: u64) -> Result<(), i32> {
        let fields = ["Kitten", &self.outside.name, "6.1.0", "secmpi", "aarch64", ""];
        let padded = |text: &str| Vec::from_iter(text.bytes().take(64).chain([0; 65]).take(65));
        self.memory.write(address, &fields.map(padded).concat())
    }

    fn usage(&mut self, address: u64) -> Result<(), i32> {
        let (mut words, time) = ([0; 18], self.started.elapsed());
        (words[0], words[1]) = (time.as_secs(), time.subsec_micros().into());
        self.give(address, &words)
    }

    fn system(&mut self, address: u64) -> Result<(), i32> {
        let (up, pool) = (self.started.elapsed().as_secs(), self.vm.pool);
        self.give(address, &[up, 0, 0, 0, pool.total_bytes(), pool.free_bytes(), 0, 0, 0, 0, 1, 0, 0, 1])
    }

    fn statfs(&mut self, address: u64) -> Result<(), i32> {
        let (page, pool) = (PAGE as u64, self.vm.pool);
        let (all, free) = (pool.total_bytes() / page, pool.free_bytes() / page);
        self.give(address, &[TMPFS, page, all, free, free, 0, 0, 0, 255, page, 0, 0, 0, 0, 0])
    }

    fn limits(&mut self, kind: u64, old: u64) -> Result<(), i32> {
        let limit = match kind as _ {
            libc::RLIMIT_STACK => STACK,
            libc::RLIMIT_NOFILE => super::descriptors::MAX_DESCRIPTORS as u64,
            _ => u64::MAX,
        };
        self.give(old, &[limit; 2])
    }

    /// Gives the heap's end, which stays if it cannot be moved.
    fn move_break(&mut self, wanted: u64) -> u64 {
        let [old, new] = [self.heap.1, wanted].map(|end| end.checked_next_multiple_of(PAGE as u64).unwrap_or(0));
        let has_moved = match new.cmp(&old) {
            _ if wanted < self.heap.0 || new > 1 << 38 => false,
            std::cmp::Ordering::Less => self.memory.unmap(new..old).is_ok(),
            std::cmp::Ordering::Equal => true,
            _ => {
                self.memory.is_free(&(old..new))
                    && self.memory.map(old..new, libc::PROT_READ | libc::PROT_WRITE).is_ok()
            }
        };
        self.heap.1 = if has_moved { wanted } else { self.heap.1 };
        self.heap.1
    }

    /// A file's mapping is a copy, so one through which the file would change is refused.
    fn mmap(&mut self, [address, length, protection, flags, descriptor, offset]: [u64; 6]) -> CallResult {
        let (has, protection) = (|flag: i32| flags as i32 & flag != 0, protection as i32 & 7);
        let range = if has(libc::MAP_FIXED) { whole_pages(address, length) } else { self.memory.find_room(length) }?;
        if has(libc::MAP_ANONYMOUS) {
            return Ok(self.memory.map(range.clone(), protection).map(|()| range.start)?);
        }
        self.descriptors.inode(descriptor)?;
        require(!has(libc::MAP_SHARED) || protection & libc::PROT_WRITE == 0, libc::ENODEV)?;
        self.memory.map(range.clone(), libc::PROT_WRITE)?;
        self.read(descriptor, range.start, length, Some(offset))?;
        Ok(self.memory.protect(range.clone(), protection).map(|()| range.start)?)
    }
}
