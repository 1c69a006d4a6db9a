//! Gives a rank's threads their turns, and handles the exceptions that stop them.

use std::io;
use std::time::Instant;

use super::outcome::{CallError, End};
use super::process::Rank;

/// The system calls after which the agent's own work gets a turn.
const BURST: usize = 64;
// Classes of exceptions.
const WAITS: u64 = 0x01;
const SYSTEM_CALL: u64 = 0x15;
const INSTRUCTION_FAULT: u64 = 0x20;
const DATA_FAULT: u64 = 0x24;

pub(crate) enum Turn {
    Busy,
    /// Until a frame, an event of the agent's or this time.
    Idle(Option<Instant>),
    Ended(End),
}

impl Rank {
    /// Runs until a tick, until the agent has work, or until every thread waits.
    pub fn run(&mut self) -> io::Result<Turn> {
        self.report_traffic_if_due();
        let (mut waiting, mut calls) = (0, 0);
        while waiting < self.threads.len() {
            let thread = &mut self.threads[0];
            if !thread.is_in_call {
                if calls >= BURST || std::mem::take(&mut self.has_news) || self.vm.frames.agent_has_work() {
                    return Ok(Turn::Busy);
                }
                // SAFETY: every thread's table is that of `self.memory`, which is alive and maps only this rank's pages
                // and rings. This method borrows the rank exclusively, so nothing holds a reference into them.
                let was_interrupted = unsafe { self.vm.core.enter(&mut thread.context) }?;
                if was_interrupted {
                    self.threads.rotate_left(1);
                    return Ok(Turn::Busy);
                }
                (waiting, calls) = (0, calls + 1);
                if let Err(end) = self.take_exception() {
                    return Ok(Turn::Ended(end));
                }
                continue;
            }
            let [a, b, c, d, e, f, _, _, number, ..] = thread.context.x;
            match self.call(number, [a, b, c, d, e, f]) {
                Ok(result) => self.threads[0].finish_call(result),
                Err(CallError::Errno(errno)) => self.threads[0].finish_call(-errno as u64),
                Err(CallError::Blocked) => {
                    self.threads.rotate_left(1);
                    waiting += 1;
                }
                Err(CallError::ThreadEnded) => _ = self.threads.pop_front(),
                Err(CallError::Ended(end)) => return Ok(Turn::Ended(end)),
            }
        }
        // The agent's answer to an event may unblock a thread.
        if std::mem::take(&mut self.has_news) {
            return Ok(Turn::Busy);
        }
        let report_time = self.time_of_next_traffic_report();
        let timeouts = self.threads.iter().filter_map(|thread| thread.until);
        Ok(Turn::Idle(timeouts.chain(report_time).min()))
    }

    fn take_exception(&mut self) -> Result<(), End> {
        let thread = &mut self.threads[0];
        let (class, address, pc) =
            (thread.context.syndrome >> 26 & 63, thread.context.fault_address, thread.context.pc);
        let crash = |signal, what: String| End::Signal(signal, format!("has crashed: {what}, at instruction {pc:#x}"));
        match class {
            SYSTEM_CALL => thread.is_in_call = true,
            WAITS => thread.context.pc += 4,
            INSTRUCTION_FAULT | DATA_FAULT => self.memory.fault(address).map_err(|errno| match errno {
                libc::ENOMEM => {
                    End::Signal(libc::SIGKILL, "ran out of memory: start the cluster with more for each VM".into())
                }
                _ => crash(libc::SIGSEGV, format!("a segmentation fault on {address:#x}")),
            })?,
            _ => return Err(crash(libc::SIGILL, format!("an exception of class {class:#x}"))),
        }
        Ok(())
    }
}
