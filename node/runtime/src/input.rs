//! The program's input, on its way from the owner.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use secmpi_proto::frame::receive;
use secmpi_proto::stdio;
use secmpi_session::Stream;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How far the owner of an attached job may run ahead of the program.
pub(crate) const MAX_ATTACHED: usize = 256 << 10;

/// Data, and the room that it takes in the queue.
type Queued = (Vec<u8>, OwnedSemaphorePermit);

/// The program's end of its input. Dropping it tells the owner that the program takes no more.
pub struct Input(UnboundedReceiver<Queued>);

impl Input {
    /// Returns `None` at the input's end.
    pub async fn next(&mut self) -> Option<Vec<u8>> {
        self.0.recv().await.map(|(data, _room)| data)
    }
}

/// The owner's end.
pub(crate) struct InputQueue {
    /// There is none once the input has ended.
    sender: RefCell<Option<UnboundedSender<Queued>>>,
    room: Arc<Semaphore>,
}

impl InputQueue {
    pub fn new(capacity: usize) -> (Self, Input) {
        let (sender, receiver) = unbounded_channel();
        let room = Arc::new(Semaphore::new(capacity));
        (Self { sender: RefCell::new(Some(sender)), room }, Input(receiver))
    }

    pub fn is_open(&self) -> bool {
        self.sender.borrow().as_ref().is_some_and(|sender| !sender.is_closed())
    }

    /// Returns at the input's end, or once the program takes no more. A stream that breaks off leaves the input open.
    pub async fn fill_from(&self, stream: &mut Stream) -> Result<()> {
        while let stdio::Input::Data(data) = receive(stream).await? {
            let cost = data.0.len().min(MAX_ATTACHED) as u32;
            let room = self.room.clone().acquire_many_owned(cost).await?;
            let is_taken = self.sender.borrow().as_ref().is_some_and(|sender| sender.send((data.0, room)).is_ok());
            if !is_taken {
                break;
            }
        }
        self.sender.take();
        Ok(())
    }
}
