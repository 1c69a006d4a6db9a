//! The link as its owner sees it.

use crate::channel::Channel;
use crate::clock::Clock;
use crate::context::{ChannelContext, Event};
use crate::settings::{SWEEP, TICK};
use crate::state::{Phase, State};
use crate::{Memory, Network, PeerId, Refusal, Settings, Span, Started, Stats, Stream, Token};
use secmpi_wire::handshake::{Credentials, Interface};
use secmpi_wire::record::MAX_BODY;
use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

/// One interface and its connections. `T` is the ticket by which the owner knows an operation.
///
/// Operations to one peer take effect in order, but for gets: see [`Self::fence`]. The first one has the next poll
/// dial the peer.
pub struct Link<N: Network, M, T> {
    pub(crate) state: RefCell<State<N, M, T>>,
    /// Lists that a poll reuses. Holding them marks the poll as under way.
    pub(crate) scratch: RefCell<(Vec<Token>, Vec<PeerId>)>,
}

impl<N: Network, M: Memory, T> Link<N, M, T> {
    /// The longest message, and the longest packed put.
    pub const MAX_MESSAGE: usize = MAX_BODY;

    pub fn new(network: N, memory: M, credentials: Arc<Credentials>, own: Interface, mut settings: Settings) -> Self {
        settings.record_size = settings.record_size.clamp(1, MAX_BODY);
        settings.burst = settings.burst.max(1);
        let helpers = rayon_core::ThreadPoolBuilder::new()
            .num_threads(settings.sealing_threads)
            .thread_name(|_| "sectcp-seal".into());
        let context = ChannelContext {
            // Without its helpers a link is only slower.
            helpers: (settings.sealing_threads > 0).then(|| helpers.build().ok()).flatten(),
            memory,
            settings,
            pool: Default::default(),
            events: Default::default(),
            active: Vec::new(),
            polls: 0,
            corked: false,
            stats: Stats::default(),
            sealed_counter: None,
        };
        let clock = Clock { last_poll: network.now(), ..Clock::default() };
        let state = State {
            network,
            credentials,
            own,
            peers: Vec::new(),
            index: Default::default(),
            by_interface_id: Default::default(),
            needs_pacing: false,
            dialling: Vec::new(),
            strangers: Default::default(),
            next_stranger: 0,
            clock,
            context,
        };
        Self { state: RefCell::new(state), scratch: RefCell::default() }
    }

    /// The peer `interface`, which may be at any of `addresses`, best first. This sends nothing.
    pub fn peer(&self, interface: Interface, addresses: Vec<N::Address>) -> PeerId {
        let state = &mut *self.state.borrow_mut();
        let peer = state.find_or_add(interface);
        if state.peers[peer.0].addresses.is_empty() {
            state.peers[peer.0].addresses = addresses;
        }
        peer
    }

    /// Sends `header` and `payload` as one active message. Both are free again on return.
    #[inline]
    pub fn message(&self, peer: PeerId, id: u8, header: &[u8], payload: &[u8]) -> Result<(), Refusal> {
        self.start(peer, |channel, context| channel.message(context, id, header, payload))
    }

