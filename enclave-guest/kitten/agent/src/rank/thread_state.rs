//! One thread of a rank.

use std::time::Instant;

use crate::hardware::Context;

pub(super) struct Thread {
    pub id: u32,
    pub context: Context,
    /// Its registers hold a system call that has no result yet.
    pub is_in_call: bool,
    /// When that call's time is up.
    pub until: Option<Instant>,
    /// How often the VM had slept when that call began to wait.
    pub naps: Option<u64>,
    /// The address on which it waits.
    pub futex: Option<u64>,
    /// Cleared and woken when the thread ends.
    pub id_address: u64,
}

impl Thread {
    pub fn new(id: u32, context: Context) -> Self {
        Self { id, context, is_in_call: false, until: None, naps: None, futex: None, id_address: 0 }
    }

    pub fn finish_call(&mut self, result: u64) {
        (self.context.x[0], self.is_in_call, self.until, self.naps, self.futex) = (result, false, None, None, None);
    }
}
