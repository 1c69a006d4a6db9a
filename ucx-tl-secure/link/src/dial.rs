//! When to try which of a peer's addresses, and when to give up.
//!
//! A peer that computes leaves a connection unanswered, or sheds it from a full backlog. Neither is ever a failure.

use crate::clock::Clock;
use crate::settings::{CROSSING_TIME, HANDSHAKE_TIME_IN_A_CROWD};
use crate::setup::{Setup, SetupError, Stage, is_hang_up, is_out_of_files};
use crate::{Cause, Stream};
use secmpi_wire::handshake::{Handshake, HandshakeError};
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::time::Duration;

/// Long enough for the kernel to repeat its SYN twice.
const CONNECT_TIME: Duration = Duration::from_millis(3500);
/// Calls that fail for this long are worth telling the user.
const NOTICE_TIME: Duration = Duration::from_secs(10);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(640);
/// Rounds of all addresses with nothing but plain refusals, after which waiting longer is pointless.
const REFUSED_ROUNDS: usize = 5;

pub(crate) struct Dial<S> {
    /// The call under way; `None` during a pause.
    pub(crate) setup: Option<Setup<S>>,
    /// When the peer was first wanted, in polling time.
    pub(crate) wanted_since: Duration,
    /// When the call, its present stage or the pause began, in polling time.
    since: Duration,
    /// When the call began, in the network's time.
    began: Duration,
    attempts: usize,
    /// What last happened at each address.
    errors: Vec<Option<SetupError>>,
    /// Since the last sign that the peer may only be busy: when the first call failed, how many have, and how many of
    /// the latest were plain refusals.
    failing_since: Option<Duration>,
    failures: usize,
    refusals: usize,
}

impl<S: Stream> Dial<S> {
    pub(crate) fn new(addresses: usize, clock: &Clock) -> Self {
        let errors = std::iter::repeat_with(|| None).take(addresses).collect();
        let (since, began) = (clock.polled, clock.last_poll);
        Self {
            setup: None,
            wanted_since: since,
            since,
            began,
            attempts: 0,
            errors,
            failing_since: None,
            failures: 0,
            refusals: 0,
        }
    }

    /// The index of the address that is being tried, or is next.
    pub(crate) fn address(&self) -> usize {
        self.attempts % self.errors.len()
    }

    /// Whether the other end has sent anything of a handshake. An invitation alone commits it to nothing.
    pub(crate) fn has_heard(&self) -> bool {
        matches!(self.stage(), Some(Stage::Handshake(handshake)) if handshake.has_heard())
    }

    fn stage(&self) -> Option<&Stage> {
        self.setup.as_ref().map(|setup| &setup.stage)
    }

    /// Since when the call has had its invitation, if its handshake is yet to begin.
    pub(crate) fn invited_since(&self) -> Option<Duration> {
        matches!(self.stage(), Some(Stage::Invited)).then_some(self.since)
    }

    pub(crate) fn handshake_since(&self) -> Option<Duration> {
        matches!(self.stage(), Some(Stage::Handshake(_))).then_some(self.since)
    }

    /// Whether the call was invited, or began its handshake, no longer ago than `time`.
    pub(crate) fn is_answered_within(&self, time: Duration, clock: &Clock) -> bool {
        self.invited_since().or(self.handshake_since()).is_some_and(|since| clock.polled - since < time)
    }

    /// The call has reached another stage.
    pub(crate) fn note_progress(&mut self, clock: &Clock) {
        self.since = clock.polled;
    }

    pub(crate) fn begin_handshake(&mut self, handshake: Handshake, clock: &Clock) -> Result<(), HandshakeError> {
        self.note_progress(clock);
        self.setup.as_mut().map_or(Ok(()), |setup| setup.begin(handshake))
    }

    pub(crate) fn connected_stream(&self) -> Option<&S> {
        self.setup.as_ref().filter(|setup| setup.connected).map(|setup| &setup.stream)
    }

    /// Whether every address has failed, and for some time.
    pub(crate) fn is_failing(&self, clock: &Clock) -> bool {
        self.connected_stream().is_none() && self.has_failed_for(NOTICE_TIME, clock)
    }

    fn has_failed_for(&self, time: Duration, clock: &Clock) -> bool {
        self.failures >= self.errors.len() && self.failing_since.is_some_and(|since| clock.polled - since >= time)
    }

