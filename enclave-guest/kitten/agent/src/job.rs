//! What a Kitten VM keeps for one job, beside the state that every kind of node has.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::Rc;

use anyhow::Result;
use secmpi_proto::request::Refusal;
use secmpi_stream::Address;
use tokio::sync::{oneshot, watch};

use crate::files::Files;
use crate::rank::{End, Rank, Vm};

pub(crate) type Job = secmpi_node_runtime::Job<Resources>;

pub(crate) struct Resources {
    pub vm: Rc<Vm>,
    pub workspace: OnceCell<Workspace>,
    /// While it runs, with whom to tell of its end.
    pub rank: RefCell<Option<(Rank, oneshot::Sender<End>)>>,
    /// A VM runs one rank in a job, and no second one.
    pub has_started_rank: Cell<bool>,
    /// The last signal from the owner.
    pub signals: watch::Sender<i32>,
    pub sectcp_bytes: Cell<u64>,
}

/// What a VM has once it is on the roster.
pub(crate) struct Workspace {
    /// In the roster's order. They only steer frames.
    pub addresses: Vec<Address>,
    pub files: Rc<RefCell<Files>>,
}

impl Resources {
    pub fn new(vm: Rc<Vm>) -> Self {
        Self {
            vm,
            workspace: OnceCell::new(),
            rank: RefCell::new(None),
            has_started_rank: Cell::new(false),
            signals: watch::Sender::new(0),
            sectcp_bytes: Cell::new(0),
        }
    }

    pub fn workspace(&self) -> Result<&Workspace> {
        Ok(self.workspace.get().ok_or(Refusal::NoRoster)?)
    }
}
