//! A fabric in memory.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use secmpi_carrier::{Buffer, Completion, Device, SendTicket, Sleep};
use secmpi_fabric::shared::SharedMemory;

#[derive(Default)]
pub struct Wire {
    /// The datagrams on their way to each node.
    pub queues: Vec<VecDeque<Vec<u8>>>,
    /// Each node receives the newest of its datagrams first.
    pub reverses: bool,
    /// No datagram for this node is taken.
    pub cut_off: Option<usize>,
    /// Every send completes with an error.
    pub fails_sends: bool,
}

pub struct Adapter {
    wire: Rc<RefCell<Wire>>,
    node: usize,
    posted: VecDeque<(Rc<SharedMemory>, usize, u16)>,
    completions: Vec<Completion>,
}

impl Adapter {
    pub fn new(wire: &Rc<RefCell<Wire>>) -> Self {
        let queues = &mut wire.borrow_mut().queues;
        queues.push(VecDeque::new());
        Self { wire: wire.clone(), node: queues.len() - 1, posted: VecDeque::new(), completions: Vec::new() }
    }

    fn transmit(&self, node: usize, datagram: Vec<u8>) -> bool {
        let mut wire = self.wire.borrow_mut();
        let is_taken = wire.cut_off != Some(node);
        if is_taken {
            wire.queues[node].push_back(datagram);
        }
        is_taken
    }
}

impl Device for Adapter {
    type Region = SharedMemory;

    fn register(&mut self, memory: &Rc<SharedMemory>, _: Range<usize>) -> Result<Rc<SharedMemory>> {
        Ok(memory.clone())
    }

    fn receive(&mut self, buffer: Buffer<'_, SharedMemory>, slot: u16) -> Result<bool> {
        self.posted.push_back((buffer.region.clone(), buffer.offset, slot));
        Ok(true)
    }

    fn send(&mut self, buffer: Buffer<'_, SharedMemory>, ticket: SendTicket) -> Result<bool> {
        if self.wire.borrow().fails_sends {
            self.completions.push(Completion::SendFailed(ticket, "the cable is out".into()));
            return Ok(true);
        }
        let mut datagram = vec![0; buffer.length];
        buffer.region.read(buffer.offset, &mut datagram);
        let is_taken = self.transmit(ticket.node, datagram);
        if is_taken {
            self.completions.push(Completion::Sent(ticket));
        }
        Ok(is_taken)
    }

    fn inject(&mut self, node: usize, bytes: &[u8]) -> Result<bool> {
        Ok(self.transmit(node, bytes.to_vec()))
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let wire = &mut *self.wire.borrow_mut();
        let queue = &mut wire.queues[self.node];
        if wire.reverses {
            self.completions.reverse();
        }
        completions.append(&mut self.completions);
        while !self.posted.is_empty()
            && let Some(datagram) = if wire.reverses { queue.pop_back() } else { queue.pop_front() }
        {
            let (memory, offset, slot) = self.posted.pop_front().unwrap();
            memory.write(offset, &datagram);
            completions.push(Completion::Received { slot, length: datagram.len() });
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> Sleep<'_> {
        Sleep::Briefly
    }
}
