//! Making connections: our calls to peers, and strangers' calls to us.

use crate::call::Call;
use crate::channel::Channel;
use crate::context::Event;
use crate::dial::Dial;
use crate::settings::{
    HANDSHAKE_TIME, HANDSHAKE_TIME_IN_A_CROWD, MAX_STRANGERS, SILENCE_TIME, SILENCE_TIME_IN_A_CROWD,
};
use crate::setup::{Setup, SetupError, Stage, is_out_of_files, is_transient};
use crate::state::{Phase, State, Stranger, Watched};
use crate::{Cause, Memory, Network, PeerId};
use secmpi_wire::handshake::{Handshake, HandshakeError, Interface, Session};
use std::io;
use std::time::Duration;

/// A caller that waits for its turn is kept so many times longer than one that keeps us waiting.
const PATIENCE_IN_THE_QUEUE: u32 = 10;

impl<N: Network, M: Memory, T> State<N, M, T> {
    /// The call goes out in the next poll, unless the peer's own has come by then.
    pub(crate) fn start_dialling(&mut self, peer: PeerId) {
        let addresses = self.peers[peer.0].addresses.len();
        if addresses == 0 {
            return self.fail(peer, Cause::Unreachable("it has no address".into()));
        }
        self.peers[peer.0].phase = Phase::Dialling(Box::new(Dial::new(addresses, &self.clock)));
        let place = self.place_in_line(peer);
        let index = self.dialling.partition_point(|&other| self.place_in_line(other) <= place);
        self.dialling.insert(index, peer);
        self.needs_pacing = true;
    }

    /// Peers are called in the order of their IDs, starting after our own. In an all-to-all each rank is then called
    /// by a few at a time, and a pair's first call has arrived long before the second would be made.
    fn place_in_line(&self, peer: PeerId) -> u128 {
        let theirs = u128::from_be_bytes(self.peers[peer.0].interface.id.0);
        theirs.wrapping_sub(u128::from_be_bytes(self.own.id.0))
    }

    /// Applies the time limits of strangers, and has this poll apply those of calls.
    pub(crate) fn check_setups(&mut self) {
        self.needs_pacing |= !self.dialling.is_empty() || !self.strangers.is_empty();
        while self.evict(SILENCE_TIME, HANDSHAKE_TIME) {}
    }

    pub(crate) fn give_up_if_hopeless(&mut self, peer: PeerId) {
        let (addresses, timeout) = (&self.peers[peer.0].addresses, self.context.settings.timeout);
        if let Some(cause) = self.dial(peer).and_then(|dial| dial.verdict(addresses, &self.clock, timeout)) {
            self.fail(peer, cause);
        }
    }

