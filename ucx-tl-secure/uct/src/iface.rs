//! The UCT interface: one listening socket and all connections of one worker.

use crate::address::IfaceAddress;
use crate::complain::complain;
use crate::config::Config;
use crate::job::Job;
#[cfg(feature = "linked")]
use crate::linked::network::Tcp;
use crate::memory::ProcessMemory;
#[cfg(not(feature = "linked"))]
use crate::network::AnyNetwork;
use crate::objects::{Iface, Live};
use crate::ucx::abi::{
    ERR_BUSY, ERR_IO_ERROR, ERR_NO_DEVICE, ERR_UNSUPPORTED, Function, Handle, IfaceOps, IfaceParams, OK, Status,
};
use crate::ucx::{InternalOps, Ucx, unsupported};
#[cfg(feature = "linked")]
use crate::ucx::{unsupported as event_arm, unsupported as event_fd};
use crate::{devices, ep, events, operations, pending, query};
use secmpi_link::Link;
use secmpi_link::tcp::SocketOptions;
#[cfg(not(feature = "linked"))]
use secmpi_link::tcp::Tcp;
use secmpi_link::wire::handshake::Interface;
use std::cell::{RefCell, UnsafeCell};
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Once, OnceLock};
use std::time::{Duration, Instant};

/// How long closing waits for peers to take what was sent, an outage aside.
const LINGER: Duration = Duration::from_secs(5);
const PROGRESS_SEND_AND_RECV: c_uint = 0b11;
const CALLBACK_IS_SYNC: u32 = 0;

pub(crate) struct Tables {
    ops: IfaceOps,
    internal: InternalOps,
}

// SAFETY: the tables hold addresses of functions, and never change.
unsafe impl Send for Tables {}
// SAFETY: as above.
unsafe impl Sync for Tables {}

impl Tables {
    pub(crate) fn get() -> Result<&'static Self, &'static str> {
        static TABLES: OnceLock<Result<Tables, String>> = OnceLock::new();
        TABLES.get_or_init(|| Self::new(Ucx::get()?)).as_ref().map_err(String::as_str)
    }

    fn new(ucx: &Ucx) -> Result<Self, String> {
        let none = unsupported as Function;
        let ops = IfaceOps {
            ep_put_short: operations::put_short as Function,
            ep_put_bcopy: operations::put_bcopy as Function,
            ep_put_zcopy: operations::put_zcopy as Function,
            ep_get_short: none,
            ep_get_bcopy: operations::get_bcopy as Function,
            ep_get_zcopy: operations::get_zcopy as Function,
            ep_am_short: operations::am_short as Function,
            ep_am_short_iov: operations::am_short_iov as Function,
            ep_am_bcopy: operations::am_bcopy as Function,
            ep_am_zcopy: operations::am_zcopy as Function,
            atomics_and_tags: [none; _],
            ep_pending_add: pending::add as Function,
            ep_pending_purge: pending::purge as Function,
            ep_flush: operations::ep_flush as Function,
            ep_fence: operations::ep_fence as Function,
            ep_check: ep::check as Function,
            ep_create: ep::create as Function,
            sockaddr_connections: [none; _],
            ep_destroy: ep::destroy as Function,
            ep_to_ep_and_accept: [none; _],
            iface_flush: operations::iface_flush as Function,
            iface_fence: operations::iface_fence as Function,
            iface_progress_enable: ucx.progress_enable,
            iface_progress_disable: ucx.progress_disable as Function,
            iface_progress: events::progress as Function,
            iface_event_fd_get: event_fd as Function,
            iface_event_arm: event_arm as Function,
            iface_close: close as Function,
            iface_query: query::attributes as Function,
            iface_get_device_address: query::device_address as Function,
            iface_get_address: query::iface_address as Function,
            iface_is_reachable: query::is_reachable as Function,
        };
        Ok(Self {
            ops,
            internal: InternalOps::new(ucx, query::is_reachable_v2 as Function, ep::is_connected as Function)?,
        })
    }
}

