//! One run of a guest: its processes and the channels to it. Dropping it reclaims them all.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use secmpi_glue::{Child, Switch};
use serde_json::json;

use super::cable::Cable;
use super::command_line::Launch;
use super::qmp::Qmp;
use super::tpm;
use crate::files;
use crate::spec::{Security, Spec};

pub(super) const POLL: Duration = Duration::from_millis(50);
const MAX_REPORT: usize = 32;
const MAX_CONSOLE_LOG: u64 = 1 << 20;

pub(super) struct Machine {
    qemu: Child,
    _tpm: Option<Child>,
    passt: Option<Child>,
    qmp: Qmp,
    reports: UnixStream,
    partial_report: Vec<u8>,
    directory: PathBuf,
}

impl Machine {
    pub(super) fn launch(
        spec: &Spec,
        index: u8,
        agent: SocketAddr,
        switch: &Arc<Switch>,
        restore: bool,
    ) -> Result<Self> {
        let directory = PathBuf::from(spec.name(index));
        File::create(directory.join(files::QEMU_LOG))?;
        let (tpm, tpm_socket) = (spec.security == Security::Tpm).then(|| tpm::start(&directory)).transpose()?.unzip();
        let (monitor, their_monitor) = UnixStream::pair()?;
        let (console, their_console) = UnixStream::pair()?;
        let (reports, their_reports) = UnixStream::pair()?;
        let Cable { end: link, mtu, passt } =
            Cable::plug(spec, index, agent, switch, &directory.join(files::QEMU_LOG))?;
        let launch = Launch {
            spec,
            index,
            agent,
            cmdline: &if tpm.is_none() { fs::read_to_string(files::CMDLINE)? } else { String::new() },
            restore,
            monitor: their_monitor.as_raw_fd(),
            console: their_console.as_raw_fd(),
            reports: their_reports.as_raw_fd(),
            link: link.as_raw_fd(),
            mtu,
            tpm: tpm_socket.as_ref().map(AsRawFd::as_raw_fd),
        };
        let sockets = [their_monitor, their_console, their_reports].into_iter().chain(tpm_socket);
        let theirs: Vec<_> = sockets.map(OwnedFd::from).chain([link]).collect();
        let qemu = Child::spawn(
            Command::new(&spec.qemu).args(launch.arguments()),
            &directory.join(files::QEMU_LOG),
            &Vec::from_iter(&theirs),
        )
        .with_context(|| format!("cannot run {}; Debian has it in qemu-system-x86", spec.qemu.display()))?;
        drop(theirs);

        let log = File::create(directory.join(files::CONSOLE_LOG))?;
        thread::spawn(move || record_console(console, log));
        reports.set_read_timeout(Some(POLL))?;
        let qmp = Qmp::connect(monitor).map_err(|_| anyhow!("QEMU ended at once"))?;
        Ok(Self { qemu, _tpm: tpm, passt, qmp, reports, partial_report: Vec::new(), directory })
    }

    pub(super) fn pid(&self) -> u32 {
        self.qemu.0.id()
    }

    /// The guest's next report, if one comes within a moment. Once the guest has ended, the error says why.
    pub(super) fn report(&mut self) -> Result<Option<String>> {
        if let Some(status) = self.passt.as_mut().and_then(|passt| passt.0.try_wait().ok().flatten()) {
            // It also ends when QEMU does, which the reports then show.
            if !status.success() {
                bail!("passt, which is its network, ended ({status})");
            }
        }
        let mut byte = [0];
        for _ in 0..MAX_REPORT {
            match self.reports.read(&mut byte) {
                Err(error) if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::Interrupted) => break,
                Ok(0) | Err(_) => return Err(self.ending()),
                Ok(_) if byte == *b"\n" => return Ok(String::from_utf8(self.partial_report.split_off(0)).ok()),
                Ok(_) if self.partial_report.len() < MAX_REPORT => self.partial_report.extend(byte),
                Ok(_) => {}
            }
        }
        Ok(None)
    }

    fn ending(&mut self) -> anyhow::Error {
        match (self.qmp.ending(), self.qemu.0.wait()) {
            (Some(cause), _) => anyhow!(cause),
            (None, Ok(status)) => anyhow!("its QEMU ended ({status})"),
            (None, Err(error)) => error.into(),
        }
    }

    /// Whether the firmware has given up on the image. Ours then halts, and OVMF waits for a key.
    pub(super) fn firmware_gave_up(&self) -> bool {
        // The guest is ended on this answer, which would cut an unfinished line off before its reason.
        let lines = files::finished_tail(&self.directory.join(files::CONSOLE_LOG));
        let last_words = ["secmpi-firmware: halted", "ASSERT ", "BdsDxe: failed", "No bootable option"];
        lines.iter().any(|line| last_words.iter().any(|words| line.contains(words)))
    }

    /// Writes the state of the guest and its TPM, while the guest waits at its checkpoint.
    pub(super) fn save(&mut self) -> Result<()> {
        self.qmp.call("migrate-set-parameters", json!({ "max-bandwidth": 1u64 << 36, "downtime-limit": 60_000 }))?;
        self.qmp.call("migrate", json!({ "uri": format!("exec:cat >{}", files::SNAPSHOT) }))?;
        loop {
            let progress = self.qmp.call("query-migrate", json!({}))?;
            match progress["status"].as_str() {
                Some("completed") if self.run_state()? == "postmigrate" => {
                    return self.qmp.call("cont", json!({})).map(drop);
                }
                Some("failed" | "cancelled") => bail!("cannot save the guest: {}", progress["error-desc"]),
                _ => thread::sleep(POLL),
            }
        }
    }

    fn run_state(&mut self) -> Result<serde_json::Value> {
        Ok(self.qmp.call("query-status", json!({}))?["status"].take())
    }

    /// False while QEMU still reads the saved state.
    pub(super) fn is_running(&mut self) -> Result<bool> {
        Ok(self.run_state()? == "running")
    }

    /// Lets the guest go on from its checkpoint.
    pub(super) fn resume(&mut self) -> Result<()> {
        Ok(self.reports.write_all(b"\n")?)
    }
}

/// A guest must not fill the host's disk, so the log starts again at its limit.
fn record_console(console: UnixStream, mut log: File) -> io::Result<()> {
    let mut buffer = [0; 4096];
    loop {
        let length = (&console).read(&mut buffer)?;
        if length == 0 {
            return Ok(());
        }
        if log.stream_position()? > MAX_CONSOLE_LOG {
            log.set_len(0)?;
            log.rewind()?;
        }
        log.write_all(&buffer[..length])?;
    }
}
