//! A VM's part in its job: admission, output, the exchange of addresses, and the end.

use crate::channel::Channel;
use crate::messages::{ALPN, Assignment, CONTROL_PORT, Order, Output, Report};
use rustls::ServerConnection;
use secmpi_attest::{Request, Response, Session};
use secmpi_link::Stats;
use secmpi_stream::Stack;
use secmpi_wire::handshake::{Credentials, HandshakeError};
use secmpi_wire::{PublicKey, Roster, SigningKey, tls};
use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

/// Connections that have not proved the owner's key. A newer one displaces the oldest.
const MAX_STRANGERS: usize = 8;
const OUTPUT_CHUNK: usize = 64 << 10;

pub struct Agent {
    pub(crate) stack: Stack,
    control: Mutex<Control>,
    key: Arc<SigningKey>,
    roster: Roster,
    rank: usize,
    assignment: Assignment,
    halt: fn() -> !,
}

struct Control {
    channel: Channel,
    exchanged: Option<Vec<Vec<u8>>>,
    stats: Stats,
}

impl Agent {
    /// Waits for `owner`, gives evidence through `answer`, and returns when the job starts. `halt` ends the VM.
    pub fn join(
        stack: Stack,
        owner: PublicKey,
        answer: impl Fn(&Session, &Request) -> Response,
        halt: fn() -> !,
    ) -> io::Result<Self> {
        let key = Arc::new(SigningKey::generate().map_err(io::Error::other)?);
        let mut channel = await_owner(&stack, &key, owner)?;
        let mut attested = None;
        loop {
            match channel.receive()? {
                None => stack.wait()?,
                Some(Order::Attest { job, request }) => {
                    let session = channel.session(*attested.get_or_insert(job), key.public())?;
                    channel.send(&Report::Evidence(answer(&session, &request)));
                }
                Some(Order::Start { roster, signer, assignment }) => {
                    let roster = roster.verify(&signer).map_err(io::Error::other)?;
                    let ours = (Some(roster.job), roster.owner, roster.nodes.len())
                        == (attested, owner, assignment.addresses.len());
                    let rank = roster.position(&key.public()).filter(|_| ours);
                    let rank = rank.ok_or_else(|| io::Error::other("the roster is not of this VM's job"))?;
                    let control = Mutex::new(Control { channel, exchanged: None, stats: Stats::default() });
                    return Ok(Self { stack, control, key, roster, rank, assignment, halt });
                }
                Some(_) => return Err(io::Error::other("the job ended before it started")),
            }
        }
    }

    pub fn rank(&self) -> usize {
        self.rank
    }

    pub fn roster(&self) -> &Roster {
        &self.roster
    }

    pub fn assignment(&self) -> &Assignment {
        &self.assignment
    }

    /// This VM's name in the roster.
    pub fn name(&self) -> &str {
        &self.roster.nodes[self.rank].name
    }

    /// What a link needs to shake hands with the job's other VMs.
    pub fn credentials(&self) -> Result<Credentials, HandshakeError> {
        Credentials::new(SigningKey::from_seed(self.key.seed())?, self.roster.clone(), self.assignment.suite)
    }

    /// Sleeps, to the next tick after `time`, while frames keep moving.
    pub fn idle(&self, time: Duration) {
        let start = Instant::now();
        self.wait_until(|_| (start.elapsed() >= time).then_some(()));
    }

    /// Sends the program's output. It waits while the owner is behind.
    pub fn print(&self, output: Output, data: &[u8]) {
        for chunk in data.chunks(OUTPUT_CHUNK) {
            self.control().channel.send(&Report::Output(output, chunk.to_vec()));
            self.poll();
            self.wait_until(|control| (!control.channel.is_backed_up()).then_some(()));
        }
    }

    /// Waits until every rank has given an entry, and returns them all in the ranks' order.
    pub fn exchange(&self, entry: Vec<u8>) -> Vec<Vec<u8>> {
        self.control().channel.send(&Report::Exchange(entry));
        self.wait_until(|control| control.exchanged.take())
    }

    /// Adds to the traffic that [`Self::exit`] reports.
    pub fn count(&self, more: Stats) {
        let stats = &mut self.control().stats;
        (stats.sealed, stats.opened) = (stats.sealed + more.sealed, stats.opened + more.opened);
    }

    /// Ends the job. `message` is a whole sentence for the user.
    pub fn fail(&self, message: String) -> ! {
        self.finish(&Report::Fault(message))
    }

    pub fn exit(&self, status: u8) -> ! {
        let Stats { sealed, opened } = self.control().stats;
        self.finish(&Report::Exit { status, sealed, opened })
    }

    /// Moves frames, and obeys the owner. Tells whether any frame came.
    pub(crate) fn poll(&self) -> bool {
        let came = self.stack.poll().unwrap_or_else(|_| (self.halt)());
        self.obey(&mut self.control());
        came
    }

    pub(crate) fn sleep(&self) {
        self.stack.wait().unwrap_or_else(|_| (self.halt)());
    }

    /// The VM stays up until the job ends: its peers may still need what it has sent.
    fn finish(&self, report: &Report) -> ! {
        self.control().channel.send(report);
        match self.wait_until(|_| None::<std::convert::Infallible>) {}
    }

    fn wait_until<T>(&self, mut outcome: impl FnMut(&mut Control) -> Option<T>) -> T {
        loop {
            let mut control = self.control();
            self.obey(&mut control);
            if let Some(outcome) = outcome(&mut control) {
                return outcome;
            }
            drop(control);
            self.sleep();
        }
    }

    fn obey(&self, control: &mut Control) {
        match control.channel.receive() {
            Ok(None) => return,
            Ok(Some(Order::Exchanged(entries))) => return control.exchanged = Some(entries),
            Ok(Some(_)) => control.channel.send(&Report::Stopped),
            // The channel has sent its alert, if it could.
            Err(_) => {}
        }
        // About a second, for the last words to arrive.
        for _ in 0..100 {
            let _ = control.channel.advance();
            if self.stack.is_settled() || self.stack.wait().is_err() {
                break;
            }
        }
        (self.halt)()
    }

    fn control(&self) -> MutexGuard<'_, Control> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Anyone may connect, the relay included, and no stranger's failure matters.
fn await_owner(stack: &Stack, key: &Arc<SigningKey>, owner: PublicKey) -> io::Result<Channel> {
    let config = tls::server_config(key.clone(), ALPN, move |peer| *peer == owner);
    let mut strangers = VecDeque::new();
    loop {
        if let Some(stream) = stack.accept(CONTROL_PORT) {
            strangers.truncate(MAX_STRANGERS - 1);
            strangers
                .push_front(Channel::new(ServerConnection::new(config.clone()).map_err(io::Error::other)?, stream));
        }
        strangers.retain_mut(|channel| {
            std::iter::repeat_with(|| channel.advance().map(|more| more && channel.peer().is_none()))
                .find(|step| !matches!(step, Ok(true)))
                .is_some_and(|step| step.is_ok())
        });
        if let Some(found) = strangers.iter().position(|channel| channel.peer() == Some(owner)) {
            return Ok(strangers.remove(found).expect("it was just found"));
        }
        stack.wait()?;
    }
}
