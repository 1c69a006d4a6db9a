//! What admitted nodes are told: where the ranks go, and the environment that they run in.

use std::collections::HashMap;
use std::ffi::OsString;
use std::net::IpAddr;
use std::path::{Component, Path, PathBuf};

use anyhow::Result;
use rustix::process::{Resource, getrlimit};
use secmpi_proto::plan::{Facts, Line, Origin, Placement, Plan, Service, Volume, WaysOut};
use secmpi_proto::routes::{Address, MAX_ADDRESSES};

use super::options::Options;
use super::{credentials, shares};
use crate::nodes::{Nodes, Route, SSH_ARGUMENTS, Target};
use crate::receipt::Admission;

/// Variables that describe the owner's machine or login, or hold its credentials for a service there.
const LOCAL_NAMES: [&str; 11] = [
    "HOME",
    "USER",
    "LOGNAME",
    "HOSTNAME",
    "PWD",
    "OLDPWD",
    "DISPLAY",
    "MAIL",
    "SECMPI_HOME",
    "SECMPI_SUBMISSION",
    "SLURM_JWT",
];
const LOCAL_PREFIXES: [&str; 4] = ["SSH_", "XDG_", "DBUS_", "KRB5"];
/// They name a file on the owner's machine. Within a job, Hydra has a list of the job's own nodes.
const HYDRAS_HOSTFILES: [&str; 2] = ["HYDRA_HOST_FILE", "I_MPI_HYDRA_HOST_FILE"];
/// Slurm sets these for each node, and a batch script has those of the first.
const SLURMS_OWN: [&str; 6] = [
    "CUDA_VISIBLE_DEVICES",
    "ROCR_VISIBLE_DEVICES",
    "ZE_AFFINITY_MASK",
    "GPU_DEVICE_ORDINAL",
    "SLURMD_NODENAME",
    "SLURM_NODEID",
];

const DEFAULT_STACK_LIMIT: u64 = 8 << 20;

pub(super) fn make(
    options: &Options,
    nodes: &Nodes,
    facts: &[Facts],
    admission: &Admission,
    is_mpirun: bool,
) -> Result<Plan> {
    // As under mpirun, a host of a list has one slot unless it says more.
    let default_slots = (nodes.spread || options.nodes.host.is_some()).then_some(1);
    let place = |(target, facts): (&Target, &Facts)| Placement {
        hostname: facts.hostname.clone(),
        addresses: addresses(target, facts),
        all_addresses: facts.addresses.iter().map(|address| address.ip).collect(),
        port: facts.port,
        slots: target.slots.or(default_slots),
        max_slots: target.max_slots,
    };
    // The owner's own settings come later, and so win.
    let defaults = defaults(nodes.spread, options.fabric.is_some(), facts)
        .into_iter()
        .map(|(name, value)| (name.into(), value.into()));
    let in_slurm =
        nodes.targets.iter().all(|target| matches!(target.route, Route::Slurm { .. } | Route::Submitted { .. }));
    let withheld = credentials::withheld(&options.exported);
    let is_slurms_own = |name: &OsString| in_slurm && SLURMS_OWN.iter().any(|own| name == own);
    let stays = |name: &OsString| is_local(name) || is_slurms_own(name) || withheld.contains(name);
    let batch_variables = nodes.provider.batch_variables();
    let of_batch_script = batch_variables.into_iter().flatten().map(|(name, value)| (name.into(), value.into()));
    let given = std::env::vars_os().chain(of_batch_script);
    let environment = defaults.chain(given.filter(|(name, _)| !stays(name))).collect();
    // A cluster may have a directory of this name, but that is not the owner's, and would get the results in clear.
    let works_in_place = !options.is_staged() && options.volume.is_none() && batch_variables.is_none();
    let parent = facts.iter().find_map(|facts| facts.parent_directory.clone()).unwrap_or_else(|| "/dev/shm".into());
    let shared: Vec<PathBuf> = options.share.iter().map(std::path::absolute).collect::<Result<_, _>>()?;
    let here = std::env::current_dir()?;
    let origin = Origin {
        closed_file_system: shares::closed_file_system(&here, &shared)?,
        shares: shared.iter().filter(|share| share.exists()).cloned().collect(),
        directory: Some(here.clone()),
        withheld,
        core_limit: Some(soft_limit(Resource::Core)),
        // Sites raise the stack's limit on their nodes alone, and an owner who has the default has not asked for it.
        stack_limit: Some(soft_limit(Resource::Stack)).filter(|limit| *limit != DEFAULT_STACK_LIMIT),
    };
    let mpirun = options.mpirun.as_ref().map(|path| mpirun_on_nodes(path, options));
    let volume = options.volume.as_ref().map(|_| Volume {
        is_writable: !options.read_only,
        interval: options.snapshot_every,
        has_lazy_fsync: options.in_volume.lazy_fsync,
    });
    Ok(Plan {
        roster: admission.roster.clone(),
        signer: admission.roster_signer,
        suite: admission.suite,
        nodes: nodes.targets.iter().zip(facts).map(place).collect(),
        ports: options.ports,
        environment,
        // It is hidden from `rm -rf /dev/shm/*`. Open MPI 5.0 refuses a rankfile whose path has a hyphen.
        private_directory: parent.join(format!(".secmpi_{:.16}", admission.job)),
        directory: works_in_place.then_some(here),
        umask: umask(),
        mpirun: mpirun.transpose()?,
        is_mpirun,
        has_private_network: facts.iter().all(|facts| facts.obstacle.is_none()),
        fabric: None,
        ways_out: WaysOut { allowed: allowed(options), through_owner: options.nodes.local.is_some(), shared },
        times: options.times(),
        attestation: None,
        volume,
        line: Line::default(),
        origin,
        made: std::time::SystemTime::now(),
    })
}

