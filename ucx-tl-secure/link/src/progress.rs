//! One poll. The state is borrowed only between calls of the handler, which may call the link again.

use crate::channel::Received;
use crate::context::Event;
use crate::settings::{LONGEST_GAP, SWEEP, TICK, TURN};
use crate::state::{Phase, State, Watched};
use crate::{Cause, Handler, Link, Memory, Network, PeerId, Stats, Stream};
use std::mem::take;
use std::time::Duration;

/// Rounds of sending and handler calls in one poll: a handler's sends go out in the round after its call.
const ROUNDS: usize = 3;

impl<N: Network, M: Memory, T> Link<N, M, T> {
    /// Does what can be done without waiting, and returns how many things that was. Inside a handler it does nothing.
    pub fn progress(&self, handler: &mut impl Handler<T>) -> usize {
        let Ok(mut scratch) = self.scratch.try_borrow_mut() else { return 0 };
        let (tokens, peers) = &mut *scratch;
        {
            let state = &mut *self.state.borrow_mut();
            state.begin_poll();
            let Stats { sealed, opened, .. } = state.context.stats;
            if state.clock.backoff.should_ask(state.clock.last_poll, sealed + opened) {
                state.network.ready(tokens);
            }
        }
        let mut count = 0;
        for token in tokens.drain(..) {
            match token.into() {
                Watched::Listener => self.state.borrow_mut().accept_strangers(),
                Watched::Stranger(number) => self.state.borrow_mut().advance_stranger(number),
                Watched::Peer(peer) => count += self.receive(peer, handler),
            }
        }
        if self.state.borrow().needs_pacing {
            self.state.borrow_mut().pace_setups();
        }
        for round in 1..=ROUNDS {
            let mut state = self.state.borrow_mut();
            if !state.has_work() {
                break;
            }
            let before = state.context.stats.sealed;
            std::mem::swap(&mut state.context.active, peers);
            peers.drain(..).for_each(|peer| state.pump(peer));
            count += usize::from(state.context.stats.sealed > before);
            // No later round would send what the last one's handlers seal.
            state.context.corked = round < ROUNDS;
            drop(state);
            count += self.report(handler);
        }
        self.state.borrow_mut().context.corked = false;
        count
    }

    fn receive(&self, peer: PeerId, handler: &mut impl Handler<T>) -> usize {
        let mut guard = self.state.borrow_mut();
        let state = &mut *guard;
        let Some(Phase::Up(channel)) = state.peers.get_mut(peer.0).map(|peer| &mut peer.phase) else {
            state.advance_dial(peer);
            return 0;
        };
        let mut inbox = take(&mut channel.inbox);
        state.context.pool.lend(&mut inbox);
        let (mut count, mut read, mut more) = (0, 0, true);
        loop {
            let state = &mut *guard;
            // A handler may have closed the link.
            let Phase::Up(channel) = &mut state.peers[peer.0].phase else { return count };
            let step = match channel.next(&mut state.context, &mut inbox) {
                Ok(Received::Nothing) if more && read < TURN => channel.fill(&mut inbox).map(|fill| {
                    (read, more) = (read + fill.count, fill.more);
                    count += usize::from(fill.count > 0);
                    Received::Handled
                }),
                step => step,
            };
            match step {
                Ok(Received::Nothing) => {
                    state.context.pool.reclaim(&mut inbox);
                    channel.inbox = inbox;
                    channel.wake(&mut state.context);
                    return count;
                }
                Ok(Received::Handled) if state.context.events.is_empty() => continue,
                Ok(Received::Handled) => {
                    drop(guard);
                    count += self.report(handler);
                }
                Ok(Received::Message(id, range)) => {
                    drop(guard);
                    handler.message(id, &mut inbox.bytes()[range]);
                }
                Err(cause) => {
                    state.fail(peer, cause);
                    return count;
                }
            }
            guard = self.state.borrow_mut();
        }
    }

    fn report(&self, handler: &mut impl Handler<T>) -> usize {
        let mut count = 0;
        while let Some(event) = { self.state.borrow_mut().context.events.pop_front() } {
            match event {
                Event::Completed(ticket, succeeded) => handler.completed(ticket, succeeded),
                Event::Writable(peer) => handler.writable(peer),
                Event::Failed(peer, failure) => handler.failed(peer, &failure),
                Event::Silence(peer, is_silent) => handler.silence(&peer, is_silent),
                Event::Exhausted(error) => handler.exhausted(&error),
            }
            count += 1;
        }
        count
    }
}

impl<N: Network, M: Memory, T> State<N, M, T> {
    #[inline]
    pub(crate) fn has_work(&self) -> bool {
        !self.context.active.is_empty() || !self.context.events.is_empty()
    }

    #[inline]
    fn begin_poll(&mut self) {
        self.context.polls += 1;
        self.context.corked = true;
        let (now, clock) = (self.network.now(), &mut self.clock);
        clock.polled += now.saturating_sub(clock.last_poll).min(LONGEST_GAP);
        clock.last_poll = now;
        if clock.polled >= clock.next_tick {
            clock.next_tick = clock.polled + TICK;
            self.check_setups();
            if now >= self.clock.next_sweep {
                self.clock.next_sweep = now + SWEEP;
                self.context.pool.trim();
                self.sweep();
            }
        }
    }

    /// Names the peers whose machines are silent, and in the end fails them. A rank that computes, or is stopped, still
    /// has a kernel that answers.
    fn sweep(&mut self) {
        for index in 0..self.peers.len() {
            let peer = &mut self.peers[index];
            let (stream, is_failing) = match &peer.phase {
                Phase::Up(channel) => (Some(&channel.stream), false),
                Phase::Dialling(dial) => (dial.connected_stream(), dial.is_failing(&self.clock)),
                Phase::Idle | Phase::Down => (None, false),
            };
            let is_silent_for = |time| stream.is_some_and(|stream| stream.is_silent_for(time));
            let is_silent = is_failing || is_silent_for(Duration::ZERO);
            if is_silent && is_silent_for(self.context.settings.timeout) {
                self.fail(PeerId(index), Cause::Silent);
            } else if is_silent != std::mem::replace(&mut peer.is_silent, is_silent) {
                self.context.events.push_back(Event::Silence(peer.interface, is_silent));
                if let (Phase::Up(channel), false) = (&mut peer.phase, is_silent) {
                    channel.nudge(&mut self.context);
                }
            }
        }
    }

    fn pump(&mut self, peer: PeerId) {
        let Phase::Up(channel) = &mut self.peers[peer.0].phase else { return };
        let outcome = channel.pump(&mut self.context).and_then(|write| {
            if write == std::mem::replace(&mut channel.watches_write, write) {
                return Ok(());
            }
            let watched = self.network.watch(&channel.stream, Watched::Peer(peer).into(), write);
            watched.map_err(|error| Cause::Unreachable(error.to_string()))
        });
        if let Err(cause) = outcome {
            self.fail(peer, cause);
        }
    }
}
