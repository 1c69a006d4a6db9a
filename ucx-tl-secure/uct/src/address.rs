//! The addresses that UCX carries between ranks. The device address is the job's ID.

use crate::job::Job;
use secmpi_link::wire::JobId;
use secmpi_link::wire::handshake::Interface;
use secmpi_proto::routes::{self, MAX_ADDRESSES};
use std::net::{Ipv4Addr, SocketAddr};

pub(crate) const DEVICE_LEN: usize = size_of::<JobId>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct IfaceAddress {
    pub(crate) interface: Interface,
    pub(crate) port: u16,
    /// As in [`crate::devices::Device`].
    pub(crate) addresses: u32,
    /// It listens on the private network instead.
    pub(crate) is_inside: bool,
}

impl IfaceAddress {
    /// UCP's first address format has room for 63 bytes.
    pub(crate) const LEN: usize = Interface::LEN + 7;

    pub(crate) fn encode(&self) -> [u8; Self::LEN] {
        let (port, addresses) = (self.port.to_le_bytes(), self.addresses.to_le_bytes());
        let parts = [&self.interface.encode()[..], &port, &addresses, &[self.is_inside.into()]];
        parts.concat().try_into().expect("the parts add up")
    }

    /// The address, if it is of an interface in `job`.
    ///
    /// # Safety
    /// Each pointer is null, or leads to an address of this transport.
    pub(crate) unsafe fn read(job: &Job, device: *const u8, iface: *const u8) -> Option<Self> {
        // SAFETY: by this function's contract.
        let (device, iface) =
            unsafe { (device.cast::<[u8; DEVICE_LEN]>().as_ref()?, iface.cast::<[u8; Self::LEN]>().as_ref()?) };
        let [interface @ .., p0, p1, a0, a1, a2, a3, is_inside] = *iface;
        let (port, addresses) = (u16::from_le_bytes([p0, p1]), u32::from_le_bytes([a0, a1, a2, a3]));
        let address = Self { interface: Interface::decode(&interface), port, addresses, is_inside: is_inside != 0 };
        (*device == job.id().0 && job.addresses_of(&address.interface.node).is_some()).then_some(address)
    }

    /// Where to dial it, best first.
    pub(crate) fn candidates(&self, job: &Job) -> Vec<SocketAddr> {
        if let Some(node) = job.credentials.node_of(&self.interface.node).filter(|_| self.is_inside || job.has_fabric) {
            return vec![(routes::private_address(node), self.port).into()];
        }
        if self.interface.node == job.node_key() {
            return vec![(Ipv4Addr::LOCALHOST, self.port).into()];
        }
        let all = job.addresses_of(&self.interface.node).unwrap_or_default().iter().zip(0..MAX_ADDRESSES);
        let allowed: Vec<_> =
            all.filter(|(_, bit)| self.addresses >> bit & 1 == 1).map(|(address, _)| address.clone()).collect();
        routes::candidates(job.own_addresses(), &allowed).into_iter().map(|ip| (ip, self.port).into()).collect()
    }
}
