//! The structures and constants of UCT that are the same from UCX 1.13 to 1.22, under UCX's names.
//!
//! A structure that UCX allocates may be declared only as far as we read it.

use std::ffi::{c_char, c_int, c_uint, c_void};

/// `ucs_status_t`, a packed enum.
pub(crate) type Status = i8;
pub(crate) const OK: Status = 0;
pub(crate) const INPROGRESS: Status = 1;
pub(crate) const ERR_NO_RESOURCE: Status = -2;
pub(crate) const ERR_IO_ERROR: Status = -3;
pub(crate) const ERR_NO_MEMORY: Status = -4;
pub(crate) const ERR_INVALID_PARAM: Status = -5;
pub(crate) const ERR_UNREACHABLE: Status = -6;
pub(crate) const ERR_NO_DEVICE: Status = -14;
pub(crate) const ERR_BUSY: Status = -15;
pub(crate) const ERR_CANCELED: Status = -16;
pub(crate) const ERR_UNSUPPORTED: Status = -22;
pub(crate) const ERR_CONNECTION_RESET: Status = -25;
pub(crate) const ERR_ENDPOINT_TIMEOUT: Status = -80;

/// `UCT_IFACE_FLAG_*`.
pub(crate) mod flag {
    pub(crate) const AM_SHORT_BCOPY_ZCOPY: u64 = 0b111;
    pub(crate) const PENDING: u64 = 1 << 3;
    pub(crate) const PUT_SHORT_BCOPY_ZCOPY: u64 = 0b111 << 4;
    pub(crate) const GET_BCOPY_ZCOPY: u64 = 0b11 << 9;
    pub(crate) const ERRHANDLE_PEER_FAILURE: u64 = 1 << 38;
    pub(crate) const EP_CHECK: u64 = 1 << 39;
    pub(crate) const CONNECT_TO_IFACE: u64 = 1 << 40;
    pub(crate) const CB_SYNC: u64 = 1 << 44;
    /// From UCX 1.22.
    pub(crate) const PUT_AM_ORDER: u64 = 1 << 47;
    /// From UCX 1.18.
    pub(crate) const INTER_NODE: u64 = 1 << 54;
    pub(crate) const EVENT_SEND_COMP_RECV_FD: u64 = 0b1011;
}

pub(crate) const AM_ID_MAX: usize = 32;
pub(crate) const FLUSH_FLAG_CANCEL: c_uint = 1;
pub(crate) const EP_PARAM_DEV_AND_IFACE_ADDR: u64 = 0b1100;
pub(crate) const PEER_PARAM_DEVICE_ADDR: u64 = 1;
pub(crate) const PEER_PARAM_IFACE_ADDR: u64 = 2;
pub(crate) const REACHABLE_PARAM_SCOPE: u64 = 1 << 4;
pub(crate) const SCOPE_DEVICE: c_int = 0;
pub(crate) const COMPONENT_ATTR_NAME: u64 = 1;
pub(crate) const COMPONENT_ATTR_FLAGS: u64 = 1 << 3;
pub(crate) const COMPONENT_FLAG_CM: u64 = 1;
pub(crate) const DEVICE_TYPE_NET: c_int = 0;
pub(crate) const SYS_DEVICE_UNKNOWN: u8 = u8::MAX;

/// An entry of a table of functions.
pub(crate) type Function = *const c_void;
pub(crate) type Handle = *mut c_void;
pub(crate) type Pack = unsafe extern "C" fn(dest: *mut c_void, arg: Handle) -> usize;
pub(crate) type Unpack = unsafe extern "C" fn(arg: Handle, data: *const c_void, length: usize);
pub(crate) type Purge = unsafe extern "C" fn(request: *mut PendingRequest, arg: Handle);
pub(crate) type AmCallback =
    unsafe extern "C" fn(arg: Handle, data: *mut c_void, length: usize, flags: c_uint) -> Status;

/// `uct_iface_ops_t`. Runs of operations that sectcp does not offer are arrays.
#[repr(C)]
pub(crate) struct IfaceOps {
    pub(crate) ep_put_short: Function,
    pub(crate) ep_put_bcopy: Function,
    pub(crate) ep_put_zcopy: Function,
    pub(crate) ep_get_short: Function,
    pub(crate) ep_get_bcopy: Function,
    pub(crate) ep_get_zcopy: Function,
    pub(crate) ep_am_short: Function,
    pub(crate) ep_am_short_iov: Function,
    pub(crate) ep_am_bcopy: Function,
    pub(crate) ep_am_zcopy: Function,
    pub(crate) atomics_and_tags: [Function; 14],
    pub(crate) ep_pending_add: Function,
    pub(crate) ep_pending_purge: Function,
    pub(crate) ep_flush: Function,
    pub(crate) ep_fence: Function,
    pub(crate) ep_check: Function,
    pub(crate) ep_create: Function,
    pub(crate) sockaddr_connections: [Function; 3],
    pub(crate) ep_destroy: Function,
    pub(crate) ep_to_ep_and_accept: [Function; 4],
    pub(crate) iface_flush: Function,
    pub(crate) iface_fence: Function,
    pub(crate) iface_progress_enable: Function,
    pub(crate) iface_progress_disable: Function,
    pub(crate) iface_progress: Function,
    pub(crate) iface_event_fd_get: Function,
    pub(crate) iface_event_arm: Function,
    pub(crate) iface_close: Function,
    pub(crate) iface_query: Function,
    pub(crate) iface_get_device_address: Function,
    pub(crate) iface_get_address: Function,
    pub(crate) iface_is_reachable: Function,
}

