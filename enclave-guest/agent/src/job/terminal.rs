//! Starting a process of the job on a pseudo-terminal.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};

use anyhow::{Context, Result};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};
use secmpi_proto::stdio::WindowSize;
use secmpi_sandbox::Command;

use super::member::{Member, Outputs, Started};
use crate::runtime::{reader, writer};

/// The agent's end of a pseudo-terminal.
pub(super) struct Terminal(OwnedFd);

impl Terminal {
    pub fn open(size: WindowSize) -> Result<Self> {
        let device = File::options().read(true).write(true).custom_flags(libc::O_NOCTTY).open("/dev/ptmx");
        let terminal = Self(device.context("cannot open a terminal")?.into());
        unlockpt(&terminal.0)?;
        terminal.resize(size)?;
        Ok(terminal)
    }

    pub fn resize(&self, size: WindowSize) -> Result<()> {
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel: 0, ws_ypixel: 0 };
        Ok(tcsetwinsize(&self.0, size)?)
    }

    /// Starts a process with this as its controlling terminal and all three of its streams. Without a
    /// `terminal_type` it has the job's `TERM`.
    pub async fn start(
        &self,
        member: &Member,
        program: impl AsRef<OsStr>,
        arguments: Vec<OsString>,
        terminal_type: Option<OsString>,
    ) -> Result<Started> {
        let inner = ioctl_tiocgptpeer(&self.0, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        if member.user.is_another() {
            fchown(&inner, Some(member.user.uid), None)?;
        }
        let input = writer(self.0.try_clone()?)?;
        let output = reader(self.0.try_clone()?)?;
        let streams = [inner.try_clone()?, inner.try_clone()?, inner];
        let mut command = Command { terminal: true, ..member.command(program, arguments, streams) };
        command.environment.extend(terminal_type.map(|name| ("TERM".into(), name)));
        let process = member.sandbox.spawn(command).await?;
        Ok(Started { process, input, outputs: Outputs([Some(output), None]) })
    }
}
