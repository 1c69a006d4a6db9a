//! The system calls that start and end threads, and those in which threads wait.

use std::time::{Duration, Instant};

use super::outcome::{CallError, CallResult, End};
use super::process::Rank;
use super::thread_state::Thread;
use crate::files::{Outcome, require};

const MAX_THREADS: usize = 256;

impl Rank {
    pub(super) fn time(&self, clock: i32) -> Outcome<Duration> {
        match clock {
            libc::CLOCK_REALTIME | libc::CLOCK_REALTIME_COARSE => Ok(self.files.borrow().now()),
            // The rank has its core to itself, as far as it can know.
            libc::CLOCK_MONOTONIC..=libc::CLOCK_BOOTTIME => Ok(self.started.elapsed()),
            _ => Err(libc::EINVAL),
        }
    }

    /// Whether the time at `address` is up. It is absolute if it has a `clock`.
    fn is_up(&mut self, address: u64, clock: Option<i32>) -> Outcome<bool> {
        if self.threads[0].until.is_none() {
            let [seconds, nanoseconds] = self.memory.read_words(address)?;
            require(seconds <= i64::MAX as u64 && nanoseconds < 1_000_000_000, libc::EINVAL)?;
            let passed = clock.map(|clock| self.time(clock)).transpose()?.unwrap_or_default();
            let left = Duration::new(seconds.min(u32::MAX.into()), nanoseconds as u32).saturating_sub(passed);
            self.threads[0].until = Some(Instant::now() + left);
        }
        Ok(self.threads[0].until <= Some(Instant::now()))
    }

    pub(super) fn sleep(&mut self, time: u64, clock: Option<i32>) -> CallResult {
        if self.is_up(time, clock)? { Ok(0) } else { Err(CallError::Blocked) }
    }

    pub(super) fn give_way(&mut self) -> CallResult {
        if self.threads[0].until.replace(Instant::now()).is_none() && self.threads.len() > 1 {
            return Err(CallError::Blocked);
        }
        Ok(0)
    }

    pub(super) fn futex(&mut self, address: u64, operation: i32, value: u32, time: u64) -> CallResult {
        let clock =
            if operation & libc::FUTEX_CLOCK_REALTIME == 0 { libc::CLOCK_MONOTONIC } else { libc::CLOCK_REALTIME };
        let clock = match operation & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAKE | libc::FUTEX_WAKE_BITSET => return Ok(self.wake(address, value as usize)),
            libc::FUTEX_WAIT => None,
            libc::FUTEX_WAIT_BITSET => Some(clock),
            _ => return Err(libc::ENOSYS.into()),
        };
        if self.threads[0].futex.replace(address).is_none() {
            require(self.memory.read(address, 4)? == value.to_le_bytes(), libc::EAGAIN)?;
        }
        Err(if time != 0 && self.is_up(time, clock)? { libc::ETIMEDOUT.into() } else { CallError::Blocked })
    }

    fn wake(&mut self, address: u64, most: usize) -> u64 {
        let waiting = self.threads.iter_mut().filter(|thread| thread.futex == Some(address));
        waiting.take(most).map(|thread| thread.finish_call(0)).count() as u64
    }

    /// Only threads can be made, and no process.
    pub(super) fn clone_thread(&mut self, [flags, stack, parents_id, storage, own_id, _]: [u64; 6]) -> CallResult {
        let has = |flag: i32| flags & flag as u64 != 0;
        require(has(libc::CLONE_THREAD), libc::ENOSYS)?;
        require(self.threads.len() < MAX_THREADS, libc::EAGAIN)?;
        self.last_thread += 1;
        let mut thread = Thread::new(self.last_thread, self.threads[0].context.clone());
        (thread.context.x[0], thread.context.sp) = (0, stack);
        thread.context.thread = if has(libc::CLONE_SETTLS) { storage } else { thread.context.thread };
        thread.id_address = if has(libc::CLONE_CHILD_CLEARTID) { own_id } else { 0 };
        if has(libc::CLONE_PARENT_SETTID) {
            self.memory.write(parents_id, &thread.id.to_le_bytes())?;
        }
        self.threads.push_back(thread);
        Ok(self.last_thread.into())
    }

    pub(super) fn end_thread(&mut self, status: u8) -> CallError {
        if self.threads.len() == 1 {
            return CallError::Ended(End::Exit(status));
        }
        let address = self.threads[0].id_address;
        if self.memory.write(address, &[0; 4]).is_ok() {
            self.wake(address, 1);
        }
        CallError::ThreadEnded
    }
}
