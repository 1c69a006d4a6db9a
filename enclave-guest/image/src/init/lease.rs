//! The DHCP lease of a guest that boots from its disk.
//!
//! The client ends once it has one, and init renews it without reading any answer: so nothing of root's reads the
//! network's words during a job, and the guest keeps its first address whatever a server says later.

use std::fs;
use std::net::{Ipv4Addr, UdpSocket};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};

use crate::{layout, system};

/// Written by the DHCP script.
const RECORD: &str = "/run/lease";
const CLIENT_PORT: u16 = 68;
const SERVER_PORT: u16 = 67;

pub(crate) struct Lease {
    pub(crate) address: Ipv4Addr,
    server: Ipv4Addr,
    seconds: u64,
    mac: [u8; 6],
}

impl Lease {
    pub(crate) fn take() -> Result<Self> {
        let tries = ["-t", "60", "-T", "2"];
        let options = ["-f", "-q", "-n", "-i", "eth0", "-O", "mtu", "-s", layout::DHCP_SCRIPT];
        system::run("udhcpc", &[&options[..], &tries].concat()).context("DHCP gave no address")?;
        let record = fs::read_to_string(RECORD).context("cannot apply the DHCP lease")?;
        let [address, server, seconds] = record.split_whitespace().collect::<Vec<_>>()[..] else {
            bail!("the DHCP lease is malformed");
        };
        let mac = hex::FromHex::from_hex(fs::read_to_string("/sys/class/net/eth0/address")?.trim().replace(':', ""))?;
        Ok(Self { address: address.parse()?, server: server.parse()?, seconds: seconds.parse()?, mac })
    }

    /// Renews it at once, since a restored guest's may be old, and then so often that a few lost requests do no harm.
    pub(crate) fn keep(self) -> Result<()> {
        let socket = UdpSocket::bind((self.address, CLIENT_PORT)).context("cannot renew the DHCP lease")?;
        socket.set_broadcast(true)?;
        thread::spawn(move || {
            loop {
                let _ = socket.send_to(&self.request(), (self.server, SERVER_PORT));
                thread::sleep(Duration::from_secs((self.seconds / 8).clamp(5, 600)));
            }
        });
        Ok(())
    }

    /// RFC 2131, 2 and 4.4.5: a DHCPREQUEST in the state RENEWING.
    fn request(&self) -> [u8; 300] {
        let mut message = [0; 300];
        // A request, over Ethernet, whose addresses have six bytes.
        message[..3].copy_from_slice(&[1, 1, 6]);
        // No answer is read, so any transaction ID will do.
        message[4..8].copy_from_slice(&self.address.octets());
        message[12..16].copy_from_slice(&self.address.octets());
        message[28..34].copy_from_slice(&self.mac);
        // The magic cookie, the message's type, the client's identifier as udhcpc gave it, and the end.
        let options = [&[99, 130, 83, 99, 53, 1, 3, 61, 7, 1][..], &self.mac, &[255]].concat();
        message[236..][..options.len()].copy_from_slice(&options);
        message
    }
}
