//! The parts of a VM that outlast a job.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;

use secmpi_stream::calls::RING_PAGES;

use crate::frames::Frames;
use crate::hardware::{Core, Hardware};
use crate::pool::{Pool, Run};

pub(crate) struct Vm {
    pub(super) core: Box<dyn Core>,
    pub frames: Frames,
    pub pool: &'static Pool,
    pub(super) memory_type: u64,
    pub(super) capabilities: u64,
    pub owns_core: bool,
    /// How often the VM has slept.
    pub naps: Cell<u64>,
    /// For each neighbour that owns a core, the ring that it writes, and its handle.
    pub(super) inboxes: Vec<(u16, Run, u64)>,
    /// By neighbour and handle. Hafnium gives each only once.
    pub(super) outboxes: RefCell<BTreeMap<(u16, u64), u64>>,
}

impl Vm {
    pub fn new(Hardware { core, mailbox, pool, memory_type, capabilities, neighbours }: Hardware) -> io::Result<Self> {
        let inbox = |&vm: &u16| {
            let run = pool.take_run(RING_PAGES).ok_or(io::ErrorKind::OutOfMemory)?;
            Ok((vm, run, core.offer(vm, run.physical, RING_PAGES)?))
        };
        let inboxes = neighbours.iter().flatten().map(inbox).collect::<io::Result<_>>()?;
        let (frames, owns_core, (naps, outboxes)) = (Frames::new(mailbox), neighbours.is_some(), Default::default());
        Ok(Self { core, frames, pool, memory_type, capabilities, owns_core, naps, inboxes, outboxes })
    }

    /// Drops the frames that an earlier job has left.
    pub fn clear_frames(&self) {
        self.frames.drop_ranks();
        self.inboxes.iter().for_each(|(_, run, _)| run.wipe());
    }
}
