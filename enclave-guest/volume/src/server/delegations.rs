//! Directories in which one node makes new files without waiting for the server.
//!
//! Such a node may have answered its programs before the server has the files, so no other node may look at the
//! directory until it has been returned.

use std::collections::HashMap;
use std::ops::Range;

use super::stall::{Attempt, Stall, require};
use crate::messages::{Ino, ToClient};

struct Delegation {
    node: usize,
    /// The inode numbers that the node has yet to use.
    numbers: Range<Ino>,
    is_recalled: bool,
}

#[derive(Default)]
pub(super) struct Delegations(HashMap<Ino, Delegation>);

impl Delegation {
    fn recall(&mut self, directory: Ino, unsent: &mut Vec<(usize, ToClient)>) {
        if !self.is_recalled {
            self.is_recalled = true;
            unsent.push((self.node, ToClient::ReturnDirectory(directory)));
        }
    }
}

impl Delegations {
    pub fn holder(&self, directory: Ino) -> Option<usize> {
        self.0.get(&directory).map(|delegation| delegation.node)
    }

    pub fn has_any(&self, node: usize) -> bool {
        self.0.values().any(|delegation| delegation.node == node)
    }

    pub fn add(&mut self, node: usize, directory: Ino, numbers: Range<Ino>) {
        self.0.insert(directory, Delegation { node, numbers, is_recalled: false });
    }

    /// Passes if `ino` is the next number that the node may give to a file in this directory.
    pub fn use_number(&mut self, node: usize, directory: Ino, ino: Ino) -> Attempt<()> {
        let delegation = self.0.get_mut(&directory).filter(|delegation| delegation.node == node);
        require(delegation.and_then(|delegation| delegation.numbers.next()) == Some(ino), libc::EINVAL)
    }

    /// Passes once no node but this one has the directory.
    pub fn recall_from_others(
        &mut self,
        node: usize,
        directory: Ino,
        unsent: &mut Vec<(usize, ToClient)>,
    ) -> Attempt<()> {
        let Some(delegation) = self.0.get_mut(&directory).filter(|delegation| delegation.node != node) else {
            return Ok(());
        };
        delegation.recall(directory, unsent);
        Err(Stall::Others(None))
    }

    pub fn recall_all(&mut self, unsent: &mut Vec<(usize, ToClient)>) {
        for (&directory, delegation) in &mut self.0 {
            delegation.recall(directory, unsent);
        }
    }

    pub fn note_return(&mut self, node: usize, directory: Ino) {
        if self.holder(directory) == Some(node) {
            self.0.remove(&directory);
        }
    }

    pub fn forget_node(&mut self, node: usize) {
        self.0.retain(|_, delegation| delegation.node != node);
    }
}
