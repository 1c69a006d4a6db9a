//! Asking libfabric which providers and devices can carry a job.

use std::ffi::{CStr, CString};
use std::net::IpAddr;
use std::ptr::{null, null_mut};

use anyhow::{Result, ensure};
use secmpi_fabric::layout::{ENVELOPE, SLOT_SIZE};

use super::abi::*;
use super::library::Library;

/// libfabric's descriptions of the endpoints that it could open, best first.
pub(super) struct Offers {
    library: Library,
    first: *mut Info,
}

/// One of them.
#[derive(Clone, Copy)]
pub(super) struct Offer<'a> {
    pub info: *mut Info,
    _list: &'a Offers,
}

impl Offers {
    /// Those of one provider, or of all.
    pub fn find(library: Library, provider: Option<&str>) -> Result<Self> {
        let provider = provider.map(CString::new).transpose()?;
        let mut first = null_mut();
        // SAFETY: `dupinfo` returns null or a zeroed description with all of its parts. `freeinfo` frees the
        // provider's name too, which is therefore from `strdup`.
        let status = unsafe {
            let hints = (library.dupinfo)(null());
            ensure!(!hints.is_null(), "there is no memory for libfabric");
            (*hints).caps = FI_MSG | FI_LOCAL_COMM | FI_REMOTE_COMM;
            (*hints).mode = FI_CONTEXT | FI_CONTEXT2;
            (*(*hints).ep_attr).r#type = FI_EP_RDM;
            let domain = (*hints).domain_attr;
            (*domain).threading = FI_THREAD_DOMAIN;
            (*domain).resource_mgmt = FI_RM_ENABLED;
            (*domain).mr_mode = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
            (*(*hints).fabric_attr).prov_name = provider.map_or(null_mut(), |name| libc::strdup(name.as_ptr()));
            let status = (library.getinfo)(API_VERSION, null(), null(), 0, hints, &mut first);
            (library.freeinfo)(hints);
            status
        };
        if status == -FI_ENODATA {
            return Ok(Self { library, first: null_mut() });
        }
        library.check("fi_getinfo", status)?;
        Ok(Self { library, first })
    }

    /// Those that can carry the shortest and the longest datagram.
    pub fn usable(&self) -> impl Iterator<Item = Offer<'_>> {
        let non_null = |info: *mut Info| (!info.is_null()).then_some(info);
        // SAFETY: the list is libfabric's, and lives as long as `self`.
        let all = std::iter::successors(non_null(self.first), move |&info| non_null(unsafe { (*info).next }));
        all.map(|info| Offer { info, _list: self }).filter(Offer::has_room)
    }

    /// The first on a device with one of these addresses, or else the first of all. IPv4 comes before IPv6.
    pub fn best(&self, preferred: &[IpAddr]) -> Option<Offer<'_>> {
        self.usable().min_by_key(|offer| match offer.ip() {
            Some(ip) => (!preferred.contains(&ip), ip.is_loopback(), ip.is_ipv6()),
            None => (true, false, false),
        })
    }
}

impl Drop for Offers {
    fn drop(&mut self) {
        // SAFETY: the list is null or from `getinfo`, and no offer outlives it.
        unsafe { (self.library.freeinfo)(self.first) };
    }
}

impl Offer<'_> {
    fn has_room(&self) -> bool {
        // SAFETY: a description from `getinfo` has all of its parts.
        unsafe { (*(*self.info).tx_attr).inject_size >= ENVELOPE && (*(*self.info).ep_attr).max_msg_size >= SLOT_SIZE }
    }

    /// With its layers, such as `verbs;ofi_rxm`.
    pub fn provider(&self) -> String {
        // SAFETY: a description from `getinfo` has all of its parts, and names its provider.
        unsafe { CStr::from_ptr((*(*self.info).fabric_attr).prov_name) }.to_string_lossy().into_owned()
    }

    /// Whether memory must be bound to the endpoint before it is used.
    pub fn binds_memory(&self) -> bool {
        // SAFETY: a description from `getinfo` has all of its parts.
        unsafe { (*(*self.info).domain_attr).mr_mode & FI_MR_ENDPOINT != 0 }
    }

    fn ip(&self) -> Option<IpAddr> {
        // SAFETY: the description lives as long as its list.
        let info = unsafe { &*self.info };
        if info.src_addr.is_null() {
            return None;
        }
        // SAFETY: the address has the stated length.
        let socket_address = unsafe { std::slice::from_raw_parts(info.src_addr, info.src_addrlen) };
        match info.addr_format {
            FI_SOCKADDR_IN => Some(IpAddr::from(*socket_address.get(4..)?.first_chunk::<4>()?)),
            FI_SOCKADDR_IN6 => Some(IpAddr::from(*socket_address.get(8..)?.first_chunk::<16>()?)),
            _ => None,
        }
    }
}

/// The names of the node's providers that can carry a job, without their layers, in libfabric's order of preference.
pub(crate) fn providers() -> Result<Vec<String>> {
    let mut names = Vec::new();
    for offer in Offers::find(Library::load()?, None)?.usable() {
        let name = offer.provider().split(';').next().unwrap_or_default().to_owned();
        if !names.contains(&name) {
            names.push(name);
        }
    }
    Ok(names)
}
