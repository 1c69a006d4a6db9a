//! Progress: what the link finds, turned into UCX's callbacks.

use crate::objects::{Iface, Live, Peer, Ticket};
use crate::pending;
use crate::ucx::abi::{AmHandler, ERR_CONNECTION_RESET, ERR_ENDPOINT_TIMEOUT, ERR_UNREACHABLE, OK};
use secmpi_link::wire::handshake::Interface;
use secmpi_link::{Cause, Failure, Handler, PeerId};
use std::ffi::c_uint;
use std::time::Duration;

/// When a rank crashes or aborts, its peers see what looks like a truncation. mpirun gets this long to end them and
/// to tell the true cause.
const GRACE: Duration = Duration::from_secs(3);

pub(crate) extern "C" fn progress(iface: &Iface) -> c_uint {
    let Some(live) = &iface.live else { return 0 };
    let mut events = Events { iface, live };
    let mut count = live.link.progress(&mut events);
    while let Some(peer) = { live.to_notify.borrow_mut().pop() } {
        events.notify(&peer);
        count += 1;
    }
    count as c_uint
}

struct Events<'a> {
    iface: &'a Iface,
    live: &'a Live,
}

impl Events<'_> {
    /// Calls the error handler once for each endpoint. A handler may destroy any of them.
    fn notify(&self, peer: &Peer) {
        let Some((status, _)) = peer.gone.get() else { return };
        while let Some(ep) = { peer.eps.borrow_mut().pop() } {
            // SAFETY: a destroyed endpoint is not in the list.
            unsafe { (self.iface.ucx.handle_ep_err)(self.iface.base.get(), ep.cast_mut().cast(), status) };
        }
    }
}

impl Handler<Ticket> for Events<'_> {
    #[inline]
    fn message(&mut self, id: u8, data: &mut [u8]) {
        // SAFETY: opening the interface confirmed the table's place. Without the DESC flag the handler keeps nothing.
        unsafe {
            if let Some(&AmHandler { callback: Some(callback), arg, .. }) =
                (*self.iface.base.get()).am.get(usize::from(id))
            {
                callback(arg, data.as_mut_ptr().cast(), data.len(), 0);
            }
        }
    }

    fn completed(&mut self, ticket: Ticket, succeeded: bool) {
        if succeeded { ticket.finish(OK) } else { ticket.fail() }
    }

    fn writable(&mut self, peer: PeerId) {
        pending::dispatch(self.live, &self.live.peer(peer));
    }

    fn failed(&mut self, peer: PeerId, failure: &Failure) {
        let status = match failure.cause {
            Cause::Record(_) | Cause::Refused(_) => self.live.job.end(failure.to_string()),
            Cause::Closed | Cause::Truncated => ERR_CONNECTION_RESET,
            Cause::Silent => ERR_ENDPOINT_TIMEOUT,
            Cause::Unreachable(_) => ERR_UNREACHABLE,
        };
        let closed = failure.cause == Cause::Closed;
        if !closed && self.iface.config.ends_job() {
            std::thread::sleep(GRACE);
            self.live.job.end(failure.to_string());
        }
        let peer = self.live.peer(peer);
        peer.gone.set(Some((status, closed)));
        // A clean close is no error until someone wants something of the peer. Pending flushes now succeed.
        if closed && !peer.watched.get() {
            pending::dispatch(self.live, &peer);
        } else {
            self.notify(&peer);
        }
    }

    fn silence(&mut self, peer: &Interface, is_silent: bool) {
        self.live.job.note_silence(&peer.node, is_silent);
    }

    fn exhausted(&mut self, error: &std::io::Error) {
        let who = self.live.job.credentials.describe(&self.live.address.interface);
        self.live.job.end(match error.raw_os_error() {
            Some(_) => format!(
                "{who} has no file descriptor left for its peers: {error}; raise `ulimit -n` to the number of ranks plus 1024"
            ),
            None => format!("{who} {error}"),
        });
    }
}
