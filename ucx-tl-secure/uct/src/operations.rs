//! Active messages, put, get, flush and fence.
//!
//! Each function that follows a pointer, now or when its operation completes, is unsafe. Its caller keeps the memory,
//! the callback's argument and the completion valid for as long as UCT's documentation requires.
//!
//! Messages are sealed before these functions return, so even zero-copy ones complete at once.

use crate::limits::{MAX_HEADER, MAX_SHORT_PUT, fits, fits_message};
use crate::objects::{BounceBuffer, Ep, Iface, Ticket};
use crate::pending;
use crate::ucx::abi::{
    Completion, ERR_INVALID_PARAM, ERR_UNSUPPORTED, FLUSH_FLAG_CANCEL, Handle, INPROGRESS, Iov, OK, Pack, Status,
    Unpack,
};
use secmpi_link::{PeerId, Refusal, Span, Started};
use std::ffi::c_uint;

pub(crate) unsafe extern "C" fn am_short(ep: &Ep, id: u8, header: u64, payload: *const u8, length: c_uint) -> Status {
    // SAFETY: see the module's note.
    message(ep, id, &header.to_ne_bytes(), unsafe { slice(payload, length as usize) })
}

pub(crate) unsafe extern "C" fn am_zcopy(
    ep: &Ep,
    id: u8,
    header: *const u8,
    header_length: c_uint,
    iov: *const Iov,
    count: usize,
) -> Status {
    // SAFETY: see the module's note.
    unsafe {
        let span = one_span(iov, count).filter(|_| fits(ep, header_length as usize, MAX_HEADER));
        let Some(span) = span else { return ERR_INVALID_PARAM };
        message(ep, id, slice(header, header_length as usize), slice(span.address as *const u8, span.len))
    }
}

#[inline]
fn message(ep: &Ep, id: u8, header: &[u8], payload: &[u8]) -> Status {
    if !fits_message(ep, id, header.len() + payload.len()) {
        return ERR_INVALID_PARAM;
    }
    ep.start(|peer| ep.live.link.message(peer, id, header, payload)).err().unwrap_or(OK)
}

pub(crate) unsafe extern "C" fn am_short_iov(ep: &Ep, id: u8, iov: *const Iov, count: usize) -> Status {
    // SAFETY: see the module's note.
    let parts =
        || unsafe { slice(iov, count).iter().map(|part| slice(part.buffer, part.length * part.count as usize)) };
    let length = parts().map(<[u8]>::len).sum();
    if !fits_message(ep, id, length) {
        return ERR_INVALID_PARAM;
    }
    let gather = |out: &mut [u8]| {
        parts().fold(0, |at, part| {
            out[at..at + part.len()].copy_from_slice(part);
            at + part.len()
        })
    };
    ep.start(|peer| ep.live.link.packed_message(peer, id, length, gather)).err().unwrap_or(OK)
}

pub(crate) unsafe extern "C" fn am_bcopy(ep: &Ep, id: u8, pack: Pack, arg: Handle) -> isize {
    if !fits_message(ep, id, 0) {
        return ERR_INVALID_PARAM.into();
    }
    // SAFETY: the callback writes at most the `max_bcopy` bytes that we advertise.
    let pack = |out: &mut [u8]| unsafe { pack(out.as_mut_ptr().cast(), arg) };
    packed_length(ep.start(|peer| ep.live.link.packed_message(peer, id, ep.iface.config.seg_size, pack)))
}

pub(crate) unsafe extern "C" fn put_short(ep: &Ep, buffer: *const u8, length: c_uint, to: u64) -> Status {
    if !fits(ep, length as usize, MAX_SHORT_PUT) {
        return ERR_INVALID_PARAM;
    }
    let copy = |out: &mut [u8]| {
        // SAFETY: see the module's note.
        out.copy_from_slice(unsafe { slice(buffer, out.len()) });
        out.len()
    };
    ep.start(|peer| ep.live.link.packed_put(peer, to, length as usize, copy)).err().unwrap_or(OK)
}

pub(crate) unsafe extern "C" fn put_bcopy(ep: &Ep, pack: Pack, arg: Handle, to: u64) -> isize {
    // SAFETY: as in `am_bcopy`.
    let pack = |out: &mut [u8]| unsafe { pack(out.as_mut_ptr().cast(), arg) };
    packed_length(ep.start(|peer| ep.live.link.packed_put(peer, to, ep.iface.config.seg_size, pack)))
}

