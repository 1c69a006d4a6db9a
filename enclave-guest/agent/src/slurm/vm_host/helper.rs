//! The `secmpi-qemu serve` that runs this node's VM. When its input closes, it ends the VM and removes its files.

use std::io;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use secmpi_proto::gateway::vm_files;
use secmpi_proto::vm_host::{HELPER, SENT_HELPER};
use secmpi_session::Stream;
use tokio::io::{AsyncBufReadExt, BufReader, copy};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};

use crate::runtime::prefix;

pub(super) struct Helper {
    process: Child,
    input: ChildStdin,
    output: BufReader<ChildStdout>,
}

impl Helper {
    /// Returns once it has greeted. What it has to say goes to the job's log.
    pub async fn start(submission: &Path) -> Result<Self> {
        let program = find(submission)?;
        let mut command = Command::new(&program);
        command.arg("serve").stdin(Stdio::piped()).stdout(Stdio::piped());
        // SAFETY: between fork and exec, the function only fills a set on its stack and makes a system call.
        unsafe { command.pre_exec(block_slurms_signals) };
        let mut process = command.spawn().with_context(|| {
            format!(
                "cannot run {}: name a directory from which programs may run with --storage, or an installed secmpi \
                 with --agent",
                program.display()
            )
        })?;
        let input = process.stdin.take().expect("it was asked for");
        let mut output = BufReader::new(process.stdout.take().expect("it was asked for"));

        let mut greeting = String::new();
        while greeting.trim().is_empty() {
            let length = output.read_line(&mut greeting).await?;
            ensure!(length > 0, "{} has ended at once: name a secmpi that runs here with --agent", program.display());
        }
        Ok(Self { process, input, output })
    }

    /// Returns when either side closes. The helper's input stays open, so the VM runs on.
    pub async fn carry_calls(&mut self, owner: Stream) {
        let (mut from_owner, mut to_owner) = tokio::io::split(owner);
        let copied = tokio::select! {
            copied = copy(&mut from_owner, &mut self.input) => copied,
            copied = copy(&mut self.output, &mut to_owner) => copied,
        };
        if let Err(error) = copied {
            tracing::debug!(%error, "the owner's stream to the helper has broken");
        }
    }

    /// The helper ends with the VM, and has then said why unless the job was simply over.
    pub async fn until_vm_has_stopped(&mut self) -> Result<()> {
        ensure!(self.process.wait().await?.success(), "the VM has stopped before its job was over");
        Ok(())
    }

    /// Returns when the VM and its files are gone.
    pub async fn end(mut self) -> Result<()> {
        drop(self.input);
        self.process.wait().await?;
        Ok(())
    }
}

/// An owner who names an installed agent sends no helper, and means the one beside that agent.
fn find(submission: &Path) -> Result<PathBuf> {
    let sent = vm_files(submission).join(SENT_HELPER);
    Ok(if sent.exists() { sent } else { prefix()?.join(HELPER) })
}

/// Slurm signals every process of a step, and QEMU would end at once, before the program has had its grace period.
/// Ignoring the signals would not do, since QEMU installs handlers of its own. A mask is inherited, and stays.
fn block_slurms_signals() -> io::Result<()> {
    // SAFETY: the set is initialised by `sigemptyset` before it is read, and lives until the last call has returned.
    let result = unsafe {
        let mut signals: libc::sigset_t = std::mem::zeroed();
        libc::sigemptyset(&mut signals);
        for signal in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::sigprocmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut())
    };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
