//! What a link holds.

use crate::channel::Channel;
use crate::clock::Clock;
use crate::context::{ChannelContext, Event};
use crate::dial::Dial;
use crate::setup::{Setup, Stage};
use crate::{Cause, Failure, Network, PeerId, Token};
use secmpi_wire::handshake::{Credentials, Interface};
use secmpi_wire::{InterfaceId, PublicKey};
use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

pub(crate) struct State<N: Network, M, T> {
    pub(crate) network: N,
    pub(crate) credentials: Arc<Credentials>,
    pub(crate) own: Interface,
    pub(crate) peers: Vec<Peer<N, T>>,
    pub(crate) index: HashMap<(PublicKey, InterfaceId), PeerId>,
    /// The same for calls, which name no node.
    pub(crate) by_interface_id: HashMap<InterfaceId, PeerId>,
    /// A call or a stranger may be able to take a step that no readiness will announce.
    pub(crate) needs_pacing: bool,
    /// The peers that were dialling when last looked at, in the order in which they are called.
    pub(crate) dialling: Vec<PeerId>,
    /// By their number, which only grows, so the oldest comes first.
    pub(crate) strangers: VecDeque<Stranger<N::Stream>>,
    pub(crate) next_stranger: u64,
    pub(crate) clock: Clock,
    pub(crate) context: ChannelContext<M, T>,
}

pub(crate) struct Peer<N: Network, T> {
    pub(crate) interface: Interface,
    /// Empty for a peer that only ever dialled us.
    pub(crate) addresses: Vec<N::Address>,
    pub(crate) phase: Phase<N::Stream, T>,
    /// What the owner was last told.
    pub(crate) is_silent: bool,
}

pub(crate) enum Phase<S, T> {
    /// Nothing has been sent or received yet.
    Idle,
    /// Operations are busy until one of our calls, or one of the peer's, has completed its handshake.
    Dialling(Box<Dial<S>>),
    Up(Box<Channel<S, T>>),
    /// Closed or failed, for good: records may have been lost, so there is no second connection.
    Down,
}

/// An incoming stream whose handshake is not complete.
pub(crate) struct Stranger<S> {
    pub(crate) number: u64,
    /// When it was accepted, or later when it was invited.
    pub(crate) since: Duration,
    pub(crate) setup: Setup<S>,
}

impl<S> Stranger<S> {
    /// The interface that it says it is, if its call is for the interface `own`.
    pub(crate) fn claims_to_be(&self, own: InterfaceId) -> Option<InterfaceId> {
        self.setup.call.filter(|call| call.to == own).map(|call| call.from)
    }

    pub(crate) fn is_invited(&self) -> bool {
        !matches!(self.setup.stage, Stage::Listening(_) | Stage::Called)
    }
}

/// What a token stands for.
pub(crate) enum Watched {
    Listener,
    Peer(PeerId),
    Stranger(u64),
}

impl From<Watched> for Token {
    fn from(watched: Watched) -> Self {
        match watched {
            Watched::Listener => Self::LISTENER,
            Watched::Peer(peer) => Self(2 * peer.0 as u64),
            Watched::Stranger(number) => Self(2 * number + 1),
        }
    }
}

impl From<Token> for Watched {
    fn from(token: Token) -> Self {
        match token {
            Token::LISTENER => Self::Listener,
            Token(even) if even % 2 == 0 => Self::Peer(PeerId(even as usize / 2)),
            Token(odd) => Self::Stranger(odd / 2),
        }
    }
}

impl<N: Network, M, T> State<N, M, T> {
    pub(crate) fn dial(&self, peer: PeerId) -> Option<&Dial<N::Stream>> {
        match &self.peers[peer.0].phase {
            Phase::Dialling(dial) => Some(dial),
            _ => None,
        }
    }

    pub(crate) fn find_or_add(&mut self, interface: Interface) -> PeerId {
        let key = (interface.node, interface.id);
        self.index.get(&key).copied().unwrap_or_else(|| {
            let peer = self.add(interface);
            self.index.insert(key, peer);
            self.by_interface_id.insert(interface.id, peer);
            peer
        })
    }

    pub(crate) fn add(&mut self, interface: Interface) -> PeerId {
        self.peers.push(Peer { interface, addresses: Vec::new(), phase: Phase::Idle, is_silent: false });
        PeerId(self.peers.len() - 1)
    }

    #[cold]
    pub(crate) fn fail(&mut self, peer: PeerId, cause: Cause) {
        let Peer { interface, phase, .. } = &mut self.peers[peer.0];
        let failure =
            Failure { cause, own: self.credentials.describe(&self.own), peer: self.credentials.describe(interface) };
        self.context.events.push_back(Event::Failed(peer, failure));
        if let Phase::Up(mut channel) = std::mem::replace(phase, Phase::Down) {
            self.context
                .events
                .extend(channel.cancel(|_| true).into_iter().map(|ticket| Event::Completed(ticket, false)));
        }
    }
}
