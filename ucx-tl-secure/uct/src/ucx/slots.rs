//! `uct_iface_internal_ops_t`, whose slots move from release to release.
//!
//! Each slot is found by calling its exported dispatcher on a dummy interface whose every slot returns its own number.

use super::Ucx;
use super::abi::{BaseIface, ERR_UNSUPPORTED, Function, Handle, Status};
use std::ffi::CStr;

const SLOTS: usize = 16;
/// What slot 0 returns while probing: no status or truth value that a dispatcher would make up.
const FIRST_MARK: i32 = 100;

pub(crate) struct InternalOps(pub(crate) [Function; SLOTS]);

impl InternalOps {
    pub(crate) fn new(ucx: &Ucx, is_reachable: Function, is_connected: Function) -> Result<Self, String> {
        let base = |name| ucx.library.find(name).map(Handle::cast_const);
        // Before 1.15 the dispatcher for reachability is a stub that aborts.
        let entries = [
            (c"uct_iface_estimate_perf", 13, false, base(c"uct_base_iface_estimate_perf")),
            (c"uct_iface_is_reachable_v2", 15, false, Some(is_reachable)),
            (c"uct_ep_is_connected", 16, true, Some(is_connected)),
            (c"uct_iface_query_v2", 20, false, base(c"uct_iface_base_query_v2")),
        ];
        let mut slots = [unsupported as Function; SLOTS];
        for (dispatcher, since, on_ep, function) in entries {
            if ucx.minor >= since && ucx.library.find(dispatcher).is_some() {
                let unknown = || format!("cannot confirm how UCX 1.{} calls {dispatcher:?}", ucx.minor);
                slots[probe(ucx, dispatcher, on_ep).ok_or_else(unknown)?] = function.ok_or_else(unknown)?;
            }
        }
        Ok(Self(slots))
    }
}

/// `None` before UCX 1.15, which asks through the public table only.
pub(crate) fn reachability_slot(ucx: &Ucx) -> Option<usize> {
    (ucx.minor >= 15).then(|| probe(ucx, c"uct_iface_is_reachable_v2", false)).flatten()
}

fn probe(ucx: &Ucx, dispatcher: &CStr, on_ep: bool) -> Option<usize> {
    extern "C" fn mark<const SLOT: i32>() -> i32 {
        FIRST_MARK + SLOT
    }
    macro_rules! marks {
        ($($slot:literal)*) => { [$(mark::<$slot> as Function),*] };
    }
    let marks: [Function; SLOTS] = marks!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    let mut params = [0; 32];
    // UCX 1.15 turns back a question that does not claim to have both addresses.
    if ucx.minor == 15 && dispatcher == c"uct_iface_is_reachable_v2" {
        params[0] = 0b11;
    }
    // SAFETY: in the known versions a dispatcher reads only the table and its parameters' field mask.
    let answer = unsafe {
        let mut iface: BaseIface = std::mem::zeroed();
        iface.internal_ops = marks.as_ptr();
        let mut ep = &raw mut iface;
        let object = if on_ep { (&raw mut ep).cast() } else { ep.cast() };
        let call: unsafe extern "C" fn(Handle, *mut [u64; 32]) -> Status = ucx.library.get(dispatcher).ok()?;
        call(object, &mut params)
    };
    usize::try_from(i32::from(answer) - FIRST_MARK).ok().filter(|&slot| slot < SLOTS)
}

/// Stands for any operation that sectcp does not offer.
pub(crate) extern "C" fn unsupported() -> isize {
    ERR_UNSUPPORTED.into()
}
