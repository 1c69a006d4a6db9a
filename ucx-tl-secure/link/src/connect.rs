//! Making connections: our calls to peers, and strangers' calls to us.

use crate::channel::Channel;
use crate::context::Event;
use crate::dial::Dial;
use crate::settings::{
    HANDSHAKE_TIME, HANDSHAKE_TIME_IN_A_CROWD, MAX_STRANGERS, SILENCE_TIME, SILENCE_TIME_IN_A_CROWD,
};
use crate::setup::{Setup, SetupError, is_out_of_files, is_transient};
use crate::state::{Phase, State, Stranger, Watched};
use crate::{Cause, Memory, Network, PeerId};
use secmpi_wire::handshake::{Handshake, HandshakeError, Interface, Session};
use std::io;
use std::time::Duration;

impl<N: Network, M: Memory, T> State<N, M, T> {
    pub(crate) fn start_dialling(&mut self, peer: PeerId) {
        let addresses = self.peers[peer.0].addresses.len();
        if addresses == 0 {
            return self.fail(peer, Cause::Unreachable("it has no address".into()));
        }
        self.peers[peer.0].phase = Phase::Dialling(Box::new(Dial::new(addresses, &self.clock)));
        self.dialling.push(peer);
        self.check_dial(peer);
    }

    /// Applies the time limits of calls and strangers.
    pub(crate) fn check_setups(&mut self) {
        let mut dialling = std::mem::take(&mut self.dialling);
        dialling.retain(|&peer| self.check_dial(peer));
        self.dialling = dialling;
        while self.evict(SILENCE_TIME, HANDSHAKE_TIME) {}
    }

    /// Returns whether `peer` is still being dialled.
    fn check_dial(&mut self, id: PeerId) -> bool {
        let (peer, clock) = (&mut self.peers[id.0], &self.clock);
        let Phase::Dialling(dial) = &mut peer.phase else { return false };
        if let Some(cause) = dial.verdict(&peer.addresses, clock, self.context.settings.timeout) {
            self.fail(id, cause);
            return false;
        }
        if dial.is_due(clock) {
            let call =
                self.network.dial(&peer.addresses[dial.address()]).map_err(SetupError::from).and_then(|stream| {
                    self.network.watch(&stream, Watched::Peer(id).into(), true)?;
                    Ok(Setup::new(stream, Handshake::initiate(self.credentials.clone(), self.own, peer.interface)?))
                });
            match call {
                Ok(setup) => dial.begin(setup, clock),
                // Descriptors that strangers hold must not cost the job its own.
                Err(SetupError::Stream(error)) if is_out_of_files(&error) && !self.strangers.is_empty() => {
                    self.evict(Duration::ZERO, Duration::ZERO);
                    return self.check_dial(id);
                }
                Err(error) => dial.failed(error, clock),
            }
        }
        true
    }

    pub(crate) fn advance_dial(&mut self, peer: PeerId) {
        let Phase::Dialling(dial) = &mut self.peers[peer.0].phase else { return };
        let Some(setup) = &mut dial.setup else { return };
        match advance(&mut self.network, setup, Watched::Peer(peer), |_| true) {
            Ok(None) => {}
            Ok(Some(session)) => {
                let setup = dial.setup.take().expect("just used");
                self.bring_up(peer, setup, session);
            }
            Err(error) => {
                self.context.events.extend(exhaustion(&error));
                dial.failed(error, &self.clock);
            }
        }
    }

    pub(crate) fn accept_strangers(&mut self) {
        for _ in 0..MAX_STRANGERS {
            if self.strangers.len() >= MAX_STRANGERS && !self.evict(SILENCE_TIME_IN_A_CROWD, HANDSHAKE_TIME_IN_A_CROWD)
            {
                return;
            }
            match self.network.accept() {
                Ok(stream) => self.greet(stream),
                Err(error) if is_transient(&error) => return,
                Err(error)
                    if is_out_of_files(&error) && !self.evict(SILENCE_TIME_IN_A_CROWD, HANDSHAKE_TIME_IN_A_CROWD) =>
                {
                    return;
                }
                // The call was aborted before we took it.
                Err(_) => {}
            }
        }
    }

