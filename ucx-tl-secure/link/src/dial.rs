//! When to try which of a peer's addresses, and when to give up.
//!
//! A peer that computes leaves a connection unanswered, or sheds it from a full backlog. Neither is ever a failure.

use crate::Cause;
use crate::setup::{Setup, SetupError, is_out_of_files};
use secmpi_wire::handshake::HandshakeError;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::time::Duration;

/// Long enough for the kernel to repeat its SYN twice.
const CONNECT_TIME: Duration = Duration::from_millis(3500);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_millis(640);
/// Rounds of all addresses with nothing but plain refusals, after which waiting longer is pointless.
const REFUSED_ROUNDS: usize = 5;

pub(crate) struct Dial<S> {
    /// The call under way; `None` during a pause.
    pub(crate) setup: Option<Setup<S>>,
    /// When the call or the pause began.
    since: Duration,
    attempts: usize,
    /// What last happened at each address.
    errors: Vec<Option<SetupError>>,
    /// Since the last sign that the peer may only be busy: when the first call failed, and how many were refused.
    failing_since: Option<Duration>,
    refusals: usize,
}

impl<S> Dial<S> {
    pub(crate) fn new(addresses: usize, now: Duration) -> Self {
        let errors = std::iter::repeat_with(|| None).take(addresses).collect();
        Self { setup: None, since: now, attempts: 0, errors, failing_since: None, refusals: 0 }
    }

    /// The index of the address that is being tried, or is next.
    pub(crate) fn address(&self) -> usize {
        self.attempts % self.errors.len()
    }

    fn round(&self) -> u32 {
        (self.attempts / self.errors.len()).min(16) as u32
    }

    pub(crate) fn has_heard(&self) -> bool {
        self.setup.as_ref().is_some_and(|setup| setup.handshake.has_heard())
    }

    pub(crate) fn begin(&mut self, setup: Setup<S>, now: Duration) {
        (self.setup, self.since) = (Some(setup), now);
    }

    /// Ends a call that has had its time, and says whether the next one is due.
    pub(crate) fn is_due(&mut self, now: Duration) -> bool {
        let waited = now - self.since;
        match &self.setup {
            None => {
                return self.address() != 0
                    || self.attempts == 0
                    || waited >= LONGEST_PAUSE.min(FIRST_PAUSE * (1 << self.round()));
            }
            Some(setup) if !setup.connected && waited >= CONNECT_TIME => {
                self.failed(io::Error::from(ErrorKind::TimedOut).into(), now)
            }
            // Silence may be a busy peer or a stranger's open port, so other addresses get a turn, ever more rarely.
            // A call that has had an answer is never dropped: the peer may already count it as the connection.
            Some(_)
                if !self.has_heard()
                    && self.errors.len() > 1
                    && waited >= CONNECT_TIME * (1 << self.round())
                    && self.is_connected() =>
            {
                (self.failing_since, self.refusals) = (None, 0);
                self.next(now);
            }
            Some(_) => {}
        }
        false
    }

    fn is_connected(&self) -> bool {
        self.setup.as_ref().is_some_and(|setup| setup.connected)
    }

    pub(crate) fn failed(&mut self, error: SetupError, now: Duration) {
        let kind = if let SetupError::Stream(error) = &error { Some(error.kind()) } else { None };
        let hung_up =
            matches!(kind, Some(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe));
        if hung_up && !self.has_heard() {
            (self.failing_since, self.refusals) = (None, 0);
        } else {
            self.failing_since.get_or_insert(self.since);
            let refused = is_impostor(&error) || kind == Some(ErrorKind::ConnectionRefused);
            self.refusals = if refused { self.refusals + 1 } else { 0 };
        }
        let address = self.address();
        self.errors[address] = Some(error);
        self.next(now);
    }

    fn next(&mut self, now: Duration) {
        (self.setup, self.since) = (None, now);
        self.attempts += 1;
    }

    /// Why to give up, if it is time to. Every address is tried first.
    pub(crate) fn verdict(&self, addresses: &[impl Display], now: Duration, timeout: Duration) -> Option<Cause> {
        let late = self.failing_since.is_some_and(|since| now - since >= timeout);
        if self.setup.is_some() || self.address() != 0 || !(late || self.refusals >= REFUSED_ROUNDS * self.errors.len())
        {
            return None;
        }
        let errors =
            || addresses.iter().zip(&self.errors).filter_map(|(address, error)| Some((address, error.as_ref()?)));
        let text = errors().map(|(address, error)| format!("at {address}, {error}")).collect::<Vec<_>>().join("; ");
        // Only the best address counts here: a worse one, such as docker0's, may honestly lead to another rank.
        Some(match &self.errors[0] {
            Some(error) if is_impostor(error) => Cause::Refused(text),
            Some(SetupError::Stream(error)) if error.kind() == ErrorKind::UnexpectedEof => Cause::Refused(text),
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

fn is_impostor(error: &SetupError) -> bool {
    use HandshakeError::{NotSectcp, OtherInterface, OtherJob, Tls, WrongKey};
    matches!(error, SetupError::Handshake(NotSectcp | WrongKey | Tls(_) | OtherJob | OtherInterface))
}
