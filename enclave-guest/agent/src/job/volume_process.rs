//! The process that serves and mounts the job's volume on this node.

use std::cell::OnceCell;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;

use anyhow::{Context, Result};
use secmpi_proto::descriptors::send_descriptors;
use secmpi_proto::frame::{receive, send};
use secmpi_proto::volume::{Answer, PROGRAM, Request};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, Interest};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::{Mutex, Notify};

use crate::runtime::prefix;

/// It writes to its standard error only as it ends, and this much of that is kept.
const MAX_LAST_WORDS: u64 = 2000;
/// Lets a large read or write pass in few steps. The kernel may grant less.
const SOCKET_BUFFER: usize = 2 << 20;

pub(super) struct VolumeProcess {
    requests: UnixStream,
    /// Whoever waits for its end holds this.
    child: Mutex<Child>,
    must_end: Notify,
    ending: OnceCell<String>,
}

/// One end for the agent, and one to pass to the process.
pub(super) fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (near, far) = std::os::unix::net::UnixStream::pair()?;
    for end in [&near, &far] {
        rustix::net::sockopt::set_socket_send_buffer_size(end, SOCKET_BUFFER)?;
    }
    near.set_nonblocking(true)?;
    Ok((UnixStream::from_std(near)?, far.into()))
}

impl VolumeProcess {
    pub fn start() -> Result<Self> {
        let program = prefix()?.join(PROGRAM);
        let (requests, input) = socket_pair()?;
        let child = Command::new(&program).stdin(input).stdout(Stdio::null()).stderr(Stdio::piped()).spawn();
        let child = child.with_context(|| format!("cannot run {}: install secmpi again", program.display()))?;
        Ok(Self { requests, child: Mutex::new(child), must_end: Notify::new(), ending: OnceCell::new() })
    }

    /// Sends a request, and returns its socket.
    pub async fn open(&self, request: &Request, descriptors: Vec<OwnedFd>) -> io::Result<UnixStream> {
        let (mut stream, far) = socket_pair()?;
        let passed: Vec<_> = [&far].into_iter().chain(&descriptors).map(AsFd::as_fd).collect();
        self.requests.async_io(Interest::WRITABLE, || send_descriptors(&self.requests, &passed)).await?;
        // While this end stayed open here too, the end of the process would not show on the socket.
        drop(far);
        send(&mut stream, request).await?;
        Ok(stream)
    }

    /// The outer error means that the process has not answered.
    pub async fn call<T: DeserializeOwned>(&self, request: &Request) -> io::Result<Answer<T>> {
        receive(&mut self.open(request, Vec::new()).await?).await
    }

    /// Waits for the process to end, and says how it did.
    pub async fn ending(&self) -> &str {
        let mut child = self.child.lock().await;
        if let Some(ending) = self.ending.get() {
            return ending;
        }
        let errors = child.stderr.take();
        let status = tokio::select! {
            status = child.wait() => status,
            () = self.must_end.notified() => match child.kill().await {
                Ok(()) => child.wait().await,
                Err(error) => Err(error),
            },
        };
        let mut description = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let mut last_words = String::new();
        if let Some(errors) = errors
            && errors.take(MAX_LAST_WORDS).read_to_string(&mut last_words).await.is_ok_and(|length| length > 0)
        {
            description = format!("{description}; {}", last_words.trim().replace('\n', " "));
        }
        self.ending.get_or_init(|| description)
    }

    /// Ends the process, unless it has ended by itself, and says how it did.
    pub async fn stop(&self) -> &str {
        self.must_end.notify_one();
        self.ending().await
    }
}
