//! What the owner is told about the volume.

use std::cell::RefCell;
use std::collections::BTreeMap;

use secmpi_proto::status::VolumeStatus;
use secmpi_store::Id;
use tokio::sync::watch;

/// Conditions that may pass. Where several hold, the owner is told of the first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trouble {
    StoreFails,
    StoreOutOfReach,
    LockLost,
    SnapshotLate,
}

#[derive(Default)]
pub(super) struct Report {
    status: watch::Sender<VolumeStatus>,
    troubles: RefCell<BTreeMap<Trouble, String>>,
}

impl Report {
    pub fn subscribe(&self) -> watch::Receiver<VolumeStatus> {
        self.status.subscribe()
    }

    /// Without a description, the trouble is over.
    pub fn set_trouble(&self, trouble: Trouble, description: Option<String>) {
        let mut troubles = self.troubles.borrow_mut();
        match description {
            Some(description) => troubles.insert(trouble, description),
            None => troubles.remove(&trouble),
        };
        let first = troubles.values().next().cloned();
        if self.status.borrow().trouble != first {
            self.status.send_modify(|status| status.trouble = first);
        }
    }

    pub fn trouble(&self) -> String {
        self.status.borrow().trouble.clone().unwrap_or_default()
    }

    /// Fails the job, which was refused something that it asked for. Later faults tend to follow from the first, so
    /// only that is described.
    pub fn fail(&self, describe: impl FnOnce() -> String) {
        if self.status.borrow().fault.is_none() {
            let fault = describe();
            self.status.send_modify(|status| status.fault = Some(fault));
        }
    }

    /// Fails the job with something that the owner must hear even after another fault.
    pub fn fail_also(&self, fault: String) {
        self.status.send_modify(|status| match &mut status.fault {
            Some(faults) if faults.contains(&fault) => {}
            Some(faults) => *faults += &format!("\n{fault}"),
            None => status.fault = Some(fault),
        });
    }

    pub fn set_snapshot(&self, snapshot: Id) {
        self.status.send_modify(|status| status.snapshot = Some(snapshot.0));
    }
}
