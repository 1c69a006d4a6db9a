//! What passes between the guest and `secmpi vm`. The host is not trusted: it names the guest, and learns if it lives.
//!
//! Settings arrive in QEMU's fw_cfg under `opt/secmpi`. Reports leave on the second serial port, a word a line.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::{Context, Result};
use rustix::termios::{self, OptionalActions};

/// On a cloud, all of it is absent.
pub(crate) struct Host {
    pub(crate) name: Option<String>,
    pub(crate) address: Option<String>,
    pub(crate) owner: Option<String>,
    port: Option<File>,
}

impl Host {
    pub(crate) fn find() -> Result<Self> {
        let setting =
            |name| fs::read_to_string(format!("/sys/firmware/qemu_fw_cfg/by_name/opt/secmpi/{name}/raw")).ok();
        let [name, address, owner] = ["name", "address", "owner"].map(setting);
        rustix::system::delete_module(c"qemu_fw_cfg", 0).context("cannot remove the driver of fw_cfg")?;
        let port = name.is_some().then(open_port).transpose().context("cannot open the second serial port")?;
        Ok(Self { name, address, owner, port })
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

fn open_port() -> Result<File> {
    let port = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ttyS1")?;
    let mut mode = termios::tcgetattr(&port)?;
    mode.make_raw();
    termios::tcsetattr(&port, OptionalActions::Now, &mode)?;
    Ok(port)
}
