//! Joining each VM of a submitted job to its host, so that the job can go on and end without its owner.

use std::path::PathBuf;

use anyhow::{Context, Result};
use futures_util::future::join_all;
use secmpi_proto::vm_host::{AdmitHost, AttendVm};
use secmpi_store::Location;

use super::reach::{Job, all_nodes};
use super::record::Record;
use crate::nodes::VmHost;

/// The directory of the job's volume, if the job runs in VMs and that directory is on their cluster. The first VM then
/// reaches the store through its host.
pub(super) fn volume_on_the_cluster(record: &Record) -> Option<PathBuf> {
    let Location::Ssh(place) = &record.volume.as_ref()?.location else { return None };
    let is_on_the_cluster = place.destination == record.allocation()?.gateway.destination;
    (is_on_the_cluster && record.nodes[0].route.is_submitted_vm()).then(|| place.path.clone())
}

/// `hosts` are in the order of the job's nodes. A job that does not run in VMs has none.
pub(super) async fn introduce(job: &Job, hosts: &[VmHost]) -> Result<()> {
    let Some(allocation) = job.record.allocation() else { return Ok(()) };
    let introduce = async |(node, host): (usize, &VmHost)| {
        let volume = volume_on_the_cluster(&job.record).filter(|_| node == 0);
        let admitted = job.call(node, AdmitHost { key: host.session.key, serves_volume: volume.is_some() }).await;
        admitted.context("the VM has not admitted its host; if an older secmpi built the image, build it again")?;

        let key = job.record.nodes[node].key;
        let attend = AttendVm { agent: host.agent, key, results: allocation.task.results(), volume };
        host.session.connection.call(attend).await?;
        host.session.connection.pipe.close("the VM has its job");
        Ok(())
    };
    let results = join_all(hosts.iter().enumerate().map(introduce)).await;
    all_nodes(job.nodes().map(|node| job.name(node)), results).map(drop)
}
