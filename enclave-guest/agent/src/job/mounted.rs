//! What a node holds of the job's volume.

use std::cell::{Cell, OnceCell, RefCell};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use secmpi_proto::status::VolumeStatus;
use secmpi_session::Pipe;

use super::volume_process::VolumeProcess;

#[derive(Default)]
pub(super) struct Mounted {
    /// Until the volume's process has it.
    pub device: Cell<Option<[OwnedFd; 2]>>,
    process: OnceCell<VolumeProcess>,
    pub has_server: Cell<bool>,
    /// What the server has reported last.
    pub status: RefCell<VolumeStatus>,
    /// The last snapshot is in the store.
    pub is_finished: Cell<bool>,
    pub needs_owner: Cell<bool>,
    /// The session of the command that serves the store.
    pub carrier: RefCell<Option<Pipe>>,
}

impl Mounted {
    pub fn waits_for_store(&self) -> bool {
        self.needs_owner.get() && !self.carrier.borrow().as_ref().is_some_and(Pipe::is_up)
    }

    /// It is started when it is first needed.
    pub fn process(&self) -> Result<&VolumeProcess> {
        if let Some(process) = self.process.get() {
            return Ok(process);
        }
        let process = VolumeProcess::start()?;
        Ok(self.process.get_or_init(|| process))
    }

    /// The process, if it serves the volume.
    pub fn server(&self) -> Result<&VolumeProcess> {
        self.process.get().filter(|_| self.has_server.get()).context("this node serves no volume")
    }

    pub async fn erase(&self) {
        self.device.take();
        if let Some(process) = self.process.get() {
            process.stop().await;
        }
    }
}