pub(crate) unsafe extern "C" fn open(
    md: Handle,
    worker: Handle,
    params: *const IfaceParams,
    config: &Config,
    out: &mut *mut Iface,
) -> Status {
    let (Ok(ucx), Ok(tables)) = (Ucx::get(), Tables::get()) else { return ERR_UNSUPPORTED };
    // SAFETY: UCX opens a transport on a device only, and names it.
    let device = unsafe { CStr::from_ptr((*params).dev_name) }.to_string_lossy();
    let live = config.check().and_then(|()| Job::get().ok().map(|job| Live::new(job, &device, config)).transpose());
    let Ok(live) = live.inspect_err(|error| complain(error)) else { return ERR_IO_ERROR };
    // SAFETY: all zero is a valid base. It is set up as UCX's class macros would, and has more room than UCX uses.
    unsafe {
        let iface =
            Box::into_raw(Box::new(Iface { base: UnsafeCell::new(std::mem::zeroed()), ucx, config: *config, live }));
        let status = (ucx.base_init)(
            iface.cast(),
            ucx.base_class,
            &mut 1,
            &tables.ops,
            tables.internal.0.as_ptr(),
            md,
            worker,
            params,
            std::ptr::from_ref(config).cast(),
            std::ptr::null_mut(),
            c"sectcp".as_ptr().cast(),
        );
        if status != OK {
            drop(Box::from_raw(iface));
            return status;
        }
        if !(*iface).handlers_are_where_expected() {
            complain(format_args!("cannot confirm where UCX 1.{} keeps its message handlers", ucx.minor));
            close(iface);
            return ERR_UNSUPPORTED;
        }
        *out = iface;
    }
    OK
}

impl Live {
    fn new(job: &'static Job, device: &str, config: &Config) -> Result<Self, String> {
        let device = devices::list()?
            .into_iter()
            .find(|known| known.name == device)
            .ok_or(format!("there is no device {device}"))?;
        let interface = job.credentials.new_interface(job.rank);
        let (network, is_inside) = open_network(job, &interface, config)?;
        let address = IfaceAddress { interface, port: network.port(), addresses: device.addresses, is_inside };
        // SAFETY: the link asks for two kinds of spans. Ours come from the unsafe functions in `operations`, whose callers
        // keep them valid until the operation completes. A peer's come from authenticated records, and the ranks of one
        // job trust each other's addresses, as with UCX's own transports.
        let memory = unsafe { ProcessMemory::new() };
        let link = secmpi_link::tcp::without_signals(|| {
            Link::new(network, memory, job.credentials.clone(), interface, config.settings(job))
        });
        link.count_sealed_bytes_in(job.sealed_bytes());
        Ok(Self { job, address, link, peers: RefCell::default(), to_notify: RefCell::default() })
    }
}

/// Also returns whether the interface listens on the private network.
#[cfg(not(feature = "linked"))]
fn open_network(job: &'static Job, interface: &Interface, config: &Config) -> Result<(AnyNetwork, bool), String> {
    if job.has_fabric {
        return Ok((AnyNetwork::attach(job, interface)?, false));
    }
    let (tcp, is_inside) = listen(job, interface, config)?;
    Ok((AnyNetwork::Tcp(tcp), is_inside))
}

#[cfg(feature = "linked")]
use listen as open_network;

