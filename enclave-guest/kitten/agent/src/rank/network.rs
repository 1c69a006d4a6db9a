//! The calls by which a rank reaches its job's other ranks, and what of the VM outlasts a job.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;

use libc::{EAGAIN, EINVAL, EIO, EMSGSIZE};
use secmpi_proto::control::Bytes;
use secmpi_proto::frame;
use secmpi_proto::launch::FromRank;
use secmpi_proto::rank::MAX_REPORT;
use secmpi_stream::calls::{self, Inbox, RING_PAGES};
use secmpi_stream::frame::{MAILBOX_SIZE, from_mailbox, to_mailbox};
use secmpi_stream::{AGENT_PORT, port_of};
use zeroize::Zeroizing;

use super::{Answer, Event, Halt, Rank};
use crate::files::require;
use crate::frames::Frames;
use crate::hardware::{Core, Hardware};
use crate::pool::{Pool, Run};

const MAX_ENTRY: u64 = 64 << 10;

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
    inboxes: Vec<(u16, Run, u64)>,
    /// By neighbour and handle. Hafnium gives each only once.
    outboxes: RefCell<BTreeMap<(u16, u64), u64>>,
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

impl Rank {
    pub(super) fn network_call(&mut self, number: u64, buffer: u64, length: u64) -> Answer {
        let vm = self.vm.clone();
        match number {
            calls::GRANT => {
                let inbox = |&(vm, run, handle): &(u16, Run, u64)| {
                    Ok(Inbox { vm, handle, address: self.memory.map_shared(run.physical, RING_PAGES)? })
                };
                let inboxes = frame::encode(&vm.inboxes.iter().map(inbox).collect::<Result<Vec<_>, i32>>()?);
                let all = Zeroizing::new([&self.outside.grant.0[..], &inboxes, &self.outside.grant.1[..]].concat());
                self.hand_over(&all, buffer, length)
            }
            calls::REPORT => {
                require(length <= 2 * MAX_REPORT as u64, EMSGSIZE)?;
                let parse = |data: Vec<u8>| frame::read(&mut &data[..], data.len()).map_err(|_| EINVAL);
                self.tell(|memory| parse(memory.read(buffer, length as usize)?).map(Event::Report)).map(|()| 0)
            }
            calls::SEND => {
                require(length <= MAILBOX_SIZE as u64, EMSGSIZE)?;
                let frame = self.memory.read(buffer, length as usize)?;
                let (to, payload) = from_mailbox(&frame).ok_or(EINVAL)?;
                require(port_of(payload).is_some_and(|port| port != AGENT_PORT), libc::EPERM)?;
                Ok(vm.frames.send_for_rank(to, payload).map(|()| 0).map_err(|_| EIO)?)
            }
            calls::RECEIVE => {
                let (from, payload) = vm.frames.receive_for_rank().map_err(|_| EIO)?.ok_or(EAGAIN)?;
                self.hand_over(&to_mailbox(from, &payload), buffer, length)
            }
            calls::WAIT => {
                let has_slept = *self.threads[0].naps.get_or_insert(vm.naps.get()) != vm.naps.get();
                let has_work = vm.frames.rank_has_work() || self.outside.exchanged.is_some();
                // Its other threads may keep the VM from ever sleeping.
                if self.threads.len() > 1 {
                    self.give_way()
                } else {
                    (has_slept || has_work).then_some(0).ok_or(Halt::Blocked)
                }
            }
            calls::OFFER => {
                require(length <= MAX_ENTRY, EMSGSIZE)?;
                let entry = |data| Event::ForLauncher(FromRank::Exchange(Bytes(data)));
                self.tell(|memory| memory.read(buffer, length as usize).map(entry)).map(|()| 0)
            }
            calls::COLLECT => {
                let entries = self.outside.exchanged.take().ok_or(EAGAIN)?;
                let given = self.hand_over(&entries, buffer, length);
                self.outside.exchanged = Some(entries).filter(|entries| entries.len() as u64 > length);
                given
            }
            calls::OUTBOX => {
                let (neighbour, handle, mut known) = (buffer as u16, length, vm.outboxes.borrow_mut());
                require(vm.inboxes.iter().any(|inbox| inbox.0 == neighbour), libc::EPERM)?;
                let accept = || vm.core.accept(neighbour, handle, RING_PAGES).map_err(|_| EIO);
                let physical = known.get(&(neighbour, handle)).copied().map_or_else(accept, Ok)?;
                known.insert((neighbour, handle), physical);
                Ok(self.memory.map_shared(physical, RING_PAGES)?)
            }
            _ => Err(libc::ENOSYS.into()),
        }
    }

    fn hand_over(&mut self, data: &[u8], buffer: u64, capacity: u64) -> Answer {
        if data.len() as u64 <= capacity {
            self.memory.write(buffer, data)?;
        }
        Ok(data.len() as u64)
    }
}
