//! One reliable datagram endpoint, with its completion queue and its table of the job's nodes.
//!
//! A process opens one and never closes it. So the objects behind its pointers stay valid, and one thread uses them.

use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::null_mut;
use std::rc::Rc;

use anyhow::{Context as _, Result, bail, ensure};
use secmpi_fabric::shared::SharedMemory;
use secmpi_proto::fabric::Choice;
use secmpi_proto::text::size;

use super::abi::*;
use super::info::{Offer, Offers, providers};
use super::library::Library;
use crate::device::{Buffer, Completion, Device, SendTicket, Sleep};
use crate::pool::POSTED;

/// The sends and receives that can be under way.
const OPERATIONS: usize = 1024;
/// The completions that one poll reads.
const BATCH: usize = 16;
const MAX_ADDRESS: usize = 256;

/// The memory that a provider may use while an operation is under way. Its address names the operation.
type Scratch = [usize; 8];

#[derive(Clone, Copy)]
enum Purpose {
    Receive { slot: u16 },
    Send(SendTicket),
}

struct Operation {
    purpose: Purpose,
    _region: Rc<Region>,
}

pub(crate) struct Region {
    mr: *mut Mr,
    memory: Rc<SharedMemory>,
    range: Range<usize>,
}

impl Drop for Region {
    fn drop(&mut self) {
        let fid = self.mr.cast::<Fid>();
        // SAFETY: the registration is open, and no operation uses it, since each holds its region.
        unsafe { ((*(*fid).ops).close)(fid) };
    }
}

pub(crate) struct OpenEndpoint {
    library: Library,
    provider: String,
    binds_memory: bool,
    fabric: *mut Fabric,
    domain: *mut Domain,
    av: *mut Av,
    cq: *mut Cq,
    ep: *mut Ep,
    wait_descriptor: Option<RawFd>,
    /// libfabric's handle for each node, in the roster's order.
    nodes: Vec<u64>,
    /// Both arrays have an entry for each operation. They are never freed, since the device may still use them.
    scratch: *mut Scratch,
    operations: &'static mut [Option<Operation>],
    free_operations: Vec<usize>,
    next_key: u64,
}

impl OpenEndpoint {
    pub fn open(choice: &Choice) -> Result<Self> {
        let library = Library::load()?;
        let name = &choice.provider;
        // Providers may keep pointers into the description that they were opened with.
        let offers = Box::leak(Box::new(Offers::find(library, Some(name))?));
        let Some(offer) = offers.best(&choice.addresses) else {
            let present = providers()?;
            let present = if present.is_empty() { "none".into() } else { present.join(", ") };
            bail!("libfabric has no provider `{name}` that works here; it has: {present}");
        };
        Self::open_offer(library, offer).with_context(|| format!("cannot open the provider `{name}`"))
    }

    fn open_offer(library: Library, offer: Offer) -> Result<Self> {
        let mut fabric = null_mut();
        let mut domain = null_mut();
        let mut av = null_mut();
        let mut ep = null_mut();
        let mut av_attr = AvAttr::default();
        // SAFETY: the description is from `getinfo`. Each object is used only after the call that opens it succeeded.
        let (cq, wait_descriptor) = unsafe {
            library.check("fi_fabric", (library.fabric)((*offer.info).fabric_attr, &mut fabric, null_mut()))?;
            library.check("fi_domain", ((*(*fabric).ops).domain)(fabric, offer.info, &mut domain, null_mut()))?;
            let domain_ops = &*(*domain).ops;
            library.check("fi_av_open", (domain_ops.av_open)(domain, &mut av_attr, &mut av, null_mut()))?;
            let (cq, wait_descriptor) = open_completion_queue(library, domain)?;
            library.check("fi_endpoint", (domain_ops.endpoint)(domain, offer.info, &mut ep, null_mut()))?;
            let ep = ep.cast::<Fid>();
            let ep_ops = &*(*ep).ops;
            library.check("fi_ep_bind", (ep_ops.bind)(ep, av.cast(), 0))?;
            library.check("fi_ep_bind", (ep_ops.bind)(ep, cq.cast(), FI_SEND | FI_RECV))?;
            library.check("fi_enable", (ep_ops.control)(ep, FI_ENABLE, null_mut()))?;
            (cq, wait_descriptor)
        };
        Ok(Self {
            library,
            provider: offer.provider(),
            binds_memory: offer.binds_memory(),
            fabric,
            domain,
            av,
            cq,
            ep,
            wait_descriptor,
            nodes: Vec::new(),
            scratch: vec![Scratch::default(); OPERATIONS].leak().as_mut_ptr(),
            operations: Vec::from_iter((0..OPERATIONS).map(|_| None)).leak(),
            free_operations: (0..OPERATIONS).rev().collect(),
            next_key: 0,
        })
    }

