//! Endpoints. All endpoints to one interface share its connection, which outlives them.

use crate::address::IfaceAddress;
use crate::objects::{Ep, Iface};
use crate::query;
use crate::ucx::abi::{
    EP_PARAM_DEV_AND_IFACE_ADDR, ERR_INVALID_PARAM, ERR_NO_DEVICE, ERR_UNREACHABLE, EpParams, OK, PeerParams, Status,
};
use std::ffi::c_int;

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
