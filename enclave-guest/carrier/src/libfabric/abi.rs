//! The parts of libfabric's binary interface that the carrier uses. A test compares them with the headers.
//!
//! Most of libfabric's functions are inline, and call through a table in an object. Only libfabric allocates those
//! tables and the descriptions, so each declaration here may end after the last field that is used.

use std::ffi::{c_char, c_int, c_void};

/// The version of the interface that is asked for: 1.9.
pub const API_VERSION: u32 = (1 << 16) | 9;

pub const FI_MSG: u64 = 1 << 1;
pub const FI_RECV: u64 = 1 << 10;
pub const FI_SEND: u64 = 1 << 11;
pub const FI_LOCAL_COMM: u64 = 1 << 51;
pub const FI_REMOTE_COMM: u64 = 1 << 52;
pub const FI_CONTEXT2: u64 = 1 << 52;
pub const FI_CONTEXT: u64 = 1 << 59;
pub const FI_ADDR_UNSPEC: u64 = u64::MAX;

pub const FI_MR_LOCAL: c_int = 1 << 2;
pub const FI_MR_VIRT_ADDR: c_int = 1 << 4;
pub const FI_MR_ALLOCATED: c_int = 1 << 5;
pub const FI_MR_PROV_KEY: c_int = 1 << 6;
pub const FI_MR_ENDPOINT: c_int = 1 << 9;

pub const FI_SOCKADDR_IN: u32 = 2;
pub const FI_SOCKADDR_IN6: u32 = 3;
pub const FI_EP_RDM: c_int = 3;
pub const FI_THREAD_DOMAIN: c_int = 3;
pub const FI_RM_ENABLED: c_int = 2;
pub const FI_CQ_FORMAT_MSG: c_int = 2;
pub const FI_WAIT_NONE: c_int = 0;
pub const FI_WAIT_FD: c_int = 3;
pub const FI_GETWAIT: c_int = 5;
pub const FI_ENABLE: c_int = 6;

pub const FI_EAGAIN: c_int = libc::EAGAIN;
pub const FI_EINTR: c_int = libc::EINTR;
pub const FI_ENODATA: c_int = libc::ENODATA;
pub const FI_EAVAIL: c_int = 259;

/// A pointer, a size or a function that is not used here.
type Unused = usize;
pub type Context = *mut c_void;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    _dest_addrlen: Unused,
    pub src_addr: *const u8,
    _dest_addr_and_handle: [Unused; 2],
    pub tx_attr: *mut TxAttr,
    _rx_attr: Unused,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
}

#[repr(C)]
pub struct TxAttr {
    _flags: [u64; 5],
    pub inject_size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub r#type: c_int,
    _protocol_and_version: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain_and_name: [Unused; 2],
    pub threading: c_int,
    _progress: [c_int; 2],
    pub resource_mgmt: c_int,
    _av_type: c_int,
    pub mr_mode: c_int,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric_and_name: [Unused; 2],
    pub prov_name: *mut c_char,
}

/// All zero leaves the table's kind and size to the provider.
#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    _fields: [Unused; 6],
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    _flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    _vector_and_condition: [c_int; 2],
    _wait_set: Unused,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    pub op_context: usize,
    _flags: u64,
    pub len: usize,
}

#[repr(C)]
#[derive(Default)]
pub struct CqErrorEntry {
    pub op_context: usize,
    _details: [u64; 6],
    pub err: c_int,
    _prov_errno: c_int,
    /// Later versions have added to the end.
    _rest: [Unused; 8],
}

/// Every object begins with this.
#[repr(C)]
pub struct Fid {
    _class_and_context: [Unused; 2],
    pub ops: *const FidOps,
}

#[repr(C)]
pub struct FidOps {
    _size: Unused,
    pub close: unsafe extern "C" fn(*mut Fid) -> c_int,
    pub bind: unsafe extern "C" fn(*mut Fid, *mut Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(*mut Fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct Fabric {
    _fid: Fid,
    pub ops: *const FabricOps,
}

#[repr(C)]
pub struct FabricOps {
    _size: Unused,
    pub domain: unsafe extern "C" fn(*mut Fabric, *mut Info, *mut *mut Domain, Context) -> c_int,
    _others: [Unused; 3],
    pub trywait: unsafe extern "C" fn(*mut Fabric, *mut *mut Fid, c_int) -> c_int,
}

#[repr(C)]
pub struct Domain {
    _fid: Fid,
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: Unused,
    pub av_open: unsafe extern "C" fn(*mut Domain, *mut AvAttr, *mut *mut Av, Context) -> c_int,
    pub cq_open: unsafe extern "C" fn(*mut Domain, *mut CqAttr, *mut *mut Cq, Context) -> c_int,
    pub endpoint: unsafe extern "C" fn(*mut Domain, *mut Info, *mut *mut Ep, Context) -> c_int,
}

/// The arguments after the length are the access, an offset, the key that is asked for, and flags.
type Register = unsafe extern "C" fn(*mut Fid, *const u8, usize, u64, u64, u64, u64, *mut *mut Mr, Context) -> c_int;

#[repr(C)]
pub struct MrOps {
    _size: Unused,
    pub reg: Register,
}

#[repr(C)]
pub struct Mr {
    _fid: Fid,
    pub mem_desc: *mut c_void,
}

#[repr(C)]
pub struct Av {
    _fid: Fid,
    pub ops: *const AvOps,
}

#[repr(C)]
pub struct AvOps {
    _size: Unused,
    pub insert: unsafe extern "C" fn(*mut Av, *const u8, usize, *mut u64, u64, Context) -> c_int,
}

#[repr(C)]
pub struct Cq {
    _fid: Fid,
    pub ops: *const CqOps,
}

#[repr(C)]
pub struct CqOps {
    _size: Unused,
    pub read: unsafe extern "C" fn(*mut Cq, *mut CqEntry, usize) -> isize,
    _readfrom: Unused,
    pub readerr: unsafe extern "C" fn(*mut Cq, *mut CqErrorEntry, u64) -> isize,
}

#[repr(C)]
pub struct Ep {
    _fid: Fid,
    _ops: Unused,
    pub cm: *const CmOps,
    pub msg: *const MsgOps,
}

#[repr(C)]
pub struct CmOps {
    _size_and_setname: [Unused; 2],
    pub getname: unsafe extern "C" fn(*mut Fid, *mut u8, *mut usize) -> c_int,
}

/// The arguments after the length are the memory's descriptor and the other end's address.
pub type Transfer = unsafe extern "C" fn(*mut Ep, *mut u8, usize, *mut c_void, u64, Context) -> isize;

#[repr(C)]
pub struct MsgOps {
    _size: Unused,
    pub recv: Transfer,
    _other_receives: [Unused; 2],
    pub send: Transfer,
    _other_sends: [Unused; 2],
    pub inject: unsafe extern "C" fn(*mut Ep, *const u8, usize, u64) -> isize,
}