    pub fn provider(&self) -> &str {
        &self.provider
    }

    pub fn address(&self) -> Result<Vec<u8>> {
        let mut address = vec![0; MAX_ADDRESS];
        let mut length = address.len();
        // SAFETY: the endpoint is open, and the buffer has the stated length.
        let status = unsafe { ((*(*self.ep).cm).getname)(self.ep.cast(), address.as_mut_ptr(), &mut length) };
        self.library.check("fi_getname", status)?;
        address.truncate(length);
        Ok(address)
    }

    /// Adds the roster's next node.
    pub fn add_node(&mut self, address: &[u8]) -> Result<()> {
        ensure!(address.len() <= MAX_ADDRESS, "its address is too long");
        // The provider reads as many bytes as its own format has, or up to a zero.
        let mut padded = [0u64; MAX_ADDRESS / 8 + 1];
        let start = padded.as_mut_ptr().cast::<u8>();
        let mut handle = FI_ADDR_UNSPEC;
        // SAFETY: the address fits the buffer, which is longer than any address. The table is open.
        let inserted = unsafe {
            start.copy_from_nonoverlapping(address.as_ptr(), address.len());
            ((*(*self.av).ops).insert)(self.av, start, 1, &mut handle, 0, null_mut())
        };
        ensure!(inserted == 1, "libfabric refuses its address; the nodes' devices must be on one fabric");
        self.nodes.push(handle);
        Ok(())
    }

    /// Starts a send or a receive, unless the device is busy.
    fn start(&mut self, buffer: Buffer<'_, Region>, purpose: Purpose) -> Result<bool> {
        let Buffer { region, offset, length } = buffer;
        assert!(region.range.start <= offset && offset + length <= region.range.end);
        let Some(&index) = self.free_operations.last() else { return Ok(false) };
        // SAFETY: the endpoint is open.
        let functions = unsafe { &*(*self.ep).msg };
        let (call, function, address) = match purpose {
            Purpose::Receive { .. } => ("fi_recv", functions.recv, FI_ADDR_UNSPEC),
            Purpose::Send(ticket) => ("fi_send", functions.send, self.nodes[ticket.node]),
        };
        let bytes = region.memory.pointer(offset, length);
        let context = self.scratch.wrapping_add(index).cast::<c_void>();
        // SAFETY: the bytes are in the registered range, which the operation keeps mapped until it completes. No other
        // operation has this context.
        let status = unsafe { function(self.ep, bytes, length, (*region.mr).mem_desc, address, context) };
        let is_started = self.is_taken(call, status)?;
        if is_started {
            self.free_operations.pop();
            self.operations[index] = Some(Operation { purpose, _region: region.clone() });
        }
        Ok(is_started)
    }

    fn is_taken(&self, call: &str, status: isize) -> Result<bool> {
        let status = status as c_int;
        if status == -FI_EAGAIN {
            return Ok(false);
        }
        self.library.check(call, status).map(|()| true)
    }

    /// Ends the operation that has this context. Providers also report errors that belong to no operation.
    fn finish(&mut self, context: usize) -> Option<Purpose> {
        let index = context.checked_sub(self.scratch as usize)? / size_of::<Scratch>();
        let operation = self.operations.get_mut(index)?.take()?;
        self.free_operations.push(index);
        Some(operation.purpose)
    }

    fn read_error(&mut self) -> Option<Completion> {
        let mut entry = CqErrorEntry::default();
        // SAFETY: the queue is open, and the entry is at least as long as libfabric's.
        let count = unsafe { ((*(*self.cq).ops).readerr)(self.cq, &mut entry, 0) };
        if count != 1 {
            return None;
        }
        Some(match self.finish(entry.op_context)? {
            Purpose::Receive { slot } => Completion::Received { slot, length: 0 },
            Purpose::Send(ticket) => {
                Completion::SendFailed(ticket, format!("a send has failed: {}", self.library.describe(entry.err)))
            }
        })
    }
}

