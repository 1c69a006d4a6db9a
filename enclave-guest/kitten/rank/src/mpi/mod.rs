//! MPICH, UCX and sectcp in one static program.

mod files;
mod lookups;
mod pmi;

use std::io;
use std::sync::atomic::AtomicU64;

use secmpi_proto::rank::{Grant, Report};
use secmpi_wire::SigningKey;
use uct_sectcp::linked::{self, Host, Listener};

use crate::Job;
use crate::network::Streams;

impl Host for Job {
    fn grant(&self) -> io::Result<(Grant, SigningKey)> {
        Ok((self.grant.clone(), SigningKey::from_seed(self.key.seed()).map_err(io::Error::other)?))
    }

    fn report(&self, report: &Report) -> bool {
        self.report(report)
    }

    fn sealed_bytes(&self) -> &AtomicU64 {
        self.sealed_bytes
    }

    fn listen(&'static self) -> io::Result<Listener> {
        Streams::listen(self).map(|streams| Listener::new(streams.port.into(), streams))
    }
}

/// MPICH calls PMI before it calls UCX. A rank has no sockets, so UCX has no other way out of the VM.
fn start() -> bool {
    linked::register(Job::get())
}

/// For UCX's unique IDs, which it would make from Linux's boot ID.
#[unsafe(no_mangle)]
extern "C" fn secmpi_random() -> u64 {
    u64::from_ne_bytes(secmpi_wire::random())
}

/// For the parts of hwloc, UCX and MPICH that `secmpi cc` leaves out.
#[unsafe(no_mangle)]
extern "C" fn secmpi_null() -> *mut std::ffi::c_void {
    std::ptr::null_mut()
}
