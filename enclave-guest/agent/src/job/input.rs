//! The program's input, on its way from the owner.

use std::cell::RefCell;
use std::sync::Arc;

use anyhow::Result;
use secmpi_proto::control;
use secmpi_proto::frame::receive;
use secmpi_session::Stream;
use tokio::io::AsyncWriteExt;
use tokio::net::unix::pipe::Sender;
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// How far the owner of a detached job may run ahead of the program, so that it need not stay for the input.
const MAX_DETACHED: usize = 256 << 20;
const MAX_ATTACHED: usize = 256 << 10;

/// Data, and the room that it takes.
type Queued = (Vec<u8>, OwnedSemaphorePermit);

pub(crate) struct Input {
    /// Until the input has ended.
    queue: RefCell<Option<UnboundedSender<Queued>>>,
    room: Arc<Semaphore>,
}

impl Input {
    /// Also returns the task that writes to the program.
    pub fn new(mut program: Sender, is_detached: bool) -> (Self, impl Future<Output = ()>) {
        let (queue, mut queued) = unbounded_channel::<Queued>();
        let write = async move {
            while let Some((data, _room)) = queued.recv().await
                && program.write_all(&data).await.is_ok()
            {}
        };
        let room = Arc::new(Semaphore::new(if is_detached { MAX_DETACHED } else { MAX_ATTACHED }));
        (Self { queue: RefCell::new(Some(queue)), room }, write)
    }

    pub fn is_open(&self) -> bool {
        self.queue.borrow().as_ref().is_some_and(|queue| !queue.is_closed())
    }

    /// Returns at the input's end, or once the program takes no more. A stream that breaks off leaves the input open.
    pub async fn take_from(&self, stream: &mut Stream) -> Result<()> {
        while let control::Input::Data(data) = receive(stream).await? {
            let room = self.room.clone().acquire_many_owned(data.0.len().min(MAX_ATTACHED) as u32).await?;
            if self.queue.borrow().as_ref().is_none_or(|queue| queue.send((data.0, room)).is_err()) {
                break;
            }
        }
        self.queue.take();
        Ok(())
    }
}
