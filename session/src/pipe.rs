//! A session as its users see it, and the state that outlasts its connections.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use secmpi_proto::liveness::{FailureDetector, HEARTBEAT, Liveness, Loss};
use secmpi_proto::session::{MAX_MESSAGE, SessionKind};
use tokio::sync::{Notify, oneshot, watch};

use crate::tls::Carrier;

/// The most that one end holds of unconsumed messages, in each direction.
pub const WINDOW: usize = 4 << 20;
/// What keeping a message costs beyond its bytes.
const OVERHEAD: usize = 64;
/// An outage that is over within this time is not worth a word to the user.
const BRIEF_OUTAGE: Duration = Duration::from_secs(5);

/// A handle on a session, which lasts until it fails or either end closes it.
#[derive(Clone)]
pub struct Pipe(pub(crate) Arc<Session>);

/// The present connection of a session of packets.
pub struct Loan {
    pub carrier: Carrier,
    /// Drop this when the connection has broken. It closes when the session wants the connection given up.
    pub lender: oneshot::Sender<()>,
}

pub(crate) struct Session {
    pub kind: SessionKind,
    state: Mutex<State>,
    /// There is something to write.
    pub work: Notify,
    detector: watch::Sender<FailureDetector>,
    /// No connection is left, and none will be made.
    pub is_released: watch::Sender<bool>,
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
    pub unacknowledged: usize,
    pub owes_heartbeat: bool,
    pub sender: Option<Waker>,
    pub receiver: Option<Waker>,
    pub last_connect_error: Option<String>,
    /// A connection that the user of a session of packets has yet to take.
    pub loan: Option<Loan>,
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
        self.owes_heartbeat || self.unacknowledged >= WINDOW / 8
    }
}

impl Pipe {
    pub(crate) fn new(kind: SessionKind, patience: u32) -> Self {
        Self(Arc::new(Session {
            kind,
            state: Mutex::default(),
            work: Notify::new(),
            detector: watch::Sender::new(FailureDetector::new(patience)),
            is_released: watch::Sender::new(false),
        }))
    }

    pub(crate) fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("nothing panics while it holds the state")
    }

    /// Queues a message, unless the window is full or the session has ended.
    pub fn try_send(&self, message: Bytes) -> bool {
        assert!(message.len() <= MAX_MESSAGE);
        let mut state = self.state();
        let fits = state.outgoing.has_room() && self.loss().is_none();
        if fits {
            state.outgoing.push(message);
            self.0.work.notify_one();
        }
        fits
    }

    /// Ready when [`Self::try_send`] would take a message, or never will. Only one task may wait.
    pub(crate) fn poll_room(&self, context: &mut Context) -> Poll<()> {
        let mut state = self.state();
        if state.outgoing.has_room() || self.loss().is_some() {
            return Poll::Ready(());
        }
        state.sender = Some(context.waker().clone());
        Poll::Pending
    }

    pub(crate) fn poll_receive(&self, context: &mut Context) -> Poll<Option<Bytes>> {
        let mut state = self.state();
        let Some(message) = state.incoming.pop() else {
            state.receiver = Some(context.waker().clone());
            return if self.loss().is_some() { Poll::Ready(None) } else { Poll::Pending };
        };
        state.unacknowledged += message.len() + OVERHEAD;
        if state.owes_count() {
            self.0.work.notify_one();
        }
        Poll::Ready(Some(message))
    }

    /// The next message, or `None` after the last. Only one task may wait.
    pub async fn receive(&self) -> Option<Bytes> {
        poll_fn(|context| self.poll_receive(context)).await
    }

    pub fn liveness(&self) -> Liveness {
        self.0.detector.borrow().liveness().clone()
    }

    pub fn is_up(&self) -> bool {
        *self.0.detector.borrow().liveness() == Liveness::Up
    }

    /// Why the session has ended, if it has.
    pub fn loss(&self) -> Option<Loss> {
        match self.liveness() {
            Liveness::Lost(loss) => Some(loss),
            _ => None,
        }
    }

    /// How often the session has ceased to be up.
    pub fn outages(&self) -> u64 {
        self.state().outages
    }

    /// Why the last attempt to make a connection failed.
    pub fn last_connect_error(&self) -> Option<String> {
        self.state().last_connect_error.clone()
    }

    /// Waits until the peer's liveness is other than `known`, and returns it.
    pub async fn changed_from(&self, known: &Liveness) -> Liveness {
        let mut changes = self.0.detector.subscribe();
        let detector = changes.wait_for(|detector| detector.liveness() != known).await;
        detector.expect("this handle keeps the sender alive").liveness().clone()
    }

    /// Waits until the peer is heard, or fails if the session ends first.
    pub async fn until_up(&self) -> Result<(), Loss> {
        self.changed_from(&Liveness::Silent).await;
        self.loss().map_or(Ok(()), Err)
    }

    /// Waits until the peer is silent, or fails if the session ends first.
    pub async fn until_silent(&self) -> Result<(), Loss> {
        self.changed_from(&Liveness::Up).await;
        self.loss().map_or(Ok(()), Err)
    }

    pub async fn until_lost(&self) -> Loss {
        let mut liveness = self.liveness();
        loop {
            if let Liveness::Lost(loss) = liveness {
                return loss;
            }
            liveness = self.changed_from(&liveness).await;
        }
    }

    /// Calls `report` with `true` when an outage is no longer brief, and with `false` when that outage is over.
    /// Returns when the session ends.
    pub async fn report_outages(&self, report: impl Fn(bool)) -> Loss {
        while self.until_silent().await.is_ok() {
            let is_brief = tokio::time::timeout(BRIEF_OUTAGE, self.until_up()).await.is_ok();
            if is_brief {
                continue;
            }
            report(true);
            if self.until_up().await.is_ok() {
                report(false);
            }
        }
        self.until_lost().await
    }

    /// Ends the session, and tells the peer if it can be reached. The first reason given stays.
    pub fn close(&self, reason: &str) {
        self.give_up(Loss::Closed(reason.into()));
    }

    /// Ends the session for something that is known about the peer. The first reason given stays.
    pub fn give_up(&self, loss: Loss) {
        self.observe(|detector| detector.give_up(loss));
    }

    /// Waits until the session has ended and its last connection is closed.
    pub async fn released(&self) {
        let _ = self.0.is_released.subscribe().wait_for(|&is_released| is_released).await;
    }

    /// Passes an observation to the failure detector, and wakes all who wait if the peer's liveness has changed.
    pub(crate) fn observe(&self, observation: impl FnOnce(&mut FailureDetector)) {
        let mut state = self.state();
        let has_changed = self.0.detector.send_if_modified(|detector| {
            let before = detector.liveness().clone();
            observation(detector);
            let has_changed = *detector.liveness() != before;
            if has_changed && before == Liveness::Up {
                state.outages += 1;
            }
            has_changed
        });
        if has_changed {
            [state.sender.take(), state.receiver.take()].into_iter().flatten().for_each(Waker::wake);
            self.0.work.notify_one();
        }
    }

    /// Sends heartbeats, and counts those that the peer has missed. This never returns.
    pub(crate) async fn keep_time(&self) {
        loop {
            tokio::time::sleep(HEARTBEAT).await;
            let mut state = self.state();
            state.owes_heartbeat = true;
            state.incoming.messages.shrink_to_fit();
            state.outgoing.messages.shrink_to_fit();
            drop(state);
            self.0.work.notify_one();
            self.observe(FailureDetector::tick);
        }
    }
}
