//! What the agent needs of its VM.

use std::io;

use secmpi_stream::Carrier;

use crate::pool::Pool;

/// One thread of a rank. `drivers/secmpi.h` holds the same.
#[derive(Clone, Default)]
#[repr(C, align(16))]
pub struct Context {
    pub x: [u64; 31],
    pub sp: u64,
    pub pc: u64,
    pub flags: u64,
    pub thread: u64,
    /// The physical address of its top page table.
    pub table: u64,
    pub fpsr: u64,
    pub fpcr: u64,
    /// Why it last stopped, if not for an interrupt.
    pub syndrome: u64,
    pub fault_address: u64,
    pub vectors: [u128; 32],
}

pub trait Core {
    /// Runs a thread until it stops by itself, or is interrupted. Tells whether it was.
    ///
    /// # Safety
    ///
    /// The thread can read and write whatever its page tables map. So `context.table` must be the address of a live top
    /// page table that maps only the rank's own pages and the rings that it shares, and no Rust reference to those
    /// pages or tables may be in use during the call.
    unsafe fn enter(&self, context: &mut Context) -> io::Result<bool>;
    /// Shares pages with another VM of this node, for good. Gives their handle.
    fn offer(&self, vm: u16, physical: u64, pages: usize) -> io::Result<u64>;
    /// Gives the physical address of the pages that another VM has offered.
    fn accept(&self, vm: u16, handle: u64, pages: usize) -> io::Result<u64>;
}

pub struct Hardware {
    pub core: Box<dyn Core>,
    pub mailbox: Box<dyn Carrier>,
    pub pool: &'static Pool,
    /// The index of ordinary memory among the processor's memory attributes.
    pub memory_type: u64,
    /// Linux's `AT_HWCAP`.
    pub capabilities: u64,
    /// If this VM owns a core, the others of its node that do.
    pub neighbours: Option<Vec<u16>>,
}
