//! What every part of the agent needs of its process: the event loop, descriptors and signals.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::io::Join;
use tokio::net::unix::pipe::{Receiver, Sender};

/// The pause after a failed `accept`, which is nearly always for want of descriptors.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Runs a future on this thread.
pub(crate) fn block_on<T>(future: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = tokio::task::LocalSet::new().block_on(&runtime, future);
    runtime.shutdown_background();
    result
}

/// The directory that holds the agent's `bin` and `lib`.
pub(crate) fn prefix() -> Result<PathBuf> {
    Ok(std::env::current_exe()?.ancestors().nth(2).context("secmpi-agent is not in a bin directory")?.into())
}

/// A pipe, socket or terminal as a reader.
pub(crate) fn reader(descriptor: impl Into<OwnedFd>) -> io::Result<Receiver> {
    let descriptor = descriptor.into();
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    Receiver::from_owned_fd_unchecked(descriptor)
}

pub(crate) fn writer(descriptor: impl Into<OwnedFd>) -> io::Result<Sender> {
    let descriptor = descriptor.into();
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    Sender::from_owned_fd_unchecked(descriptor)
}

/// This process's standard input and output as one stream.
pub(crate) fn standard_streams() -> Result<Join<Receiver, Sender>> {
    let (input, output) = (io::stdin().as_fd().try_clone_to_owned()?, io::stdout().as_fd().try_clone_to_owned()?);
    let both = reader(input).and_then(|input| Ok(tokio::io::join(input, writer(output)?)));
    both.context("standard input and output must be pipes or sockets")
}

/// A scheduler signals every process of a job. These signals are for the program, and must not end what serves it.
pub(crate) fn ignore_the_programs_signals() {
    for signal in [libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}
