//! The supervisor's side of the protocol.
//!
//! Each connection has a thread that only reads. One loop takes their requests in turn, so a [`Supervisor`] is never
//! called from two threads. What cannot be told to a client goes to standard error, which is the supervisor's log.

use std::io::{self, BufReader, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::framing;
use super::messages::{CONTROL_SOCKET, CaptureSummary, NodeStatus, Refusal, SupervisorReply, SupervisorRequest};

/// A client that does not read its reply holds up the others for no longer.
const SEND_LIMIT: Duration = Duration::from_secs(30);

/// What each kind of node supplies.
pub trait Supervisor {
    fn nodes(&self) -> Vec<NodeStatus>;

    /// Begins to return these nodes to their measured state. Each name is that of one of [`Self::nodes`].
    fn reset(&mut self, names: &[String]) -> Result<(), Refusal>;

    /// The DER certificate of the authority that certified the nodes' software TPMs, if one did.
    fn tpm_authority(&self) -> Option<Vec<u8>>;

    /// Ends the nodes, and returns when they are gone.
    fn stop(self) -> Result<Option<CaptureSummary>>;
}

/// Who can reach a supervisor.
#[derive(Clone, Copy, PartialEq)]
pub enum Listen {
    /// Only the command that started it.
    StarterOnly,
    /// Later commands too, by a socket in the supervisor's working directory.
    InWorkingDirectory,
}

enum Event {
    Request(Arc<UnixStream>, Result<SupervisorRequest, Refusal>),
    /// The command that started the supervisor has ended, and so has every holder of a lifeline.
    StarterGone,
}

/// The whole of a supervisor program: starts the nodes with `start`, and takes requests until they have ended.
///
/// No thread is made before `start` has returned, so it may fork and change namespaces.
pub fn serve<S: Supervisor>(listen: Listen, start: impl FnOnce() -> Result<S>) -> ExitCode {
    match starter_socket().and_then(|starter| run(starter, listen, start)) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn starter_socket() -> Result<UnixStream> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let is_socket = socket.peer_addr().is_ok();
    ensure!(is_socket, "this program is a part of secmpi, which starts it");
    Ok(socket)
}

fn run<S: Supervisor>(starter: UnixStream, listen: Listen, start: impl FnOnce() -> Result<S>) -> Result<()> {
    let started = bind(listen).and_then(|listener| Ok((listener, start()?)));
    let (listener, mut supervisor) = match started {
        Ok(started) => started,
        Err(error) => {
            reply(&starter, &failure(&error));
            return Err(error);
        }
    };
    reply(&starter, &SupervisorReply::Nodes(supervisor.nodes()));

    let events = read_connections(starter, listener);
    let waiting_client = answer_until_end(&mut supervisor, &events);
    let stopped = supervisor.stop();
    if let Some(client) = waiting_client {
        match &stopped {
            Ok(capture) => reply(&client, &SupervisorReply::Ended(*capture)),
            Err(error) => reply(&client, &failure(error)),
        }
    }
    stopped.map(drop)
}

fn bind(listen: Listen) -> Result<Option<UnixListener>> {
    match listen {
        Listen::StarterOnly => Ok(None),
        Listen::InWorkingDirectory => {
            UnixListener::bind(CONTROL_SOCKET).map(Some).context("cannot make the control socket")
        }
    }
}

/// Returns when the nodes must end, with the client that asked for that, if one did.
fn answer_until_end(supervisor: &mut impl Supervisor, events: &Receiver<Event>) -> Option<Arc<UnixStream>> {
    let mut is_kept = false;
    for event in events {
        let (client, request) = match event {
            Event::Request(client, request) => (client, request),
            Event::StarterGone if is_kept => continue,
            Event::StarterGone => return None,
        };
        let answer = match request {
            Ok(SupervisorRequest::List) => Ok(SupervisorReply::Nodes(supervisor.nodes())),
            Ok(SupervisorRequest::Reset(names)) => reset(supervisor, &names),
            Ok(SupervisorRequest::TpmAuthority) => Ok(SupervisorReply::TpmAuthority(supervisor.tpm_authority())),
            Ok(SupervisorRequest::Keep) => {
                is_kept = true;
                Ok(SupervisorReply::Kept)
            }
            Ok(SupervisorRequest::Down) => return Some(client),
            Err(refusal) => Err(refusal),
        };
        reply(&client, &answer.unwrap_or_else(SupervisorReply::Refused));
    }
    // Nobody is left who could ever ask the nodes to end.
    None
}

fn reset(supervisor: &mut impl Supervisor, names: &[String]) -> Result<SupervisorReply, Refusal> {
    let nodes = supervisor.nodes();
    let is_known = |name: &String| nodes.iter().any(|node| node.name == *name);
    if let Some(unknown) = names.iter().find(|name| !is_known(name)) {
        return Err(Refusal::UnknownNode(unknown.clone()));
    }
    supervisor.reset(names)?;
    Ok(SupervisorReply::Nodes(supervisor.nodes()))
}

fn read_connections(starter: UnixStream, listener: Option<UnixListener>) -> Receiver<Event> {
    let (sender, events) = channel();
    if let Some(listener) = listener {
        let sender = sender.clone();
        thread::spawn(move || accept_clients(&listener, &sender));
    }
    thread::spawn(move || {
        read_requests(starter, &sender);
        // This fails only if the nodes are ending already.
        let _ = sender.send(Event::StarterGone);
    });
    events
}

fn accept_clients(listener: &UnixListener, events: &Sender<Event>) {
    for client in listener.incoming() {
        match client {
            Ok(client) => {
                let events = events.clone();
                thread::spawn(move || read_requests(client, &events));
            }
            Err(error) => {
                eprintln!("cannot accept a connection: {error}");
                thread::sleep(Duration::from_secs(1));
            }
        }
    }
}

/// Returns when the connection has ended, or has carried something that is no request.
fn read_requests(client: UnixStream, events: &Sender<Event>) {
    let client = Arc::new(client);
    let mut reader = BufReader::new(&*client);
    loop {
        let request = match framing::receive(&mut reader) {
            Ok(Some(request)) => Ok(request),
            Ok(None) => return,
            Err(error) if error.kind() == ErrorKind::InvalidData => Err(Refusal::Malformed(error.to_string())),
            Err(error) => {
                eprintln!("cannot read a request: {error}");
                return;
            }
        };
        let is_malformed = request.is_err();
        let is_ending = events.send(Event::Request(Arc::clone(&client), request)).is_err();
        if is_malformed || is_ending {
            return;
        }
    }
}

fn failure(error: &anyhow::Error) -> SupervisorReply {
    SupervisorReply::Refused(Refusal::Failed(format!("{error:#}")))
}

fn reply(client: &UnixStream, answer: &SupervisorReply) {
    let sent = client.set_write_timeout(Some(SEND_LIMIT)).and_then(|()| framing::send(client, answer));
    if let Err(error) = sent {
        eprintln!("cannot send a reply: {error}");
    }
}

#[cfg(test)]
#[path = "server_tests.rs"]
mod tests;
