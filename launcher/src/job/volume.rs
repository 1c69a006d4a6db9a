//! The owner's part in a job's volume: the key for its nodes, the store for those that cannot reach it, and the pin.

use std::path::PathBuf;
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use secmpi_node::verdict::Report;
use secmpi_proto::control::{Mount, ServeStore, StoreAccess};
use secmpi_proto::frame;
use secmpi_proto::liveness::Loss;
use secmpi_proto::status::{Outcome, VolumeStatus};
use secmpi_proto::stdio::Bytes;
use secmpi_session::Connection;
use secmpi_stage::{File, Progress};
use secmpi_store::{Access, Id, Location, Ticket};
use tokio::task::spawn_blocking;

use super::options::Options;
use super::reach::{Job, all_nodes};
use super::{background, record, vm_hosts};
use crate::console::note;
use crate::receipt;
use crate::volume::{Lease, Locked, Staging, random_pause};

/// The pause after the store's stream has ended.
const REOPEN: Duration = Duration::from_secs(1);
/// How often the progress of staging is looked at.
const PROGRESS_POLL: Duration = Duration::from_millis(500);

/// Checks the store against the pin, and locks it for a job that writes.
pub(super) async fn take(job: &mut Job, options: &Options) -> Result<()> {
    let Some(location) = &options.volume else { return Ok(()) };
    let lease = take_in_turn(job, location, options).await?;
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

/// Waits for whoever holds the lock, as long as the job's patience lasts.
async fn take_in_turn(job: &Job, location: &Location, options: &Options) -> Result<Lease> {
    let access = if options.read_only { Access::Read } else { Access::Write };
    let id = job.record.admission.job;
    let deadline = Instant::now() + Duration::from_secs(options.patience.into());
    let mut last_cause = String::new();
    loop {
        let location = location.clone();
        let directory = options.in_volume.directory()?;
        let record = record::path(id)?;
        let error =
            match spawn_blocking(move || Lease::take(&location, access, directory.as_deref(), id, &record)).await? {
                Ok(lease) => return Ok(lease),
                Err(error) => error,
            };
        let Some(locked) = error.downcast_ref::<Locked>() else { return Err(error) };
        let left = deadline.saturating_duration_since(Instant::now());
        if left.is_zero() {
            return Err(
                error.context(format!("gave up after {} s; --patience sets how long to wait", options.patience))
            );
        }
        if locked.cause() != last_cause {
            last_cause = locked.cause();
            let seconds = left.as_secs_f64().ceil();
            note(format_args!("waiting up to {seconds} s for the volume: {last_cause}; or {}", locked.remedy()));
        }
        tokio::time::sleep(random_pause().min(left)).await;
    }
}

/// Stores the job's inputs, and has the nodes mount the volume with them. Returns the files that went in.
pub(super) async fn stage_in_and_mount(
    job: &Job,
    options: &Options,
    inputs: &[(PathBuf, PathBuf)],
) -> Result<Vec<File>> {
    let lease = job.record.volume.clone().context("the job has no volume")?;
    let entries = secmpi_stage::list_inputs(job, inputs).await?;
    let staging = Staging { entries, overwrites: options.in_volume.overwrite, progress: Arc::default() };

    let show = |line: &str| note(line);
    let progress = Progress::new(&show, "staging in", staging.size());
    let stored_bytes = staging.progress.clone();
    let mut preparing = spawn_blocking(move || lease.prepare(&staging));
    let prepared = loop {
        match tokio::time::timeout(PROGRESS_POLL, &mut preparing).await {
            Ok(prepared) => break prepared??,
            Err(_) => progress.add(stored_bytes.swap(0, Ordering::Relaxed)),
        }
    };
    if !inputs.is_empty() {
        note(format_args!("staged in {}, in the volume", secmpi_stage::summary(&prepared.staged_in)));
    }
    mount(job, options, prepared.ticket).await?;
    Ok(prepared.staged_in)
}

/// Only a node that may serve the volume gets its key: the first, or any if all only read.
async fn mount(job: &Job, options: &Options, ticket: Ticket) -> Result<()> {
    let for_first = Bytes(frame::encode(&ticket));
    // The first node alone keeps the lock fresh.
    let for_others = options.read_only.then(|| Bytes(frame::encode(&Ticket { readers_lock: None, ..ticket })));
    offer_store(job, true)?;
    let mount = async |node| {
        let ticket = if node == 0 { Some(for_first.clone()) } else { for_others.clone() };
        Ok(job.call(node, Mount { ticket }).await?)
    };
    let names = || job.nodes().map(|node| job.name(node));
    let mut access = all_nodes(names(), vec![mount(0).await])?.remove(0);
    // A VM does not tell its host from its owner here. Through its host it has no need of this command.
    if vm_hosts::volume_on_the_cluster(&job.record).is_some() {
        access = StoreAccess::Direct;
    }
    let first = job.name(0);
    match &access {
        StoreAccess::Direct => {}
        StoreAccess::RenewedByOwner => note(format_args!("this command renews the store's credentials for {first}")),
        StoreAccess::ThroughOwner(why) => {
            note(format_args!("{first} reaches the volume's store through this command: {why}"))
        }
    }
    if options.detach && !matches!(access, StoreAccess::Direct) {
        let server = background::start("serve-store", job, Stdio::null()).context("cannot serve the store")?;
        note(format_args!(
            "process {server} stays in the background to do that; while it cannot, the job takes no snapshot"
        ));
        if job.record.allocation().is_some() {
            note(format_args!(
                "warning: {first} needs this machine for its volume: leave it on until the job has ended"
            ));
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
    if vm_hosts::volume_on_the_cluster(&job.record).is_some() {
        return Ok(());
    }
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
        note(format_args!("warning: cannot record the volume's newest snapshot on this machine (its pin): {error:#}"));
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
                pin(&lease, &last)
                    .await
                    .context("cannot record the volume's last snapshot on this machine (its pin)")?;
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