    fn greet(&mut self, stream: N::Stream) {
        let Ok(handshake) = Handshake::respond(self.credentials.clone(), self.own) else { return };
        let number = self.next_stranger;
        self.next_stranger += 1;
        self.strangers.push_back(Stranger { number, since: self.clock.polled, setup: Setup::new(stream, handshake) });
        self.advance_stranger(number);
    }

    /// Drops the oldest stranger that has had `silence` without beginning a handshake, or else `handshake` in all.
    fn evict(&mut self, silence: Duration, handshake: Duration) -> bool {
        let (strangers, now) = (&self.strangers, self.clock.polled);
        let older = |time| strangers.iter().take_while(move |stranger| now - stranger.since >= time);
        let victim =
            older(silence).position(|stranger| !stranger.setup.connected).or(older(handshake).next().map(|_| 0));
        victim.and_then(|index| self.strangers.remove(index)).is_some()
    }

    pub(crate) fn advance_stranger(&mut self, number: u64) {
        let Ok(at) = self.strangers.binary_search_by_key(&number, |stranger| stranger.number) else { return };
        let welcome = |caller: &Interface| match self
            .index
            .get(&(caller.node, caller.id))
            .map(|peer| &self.peers[peer.0].phase)
        {
            _ if *caller == self.own => true,
            None | Some(Phase::Idle) => true,
            // Of two crossing calls the lower ID's stays, unless it is so far behind that it can be dropped unseen.
            Some(Phase::Dialling(dial)) => caller.id < self.own.id || !dial.has_heard(),
            Some(Phase::Up(_) | Phase::Down) => false,
        };
        let outcome = advance(&mut self.network, &mut self.strangers[at].setup, Watched::Stranger(number), welcome);
        let Some(outcome) = outcome.transpose() else { return };
        let setup = self.strangers.remove(at).expect("just used").setup;
        // A stranger's failure is nobody's concern: an honest caller tries again, or reports it from its side.
        let session = match outcome {
            Ok(session) => session,
            Err(error) => return self.context.events.extend(exhaustion(&error)),
        };
        // Both ends of a connection to ourselves are here, and only the dialling end is the way to send.
        let peer = if session.peer == self.own { self.add(session.peer) } else { self.find_or_add(session.peer) };
        self.bring_up(peer, setup, session);
    }

    fn bring_up(&mut self, peer: PeerId, setup: Setup<N::Stream>, session: Session) {
        let waiting = matches!(self.peers[peer.0].phase, Phase::Dialling(_));
        if let Err(error) = self.network.watch(&setup.stream, Watched::Peer(peer).into(), false) {
            return self.fail(peer, Cause::Unreachable(error.to_string()));
        }
        let channel = Channel::new(peer, setup.stream, &setup.unsent, session, waiting, &mut self.context);
        self.peers[peer.0].phase = Phase::Up(Box::new(channel));
        if let Err(error) = self.keep_spare() {
            self.context.events.push_back(Event::Exhausted(error));
        }
    }

    /// Checked only when a peer has proved itself, so that no stranger can bring about the failure.
    fn keep_spare(&mut self) -> io::Result<()> {
        loop {
            match self.network.keep_spare() {
                Err(_) if self.evict(Duration::ZERO, Duration::ZERO) => {}
                outcome => return outcome,
            }
        }
    }
}

/// Record keys are made only for a peer that has proved itself, which would take our hanging up for a truncation.
fn exhaustion<T>(error: &SetupError) -> Option<Event<T>> {
    matches!(error, SetupError::Handshake(HandshakeError::KeyMemory(_)))
        .then(|| Event::Exhausted(io::Error::other(error.to_string())))
}

fn advance<N: Network>(
    network: &mut N,
    setup: &mut Setup<N::Stream>,
    watched: Watched,
    welcome: impl FnMut(&Interface) -> bool,
) -> Result<Option<Session>, SetupError> {
    let session = setup.advance(welcome)?;
    if session.is_none() {
        network.watch(&setup.stream, watched.into(), !setup.unsent.is_empty())?;
    }
    Ok(session)
}