    /// Dials the next of the peer's addresses.
    pub(crate) fn call(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.0];
        let Phase::Dialling(dial) = &mut peer.phase else { return };
        match self.network.dial(&peer.addresses[dial.address()]) {
            Ok(stream) => {
                let call = Call { from: self.own.id, to: peer.interface.id };
                dial.begin(Setup::calling(stream, call), &self.clock);
                self.advance_dial(id);
            }
            // Descriptors that strangers hold must not cost the job its own.
            Err(error) if is_out_of_files(&error) && !self.strangers.is_empty() => {
                self.evict(Duration::ZERO, Duration::ZERO);
                self.call(id);
            }
            Err(error) => dial.failed(error.into(), &self.clock),
        }
    }

    /// For a call that has been invited.
    pub(crate) fn begin_handshake(&mut self, id: PeerId) {
        let peer = &mut self.peers[id.0];
        let Phase::Dialling(dial) = &mut peer.phase else { return };
        let handshake = Handshake::initiate(self.credentials.clone(), self.own, peer.interface);
        self.context.stats.handshakes += 1;
        match handshake.and_then(|handshake| dial.begin_handshake(handshake, &self.clock)) {
            Ok(()) => self.advance_dial(id),
            Err(error) => dial.failed(error.into(), &self.clock),
        }
    }

    pub(crate) fn advance_dial(&mut self, peer: PeerId) {
        let Phase::Dialling(dial) = &mut self.peers[peer.0].phase else { return };
        let Some(setup) = &mut dial.setup else { return };
        let stage_before = std::mem::discriminant(&setup.stage);
        let outcome = advance(&mut self.network, setup, Watched::Peer(peer), |_| true);
        if std::mem::discriminant(&setup.stage) != stage_before {
            dial.note_progress(&self.clock);
            self.needs_pacing = true;
        }
        match outcome {
            Ok(None) => {}
            Ok(Some(session)) => {
                let setup = dial.setup.take().expect("just used");
                self.bring_up(peer, setup, session);
            }
            Err(error) => {
                self.context.events.extend(exhaustion(&error));
                dial.failed(error, &self.clock);
                self.needs_pacing = true;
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
        let number = self.next_stranger;
        self.next_stranger += 1;
        self.strangers.push_back(Stranger { number, since: self.clock.polled, setup: Setup::listening(stream) });
        self.advance_stranger(number);
    }

    /// Drops the oldest stranger that has had `silence` without making its call, or else `handshake` without finishing.
    fn evict(&mut self, silence: Duration, handshake: Duration) -> bool {
        let now = self.clock.polled;
        let find = |time: Duration, is_meant: fn(&Stranger<N::Stream>) -> bool| {
            self.strangers.iter().position(|stranger| now - stranger.since >= time && is_meant(stranger))
        };
        let victim = find(silence, |stranger| stranger.setup.call.is_none())
            .or_else(|| find(handshake, Stranger::is_invited))
            .or_else(|| find(handshake * PATIENCE_IN_THE_QUEUE, |_| true));
        victim.and_then(|index| self.strangers.remove(index)).is_some()
    }

    pub(crate) fn invite(&mut self, number: u64) {
        let Some(at) = self.find_stranger(number) else { return };
        self.strangers[at].setup.invite();
        self.strangers[at].since = self.clock.polled;
        self.advance_stranger(number);
    }

    fn find_stranger(&self, number: u64) -> Option<usize> {
        self.strangers.binary_search_by_key(&number, |stranger| stranger.number).ok()
    }

    pub(crate) fn advance_stranger(&mut self, number: u64) {
        let Some(at) = self.find_stranger(number) else { return };
        let welcome = |caller: &Interface| match self
            .index
            .get(&(caller.node, caller.id))
            .map(|peer| &self.peers[peer.0].phase)
        {
            _ if *caller == self.own => true,
            None | Some(Phase::Idle) => true,
            // Two handshakes cross only if one has stood still for long. Then the lower ID's stays, unless it is
            // so far behind that it can be dropped unseen.
            Some(Phase::Dialling(dial)) => caller.id < self.own.id || !dial.has_heard(),
            Some(Phase::Up(_) | Phase::Down) => false,
        };
        let setup = &mut self.strangers[at].setup;
        let stage_before = std::mem::discriminant(&setup.stage);
        let mut outcome = advance(&mut self.network, setup, Watched::Stranger(number), welcome);
        if matches!((&outcome, &setup.stage), (Ok(None), Stage::Answering(_))) {
            self.context.stats.handshakes += 1;
            let begun = Handshake::respond(self.credentials.clone(), self.own).and_then(|answer| setup.begin(answer));
            outcome = match begun {
                Ok(()) => advance(&mut self.network, setup, Watched::Stranger(number), welcome),
                Err(error) => Err(error.into()),
            };
        }
        self.needs_pacing |= std::mem::discriminant(&setup.stage) != stage_before;
        let Some(outcome) = outcome.transpose() else { return };
        self.needs_pacing = true;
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
        self.needs_pacing = true;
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
    let has_unsent = !setup.unsent.is_empty();
    if session.is_none() && setup.watches_write != Some(has_unsent) {
        network.watch(&setup.stream, watched.into(), has_unsent)?;
        setup.watches_write = Some(has_unsent);
    }
    Ok(session)
}
