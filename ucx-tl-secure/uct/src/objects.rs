//! The objects that UCX holds pointers to: interfaces, their endpoints, and the operations under way on those.
//! They all point to each other, so they stand in one file.

use crate::address::IfaceAddress;
use crate::complain::complain;
use crate::config::Config;
use crate::job::Job;
#[cfg(feature = "linked")]
use crate::linked::network::Tcp as AnyNetwork;
use crate::memory::ProcessMemory;
#[cfg(not(feature = "linked"))]
use crate::network::AnyNetwork;
use crate::ucx::Ucx;
use crate::ucx::abi::{
    BaseIface, Completion, ERR_CANCELED, ERR_NO_RESOURCE, Handle, OK, PendingRequest, Status, Unpack,
};
use secmpi_link::{Link, PeerId, Refusal};
use std::cell::{Cell, RefCell, UnsafeCell};
use std::collections::VecDeque;
use std::rc::Rc;

#[repr(C)]
pub(crate) struct Iface {
    pub(crate) base: UnsafeCell<BaseIface>,
    pub(crate) ucx: &'static Ucx,
    pub(crate) config: Config,
    /// `None` outside a job, where the interface can be queried but has no address.
    pub(crate) live: Option<Live>,
}

pub(crate) struct Live {
    pub(crate) job: &'static Job,
    pub(crate) address: IfaceAddress,
    pub(crate) link: Link<AnyNetwork, ProcessMemory, Ticket>,
    /// By the link's peer IDs, for those that ever had an endpoint or failed.
    pub(crate) peers: RefCell<Vec<Option<Rc<Peer>>>>,
    /// Peers that are gone, and have endpoints that must be told in the next progress call.
    pub(crate) to_notify: RefCell<Vec<Rc<Peer>>>,
}

impl Iface {
    pub(crate) fn live_or_complain(&self) -> Option<&Live> {
        if let Err(why) = Job::get() {
            complain(why);
        }
        self.live.as_ref()
    }
}

/// UCX reads the first field.
#[repr(C)]
pub(crate) struct Ep {
    pub(crate) iface: &'static Iface,
    pub(crate) live: &'static Live,
    pub(crate) peer: Rc<Peer>,
    pub(crate) address: IfaceAddress,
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

/// An operation under way. Destroying its endpoint cancels it.
pub(crate) struct Ticket {
    ep: *const Ep,
    completion: *mut Completion,
    bounce: Option<Box<BounceBuffer>>,
}

/// Where a buffered get collects its data, and the callback that gets the data.
pub(crate) struct BounceBuffer {
    pub(crate) data: Vec<u8>,
    pub(crate) unpack: Unpack,
    pub(crate) arg: Handle,
}

impl Ticket {
    /// # Safety
    /// The ticket goes to the link of `ep`. `completion` is null, or stays valid until the ticket is finished. So does
    /// the argument of the callback in `bounce`.
    pub(crate) unsafe fn new(ep: &Ep, completion: *mut Completion, bounce: Option<BounceBuffer>) -> Self {
        Self { ep, completion, bounce: bounce.map(Box::new) }
    }

    /// Ends an operation that the link could not carry out.
    pub(crate) fn fail(self) {
        // SAFETY: destroying an endpoint takes its tickets back from the link.
        let status = unsafe { &*self.ep }.refused();
        self.finish(status);
    }

    pub(crate) fn finish(self, status: Status) {
        // SAFETY: by the contract of `new`, the completion and the callback's argument are valid until this call.
        unsafe {
            if let Some(bounce) = self.bounce.filter(|_| status == OK) {
                (bounce.unpack)(bounce.arg, bounce.data.as_ptr().cast(), bounce.data.len());
            }
            let Some(completion) = self.completion.as_mut() else { return };
            if completion.status == OK {
                completion.status = status;
            }
            completion.count -= 1;
            if completion.count == 0 {
                (completion.func)(self.completion);
            }
        }
    }
}
