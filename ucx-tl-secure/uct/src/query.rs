//! What an interface tells UCX about itself.

use crate::address::{DEVICE_LEN, IfaceAddress};
use crate::limits::{MAX_HEADER, MAX_SHORT_PUT};
use crate::objects::{Iface, Live};
use crate::ucx::abi::{
    ERR_NO_DEVICE, IfaceAttr, Limits, OK, PEER_PARAM_DEVICE_ADDR, PEER_PARAM_IFACE_ADDR, PeerParams,
    REACHABLE_PARAM_SCOPE, ReachableParams, SCOPE_DEVICE, Status, flag,
};
use std::ffi::c_int;

/// UCP picks transports and protocols from these. They are worse than those of any shared-memory transport, and
/// they put the change from eager to rendezvous just above the longest active message.
///
/// Each is the overhead and the bandwidth. From UCX 1.16 on, a non-blocking send of Open MPI 5 is judged by the
/// processor's time alone; and at a higher bandwidth, ranks of one node would stripe over sectcp.
const COSTS: (f64, f64) = (8e-6, 5e9);
const COSTS_BEFORE_1_16: (f64, f64) = (2e-6, 4e9);
const LATENCY: f64 = 5e-6;
/// Longer transfers are split by UCP.
const MAX_TRANSFER: usize = 1 << 30;

pub(crate) unsafe extern "C" fn attributes(iface: &Iface, attr: *mut IfaceAttr) -> Status {
    // SAFETY: UCX passes a whole `uct_iface_attr_t`, which its base function clears.
    let attr = unsafe {
        (iface.ucx.base_query)(iface.base.get(), attr);
        &mut *attr
    };
    let segment = iface.config.seg_size;
    let limits = |max_short, max_zcopy| Limits {
        max_short,
        max_bcopy: segment,
        min_zcopy: 0,
        max_zcopy,
        opt_zcopy_align: 1,
        align_mtu: 1,
    };
    (attr.am, attr.am_max_iov, attr.am_max_hdr) = (limits(segment, segment), 1, MAX_HEADER);
    (attr.put, attr.put_max_iov) = (limits(segment.min(MAX_SHORT_PUT), MAX_TRANSFER), 1);
    (attr.get, attr.get_max_iov) = (limits(0, MAX_TRANSFER), 1);
    let since = |minor, flag| if iface.ucx.minor >= minor { flag } else { 0 };
    attr.flags = flag::AM_SHORT_BCOPY_ZCOPY
        | flag::PUT_SHORT_BCOPY_ZCOPY
        | flag::GET_BCOPY_ZCOPY
        | flag::PENDING
        | flag::CONNECT_TO_IFACE
        | flag::CB_SYNC
        | flag::EP_CHECK
        | flag::ERRHANDLE_PEER_FAILURE
        | since(18, flag::INTER_NODE)
        | since(22, flag::PUT_AM_ORDER);
    // Kitten has no descriptors to wait on.
    attr.event_flags = if cfg!(feature = "linked") { 0 } else { flag::EVENT_SEND_COMP_RECV_FD };
    (attr.device_addr_len, attr.iface_addr_len) = (DEVICE_LEN, IfaceAddress::LEN);
    (attr.overhead, attr.shared_bandwidth) = if iface.ucx.minor >= 16 { COSTS } else { COSTS_BEFORE_1_16 };
    (attr.latency, attr.dedicated_bandwidth) = (LATENCY, 0.0);
    OK
}

pub(crate) extern "C" fn device_address(iface: &Iface, out: &mut [u8; DEVICE_LEN]) -> Status {
    iface.live_or_complain().map(|live| *out = live.job.id().0).map_or(ERR_NO_DEVICE, |()| OK)
}

pub(crate) extern "C" fn iface_address(iface: &Iface, out: &mut [u8; IfaceAddress::LEN]) -> Status {
    iface.live_or_complain().map(|live| *out = live.address.encode()).map_or(ERR_NO_DEVICE, |()| OK)
}

/// UCP also asks with a device address alone.
pub(crate) unsafe extern "C" fn is_reachable(iface: &Iface, device: *const u8, address: *const u8) -> c_int {
    let Some(live) = &iface.live else { return 0 };
    let own = live.address.encode();
    // SAFETY: UCX passes addresses of this transport.
    unsafe { IfaceAddress::read(live.job, device, if address.is_null() { own.as_ptr() } else { address }) }
        .is_some()
        .into()
}

pub(crate) unsafe extern "C" fn is_reachable_v2(iface: &Iface, params: *const ReachableParams) -> c_int {
    // SAFETY: only the fields that the mask names are read.
    unsafe {
        let (device, address) = addresses(&(*params).peer);
        if (*params).peer.field_mask & REACHABLE_PARAM_SCOPE == 0 || (*params).scope != SCOPE_DEVICE {
            return is_reachable(iface, device, address);
        }
        let on_this_node = |live: &Live| {
            IfaceAddress::read(live.job, device, address).is_some_and(|peer| peer.interface.node == live.job.node_key())
        };
        iface.live.as_ref().is_some_and(on_this_node).into()
    }
}

/// The device and interface address, each null if it is not given.
pub(crate) fn addresses(params: &PeerParams) -> (*const u8, *const u8) {
    let given = |field, address| if params.field_mask & field == 0 { std::ptr::null() } else { address };
    (given(PEER_PARAM_DEVICE_ADDR, params.device_addr), given(PEER_PARAM_IFACE_ADDR, params.iface_addr))
}
