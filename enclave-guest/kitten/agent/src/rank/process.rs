//! All that the agent knows about a rank.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Instant;

use anyhow::{Context as _, Result};
use secmpi_proto::launch::{FromRank, Launch};
use secmpi_proto::rank::Report;
use tokio::sync::mpsc::{OwnedPermit, Receiver, Sender};
use zeroize::Zeroizing;

use super::descriptors::Descriptors;
use super::load;
use super::memory::Memory;
use super::outcome::{CallError, End};
use super::thread_state::Thread;
use super::vm::Vm;
use crate::files::{Body, Files, WORK};

pub(crate) struct Rank {
    pub(super) vm: Rc<Vm>,
    pub(super) files: Rc<RefCell<Files>>,
    pub(super) memory: Memory,
    /// The first one is running.
    pub(super) threads: VecDeque<Thread>,
    pub(super) last_thread: u32,
    pub(super) descriptors: Descriptors,
    pub(super) directory: PathBuf,
    pub(super) umask: u32,
    /// Where the heap begins and ends.
    pub(super) heap: (u64, u64),
    /// A bit for each signal that the program has given a handler, or ignores.
    pub(super) caught: u64,
    pub(super) started: Instant,
    /// An event waits for the agent.
    pub(super) has_news: bool,
    pub(super) traffic: TrafficCounter,
    pub(super) outside: Outside,
}

/// A rank's ties to its job.
pub(crate) struct Outside {
    pub name: String,
    pub umask: u32,
    /// Its encoded `Grant`, and the seed of its node's key.
    pub grant: (Vec<u8>, Zeroizing<[u8; 32]>),
    /// The rank reserves one place in this channel for its last report, so it needs at least two.
    pub events: Sender<Event>,
    pub input: Receiver<Vec<u8>>,
    /// The encoded entries of the last exchange, until it takes them.
    pub exchanged: Option<Vec<u8>>,
}

pub(crate) enum Event {
    ForLauncher(FromRank),
    Report(Report),
}

/// How much of a rank's count of encrypted bytes the job has been told. See [`super::traffic`].
pub(super) struct TrafficCounter {
    /// Where the counter is in the rank's memory, once the rank has asked for its grant.
    pub address: Option<u64>,
    pub reported: u64,
    pub next_report: Instant,
    /// A place in the channel of events, so that the last report cannot find it full.
    pub last_report: Option<OwnedPermit<Event>>,
}

impl Rank {
    pub fn load(vm: Rc<Vm>, files: Rc<RefCell<Files>>, launch: &Launch, outside: Outside) -> Result<Self> {
        let file = files.borrow().open_regular(launch.arguments[0].as_ref())?;
        let Body::File(content) = &file.borrow().body else { unreachable!("only files are opened") };
        let mut memory = Memory::new(vm.pool, vm.memory_type).ok().context("the VM's memory is full")?;
        let (context, heap) = load::load(&mut memory, content, launch, vm.capabilities)?;
        let last_report = outside.events.clone().try_reserve_owned().ok();
        let traffic = TrafficCounter { address: None, reported: 0, next_report: Instant::now(), last_report };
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
            traffic,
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

    /// The event is made only if there is room for it.
    pub(super) fn tell(&mut self, event: impl FnOnce(&mut Memory) -> Result<Event, i32>) -> Result<(), CallError> {
        let room = self.outside.events.try_reserve().map_err(|_| CallError::Blocked)?;
        room.send(event(&mut self.memory)?);
        self.has_news = true;
        Ok(())
    }
}
