//! What a carrier needs of a fabric: reliable datagrams, in any order.

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::rc::Rc;

use anyhow::Result;
use secmpi_fabric::shared::SharedMemory;

/// Nodes are named by their index in the roster. No other destination can be expressed.
///
/// No method waits. Those that start an operation return `false` if the device is busy, and are then tried again.
pub trait Device {
    /// Memory that the device may use. An operation keeps its region alive until it completes.
    type Region;

    fn register(&mut self, memory: &Rc<SharedMemory>, range: Range<usize>) -> Result<Rc<Self::Region>>;

    fn receive(&mut self, buffer: Buffer<'_, Self::Region>, slot: u16) -> Result<bool>;

    fn send(&mut self, buffer: Buffer<'_, Self::Region>, ticket: SendTicket) -> Result<bool>;

    /// Sends a few bytes, which the device copies. There is no completion.
    fn inject(&mut self, node: usize, bytes: &[u8]) -> Result<bool>;

    /// Appends some of the operations that have ended.
    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()>;

    fn prepare_to_sleep(&mut self) -> Sleep<'_>;
}

pub struct Buffer<'a, R> {
    pub region: &'a Rc<R>,
    /// In the region's memory, from that memory's beginning.
    pub offset: usize,
    pub length: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct SendTicket {
    /// Where the datagram goes.
    pub node: usize,
    /// Whose it is, and its number among that port's frames.
    pub port: u16,
    pub frame: u64,
}

#[derive(Debug)]
pub enum Completion {
    /// A receive that failed has the length 0. Anybody on the fabric can cause that.
    Received {
        slot: u16,
        length: usize,
    },
    Sent(SendTicket),
    SendFailed(SendTicket, String),
}

pub enum Sleep<'a> {
    /// There is work.
    Refused,
    /// This becomes readable when there is work.
    Until(BorrowedFd<'a>),
    /// The device cannot tell, and must be polled now and then.
    Briefly,
}