fn listen(job: &Job, interface: &Interface, config: &Config) -> Result<(Tcp, bool), String> {
    let ports = job.ports.map_or(config.ports(), |(first, last)| first..=last);
    let mut tcp = Tcp::listen(ports.clone(), config.socket_options(job));
    // One-sided calls open further interfaces, for which a firewall's range may have no room.
    static HAS_A_PORT: AtomicBool = AtomicBool::new(false);
    let is_inside = HAS_A_PORT.fetch_or(tcp.is_ok(), Relaxed)
        && job.has_private_network
        && tcp.as_ref().is_err_and(|error| error.kind() == ErrorKind::AddrInUse);
    if is_inside {
        static NOTICE: Once = Once::new();
        let notice = "no port is left for another UCX worker of this rank, so that worker takes the slower private \
                 network; widen --ports";
        NOTICE.call_once(|| complain(notice));
        tcp = Tcp::listen(0..=0, SocketOptions { source: listening_inside, ..config.socket_options(job) });
    }
    let tcp = tcp.map_err(|error| {
        let (who, (first, last)) = (job.credentials.describe(interface), ports.into_inner());
        match (error.kind(), error.raw_os_error()) {
            (ErrorKind::AddrInUse, _) => format!(
                "{who} finds no free port in the range {first}-{last}; widen --ports, so that each rank of a node \
                     has one port, or two if it makes one-sided calls"
            ),
            (_, Some(libc::EMFILE)) => format!("{who} cannot listen: {error}; raise `ulimit -n`"),
            _ => format!("{who} cannot listen on a port in {first}-{last}: {error}"),
        }
    })?;
    Ok((tcp, is_inside))
}

fn listening_inside(address: SocketAddr) -> std::io::Result<OwnedFd> {
    if address.ip().is_unspecified() { (SocketOptions::default().source)(address) } else { Job::blank_socket(address) }
}

impl Iface {
    /// Sets the last handler through UCX, and looks for it where our declaration of the base has it.
    fn handlers_are_where_expected(&self) -> bool {
        unsafe extern "C" fn ignore(_: Handle, _: *mut c_void, _: usize, _: c_uint) -> Status {
            OK
        }
        let (base, mark) = (self.base.get(), std::ptr::from_ref(&self.config).cast_mut().cast());
        // SAFETY: the base is set up, and no message can arrive before the handler is removed again.
        unsafe {
            let last = (*base).am.len() - 1;
            (self.ucx.set_am_handler)(base, last as u8, Some(ignore), mark, CALLBACK_IS_SYNC);
            let found = (*base).am[last].arg == mark;
            (self.ucx.set_am_handler)(base, last as u8, None, std::ptr::null_mut(), CALLBACK_IS_SYNC);
            found
        }
    }
}

unsafe extern "C" fn close(iface: *mut Iface) {
    // SAFETY: `open` made the box, and UCX never uses a closed interface.
    let iface = unsafe {
        let ucx = (*iface).ucx;
        (ucx.progress_disable)(iface.cast(), PROGRESS_SEND_AND_RECV);
        (ucx.class_cleanup)(ucx.base_class, iface.cast(), -1);
        Box::from_raw(iface)
    };
    let Some(live) = &iface.live else { return };
    let mut started = Instant::now();
    live.link.close(|is_outage| {
        std::thread::sleep(Duration::from_micros(200));
        #[cfg(not(feature = "linked"))]
        live.link.with_network(AnyNetwork::serve_closing_streams);
        if is_outage {
            started = Instant::now();
        }
        started.elapsed() < LINGER
    });
}

#[cfg(not(feature = "linked"))]
extern "C" fn event_fd(iface: &Iface, fd: &mut c_int) -> Status {
    let Some(live) = iface.live_or_complain() else { return ERR_NO_DEVICE };
    *fd = live.link.with_network(|network| network.as_fd().as_raw_fd());
    OK
}

#[cfg(not(feature = "linked"))]
extern "C" fn event_arm(iface: &Iface, _events: c_uint) -> Status {
    let Some(live) = &iface.live else { return ERR_NO_DEVICE };
    let idle = live.link.idle_time();
    if idle.is_zero() || !live.to_notify.borrow().is_empty() {
        return ERR_BUSY;
    }
    live.link.with_network(|network| network.wake_after(idle)).map_or(ERR_IO_ERROR, |()| OK)
}
