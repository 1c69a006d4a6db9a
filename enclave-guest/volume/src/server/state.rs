//! What the server's tasks share: the files, the store, and the nodes.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use secmpi_proto::frame::encode;
use secmpi_store::Store;
use tokio::sync::mpsc::UnboundedSender;
use tokio::sync::{Notify, OwnedSemaphorePermit};

use super::files::Files;
use super::mappings::Recall;
use super::storage::Storage;
use super::tree::Tree;
use crate::messages::{Ino, ToClient};

/// Frames for a node. A permit that comes with one is held until it has been sent.
pub(super) type Outbox = UnboundedSender<(Vec<u8>, Option<OwnedSemaphorePermit>)>;

pub(super) struct Node {
    outbox: Outbox,
    /// The job may still have processes on it.
    pub is_working: bool,
    /// The number of the last pause that it has confirmed.
    pub confirmed_pause: u64,
}

pub(super) struct State {
    pub files: RefCell<Files>,
    pub storage: Storage,
    pub nodes: RefCell<HashMap<usize, Node>>,
    /// The number of the pause that the nodes are in, if any.
    pause: Cell<Option<u64>>,
    pauses_so_far: Cell<u64>,
    /// A lock or a file was given up, a wait was cancelled, or a node has answered or left.
    pub progress: Notify,
    /// Half of a write could not be taken back.
    pub is_torn: Cell<bool>,
}

/// While this lives, the nodes begin no write.
pub(super) struct Pause<'a>(&'a State);

impl Drop for Pause<'_> {
    fn drop(&mut self) {
        self.0.pause.set(None);
        self.0.send_to_all(&ToClient::Resume);
    }
}

impl State {
    pub fn new(store: Store, is_writable: bool, node_count: usize) -> Self {
        let root = store.root();
        let storage = Storage::new(store);
        let tree = Tree::new(root, storage.memory.clone(), is_writable, node_count > 1);
        Self {
            files: RefCell::new(Files::new(tree)),
            storage,
            nodes: RefCell::default(),
            pause: Cell::new(None),
            pauses_so_far: Cell::new(0),
            progress: Notify::new(),
            is_torn: Cell::new(false),
        }
    }

    pub fn add_node(&self, node: usize, outbox: Outbox) {
        self.nodes.borrow_mut().insert(node, Node { outbox, is_working: true, confirmed_pause: 0 });
        if let Some(number) = self.pause.get() {
            self.send(node, &ToClient::Pause(number), None);
        }
    }

    pub fn send(&self, node: usize, message: &ToClient, permit: Option<OwnedSemaphorePermit>) {
        if let Some(node) = self.nodes.borrow().get(&node) {
            // This fails only if the node's stream has ended, which its own task deals with.
            let _ = node.outbox.send((encode(message), permit));
        }
    }

    fn send_to_all(&self, message: &ToClient) {
        for &node in self.nodes.borrow().keys() {
            self.send(node, message, None);
        }
    }

    pub async fn wait_until(&self, condition: impl Fn() -> bool) {
        while !condition() {
            self.progress.notified().await;
        }
    }

    /// Returns once the server has all of every `write` that any node has begun.
    pub async fn pause_writes(&self) -> Pause<'_> {
        let number = self.pauses_so_far.get() + 1;
        self.pauses_so_far.set(number);
        self.pause.set(Some(number));
        self.send_to_all(&ToClient::Pause(number));
        let pause = Pause(self);
        self.wait_until(|| self.node_still_writing().is_none()).await;
        pause
    }

    /// A node that the present pause waits for. One with no delegation and no file open for writing cannot be amid a
    /// write, and will hear of the pause before it gets either.
    pub fn node_still_writing(&self) -> Option<usize> {
        let number = self.pause.get()?;
        let files = self.files.borrow();
        let nodes = self.nodes.borrow();
        let mut unconfirmed = nodes.iter().filter(|(_, node)| node.is_working && node.confirmed_pause < number);
        unconfirmed.find(|(node, _)| files.has_writer_on(**node)).map(|(node, _)| *node)
    }

    /// A file's name, for a message.
    pub fn path(&self, ino: Ino) -> String {
        format!("{:?}", self.files.borrow().tree.path(ino))
    }

    /// Sends and wakes what the last change of `files` has made due.
    pub fn follow_up(&self) {
        let mut files = self.files.borrow_mut();
        for (node, message) in files.tree.unsent.drain(..) {
            self.send(node, &message, None);
        }
        for (node, ino) in files.recalls.drain(..) {
            self.send(node, &ToClient::Share(ino), None);
        }
        for Recall { node, ino, bytes } in files.mappings.unsent_recalls.drain(..) {
            self.send(node, &ToClient::DropPages(ino, bytes), None);
        }
        if std::mem::take(&mut files.has_released) {
            self.progress.notify_waiters();
        }
    }
}
