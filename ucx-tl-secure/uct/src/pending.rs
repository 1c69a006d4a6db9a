//! Requests that wait for a connection, or for room on one.

use crate::objects::{Ep, Live, Peer};
use crate::ucx::abi::{ERR_BUSY, Handle, INPROGRESS, OK, PendingRequest, Purge, Status};

/// # Safety
/// `request` stays valid until its function has returned `OK`, or it is purged.
pub(crate) unsafe extern "C" fn add(ep: &Ep, request: *mut PendingRequest) -> Status {
    if ep.peer.gone.get().is_some() && ep.peer.pending.borrow().is_empty() {
        // Trying again gives the caller the error.
        return ERR_BUSY;
    }
    ep.peer.pending.borrow_mut().push_back((ep, request));
    // A peer that is down is about to be reported, and its error handler purges the queue.
    let _ = ep.live.link.want(ep.peer.id);
    OK
}

pub(crate) unsafe extern "C" fn purge(ep: &Ep, callback: Option<Purge>, arg: Handle) {
    let mut purged = Vec::new();
    ep.peer.pending.borrow_mut().retain(|&(owner, request)| {
        let own = std::ptr::eq(owner, ep);
        purged.extend(own.then_some(request));
        !own
    });
    if let Some(callback) = callback {
        // SAFETY: each request is the caller's, and no longer queued.
        purged.into_iter().for_each(|request| unsafe { callback(request, arg) });
    }
}

/// Whether a request waits for a peer that is still there.
pub(crate) fn any(live: &Live) -> bool {
    live.peers.borrow().iter().flatten().any(|peer| !peer.pending.borrow().is_empty() && peer.gone.get().is_none())
}

/// Runs the queue until a request cannot go on.
pub(crate) fn dispatch(live: &Live, peer: &Peer) {
    peer.dispatching.set(true);
    while let Some((ep, request)) = { peer.pending.borrow_mut().pop_front() } {
        peer.was_busy.set(false);
        // SAFETY: by the contract of `add`, a request in the queue is valid.
        let status = unsafe { ((*request).func)(request) };
        if status == OK {
            continue;
        }
        peer.pending.borrow_mut().push_front((ep, request));
        if status != INPROGRESS {
            // If it waits for something other than the link, the link would not call again by itself.
            if !peer.was_busy.get() {
                let _ = live.link.want(peer.id);
            }
            break;
        }
    }
    peer.dispatching.set(false);
}
