//! Endpoints. All endpoints to one interface share its connection, which outlives them.

use crate::address::IfaceAddress;
use crate::iface::{Iface, Live};
use crate::query;
use crate::ucx::abi::{
    EP_PARAM_DEV_AND_IFACE_ADDR, ERR_CANCELED, ERR_INVALID_PARAM, ERR_NO_DEVICE, ERR_NO_RESOURCE, ERR_UNREACHABLE,
    EpParams, OK, PeerParams, PendingRequest, Status,
};
use secmpi_link::{PeerId, Refusal};
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::ffi::c_int;
use std::rc::Rc;

/// UCX reads the first field.
#[repr(C)]
pub(crate) struct Ep {
    pub(crate) iface: &'static Iface,
    pub(crate) live: &'static Live,
    pub(crate) peer: Rc<Peer>,
    address: IfaceAddress,
}

pub(crate) struct Peer {
    pub(crate) id: PeerId,
    /// The endpoints whose error handler has not been called.
    pub(crate) eps: RefCell<Vec<*const Ep>>,
    pub(crate) pending: RefCell<VecDeque<(*const Ep, *mut PendingRequest)>>,
    /// True while a pending request runs: it alone may pass the queue.
    pub(crate) dispatching: Cell<bool>,
    /// Whether the link has refused an operation as busy since this was last cleared.
    pub(crate) was_busy: Cell<bool>,
    /// Whether an endpoint has been checked: its owner wants to hear of the peer's end, even a clean one.
    pub(crate) watched: Cell<bool>,
    /// What operations return once the peer is gone, and whether it left by closing its interface.
    pub(crate) gone: Cell<Option<(Status, bool)>>,
}

impl Live {
    pub(crate) fn peer(&self, id: PeerId) -> Rc<Peer> {
        let mut peers = self.peers.borrow_mut();
        if peers.len() <= id.index() {
            peers.resize(id.index() + 1, None);
        }
        let new = || Peer {
            id,
            eps: RefCell::default(),
            pending: RefCell::default(),
            dispatching: Cell::default(),
            was_busy: Cell::default(),
            watched: Cell::default(),
            gone: Cell::default(),
        };
        peers[id.index()].get_or_insert_with(|| Rc::new(new())).clone()
    }
}

impl Ep {
    /// Runs `operation` unless it would overtake a pending one, and gives a refusal its UCX name.
    #[inline]
    pub(crate) fn start<R>(&self, operation: impl FnOnce(PeerId) -> Result<R, Refusal>) -> Result<R, Status> {
        if !self.peer.pending.borrow().is_empty() && !self.peer.dispatching.get() {
            return Err(ERR_NO_RESOURCE);
        }
        operation(self.peer.id).map_err(|_| self.refused())
    }

    /// A peer that has failed is only busy until progress has reported it, since UCP expects the handler first.
    #[cold]
    pub(crate) fn refused(&self) -> Status {
        self.peer.was_busy.set(true);
        self.peer.gone.get().map_or(ERR_NO_RESOURCE, |(status, _)| {
            self.notify_soon();
            status
        })
    }

    pub(crate) fn notify_soon(&self) {
        if !self.peer.eps.borrow().is_empty() {
            self.live.to_notify.borrow_mut().push(self.peer.clone());
        }
    }

    /// Ends this endpoint's unfinished operations. The last completion may destroy the endpoint.
    pub(crate) fn cancel(&self) {
        let tickets = self.live.link.cancel(self.peer.id, |ticket| std::ptr::eq(ticket.ep, self));
        tickets.into_iter().for_each(|ticket| ticket.finish(ERR_CANCELED));
    }
}

pub(crate) unsafe extern "C" fn create(params: &EpParams, out: &mut *mut Ep) -> Status {
    if params.field_mask & EP_PARAM_DEV_AND_IFACE_ADDR != EP_PARAM_DEV_AND_IFACE_ADDR {
        return ERR_INVALID_PARAM;
    }
    // SAFETY: the interface is ours, and UCX destroys its endpoints before it.
    let iface: &'static Iface = unsafe { &*params.iface.cast() };
    let Some(live) = iface.live_or_complain() else { return ERR_NO_DEVICE };
    // SAFETY: UCX passes addresses of this transport.
    let Some(address) = (unsafe { IfaceAddress::read(live.job, params.dev_addr, params.iface_addr) }) else {
        return ERR_UNREACHABLE;
    };
    let peer = live.peer(live.link.peer(address.interface, address.candidates(live.job)));
    *out = Box::into_raw(Box::new(Ep { iface, live, peer: peer.clone(), address }));
    peer.eps.borrow_mut().push(*out);
    OK
}

pub(crate) unsafe extern "C" fn destroy(ep: *mut Ep) {
    // SAFETY: `create` made the box, and UCX never uses a destroyed endpoint.
    let owned = unsafe { Box::from_raw(ep) };
    owned.peer.eps.borrow_mut().retain(|&other| other != ep);
    owned.peer.pending.borrow_mut().retain(|&(other, _)| other != ep);
    owned.cancel();
}

/// The kernel probes an idle connection by itself, so there is only one to make sure of, and a failure to report.
pub(crate) extern "C" fn check(ep: &Ep) -> Status {
    ep.peer.watched.set(true);
    if ep.live.link.want(ep.peer.id).is_err() {
        ep.refused();
    }
    OK
}

pub(crate) unsafe extern "C" fn is_connected(ep: &Ep, params: &PeerParams) -> c_int {
    let (device, iface) = query::addresses(params);
    // SAFETY: UCX passes addresses of this transport.
    (unsafe { IfaceAddress::read(ep.live.job, device, iface) } == Some(ep.address)).into()
}
