//! When a call goes out, when a caller is invited, and when a handshake begins.
//!
//! Two interfaces that dial each other make two streams, and only one is worth a handshake. Each stream needs a step
//! from both: one invites, and the other begins. The interface with the lower ID takes its step on only one of the two,
//! whichever is ready first. So neither side waits for a call that cannot get through.
//!
//! Only a few handshakes are under way at once, since each holds over 10 KiB and one core can only do one at a time.

use crate::settings::{CALLS_PER_POLL, CROSSING_TIME, HANDSHAKES_AT_ONCE, TURN_TIME, YIELDING_TIME};
use crate::setup::Stage;
use crate::state::{Phase, State};
use crate::{Memory, Network, PeerId};
use secmpi_wire::InterfaceId;

/// What becomes of a caller that waits for its invitation.
enum Answer {
    Invite,
    Wait,
    HangUp,
}

impl<N: Network, M: Memory, T> State<N, M, T> {
    /// Takes the steps that are due. A poll does this after it has read what has arrived.
    pub(crate) fn pace_setups(&mut self) {
        self.needs_pacing = false;
        self.dialling.retain(|peer| matches!(self.peers[peer.0].phase, Phase::Dialling(_)));
        self.begin_handshakes();
        self.invite_callers();
        self.make_calls();
    }

    fn begin_handshakes(&mut self) {
        let now = self.clock.polled;
        let handshakes = self.dialling.iter().filter_map(|&peer| self.dial(peer)?.handshake_since());
        let mut under_way = handshakes.filter(|&since| now - since < TURN_TIME).count();
        for index in 0..self.dialling.len() {
            let peer = self.dialling[index];
            let Some(invited_since) = self.dial(peer).and_then(|dial| dial.invited_since()) else { continue };
            if under_way >= HANDSHAKES_AT_ONCE {
                return;
            }
            let theirs = self.peers[peer.0].interface.id;
            if self.own.id < theirs && self.has_invited(theirs) {
                if now - invited_since < CROSSING_TIME {
                    continue;
                }
                // That caller may only have claimed to be the peer.
                let own = self.own.id;
                self.strangers.retain(|stranger| stranger.claims_to_be(own) != Some(theirs));
            }
            self.begin_handshake(peer);
            under_way += 1;
        }
    }

    fn invite_callers(&mut self) {
        let now = self.clock.polled;
        let invited = self.strangers.iter().filter(|stranger| stranger.is_invited());
        let mut under_way = invited.filter(|stranger| now - stranger.since < TURN_TIME).count();
        let waiting = self.strangers.iter().filter(|stranger| matches!(stranger.setup.stage, Stage::Called));
        let waiting = Vec::from_iter(waiting.map(|stranger| (stranger.number, stranger.claims_to_be(self.own.id))));
        for (number, claimed) in waiting {
            let Some(claimed) = claimed else {
                // It means another interface, and only a handshake can prove that to it. Such callers take no turn,
                // since anybody can be one.
                self.invite(number);
                continue;
            };
            match self.answer_to(claimed, under_way < HANDSHAKES_AT_ONCE) {
                Answer::Invite => {
                    self.invite(number);
                    under_way += 1;
                }
                Answer::Wait => {}
                Answer::HangUp => self.strangers.retain(|stranger| stranger.number != number),
            }
        }
    }

    fn answer_to(&mut self, caller: InterfaceId, has_room: bool) -> Answer {
        let in_turn = if has_room { Answer::Invite } else { Answer::Wait };
        let Some(&peer) = self.by_interface_id.get(&caller).filter(|_| caller != self.own.id) else { return in_turn };
        if has_room {
            // Our own call may have been invited since the network was last asked.
            self.advance_dial(peer);
        }
        match &self.peers[peer.0].phase {
            Phase::Up(_) => Answer::HangUp,
            Phase::Dialling(dial) if dial.is_answered_within(CROSSING_TIME, &self.clock) => {
                // While we wait for this caller's earlier stream, our own call is going nowhere.
                let is_held_back = dial.invited_since().is_some() && self.has_invited(caller);
                if is_held_back { in_turn } else { Answer::Wait }
            }
            // A peer that is down learns that from the handshake's verdict. It would take a hang-up for a busy rank.
            Phase::Idle | Phase::Dialling(_) | Phase::Down => in_turn,
        }
    }

    fn make_calls(&mut self) {
        let own = self.own.id;
        let mut callers = Vec::from_iter(self.strangers.iter().filter_map(|stranger| stranger.claims_to_be(own)));
        callers.sort_unstable();
        let mut calls = 0;
        for index in 0..self.dialling.len() {
            let peer = self.dialling[index];
            let is_calling_us = callers.binary_search(&self.peers[peer.0].interface.id).is_ok();
            if !is_calling_us {
                self.give_up_if_hopeless(peer);
            }
            if calls == CALLS_PER_POLL {
                // The next poll first looks for calls that have come meanwhile.
                self.needs_pacing = true;
                return;
            }
            if self.is_call_due(peer, is_calling_us) {
                self.call(peer);
                calls += 1;
            }
        }
    }

    fn is_call_due(&mut self, peer: PeerId, is_calling_us: bool) -> bool {
        let Phase::Dialling(dial) = &mut self.peers[peer.0].phase else { return false };
        let yields = is_calling_us && self.clock.polled - dial.wanted_since < YIELDING_TIME;
        dial.is_due(&self.clock) && !yields
    }

    fn has_invited(&self, caller: InterfaceId) -> bool {
        let mut invited = self.strangers.iter().filter(|stranger| stranger.is_invited());
        invited.any(|stranger| stranger.claims_to_be(self.own.id) == Some(caller))
    }
}
