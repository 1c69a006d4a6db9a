//! The calls by which a rank reaches its job's other ranks.

use libc::{EAGAIN, EINVAL, EIO, EMSGSIZE};
use secmpi_proto::frame;
use secmpi_proto::launch::FromRank;
use secmpi_proto::rank::MAX_REPORT;
use secmpi_proto::stdio::Bytes;
use secmpi_stream::calls::{self, Inbox, RING_PAGES};
use secmpi_stream::frame::{MAILBOX_SIZE, from_mailbox, to_mailbox};
use secmpi_stream::{AGENT_PORT, port_of};
use zeroize::Zeroizing;

use super::outcome::{CallError, CallResult};
use super::process::{Event, Rank};
use crate::files::require;
use crate::pool::Run;

const MAX_ENTRY: u64 = 64 << 10;

impl Rank {
    pub(super) fn network_call(&mut self, number: u64, buffer: u64, length: u64) -> CallResult {
        let vm = self.vm.clone();
        match number {
            calls::GRANT => {
                let inbox = |&(vm, run, handle): &(u16, Run, u64)| {
                    Ok(Inbox { vm, handle, address: self.memory.map_shared(run.physical, RING_PAGES)? })
                };
                let inboxes = frame::encode(&vm.inboxes.iter().map(inbox).collect::<Result<Vec<_>, i32>>()?);
                let counter = frame::encode(&self.map_traffic_counter()?);
                let (grant, seed) = &self.outside.grant;
                let all = Zeroizing::new([&grant[..], &inboxes, &counter, &seed[..]].concat());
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
                    (has_slept || has_work).then_some(0).ok_or(CallError::Blocked)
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

    fn hand_over(&mut self, data: &[u8], buffer: u64, capacity: u64) -> CallResult {
        if data.len() as u64 <= capacity {
            self.memory.write(buffer, data)?;
        }
        Ok(data.len() as u64)
    }
}
