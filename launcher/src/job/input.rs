//! This process's standard input, on its way to the program.

use std::io::IsTerminal;
use std::process::Stdio;

use anyhow::{Context, Result};
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::stdio::stdin;
use secmpi_proto::control::SendInput;
use secmpi_proto::frame::send;
use secmpi_proto::stdio::{Bytes, Input};
use tokio::io::AsyncWriteExt;
use tokio::task::spawn_blocking;

use super::background;
use super::reach::Job;
use crate::console::note;

const CHUNK: usize = 32 << 10;
/// After this pause, a detaching command leaves the rest of its input to a process in the background.
const IDLE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// `None` if nothing came within `limit`.
fn read(limit: Option<Timespec>) -> rustix::io::Result<Option<Input>> {
    let mut data = Vec::with_capacity(CHUNK);
    loop {
        let ready = poll(&mut [PollFd::from_borrowed_fd(stdin(), PollFlags::IN)], limit.as_ref());
        match ready
            .and_then(|ready| (ready > 0).then(|| rustix::io::read(stdin(), spare_capacity(&mut data))).transpose())
        {
            Err(Errno::INTR | Errno::AGAIN) => {}
            Ok(None) => return Ok(None),
            // A command in the background cannot read its terminal, and nohup leaves it nothing to read.
            Ok(Some(0)) | Err(Errno::BADF) => return Ok(Some(Input::End)),
            Err(Errno::IO) if std::io::stdin().is_terminal() => return Ok(Some(Input::End)),
            Ok(Some(_)) => return Ok(Some(Input::Data(Bytes(data)))),
            Err(error) => return Err(error),
        }
    }
}

/// The next piece of this process's input.
pub(super) async fn next() -> Result<Input> {
    let input = spawn_blocking(|| read(None)).await?.context("cannot read standard input")?;
    Ok(input.expect("a read without a limit waits until there is something"))
}

/// Sends what `next` gives, and returns once the node has it all. Returns whether the program may still want more.
async fn send_all(
    job: &Job,
    next: impl Fn() -> rustix::io::Result<Option<Input>> + Copy + Send + 'static,
) -> Result<bool> {
    let mut stream = job.open(0, SendInput).await?;
    let is_unfinished = loop {
        let Some(input) = spawn_blocking(next).await?.context("cannot read standard input")? else { break true };
        // The node ends the stream when the program takes no more.
        if send(&mut stream, &input).await.is_err() || matches!(input, Input::End) {
            break false;
        }
    };
    let _ = stream.shutdown().await;
    let _ = tokio::io::copy(&mut stream, &mut tokio::io::sink()).await;
    job.link(0)?;
    Ok(is_unfinished)
}

pub(super) async fn carry(job: &Job) -> Result<()> {
    send_all(job, || read(None)).await.map(drop)
}

/// A pipe that stays open must neither hold this command up nor be cut short.
pub(super) async fn carry_detached(job: &Job) -> Result<()> {
    let next = || if std::io::stdin().is_terminal() { Ok(Some(Input::End)) } else { read(Some(IDLE)) };
    if send_all(job, next).await? {
        let feeder = background::start("feed", job, Stdio::inherit()).context("cannot carry the rest of the input")?;
        note(format_args!(
            "standard input is still open: process {feeder} stays in the background to pass the rest of it to the job"
        ));
    }
    Ok(())
}