    /// Sends the active message, of at most `room` bytes, that `pack` writes. `pack` must not call the link.
    #[inline]
    pub fn packed_message(
        &self,
        peer: PeerId,
        id: u8,
        room: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Refusal> {
        self.start(peer, |channel, context| channel.packed(context, id, None, room, pack))
    }

    /// Puts what `pack` writes at the peer's address `to`.
    pub fn packed_put(
        &self,
        peer: PeerId,
        to: u64,
        room: usize,
        pack: impl FnOnce(&mut [u8]) -> usize,
    ) -> Result<usize, Refusal> {
        self.start(peer, |channel, context| channel.packed(context, 0, Some(to), room, pack))
    }

    /// Copies `from` to the peer's address `to`, and completes when it is there.
    pub fn put(&self, peer: PeerId, from: Span, to: u64, ticket: impl FnOnce() -> T) -> Result<Started, Refusal> {
        self.start(peer, |channel, context| channel.put(context, from, to, ticket))
    }

    /// Fills `into` from the peer's address `from`. Until it has succeeded, `into` may hold bytes that are not genuine.
    pub fn get(&self, peer: PeerId, into: Span, from: u64, ticket: impl FnOnce() -> T) -> Result<Started, Refusal> {
        self.start(peer, |channel, context| channel.get(context, into, from, ticket))
    }

    /// Completes when all earlier operations have. Without a ticket, ask again until it is [`Started::Done`].
    pub fn flush(&self, peer: PeerId, ticket: Option<impl FnOnce() -> T>) -> Result<Started, Refusal> {
        let state = &mut *self.state.borrow_mut();
        match &mut state.peers[peer.0].phase {
            Phase::Up(channel) => channel.flush(&mut state.context, ticket),
            Phase::Idle | Phase::Dialling(_) => Ok(Started::Done),
            Phase::Down => Err(Refusal::Down),
        }
    }

    /// Starts a flush of every peer, and returns whether all are complete.
    pub fn flush_all(&self) -> bool {
        let State { peers, context, .. } = &mut *self.state.borrow_mut();
        let mut complete = !context.events.iter().any(|event| matches!(event, Event::Completed(..)));
        for peer in peers {
            if let Phase::Up(channel) = &mut peer.phase {
                complete &= channel.flush(context, None::<fn() -> T>) == Ok(Started::Done);
            }
        }
        complete
    }

    /// Holds later operations to `peer`, or to all peers, until earlier gets have read their data.
    pub fn fence(&self, peer: Option<PeerId>) {
        let peers = &mut self.state.borrow_mut().peers;
        let chosen = peer.map_or(0..peers.len(), |peer| peer.0..peer.0 + 1);
        for peer in &mut peers[chosen] {
            if let Phase::Up(channel) = &mut peer.phase {
                channel.fence();
            }
        }
    }

    /// Asks for a call of [`crate::Handler::writable`], as a busy operation would.
    pub fn want(&self, peer: PeerId) -> Result<(), Refusal> {
        match self.start(peer, |channel, context| {
            channel.want(context);
            Ok(())
        }) {
            Err(Refusal::Busy) => Ok(()),
            outcome => outcome,
        }
    }

    /// Takes back the tickets that `matches` picks among those for `peer`. Their memory is not touched again.
    pub fn cancel(&self, peer: PeerId, mut matches: impl FnMut(&T) -> bool) -> Vec<T> {
        let State { peers, context, .. } = &mut *self.state.borrow_mut();
        let mut tickets = Vec::new();
        for event in std::mem::take(&mut context.events) {
            match event {
                Event::Completed(ticket, _) if matches(&ticket) => tickets.push(ticket),
                other => context.events.push_back(other),
            }
        }
        if let Phase::Up(channel) = &mut peers[peer.0].phase {
            tickets.extend(channel.cancel(matches));
            channel.wake(context);
        }
        tickets
    }

    pub fn stats(&self) -> Stats {
        self.state.borrow().context.stats
    }

    /// From now on adds the length of each record to `counter` as soon as the record is sealed.
    pub fn count_sealed_bytes_in(&self, counter: &'static AtomicU64) {
        self.state.borrow_mut().context.sealed_counter = Some(counter);
    }

    /// How long the owner may sleep if the network reports nothing.
    pub fn idle_time(&self) -> Duration {
        let state = self.state.borrow();
        match (state.has_work() || state.needs_pacing, state.dialling.is_empty() && state.strangers.is_empty()) {
            (true, _) => Duration::ZERO,
            (false, false) => TICK,
            (false, true) => SWEEP,
        }
    }

    pub fn with_network<R>(&self, action: impl FnOnce(&mut N) -> R) -> R {
        action(&mut self.state.borrow_mut().network)
    }

    pub fn with_memory<R>(&self, action: impl FnOnce(&mut M) -> R) -> R {
        action(&mut self.state.borrow_mut().context.memory)
    }

    /// Tells every peer that this interface is done. Unfinished operations are dropped without a completion.
    ///
    /// `wait` is called while a peer has not taken all that was sent; it pauses, and returns whether to go on trying.
    /// Its argument says that an outage is the reason, and is still worth waiting out.
    pub fn close(&self, mut wait: impl FnMut(bool) -> bool) {
        let mut closing = Vec::new();
        {
            let state = &mut *self.state.borrow_mut();
            state.strangers.clear();
            for peer in &mut state.peers {
                if let Phase::Up(channel) = std::mem::replace(&mut peer.phase, Phase::Down) {
                    closing.push((channel, false));
                }
            }
        }
        loop {
            closing.retain_mut(|(channel, said)| !channel.close(&mut self.state.borrow_mut().context, said));
            let timeout = self.state.borrow().context.settings.timeout;
            let is_cut_off = |stream: &N::Stream| stream.is_unanswered() && !stream.is_silent_for(timeout);
            if closing.is_empty() || !wait(closing.iter().any(|(channel, _)| is_cut_off(&channel.stream))) {
                return;
            }
        }
    }

    #[inline]
    fn start<R>(
        &self,
        peer: PeerId,
        operation: impl FnOnce(&mut Channel<N::Stream, T>, &mut ChannelContext<M, T>) -> Result<R, Refusal>,
    ) -> Result<R, Refusal> {
        let state = &mut *self.state.borrow_mut();
        match &mut state.peers[peer.0].phase {
            Phase::Up(channel) => operation(channel, &mut state.context),
            Phase::Idle => {
                state.start_dialling(peer);
                Err(Refusal::Busy)
            }
            Phase::Dialling(_) => Err(Refusal::Busy),
            Phase::Down => Err(Refusal::Down),
        }
    }
}
