//! A rank: a static Linux program whose system calls the agent answers. Its threads take turns on one core.

mod descriptors;
mod linux;
mod load;
mod memory;
mod network;
mod paths;
mod threads;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context as _, Result};
use secmpi_proto::launch::{FromRank, Launch};
use secmpi_proto::rank::Report;
use tokio::sync::mpsc::{Receiver, Sender};
use zeroize::Zeroizing;

use self::descriptors::Descriptors;
use self::memory::Memory;
pub(crate) use self::network::Vm;
use self::threads::Thread;
use crate::files::{Body, Files, WORK};
use crate::staging;

/// The system calls after which the agent's own work gets a turn.
const BURST: usize = 64;
// Classes of exceptions.
const WAITS: u64 = 0x01;
const SYSTEM_CALL: u64 = 0x15;
const INSTRUCTION_FAULT: u64 = 0x20;
const DATA_FAULT: u64 = 0x24;

pub(crate) struct Rank {
    vm: Rc<Vm>,
    files: Rc<RefCell<Files>>,
    memory: Memory,
    /// The first has the turn.
    threads: VecDeque<Thread>,
    last_thread: u32,
    descriptors: Descriptors,
    directory: PathBuf,
    umask: u32,
    /// Its beginning and its end.
    heap: (u64, u64),
    /// A bit for each signal that the program has given a handler, or ignores.
    caught: u64,
    started: Instant,
    /// An event waits for the agent.
    has_news: bool,
    outside: Outside,
}

/// A rank's ties to its job.
pub(crate) struct Outside {
    pub name: String,
    pub umask: u32,
    /// Its encoded `Grant`, and the seed of its node's key.
    pub grant: (Vec<u8>, Zeroizing<[u8; 32]>),
    pub events: Sender<Event>,
    pub input: Receiver<Vec<u8>>,
    /// The encoded entries of the last exchange, until it takes them.
    pub exchanged: Option<Vec<u8>>,
}

pub(crate) enum Event {
    ForLauncher(FromRank),
    Report(Report),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    Exit(u8),
    /// With what the user is told: "has crashed", for one.
    Signal(i32, String),
}

pub(crate) enum Turn {
    Busy,
    /// Until a frame, an event of the agent's or this time.
    Idle(Option<Instant>),
    Ended(End),
}

/// Why a system call gives no result.
enum Halt {
    Errno(i32),
    /// It is made again later.
    Blocked,
    ThreadEnded,
    Ended(End),
}

type Answer = Result<u64, Halt>;

impl From<i32> for Halt {
    fn from(errno: i32) -> Self {
        Self::Errno(errno)
    }
}

impl Rank {
    pub fn load(vm: Rc<Vm>, files: Rc<RefCell<Files>>, launch: &Launch, outside: Outside) -> Result<Self> {
        let file = staging::open(&files, launch.arguments[0].as_ref())?;
        let Body::File(content) = &file.borrow().body else { unreachable!("only files are opened") };
        let mut memory = Memory::new(vm.pool, vm.memory_type).ok().context("the VM's memory is full")?;
        let (context, heap) = load::load(&mut memory, content, launch, vm.capabilities)?;
        Ok(Self {
            vm,
            files,
            memory,
            threads: [Thread::new(1, context)].into(),
            last_thread: 1,
            descriptors: Descriptors::standard(),
            directory: WORK.into(),
            umask: outside.umask,
            heap: (heap, heap),
            caught: 0,
            started: Instant::now(),
            has_news: false,
            outside,
        })
    }

    pub fn give_entries(&mut self, encoded: Vec<u8>) {
        self.outside.exchanged = Some(encoded);
    }

    /// No handler is ever run: a signal that has one is dropped.
    pub fn signal(&self, number: i32) -> Option<End> {
        let is_harmless = [0, libc::SIGCHLD, libc::SIGCONT, libc::SIGURG, libc::SIGWINCH].contains(&number);
        let is_dropped = is_harmless || (number != libc::SIGABRT && self.caught >> ((number - 1) & 63) & 1 == 1);
        let what = if number == libc::SIGABRT { "aborted".into() } else { format!("was ended by signal {number}") };
        (!is_dropped).then_some(End::Signal(number, what))
    }

    /// Runs until a tick, until the agent has work, or until every thread waits.
    pub fn run(&mut self) -> io::Result<Turn> {
        let (mut waiting, mut calls) = (0, 0);
        while waiting < self.threads.len() {
            let thread = &mut self.threads[0];
            if !thread.is_in_call {
                if calls >= BURST || std::mem::take(&mut self.has_news) || self.vm.frames.agent_has_work() {
                    return Ok(Turn::Busy);
                }
                if self.vm.core.enter(&mut thread.context)? {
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
                Err(Halt::Errno(errno)) => self.threads[0].finish_call(-errno as u64),
                Err(Halt::Blocked) => {
                    self.threads.rotate_left(1);
                    waiting += 1;
                }
                Err(Halt::ThreadEnded) => _ = self.threads.pop_front(),
                Err(Halt::Ended(end)) => return Ok(Turn::Ended(end)),
            }
        }
        // What it has said may yet unblock it.
        let has_news = std::mem::take(&mut self.has_news);
        Ok(if has_news { Turn::Busy } else { Turn::Idle(self.threads.iter().filter_map(|thread| thread.until).min()) })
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
                libc::ENOMEM => End::Signal(libc::SIGKILL, "ran out of memory: give the VM more".into()),
                _ => crash(libc::SIGSEGV, format!("a segmentation fault on {address:#x}")),
            })?,
            _ => return Err(crash(libc::SIGILL, format!("an exception of class {class:#x}"))),
        }
        Ok(())
    }

    /// The event is made only if there is room for it.
    fn tell(&mut self, event: impl FnOnce(&mut Memory) -> Result<Event, i32>) -> Result<(), Halt> {
        let room = self.outside.events.try_reserve().map_err(|_| Halt::Blocked)?;
        room.send(event(&mut self.memory)?);
        self.has_news = true;
        Ok(())
    }
}