/// `uct_base_iface_t`, which no installed header declares. The tail leaves room for all that follows the handlers.
#[repr(C)]
pub(crate) struct BaseIface {
    pub(crate) ops: IfaceOps,
    pub(crate) internal_ops: *const Function,
    md: Handle,
    worker: Handle,
    pub(crate) am: [AmHandler; AM_ID_MAX],
    tail: [u64; 384],
}

#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct AmHandler {
    pub(crate) callback: Option<AmCallback>,
    pub(crate) arg: Handle,
    flags: u32,
}

/// `uct_iface_attr_t`, up to the last field that we set.
#[repr(C)]
pub(crate) struct IfaceAttr {
    pub(crate) put: Limits,
    pub(crate) put_max_iov: usize,
    pub(crate) get: Limits,
    pub(crate) get_max_iov: usize,
    pub(crate) am: Limits,
    pub(crate) am_max_hdr: usize,
    pub(crate) am_max_iov: usize,
    tags_and_atomics: [u64; 15],
    pub(crate) flags: u64,
    pub(crate) event_flags: u64,
    pub(crate) device_addr_len: usize,
    pub(crate) iface_addr_len: usize,
    ep_addr_len: usize,
    max_conn_priv: usize,
    listen_sockaddr: libc::sockaddr_storage,
    pub(crate) overhead: f64,
    pub(crate) dedicated_bandwidth: f64,
    pub(crate) shared_bandwidth: f64,
    pub(crate) latency: f64,
}

#[repr(C)]
pub(crate) struct Limits {
    pub(crate) max_short: usize,
    pub(crate) max_bcopy: usize,
    pub(crate) min_zcopy: usize,
    pub(crate) max_zcopy: usize,
    pub(crate) opt_zcopy_align: usize,
    pub(crate) align_mtu: usize,
}

/// `uct_iface_params_t`, as opened on a device.
#[repr(C)]
pub(crate) struct IfaceParams {
    field_mask: u64,
    cpu_mask: [u64; 16],
    open_mode: u64,
    tl_name: *const c_char,
    pub(crate) dev_name: *const c_char,
}

#[repr(C)]
pub(crate) struct EpParams {
    pub(crate) field_mask: u64,
    pub(crate) iface: Handle,
    user_data: Handle,
    pub(crate) dev_addr: *const u8,
    pub(crate) iface_addr: *const u8,
}

/// The common start of `uct_iface_is_reachable_params_t` and `uct_ep_is_connected_params_t`.
#[repr(C)]
pub(crate) struct PeerParams {
    pub(crate) field_mask: u64,
    pub(crate) device_addr: *const u8,
    pub(crate) iface_addr: *const u8,
}

#[repr(C)]
pub(crate) struct ReachableParams {
    pub(crate) peer: PeerParams,
    info_string: *mut c_char,
    info_string_length: usize,
    pub(crate) scope: c_int,
}

#[repr(C)]
pub(crate) struct Iov {
    pub(crate) buffer: *mut u8,
    pub(crate) length: usize,
    memh: Handle,
    stride: usize,
    pub(crate) count: c_uint,
}

#[repr(C)]
pub(crate) struct Completion {
    pub(crate) func: unsafe extern "C" fn(*mut Completion),
    pub(crate) count: c_int,
    pub(crate) status: Status,
}

#[repr(C)]
pub(crate) struct PendingRequest {
    pub(crate) func: unsafe extern "C" fn(*mut PendingRequest) -> Status,
}

/// `uct_component_attr_t`, with room for later fields.
#[repr(C)]
#[derive(Default)]
pub struct ComponentAttr {
    pub(crate) field_mask: u64,
    pub(crate) name: [u8; 16],
    md_resource_count: c_uint,
    md_resources: usize,
    pub(crate) flags: u64,
    spare: [u64; 4],
}

/// `uct_tl_device_resource_t`.
#[repr(C)]
pub(crate) struct Device {
    pub(crate) name: [u8; 32],
    pub(crate) kind: c_int,
    pub(crate) sys_device: u8,
}

/// `uct_tl_t`. The list links are UCX's to fill, and `rest` holds them with the flags that UCX 1.15 put between them.
#[repr(C)]
pub(crate) struct Tl {
    pub(crate) name: [u8; 10],
    pub(crate) query_devices: Function,
    pub(crate) iface_open: Function,
    pub(crate) config_name: *const c_char,
    pub(crate) config_prefix: *const c_char,
    pub(crate) config_table: *const usize,
    pub(crate) config_size: usize,
    pub(crate) rest: [usize; 8],
}
