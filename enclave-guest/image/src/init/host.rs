//! What passes between the guest and `secmpi vm`. The host is not trusted: it names the guest, and learns if it lives.
//!
//! Settings arrive in QEMU's fw_cfg under `opt/secmpi`. Reports leave on the second serial port, a word a line.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::ops::RangeInclusive;
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use rustix::termios::{self, OptionalActions};

const USUAL_PORT: u16 = 7420;
const RANK_PORTS: u16 = 256;
/// Above the privileged ports, and with the ranks' below the ephemeral ones.
const AGENT_PORTS: RangeInclusive<u16> = 1024..=32767 - RANK_PORTS;

/// On a cloud, the host says none of it.
pub(crate) struct Host {
    pub(crate) name: Option<String>,
    pub(crate) address: Option<String>,
    pub(crate) owner: Option<String>,
    /// The agent's, and then the ranks'. Guests that share their host's address each have their own.
    pub(crate) tcp_ports: RangeInclusive<u16>,
    port: Option<File>,
}

impl Host {
    pub(crate) fn find() -> Result<Self> {
        let setting =
            |name| fs::read_to_string(format!("/sys/firmware/qemu_fw_cfg/by_name/opt/secmpi/{name}/raw")).ok();
        let [name, address, owner, first] = ["name", "address", "owner", "port"].map(setting);
        rustix::system::delete_module(c"qemu_fw_cfg", 0).context("cannot remove the driver of fw_cfg")?;
        let port = name.is_some().then(open_port).transpose().context("cannot open the second serial port")?;
        Ok(Self { name, address, owner, tcp_ports: tcp_ports(first.as_deref())?, port })
    }

    pub(crate) fn report(&mut self, word: &str) {
        if let Some(port) = &mut self.port {
            // A host that stops listening only loses the report.
            let _ = port.write_all(format!("{word}\n").as_bytes());
        }
    }

    pub(crate) fn flush(&self) {
        if let Some(port) = &self.port {
            let _ = termios::tcdrain(port);
        }
    }

    /// Waits while the host may save the guest; false on a cloud. This byte is all that is ever read from the port.
    pub(crate) fn checkpoint(&mut self) -> Result<bool> {
        self.report("checkpoint");
        let Some(port) = &mut self.port else { return Ok(false) };
        port.read_exact(&mut [0]).context("the host did not resume the guest")?;
        Ok(true)
    }
}

fn tcp_ports(first: Option<&str>) -> Result<RangeInclusive<u16>> {
    let first = first.map_or(Some(USUAL_PORT), |text| text.parse().ok()).filter(|first| AGENT_PORTS.contains(first));
    first.map(|first| first..=first + RANK_PORTS).context("the host gave no valid port")
}

fn open_port() -> Result<File> {
    let port = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ttyS1")?;
    let mut mode = termios::tcgetattr(&port)?;
    mode.make_raw();
    termios::tcsetattr(&port, OptionalActions::Now, &mode)?;
    Ok(port)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_host_can_move_the_ports_and_say_nothing_else_to_the_firewall() {
        assert_eq!([None, Some("7677")].map(|first| tcp_ports(first).unwrap()), [7420..=7676, 7677..=7933]);
        for first in ["", "22", "32512", "65535", "7420-9000", "7420; flush ruleset"] {
            assert!(tcp_ports(Some(first)).is_err(), "{first}");
        }
    }
}
