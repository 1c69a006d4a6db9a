//! What a guest's card for the other guests is plugged into.

use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;

use anyhow::{Context, Result};
use secmpi_glue::{Child, Switch};

use super::ports::BLOCK;
use crate::spec::{Network, Spec};
use crate::tap;

const SWITCH_MTU: u32 = 9000;
/// passt hands TCP's payload to the host's own sockets, so its frames can be as large as it takes.
const PASST_MTU: u32 = 65520;

/// The network that a guest's init assumes, with no way to the host's loopback, and nothing but TCP over IPv4.
/// An interface is named only so that passt looks for no default route.
const PASST_OPTIONS: &str = "--foreground --quiet --stderr --ipv4-only --interface lo --mac-addr 52:55:0a:00:02:02 \
    --address 10.0.2.15 --netmask 24 --gateway 10.0.2.2 --no-map-gw --no-udp --no-icmp --dns none --search none";

pub(super) struct Cable {
    /// QEMU's end.
    pub(super) end: OwnedFd,
    pub(super) mtu: u32,
    pub(super) passt: Option<Child>,
}

impl Cable {
    pub(super) fn plug(spec: &Spec, index: u8, agent: SocketAddr, switch: &Arc<Switch>, log: &Path) -> Result<Self> {
        let (mut end, far_end) = UnixStream::pair()?;
        match &spec.network {
            Network::Switch { .. } => {
                switch.plug(spec.mac(index), far_end)?;
                Ok(Self { end: end.into(), mtu: SWITCH_MTU, passt: None })
            }
            Network::Tap { bridge, .. } => tap::open(bridge).map(|(end, mtu)| Self { end, mtu, passt: None }),
            Network::Passt => {
                let ports = format!("{}/{}-{}", agent.ip(), agent.port(), agent.port() + BLOCK - 1);
                let mut passt = Command::new("passt");
                passt.args(PASST_OPTIONS.split_whitespace());
                passt.args(["--tcp-ports", &ports, "--fd", &far_end.as_raw_fd().to_string()]);
                let passt = Child::spawn(&mut passt, log, &[&far_end]).context("cannot run passt")?;
                end.write_all(&introduction(spec.mac(index)))?;
                Ok(Self { end: end.into(), mtu: PASST_MTU, passt: Some(passt) })
            }
        }
    }
}

/// passt learns its guest's MAC address from a frame, and our guest sends none unasked. This one is empty, and has the
/// EtherType for local experiments.
fn introduction(mac: [u8; 6]) -> Vec<u8> {
    [&60u32.to_be_bytes()[..], &[0xff; 6], &mac, &[0x88, 0xb5], &[0; 46]].concat()
}
