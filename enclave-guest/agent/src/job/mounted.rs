//! What a node holds of the job's volume.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_session::Pipe;
use secmpi_store::Relay;
use secmpi_volume::Server;

#[derive(Default)]
pub(super) struct Mounted {
    /// Until it is served.
    pub device: Cell<Option<[OwnedFd; 2]>>,
    pub server: OnceCell<Rc<Server>>,
    pub relay: Relay,
    pub is_relayed: Cell<bool>,
    /// The session that carries the relay's calls.
    pub carrier: RefCell<Option<Pipe>>,
}

impl Mounted {
    pub fn waits_for_store(&self) -> bool {
        self.is_relayed.get() && !self.carrier.borrow().as_ref().is_some_and(Pipe::is_up)
    }

    pub fn server(&self) -> Result<Rc<Server>> {
        self.server.get().cloned().context("this node serves no volume")
    }
}