/// Tells the owner which variables stay behind, apart from those that always do.
pub(super) fn announce_credentials(options: &Options) {
    let mut withheld = credentials::withheld(&options.exported);
    withheld.retain(|name| !is_local(name));
    credentials::announce(&withheld);
}

fn soft_limit(resource: Resource) -> u64 {
    getrlimit(resource).current.unwrap_or(u64::MAX)
}

/// A relative path stays relative if it leads to a file that the job brings with it. The nodes then look for it in the
/// job's working directory.
fn mpirun_on_nodes(path: &Path, options: &Options) -> Result<PathBuf> {
    let is_bare_name = path.components().count() == 1;
    if is_bare_name {
        return Ok(path.to_owned());
    }
    let absolute = std::path::absolute(path)?;
    let stays_below = |path: &Path| path.is_relative() && !path.components().any(|part| part == Component::ParentDir);
    let holds_it = |input: &PathBuf| {
        stays_below(input) && std::path::absolute(input).is_ok_and(|input| absolute.starts_with(input))
    };
    let is_staged = options.stage_in.iter().any(holds_it);
    let is_in_volume = options.volume.is_some() && !path.exists();
    Ok(if stays_below(path) && (is_staged || is_in_volume) { path.to_owned() } else { absolute })
}

/// Each service once, in the order that the nodes count them in.
pub(super) fn allowed(options: &Options) -> Vec<Service> {
    let is_first = |(at, service): &(usize, &Service)| !options.allow[..*at].contains(service);
    options.allow.iter().enumerate().filter(is_first).map(|(_, service)| service.clone()).collect()
}

fn is_local(name: &OsString) -> bool {
    let name = name.to_string_lossy();
    let leads_to_nodes = SSH_ARGUMENTS.contains(&&*name) || HYDRAS_HOSTFILES.contains(&&*name);
    leads_to_nodes || LOCAL_NAMES.contains(&&*name) || LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The only way to read it is to set it, so for that moment it is the strictest.
fn umask() -> u32 {
    let mask = rustix::process::umask(rustix::fs::Mode::from_bits_truncate(0o077));
    rustix::process::umask(mask);
    mask.bits()
}

/// Adds those that the node does not know to be its own.
pub(super) fn add_addresses(facts: &mut Facts, mut outside: Vec<IpAddr>) {
    outside.retain(|ip| facts.addresses.iter().all(|known| known.ip != *ip));
    facts.addresses.truncate(MAX_ADDRESSES.saturating_sub(outside.len()));
    facts.addresses.extend(outside.into_iter().map(foreign));
}

fn foreign(ip: IpAddr) -> Address {
    Address { device: String::new(), ip, prefix: if ip.is_ipv4() { 32 } else { 128 } }
}

fn addresses(target: &Target, facts: &Facts) -> Vec<Address> {
    let stated = |&ip: &IpAddr| facts.addresses.iter().find(|found| found.ip == ip).cloned().unwrap_or(foreign(ip));
    if target.addresses.is_empty() { facts.addresses.clone() } else { target.addresses.iter().map(stated).collect() }
}

/// Settings for Open MPI 4.1 and 5.0 that its flags can override.
fn defaults(spread: bool, has_carriers: bool, facts: &[Facts]) -> Vec<(&'static str, &'static str)> {
    let mut sharing: HashMap<&str, usize> = HashMap::new();
    facts.iter().for_each(|node| *sharing.entry(&node.boot_id).or_default() += 1);
    let mut settings = Vec::new();
    if spread {
        settings.push(("OMPI_MCA_rmaps_base_oversubscribe", "1"));
        settings.push(("PRTE_MCA_rmaps_default_mapping_policy", "slot:oversubscribe"));
    }
    // Nodes on one kernel would each bind their first rank to the same core.
    if sharing.len() < facts.len() {
        settings.push(("OMPI_MCA_hwloc_base_binding_policy", "none"));
        settings.push(("PRTE_MCA_hwloc_default_binding_policy", "none"));
    }
    let busy_processes = if has_carriers { 2 } else { 1 };
    if facts.iter().any(|node| sharing[&*node.boot_id] * busy_processes > node.processors) {
        settings.push(("OMPI_MCA_mpi_yield_when_idle", "1"));
    }
    settings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_for_the_owners_machine_stay_there() {
        assert!(["SSH_AUTH_SOCK", "KRB5CCNAME", "SLURM_JWT", "SECMPI_HOME"].iter().all(|name| is_local(&name.into())));
        assert!(!["PATH", "SLURM_JOB_ID", "OMP_NUM_THREADS"].iter().any(|name| is_local(&name.into())));
    }
}
