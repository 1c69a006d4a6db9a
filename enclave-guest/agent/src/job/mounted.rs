//! What a node holds of the job's volume.

use std::cell::{Cell, OnceCell};
use std::os::fd::OwnedFd;
use std::rc::Rc;

use anyhow::{Context, Result};
use secmpi_store::Relay;
use secmpi_volume::Server;

#[derive(Default)]
pub(super) struct Mounted {
    /// Until it is served.
    pub device: Cell<Option<OwnedFd>>,
    pub server: OnceCell<Rc<Server>>,
    pub relay: Relay,
    pub is_relayed: Cell<bool>,
}

impl Mounted {
    pub fn server(&self) -> Result<Rc<Server>> {
        self.server.get().cloned().context("this node serves no volume")
    }
}