pub(crate) unsafe extern "C" fn put_zcopy(
    ep: &Ep,
    iov: *const Iov,
    count: usize,
    to: u64,
    _rkey: usize,
    done: *mut Completion,
) -> Status {
    // SAFETY: see the module's note.
    let Some(from) = (unsafe { one_span(iov, count) }) else { return ERR_INVALID_PARAM };
    // SAFETY: see the module's note.
    let ticket = || unsafe { Ticket::new(ep, done, None) };
    transfer(ep, |peer| ep.live.link.put(peer, from, to, ticket))
}

pub(crate) unsafe extern "C" fn get_zcopy(
    ep: &Ep,
    iov: *const Iov,
    count: usize,
    from: u64,
    _rkey: usize,
    done: *mut Completion,
) -> Status {
    // SAFETY: see the module's note.
    let Some(into) = (unsafe { one_span(iov, count) }) else { return ERR_INVALID_PARAM };
    // SAFETY: see the module's note.
    let ticket = || unsafe { Ticket::new(ep, done, None) };
    transfer(ep, |peer| ep.live.link.get(peer, into, from, ticket))
}

pub(crate) unsafe extern "C" fn get_bcopy(
    ep: &Ep,
    unpack: Unpack,
    arg: Handle,
    len: usize,
    from: u64,
    _rkey: usize,
    done: *mut Completion,
) -> Status {
    if !fits(ep, len, usize::MAX) {
        return ERR_INVALID_PARAM;
    }
    transfer(ep, |peer| {
        let mut data = vec![0; len];
        let into = Span { address: data.as_mut_ptr() as u64, len };
        // SAFETY: see the module's note. The ticket owns `data`, so `into` is valid until the get has completed.
        let ticket = || unsafe { Ticket::new(ep, done, Some(BounceBuffer { data, unpack, arg })) };
        ep.live.link.get(peer, into, from, ticket)
    })
}

pub(crate) unsafe extern "C" fn ep_flush(ep: &Ep, flags: c_uint, done: *mut Completion) -> Status {
    if flags & FLUSH_FLAG_CANCEL != 0 {
        ep.cancel();
        return OK;
    }
    // A peer that has closed its interface wants nothing more, so ranks may leave at different times.
    if matches!(ep.peer.gone.get(), Some((_, true))) {
        return OK;
    }
    // SAFETY: see the module's note.
    let ticket = || unsafe { Ticket::new(ep, done, None) };
    transfer(ep, |peer| ep.live.link.flush(peer, (!done.is_null()).then_some(ticket)))
}

pub(crate) extern "C" fn iface_flush(iface: &Iface, _flags: c_uint, done: *mut Completion) -> Status {
    match &iface.live {
        _ if !done.is_null() => ERR_UNSUPPORTED,
        // UCP takes this answer for all of its operations, those that it has queued with us too.
        Some(live) if !live.link.flush_all() || pending::any(live) => INPROGRESS,
        _ => OK,
    }
}

pub(crate) extern "C" fn ep_fence(ep: &Ep) -> Status {
    ep.live.link.fence(Some(ep.peer.id));
    OK
}

pub(crate) extern "C" fn iface_fence(iface: &Iface) -> Status {
    iface.live.iter().for_each(|live| live.link.fence(None));
    OK
}

fn transfer(ep: &Ep, operation: impl FnOnce(PeerId) -> Result<Started, Refusal>) -> Status {
    ep.start(operation).map_or_else(|status| status, |started| if started == Started::Done { OK } else { INPROGRESS })
}

fn packed_length(outcome: Result<usize, Status>) -> isize {
    outcome.map_or_else(isize::from, |length| length as isize)
}

/// The memory of a vector of at most one element, which is all that we advertise.
unsafe fn one_span(iov: *const Iov, count: usize) -> Option<Span> {
    // SAFETY: see the module's note.
    match unsafe { slice(iov, count) } {
        [] => Some(Span { address: 0, len: 0 }),
        [one] => Some(Span { address: one.buffer as u64, len: one.length * one.count as usize }),
        _ => None,
    }
}

/// UCX passes null for empty buffers.
#[inline]
unsafe fn slice<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: see the module's note.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, length) } }
}
