//! What MPI's launchers are told: the nodes' names, the way to them, and the job's environment.
//!
//! Every MPI gets its settings in every job, since a shell may run any of them.

mod mpich;
mod needs;
mod open_mpi;

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use secmpi_proto::plan::Plan;
use secmpi_proto::rank::{ALL_TRANSPORTS, SOCKET_VARIABLE};
use secmpi_wire::Roster;

use crate::settings::Settings;
pub(crate) use needs::AGENT;
use needs::Needs;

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
    pub fn new(plan: &Plan, roster: &Roster, node: usize, settings: &Settings) -> Self {
        let directory = &plan.private_directory;
        let names: Vec<_> = roster.nodes.iter().enumerate().map(|(index, node)| name(&node.name, index)).collect();
        let mut all = Needs::default();
        all.forced.push((SOCKET_VARIABLE.into(), directory.join("agent").display().to_string()));
        // A rank that is killed while UCX sets up shared memory leaves a file, which must go with the job.
        if directory.starts_with("/dev/shm") {
            all.forced.push(("UCX_POSIX_DIR".into(), directory.display().to_string()));
        }
        // Ranks in user namespaces of their own cannot open each other's descriptors.
        all.defaults.push(("UCX_POSIX_USE_PROC_LINK", "n".into()));
        let transports = ALL_TRANSPORTS.to_string_lossy();
        all.defaults.push(("UCX_TLS", transports.to_string()));
        for needs in [open_mpi::needs(plan, &names), mpich::needs(plan, &names)] {
            all.files.extend(needs.files);
            all.forced.extend(needs.forced);
            all.defaults.extend(needs.defaults);
            all.in_daemons.extend(needs.in_daemons);
        }

        let mut guard = vec![format!("name {}", names[node]), format!("contained UCX_TLS={transports}")];
        guard.extend((!plan.has_private_network).then(|| format!("address {}", secmpi_mesh::address_of(node))));
        guard.extend((plan.volume.is_none() && plan.nodes.len() > 1).then(|| format!("apart {node}")));
        guard.extend(PRELOADS.map(|name| format!("preload {}", directory.join(name).display())));
        guard.extend(all.forced.iter().map(|(name, value)| format!("force {name}={value}")));
        guard.extend(all.in_daemons.iter().map(|setting| format!("daemon {setting}")));
        all.files.push(("guard", guard.join("\0"), 0o600));

        let mpirun = plan.mpirun.clone().or_else(|| settings.mpirun.clone()).unwrap_or_else(|| "mpirun".into());
        Self { environment: environment(plan, settings, &mpirun, &all), mpirun, names, files: all.files }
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

/// The agent's own environment, then the owner's, then what is forced.
fn environment(plan: &Plan, settings: &Settings, mpirun: &Path, needs: &Needs) -> BTreeMap<OsString, OsString> {
    let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
    let own_path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_else(|| DEFAULT_PATH.into());
    variables.extend(settings.user.login.iter().map(|(name, value)| (name.into(), value.clone())));
    variables.extend(needs.defaults.iter().map(|(name, value)| (name.into(), value.into())));
    variables.extend(plan.environment.iter().cloned());
    variables.insert("TMPDIR".into(), plan.private_directory.join("tmp").into());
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
    extend("LD_PRELOAD", None, &preloads.each_ref().map(|path| path.as_os_str()));
    // AddressSanitizer would refuse to run behind a preload.
    extend("ASAN_OPTIONS", Some("verify_asan_link_order=0".as_ref()), &[]);
    variables.extend(needs.forced.iter().map(|(name, value)| (name.into(), value.into())));
    variables
}

/// Whether launchers and `/etc/hosts` can take this for the name of one node, wherever it is read.
pub(crate) fn is_plain(name: &str) -> bool {
    let parses = name.len() < 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let is_inside = |ip: Ipv4Addr| ip.is_loopback() || matches!(ip.octets(), [198, 18 | 19, ..]);
    parses && name.split('.').next() != Some("localhost") && !name.parse().is_ok_and(is_inside)
}

fn name(given: &str, index: usize) -> String {
    if is_plain(given) { given.to_owned() } else { format!("secmpi-node{index}") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_unless_a_launcher_would_misread_them() {
        for given in ["a.example.org", "10.0.0.2", "node_7"] {
            assert_eq!(name(given, 3), given);
        }
        for given in ["localhost", "127.0.0.2", "198.18.0.1", "fd00::2", "a slots=9", "-x", "a\nb"] {
            assert_eq!(name(given, 3), "secmpi-node3");
        }
    }
}
