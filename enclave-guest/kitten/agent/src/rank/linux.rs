//! The system calls of Linux on arm64 that a rank has. Any other fails with `ENOSYS`.

use libc::{AT_EMPTY_PATH, AT_REMOVEDIR, AT_SYMLINK_NOFOLLOW, EINVAL};

use super::load::STACK;
use super::memory::whole_pages;
use super::{Answer, End, Halt, Rank};
use crate::files::require;
use crate::pool::PAGE;

/// A rank is the only process of the only user.
const PROCESS: u64 = 1;
const USER: u64 = 1000;
const TMPFS: u64 = 0x0102_1994;

impl Rank {
    pub(super) fn call(&mut self, number: u64, arguments: [u64; 6]) -> Answer {
        let [a, b, c, d, ..] = arguments;
        let has = |flags: u64, flag: i32| flags as i32 & flag != 0;
        let done = |outcome: Result<(), i32>| Ok(outcome.map(|()| 0)?);
        match number {
            17 => self.getcwd(a, b),
            23 => self.descriptors.duplicate(a, 0),
            24 => self.descriptors.replace(a, b),
            25 => self.fcntl(a, b as i32, c),
            29 => self.ioctl(a, b, c),
            // flock, fsync and fdatasync: nobody else has these files, and there is no disk.
            32 | 82 | 83 => done(self.descriptors.get(a).map(drop)),
            34 => done(self.mkdir(a, b, c as u32)),
            35 => done(self.unlink(a, b, has(c, AT_REMOVEDIR))),
            36 => done(self.symlink(a, b, c)),
            // linkat: as on a file system without hard links.
            37 => Err(libc::EPERM.into()),
            38 => done(self.rename([a, b], [c, d])),
            43 | 44 => done(self.statfs(b)),
            45 => done(self.find(libc::AT_FDCWD as u64, a, true).and_then(|file| self.resize(&file, b))),
            46 => done(self.ftruncate(a, b)),
            48 => done(self.access(a, b, c as u32)),
            49 => done(self.chdir(a)),
            52 => done(self.descriptors.inode(a).map(|file| file.borrow_mut().mode = b as u32 & 0o777)),
            53 => done(self.find(a, b, true).map(|file| file.borrow_mut().mode = c as u32 & 0o777)),
            56 => self.open(a, b, c as i32, d as u32),
            57 => done(self.descriptors.close(a)),
            61 => self.list(a, b, c as usize),
            62 => self.seek(a, b as i64, c as i32),
            63 => self.read(a, b, c, None),
            64 => self.write(a, b, c, None),
            65 => self.vectored(b, c, |rank, address, length| rank.read(a, address, length, None)),
            66 => self.vectored(b, c, |rank, address, length| rank.write(a, address, length, None)),
            67 => self.read(a, b, c, Some(d)),
            68 => self.write(a, b, c, Some(d)),
            // pselect6, as a way to sleep.
            72 if a == 0 && arguments[4] != 0 => self.sleep(arguments[4], None),
            73 => self.poll(a, b, c),
            78 => self.readlink(a, b, c, d as usize),
            79 if has(d, AT_EMPTY_PATH) && self.memory.read_string(b)?.is_empty() => done(self.fstat(a, c)),
            79 => done(self.find(a, b, !has(d, AT_SYMLINK_NOFOLLOW)).and_then(|file| self.stat(Some(&file), c))),
            80 => done(self.fstat(a, b)),

            93 => Err(self.end_thread(a as u8)),
            94 => Err(Halt::Ended(End::Exit(a as u8))),
            96 => {
                self.threads[0].id_address = a;
                Ok(self.threads[0].id.into())
            }
            98 => self.futex(a, b as i32, c as u32, d),
            101 => self.sleep(a, None),
            113 => done(self.time(a as i32).and_then(|now| self.give(b, &[now.as_secs(), now.subsec_nanos().into()]))),
            114 => done(self.time(a as i32).and_then(|_| self.give(b, &[0, 1]))),
            115 => self.sleep(c, has(b, libc::TIMER_ABSTIME).then_some(a as i32)),
            // set_robust_list, sched_setaffinity and sigaltstack.
            99 | 122 | 132 => Ok(0),
            // sched_getaffinity and getcpu.
            123 => Ok(self.give(c, &[1]).map(|()| 8)?),
            168 => done([a, b].into_iter().filter(|&at| at != 0).try_for_each(|at| self.memory.write(at, &[0; 4]))),
            124 => self.give_way(),
            // kill, tkill and tgkill.
            129 | 130 => self.signal(b as i32).map_or(Ok(0), |end| Err(Halt::Ended(end))),
            131 => self.signal(c as i32).map_or(Ok(0), |end| Err(Halt::Ended(end))),
            134 => done(self.sigaction(a, b, c)),
            135 => done(self.give(c, &[0])),
            153 => done(self.give(a, &[self.ticks(), 0, 0, 0])).map(|_| self.ticks()),
            160 => done(self.uname(a)),
            165 => done(self.usage(b)),
            166 => Ok(std::mem::replace(&mut self.umask, a as u32 & 0o777).into()),
            169 => done(self.time(0).and_then(|now| self.give(a, &[now.as_secs(), now.subsec_micros().into()]))),
            172 | 173 => Ok(PROCESS),
            174..=177 => Ok(USER),
            178 => Ok(self.threads[0].id.into()),
            179 => done(self.system(a)),
            // socket and socketpair.
            198 | 199 => Err(libc::EAFNOSUPPORT.into()),
            220 => self.clone_thread(arguments),
            261 => done(self.limits(b, d)),
            278 => {
                Ok(self.memory.write(a, &secmpi_wire::random::<256>()[..b.min(256) as usize]).map(|()| b.min(256))?)
            }

            214 => Ok(self.move_break(a)),
            215 => done(whole_pages(a, b).and_then(|range| self.memory.unmap(range))),
            222 => self.mmap(arguments),
            226 => done(whole_pages(a, b).and_then(|range| self.memory.protect(range, c as i32 & 7))),
            233 if c as i32 == libc::MADV_DONTNEED => {
                done(whole_pages(a, b).and_then(|range| self.memory.clear(range)))
            }
            // mlock, munlock and madvise: there is no swap, no dump and no fork.
            228 | 229 | 233 => Ok(0),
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
    fn mmap(&mut self, [address, length, protection, flags, descriptor, offset]: [u64; 6]) -> Answer {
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