    pub(crate) fn begin(&mut self, setup: Setup<S>, clock: &Clock) {
        (self.setup, self.since, self.began) = (Some(setup), clock.polled, clock.last_poll);
    }

    /// Ends a call that has had its time, and says whether the next one is due.
    pub(crate) fn is_due(&mut self, clock: &Clock) -> bool {
        let waited = clock.polled - self.since;
        let backoff = 1 << (self.attempts / self.errors.len()).min(16);
        let Some(setup) = &self.setup else {
            return self.address() != 0 || self.attempts == 0 || waited >= LONGEST_PAUSE.min(FIRST_PAUSE * backoff);
        };
        // Whoever has invited us is at least an interface, and most likely the right one.
        let patience = if matches!(setup.stage, Stage::Calling) { CONNECT_TIME } else { 2 * CROSSING_TIME };
        if !setup.connected {
            if waited >= CONNECT_TIME {
                self.failing_since.get_or_insert(self.since);
                self.failed(io::Error::from(ErrorKind::TimedOut).into(), clock);
            }
        } else if !self.has_heard() && self.errors.len() > 1 && waited >= patience * backoff {
            // Silence may be a busy peer or a stranger's open port, so other addresses get a turn, ever more rarely.
            // A handshake that has had an answer is never dropped: the peer may already count it as the connection.
            self.excuse(clock);
        }
        false
    }

    pub(crate) fn failed(&mut self, error: SetupError, clock: &Clock) {
        // A busy peer hangs up before it answers, or on a call that we kept waiting.
        let slow = clock.last_poll - self.began >= HANDSHAKE_TIME_IN_A_CROWD;
        if hung_up(&error) && (!self.has_heard() || slow) {
            return self.excuse(clock);
        }
        let closed_port = matches!(&error, SetupError::Stream(error) if error.kind() == ErrorKind::ConnectionRefused);
        self.refusals = if closed_port || hung_up(&error) || is_impostor(&error) { self.refusals + 1 } else { 0 };
        self.failures += 1;
        self.failing_since.get_or_insert(clock.polled);
        let address = self.address();
        self.errors[address] = Some(error);
        self.next(clock);
    }

    fn excuse(&mut self, clock: &Clock) {
        (self.failing_since, self.failures, self.refusals) = (None, 0, 0);
        self.next(clock);
    }

    fn next(&mut self, clock: &Clock) {
        (self.setup, self.since) = (None, clock.polled);
        self.attempts += 1;
    }

    /// Why to give up, if it is time to. Every address must have failed first.
    pub(crate) fn verdict(&self, addresses: &[impl Display], clock: &Clock, timeout: Duration) -> Option<Cause> {
        // Each address gets a call after the longest outage.
        let late = self.has_failed_for(timeout + (CONNECT_TIME + LONGEST_PAUSE) * self.errors.len() as u32, clock);
        let refused = self.refusals >= REFUSED_ROUNDS * self.errors.len();
        if self.setup.is_some() || !(late || refused) {
            return None;
        }
        let errors =
            || addresses.iter().zip(&self.errors).filter_map(|(address, error)| Some((address, error.as_ref()?)));
        let text = errors().map(|(address, error)| format!("at {address}, {error}")).collect::<Vec<_>>().join("; ");
        // Only the best address counts here: a worse one, such as docker0's, may honestly lead to another rank.
        Some(match &self.errors[0] {
            Some(error) if refused && is_impostor(error) => Cause::Refused(text),
            Some(SetupError::Stream(error)) if is_out_of_files(error) => {
                Cause::Unreachable(format!("{text}; raise `ulimit -n`"))
            }
            Some(SetupError::Stream(_)) => Cause::Unreachable(format!(
                "{text}; check that the peer runs and that firewalls pass the ranks' port range, or name the network in UCX_NET_DEVICES"
            )),
            _ => Cause::Unreachable(text),
        })
    }
}

fn hung_up(error: &SetupError) -> bool {
    matches!(error, SetupError::Stream(error) if is_hang_up(error))
}

/// Whether someone answered, and not as the peer would. A call that is merely cut proves nothing.
fn is_impostor(error: &SetupError) -> bool {
    use HandshakeError::{NotSectcp, OtherInterface, OtherJob, Tls, WrongKey};
    matches!(error, SetupError::Handshake(NotSectcp | WrongKey | Tls(_) | OtherJob | OtherInterface))
}
