//! `secmpi-volume`: serves and mounts a job's volume on one node. The agent starts it, and its interface is internal.
//!
//! It parses what a store sends, so it is kept apart from the agent, which holds the node's key and carries heartbeats.

mod service;

use std::os::fd::AsFd;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, Result};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use secmpi_proto::descriptors::receive_descriptors;
use tokio::io::Interest;
use tokio::task::{LocalSet, spawn_local};

use crate::service::{Service, socket};

fn main() -> ExitCode {
    // A task or thread that ended alone would leave the job waiting. The agent fails the job when the process ends.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        std::process::exit(1);
    }));
    match run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    // It is about to hold the volume's key.
    set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // A scheduler signals every process of a job, and the last snapshot comes after that.
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = LocalSet::new().block_on(&runtime, take_requests());
    // A thread may be waiting for the store.
    runtime.shutdown_background();
    outcome
}

async fn take_requests() -> Result<()> {
    let agent = socket(std::io::stdin().as_fd().try_clone_to_owned()?)?;
    let service = Rc::new(Service::default());
    loop {
        let received = agent.async_io(Interest::READABLE, || receive_descriptors(&agent)).await;
        let mut descriptors = received.context("secmpi-volume cannot hear its agent")?;
        if descriptors.is_empty() {
            return Ok(());
        }
        let stream = socket(descriptors.remove(0))?;
        let service = service.clone();
        spawn_local(async move {
            if let Err(error) = service.answer(stream, descriptors).await {
                // The agent sees the request's socket close, and decides what that means.
                tracing::debug!("a request of the agent's has ended: {error:#}");
            }
        });
    }
}
