//! The owner's part in a job's volume: the key for its nodes, the store for those that cannot reach it, and the pin.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use secmpi_node::verdict::Report;
use secmpi_proto::control::{Mount, ServeStore, StoreAccess};
use secmpi_proto::frame;
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{Outcome, VolumeStatus};
use secmpi_proto::stdio::Bytes;
use secmpi_session::Connection;
use secmpi_store::{Access, Id};
use tokio::task::spawn_blocking;

use super::options::Options;
use super::reach::{Job, all_nodes};
use super::{background, record};
use crate::console::note;
use crate::receipt;
use crate::volume::Lease;

/// The pause after the store's stream has ended.
const REOPEN: Duration = Duration::from_secs(1);

/// Checks the store against the pin, and locks it for a job that writes.
pub(super) async fn take(job: &mut Job, options: &Options) -> Result<()> {
    let Some(location) = options.volume.clone() else { return Ok(()) };
    let (access, id) = (if options.read_only { Access::Read } else { Access::Write }, job.record.admission.job);
    let record = record::path(id)?;
    let lease = spawn_blocking(move || Lease::take(&location, access, id, &record)).await??;
    job.record.admission.volume = Some(receipt::Volume {
        id: lease.volume,
        store: lease.location.to_string(),
        before: lease.before,
        after: None,
        is_writable: !options.read_only,
    });
    job.record.volume = Some(lease);
    Ok(())
}

/// Only a node that may serve the volume gets its key: the first, or any if all only read.
pub(super) async fn mount(job: &Job, options: &Options) -> Result<()> {
    let Some(lease) = job.record.volume.clone() else { return Ok(()) };
    let ticket = Bytes(frame::encode(&spawn_blocking(move || lease.ticket()).await??));
    offer_store(job, true)?;
    let mount = async |node| {
        let ticket = (node == 0 || options.read_only).then(|| ticket.clone());
        Ok(job.call(node, Mount { ticket }).await?)
    };
    let names = || job.nodes().map(|node| job.name(node));
    if let StoreAccess::ThroughOwner(why) = &all_nodes(names(), vec![mount(0).await])?[0] {
        note(format_args!("{} reaches the volume's store through this command: {why}", job.name(0)));
        if options.detach {
            let server = background::start("serve-store", job, Stdio::null()).context("cannot serve the store")?;
            note(format_args!("process {server} goes on doing so; while it cannot, the job takes no snapshot"));
        }
    }
    all_nodes(names().skip(1), join_all(job.nodes().skip(1).map(mount)).await).map(drop)
}

/// Serves the store to the first node for as long as its session lasts. Only a driver takes another command's place.
pub(super) fn offer_store(job: &Job, is_driver: bool) -> Result<()> {
    async fn serve(connection: &Connection, lease: &Lease, only_if_needed: bool) -> Result<()> {
        let stream = connection.open(ServeStore { only_if_needed }).await?;
        lease.serve(stream).await
    }
    let (Some(lease), Ok(link)) = (job.record.volume.clone(), job.link(0)) else { return Ok(()) };
    // Without credentials, the node would wait for ever.
    lease.location.address()?;
    tokio::spawn(async move {
        let mut has_warned = false;
        loop {
            let served = serve(&link.connection, &lease, !is_driver).await;
            tokio::time::sleep(REOPEN).await;
            if link.connection.pipe.loss().is_some() {
                return;
            }
            if let Some(error) = served.err().filter(|_| !std::mem::replace(&mut has_warned, true)) {
                note(format_args!("warning: cannot serve the volume's store: {error:#}"));
            }
        }
    });
    Ok(())
}

async fn pin(lease: &Lease, status: &VolumeStatus) -> Result<()> {
    let (lease, Some(snapshot)) = (lease.clone(), status.snapshot) else { return Ok(()) };
    spawn_blocking(move || lease.advance(Id(snapshot))).await?
}

/// Says what has changed about the volume, between two reports of the first node.
pub(super) fn show_trouble(before: &VolumeStatus, now: &VolumeStatus) {
    match (&before.trouble, &now.trouble) {
        (before, Some(why)) if before.as_ref() != Some(why) => note(format_args!("warning: the volume: {why}")),
        (Some(_), None) => note("the volume works again"),
        _ => {}
    }
}

/// Pins a snapshot of a job that runs. If that fails, a later one will be pinned.
pub(super) async fn pin_or_warn(job: &Job, status: &VolumeStatus) {
    if let Some(lease) = &job.record.volume
        && let Err(error) = pin(lease, status).await
    {
        note(format_args!("warning: cannot pin the volume's snapshot: {error:#}"));
    }
}

/// Has the last snapshot taken, pins it and unlocks the volume. After an error this can be done again.
pub(super) async fn conclude(job: &mut Job, reports: &[Report], outcome: &mut Outcome) -> Result<()> {
    let Some(lease) = job.record.volume.clone() else { return Ok(()) };
    let mut fault = reports.iter().flatten().find_map(|status| status.volume.fault.clone());
    if job.record.holds_volume() {
        match &reports[0] {
            Ok(first) if first.was_started => {
                let saved = job.last_snapshot().await;
                let last = saved.context("cannot take the volume's last snapshot")?;
                pin(&lease, &last).await.context("cannot pin the volume's last snapshot")?;
                fault = last.fault.or(fault);
            }
            Ok(_) | Err(Loss::Gone(_)) => {}
            // It may yet write, or must not be believed. The job is kept, and so is its lock.
            Err(_) => return Ok(()),
        }
        let after = spawn_blocking(move || lease.release()).await??;
        job.record.admission.volume.iter_mut().for_each(|volume| volume.after = Some(after));
        note(format_args!("the volume is at snapshot {after:.8}"));
    }
    if let Some(fault) = fault {
        note(&fault);
        outcome.exit_status = outcome.exit_status.max(1);
        outcome.failure.get_or_insert(fault);
    }
    Ok(())
}
