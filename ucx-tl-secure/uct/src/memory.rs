//! The memory that puts and gets name by its address.

use secmpi_link::{Memory, Span};

/// All of this process's memory. It follows any address, so making one is unsafe.
pub(crate) struct ProcessMemory(());

impl ProcessMemory {
    /// # Safety
    /// Each span that it is asked for is valid memory, which nothing else writes while it is read, or uses while it is
    /// written.
    pub(crate) unsafe fn new() -> Self {
        Self(())
    }
}

impl Memory for ProcessMemory {
    fn source(&self, span: Span) -> Option<&[u8]> {
        // SAFETY: by the contract of `new`.
        (span.address != 0).then(|| unsafe { std::slice::from_raw_parts(span.address as *const u8, span.len) })
    }

    fn target(&mut self, span: Span) -> Option<&mut [u8]> {
        // SAFETY: by the contract of `new`.
        (span.address != 0).then(|| unsafe { std::slice::from_raw_parts_mut(span.address as *mut u8, span.len) })
    }
}
