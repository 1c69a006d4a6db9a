//! A session as its users see it, and the state that outlasts its connections.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use secmpi_proto::session::MAX_MESSAGE;
use tokio::sync::{Notify, watch};

/// The most that one end holds of unconsumed messages, in each direction.
pub const WINDOW: usize = 4 << 20;
/// What keeping a message costs beyond its bytes.
const OVERHEAD: usize = 64;
const HEARTBEAT: Duration = Duration::from_secs(2);
const SILENCE: Duration = Duration::from_secs(10);
/// Less would be used up between two heartbeats.
const LEAST_PATIENCE: Duration = Duration::from_secs(6);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Health {
    Up,
    /// The peer has not been heard for a while, or not yet at all.
    Silent,
    /// The connection was closed or reset, and no other has taken its place.
    Cut,
    Ended(End),
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum End {
    /// One end gave the session up, and may well live on.
    #[error("{0}")]
    Closed(String),
    #[error("no answer for {0} s")]
    OutOfPatience(u32),
    #[error("{0}")]
    Dead(String),
    /// Something arrived that cannot be trusted.
    #[error("{0}")]
    Broken(String),
}

/// A handle on a session, which lasts until it fails or either end closes it.
#[derive(Clone)]
pub struct Pipe(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    state: Mutex<State>,
    /// There is something to write.
    pub work: Notify,
    health: watch::Sender<Health>,
    /// No connection is left, and none will be made.
    pub is_released: watch::Sender<bool>,
    pub patience: u32,
}

/// The messages that are on their way in one direction.
#[derive(Default)]
pub(crate) struct Queue {
    pub messages: VecDeque<Bytes>,
    /// The number of messages that have left its front.
    pub consumed: u64,
    pub cost: usize,
}

#[derive(Default)]
pub(crate) struct State {
    pub outgoing: Queue,
    pub incoming: Queue,
    /// The cost of what was consumed since the peer was last told.
    pub untold: usize,
    pub owes_heartbeat: bool,
    pub sender: Option<Waker>,
    pub receiver: Option<Waker>,
    pub last_miss: Option<String>,
    silent_beats: u32,
    outages: u64,
}

impl Queue {
    /// The number of messages that have ever entered.
    pub fn total(&self) -> u64 {
        self.consumed + self.messages.len() as u64
    }

    pub fn has_room(&self) -> bool {
        self.cost < WINDOW
    }

    pub fn push(&mut self, message: Bytes) {
        self.cost += message.len() + OVERHEAD;
        self.messages.push_back(message);
    }

    pub fn pop(&mut self) -> Option<Bytes> {
        let message = self.messages.pop_front()?;
        self.cost -= message.len() + OVERHEAD;
        self.consumed += 1;
        Some(message)
    }
}

impl State {
    pub fn owes_count(&self) -> bool {
        self.owes_heartbeat || self.untold >= WINDOW / 8
    }
}

impl Pipe {
    pub(crate) fn new(patience: u32) -> Self {
        Self(Arc::new(Shared {
            state: Mutex::default(),
            work: Notify::new(),
            health: watch::Sender::new(Health::Silent),
            is_released: watch::Sender::new(false),
            patience,
        }))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("nothing panics while it holds the state")
    }

    /// Queues a message, unless the window is full or the session has ended.
    pub fn try_send(&self, message: Bytes) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        let mut state = self.state();
        let fits = state.outgoing.has_room() && self.end().is_none();
        if fits {
            state.outgoing.push(message);
            self.0.work.notify_one();
        }
        fits
    }

    /// Ready when [`Self::try_send`] would take a message, or never will. Only one task may wait.
    pub(crate) fn poll_room(&self, context: &mut Context) -> Poll<()> {
        let mut state = self.state();
        if state.outgoing.has_room() || self.end().is_some() {
            return Poll::Ready(());
        }
        state.sender = Some(context.waker().clone());
        Poll::Pending
    }

    pub(crate) fn poll_receive(&self, context: &mut Context) -> Poll<Option<Bytes>> {
        let mut state = self.state();
        let Some(message) = state.incoming.pop() else {
            state.receiver = Some(context.waker().clone());
            return if self.end().is_some() { Poll::Ready(None) } else { Poll::Pending };
        };
        state.untold += message.len() + OVERHEAD;
        if state.owes_count() {
            self.0.work.notify_one();
        }
        Poll::Ready(Some(message))
    }

    /// The next message, or `None` after the last. Only one task may wait.
    pub async fn receive(&self) -> Option<Bytes> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    pub fn health(&self) -> watch::Receiver<Health> {
        self.0.health.subscribe()
    }

    pub fn is_up(&self) -> bool {
        *self.0.health.borrow() == Health::Up
    }

    /// How often the session has ceased to be up.
    pub fn outages(&self) -> u64 {
        self.state().outages
    }

    /// Why the last attempt to make a connection failed.
    pub fn last_miss(&self) -> Option<String> {
        self.state().last_miss.clone()
    }

    pub fn end(&self) -> Option<End> {
        if let Health::Ended(end) = &*self.0.health.borrow() { Some(end.clone()) } else { None }
    }

    /// Waits until the session's health is as `wanted`, or it has ended.
    pub async fn until(&self, wanted: impl Fn(&Health) -> bool) -> Result<(), End> {
        let _ = self.health().wait_for(|health| wanted(health) || matches!(health, Health::Ended(_))).await;
        self.end().map_or(Ok(()), Err)
    }

    pub async fn ended(&self) -> End {
        self.until(|_| false).await.expect_err("only its end is waited for")
    }

    /// Tells when an outage has lasted long enough to be worth a word, and when it is over, until the session ends.
    pub async fn report_outages(&self, is_silent: impl Fn(bool)) -> End {
        while self.until(|health| *health != Health::Up).await.is_ok() {
            let is_up = || self.until(|health| *health == Health::Up);
            if tokio::time::timeout(SILENCE / 2, is_up()).await.is_err() {
                is_silent(true);
                let _ = is_up().await.inspect(|()| is_silent(false));
            }
        }
        self.ended().await
    }

    /// Ends the session, and tells the peer if it can be reached. The first reason given stays.
    pub fn close(&self, reason: &str) {
        self.set(Health::Ended(End::Closed(reason.into())));
    }

    /// Waits until the session has ended and its last connection is closed.
    pub async fn released(&self) {
        let _ = self.0.is_released.subscribe().wait_for(|&is_released| is_released).await;
    }

    pub(crate) fn set(&self, new: Health) {
        let mut state = self.state();
        let is_changed = self.0.health.send_if_modified(|health| {
            let changes = *health != new && !matches!(health, Health::Ended(_));
            if changes {
                state.outages += u64::from(*health == Health::Up);
                *health = new;
            }
            changes
        });
        if is_changed {
            [state.sender.take(), state.receiver.take()].into_iter().flatten().for_each(Waker::wake);
            self.0.work.notify_one();
        }
    }

    pub(crate) fn heard(&self) {
        self.state().silent_beats = 0;
        if !self.is_up() {
            self.set(Health::Up);
        }
    }

    /// Returns when patience is used up. It counts beats, not time, so that a pause of this process is not blamed on
    /// the peer.
    pub(crate) async fn beat(&self) -> End {
        let patience = Duration::from_secs(self.0.patience.into()).max(LEAST_PATIENCE);
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let silence = {
                let mut state = self.state();
                state.owes_heartbeat = true;
                state.incoming.messages.shrink_to_fit();
                state.outgoing.messages.shrink_to_fit();
                state.silent_beats += 1;
                HEARTBEAT * state.silent_beats
            };
            self.0.work.notify_one();
            if silence > patience {
                return End::OutOfPatience(patience.as_secs() as u32);
            } else if silence >= SILENCE && self.is_up() {
                self.set(Health::Silent);
            }
        }
    }
}