/// Returns the queue, and the descriptor on which to wait for it, if the provider has one.
///
/// # Safety
/// `domain` is open.
unsafe fn open_completion_queue(library: Library, domain: *mut Domain) -> Result<(*mut Cq, Option<RawFd>)> {
    let mut cq = null_mut();
    let mut open = |wait_object| {
        let mut attributes = CqAttr::default();
        attributes.size = 2 * OPERATIONS;
        attributes.format = FI_CQ_FORMAT_MSG;
        attributes.wait_obj = wait_object;
        // SAFETY: by this function's contract.
        unsafe { ((*(*domain).ops).cq_open)(domain, &mut attributes, &mut cq, null_mut()) }
    };
    if open(FI_WAIT_FD) < 0 {
        library.check("fi_cq_open", open(FI_WAIT_NONE))?;
        return Ok((cq, None));
    }
    let mut descriptor: RawFd = -1;
    let fid = cq.cast::<Fid>();
    // SAFETY: the queue is open, and its wait object is a descriptor, which this writes.
    let status = unsafe { ((*(*fid).ops).control)(fid, FI_GETWAIT, (&raw mut descriptor).cast()) };
    Ok((cq, (status == 0 && descriptor >= 0).then_some(descriptor)))
}

impl Device for OpenEndpoint {
    type Region = Region;

    fn register(&mut self, memory: &Rc<SharedMemory>, range: Range<usize>) -> Result<Rc<Region>> {
        let start = memory.pointer(range.start, range.len());
        let mut mr = null_mut();
        self.next_key += 1;
        // SAFETY: the domain is open, and the region keeps the memory mapped for as long as it is registered.
        let status = unsafe {
            let register = (*(*self.domain).mr).reg;
            register(
                self.domain.cast(),
                start,
                range.len(),
                FI_SEND | FI_RECV,
                0,
                self.next_key,
                0,
                &mut mr,
                null_mut(),
            )
        };
        let advice = || {
            let amount = size(range.len() as u64);
            format!(
                "cannot register {amount} with the device; set memlock to unlimited in the node's /etc/security/limits.conf"
            )
        };
        self.library.check("fi_mr_reg", status).with_context(advice)?;
        let region = Rc::new(Region { mr, memory: memory.clone(), range });
        if self.binds_memory {
            let fid = mr.cast::<Fid>();
            // SAFETY: the registration and the endpoint are open.
            unsafe {
                self.library.check("fi_mr_bind", ((*(*fid).ops).bind)(fid, self.ep.cast(), 0))?;
                self.library.check("fi_mr_enable", ((*(*fid).ops).control)(fid, FI_ENABLE, null_mut()))?;
            }
        }
        Ok(region)
    }

    fn receive(&mut self, buffer: Buffer<'_, Region>, slot: u16) -> Result<bool> {
        self.start(buffer, Purpose::Receive { slot })
    }

    fn send(&mut self, buffer: Buffer<'_, Region>, ticket: SendTicket) -> Result<bool> {
        // Sends must never leave the receives without operations.
        if self.free_operations.len() <= POSTED {
            return Ok(false);
        }
        self.start(buffer, Purpose::Send(ticket))
    }

    fn inject(&mut self, node: usize, bytes: &[u8]) -> Result<bool> {
        // SAFETY: the endpoint is open, and the provider is done with the bytes when this returns.
        let status = unsafe { ((*(*self.ep).msg).inject)(self.ep, bytes.as_ptr(), bytes.len(), self.nodes[node]) };
        self.is_taken("fi_inject", status)
    }

    fn poll(&mut self, completions: &mut Vec<Completion>) -> Result<()> {
        let mut entries = [CqEntry::default(); BATCH];
        // SAFETY: the queue is open, and has entries of this format.
        let status = unsafe { ((*(*self.cq).ops).read)(self.cq, entries.as_mut_ptr(), BATCH) } as c_int;
        match -status {
            FI_EAGAIN | FI_EINTR => {}
            FI_EAVAIL => completions.extend(self.read_error()),
            _ => self.library.check("fi_cq_read", status)?,
        }
        for entry in &entries[..status.max(0) as usize] {
            completions.extend(self.finish(entry.op_context).map(|purpose| match purpose {
                Purpose::Receive { slot } => Completion::Received { slot, length: entry.len },
                Purpose::Send(ticket) => Completion::Sent(ticket),
            }));
        }
        Ok(())
    }

    fn prepare_to_sleep(&mut self) -> Sleep<'_> {
        let Some(descriptor) = self.wait_descriptor else { return Sleep::Briefly };
        let mut queue = self.cq.cast::<Fid>();
        // SAFETY: the fabric and the queue are open.
        let status = unsafe { ((*(*self.fabric).ops).trywait)(self.fabric, &mut queue, 1) };
        match -status {
            // SAFETY: the descriptor is the queue's, which is never closed.
            0 => Sleep::Until(unsafe { BorrowedFd::borrow_raw(descriptor) }),
            FI_EAGAIN => Sleep::Refused,
            _ => Sleep::Briefly,
        }
    }
}
