//! What MPI's launchers are told: the nodes' names, the way to them, and the job's environment.
//!
//! Every MPI gets its settings in every job, since a shell may run any of them.

mod intel;
mod mpich;
mod nccl;
mod needs;
mod open_mpi;
mod ucx;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::Result;
use secmpi_proto::names::for_launchers;
use secmpi_proto::plan::Plan;
use secmpi_proto::rank::{ALL_TRANSPORTS, SOCKET_VARIABLE};
use secmpi_sandbox::VOLUME;
use secmpi_wire::Roster;

use crate::settings::Settings;
pub(crate) use needs::AGENT;
use needs::{Needs, SSH};

/// Their names in the installation and in the job's private directory.
pub(crate) const PRELOADS: [&str; 2] = ["libsecmpi_guard.so", "libuct_sectcp.so"];
/// What a login sets if the agent was started without it.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(crate) struct Mpi {
    pub mpirun: PathBuf,
    /// Each node's name for the launchers.
    pub names: Vec<String>,
    pub environment: BTreeMap<OsString, OsString>,
    /// What the job's private directory must hold, with modes.
    pub files: Vec<(&'static str, String, u32)>,
}

impl Mpi {
    pub fn new(plan: &Plan, roster: &Roster, node: usize, settings: &Settings, has_own_shm: bool) -> Result<Self> {
        let directory = &plan.private_directory;
        let names: Vec<_> =
            roster.nodes.iter().enumerate().map(|(index, node)| for_launchers(&node.name, index)).collect();
        let mut all = Needs::default();
        all.forced.push((SOCKET_VARIABLE.into(), directory.join("agent").display().to_string()));
        let mpirun = owners_mpirun(plan).or_else(|| settings.mpirun.clone()).unwrap_or_else(|| "mpirun".into());
        let site = ucx::Site::read(plan, &mpirun)?;
        for needs in [
            site.needs(plan, node),
            open_mpi::needs(plan, &names),
            mpich::needs(plan, &names),
            intel::needs(plan),
            nccl::needs(),
        ] {
            all.files.extend(needs.files);
            all.forced.extend(needs.forced);
            all.defaults.extend(needs.defaults);
            all.in_daemons.extend(needs.in_daemons);
        }

        all.files.push((SSH, format!("#!/bin/sh\nexec {} ssh \"$@\"\n", directory.join(AGENT).display()), 0o700));

        let mut guard = vec![format!("name {}", names[node])];
        guard.push(format!("contained UCX_TLS={}", ALL_TRANSPORTS.to_string_lossy()));
        guard.push(format!("uncontained UCX_TLS={}", site.transports(has_own_shm)));
        guard.extend((!plan.has_private_network).then(|| format!("address {}", secmpi_mesh::address_of(node))));
        guard.extend((plan.volume.is_none() && plan.nodes.len() > 1).then(|| format!("apart {node}")));
        guard.extend(PRELOADS.map(|name| format!("preload {}", directory.join(name).display())));
        guard.extend(all.forced.iter().map(|(name, value)| format!("force {name}={value}")));
        guard.extend(all.in_daemons.iter().map(|setting| format!("daemon {setting}")));
        guard.extend(plan.environment.iter().filter_map(dropped_by_shells).map(|entry| format!("restore {entry}")));
        all.files.push(("guard", guard.join("\0"), 0o600));

        Ok(Self { environment: environment(plan, settings, &mpirun, &all), mpirun, names, files: all.files })
    }

    /// For nodes that each work in a directory of their own. OMPIO would keep a file's shared pointer in a file beside
    /// it, even if that is only read, and hang when the other nodes do not find that.
    pub fn keep_files_apart(&mut self) {
        self.environment.entry("OMPI_MCA_sharedfp".into()).or_insert_with(|| "^lockedfile".into());
    }

    /// A hostfile's `user@` is passed over, since the agent there already runs as the job's user.
    pub fn node_named(&self, name: &str) -> Option<usize> {
        let name = name.rsplit_once('@').map_or(name, |(_, host)| host);
        self.names.iter().position(|known| known == name)
    }
}

/// A relative path is one in the volume or among the staged files.
fn owners_mpirun(plan: &Plan) -> Option<PathBuf> {
    let path = plan.mpirun.as_ref()?;
    if path.components().count() == 1 {
        return Some(path.clone());
    }
    let start = if plan.volume.is_some() { VOLUME.into() } else { plan.private_directory.join("work") };
    Some(start.join(path).components().collect())
}

/// A shell starts each daemon, and need not pass on what it cannot name: `my.opt`, or a function that bash exported.
fn dropped_by_shells((name, value): &(OsString, OsString)) -> Option<String> {
    let name = name.to_str()?;
    let is_word = name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') && !name.starts_with(char::is_numeric);
    Some(format!("{name}={}", value.to_str().filter(|_| !is_word)?))
}

/// The agent's own environment, then the owner's, then what is forced.
fn environment(plan: &Plan, settings: &Settings, mpirun: &Path, needs: &Needs) -> BTreeMap<OsString, OsString> {
    let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
    let own_path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_else(|| DEFAULT_PATH.into());
    variables.retain(|name, _| !plan.origin.withheld.contains(name));
    variables.extend(settings.user.login.iter().map(|(name, value)| (name.into(), value.clone())));
    variables.extend(needs.defaults.iter().map(|(name, value)| (name.into(), value.into())));
    variables.extend(plan.environment.iter().cloned());
    // Those of a launcher that started the agent would make MPI look for that launcher.
    variables.retain(|name, _| {
        let name = name.to_string_lossy();
        !(name.starts_with("PMI_") || name.starts_with("PMIX_"))
            || name.starts_with("PMIX_MCA_")
            || name.ends_with("PREFIX")
    });

    let mut extend = |name: &str, before: Option<&OsStr>, after: &[&OsStr]| {
        let given = variables.remove(OsStr::new(name));
        let mut parts: Vec<&OsStr> = before.into_iter().chain(given.as_deref()).chain(after.iter().copied()).collect();
        parts.retain(|part| !part.is_empty());
        parts.dedup();
        variables.insert(name.into(), parts.join(OsStr::new(":")));
    };
    let preloads = PRELOADS.map(|name| plan.private_directory.join(name));
    extend("PATH", mpirun.parent().map(Path::as_os_str), &[&own_path]);
    extend("PATH", Some(plan.private_directory.join(secmpi_sandbox::PROGRAMS).as_os_str()), &[]);
    extend("LD_PRELOAD", None, &preloads.each_ref().map(|path| path.as_os_str()));
    // AddressSanitizer would refuse to run behind a preload.
    extend("ASAN_OPTIONS", Some("verify_asan_link_order=0".as_ref()), &[]);
    variables.extend(needs.forced.iter().map(|(name, value)| (name.into(), value.into())));
    variables
}
