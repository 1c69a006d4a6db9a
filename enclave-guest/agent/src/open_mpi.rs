//! Everything that Open MPI 4.1 and 5.0 are told: forced settings, node names and the host file.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use secmpi_proto::control::{MAX_NODES, Placement, Plan};
use secmpi_proto::rank::SOCKET_VARIABLE;
use secmpi_wire::Roster;

use crate::directory::Directory;
use crate::settings::Settings;

/// UCX is the only way between ranks. Each line closes a path that would carry data in clear.
const DATA_SETTINGS: [(&str, &str); 13] = [
    ("pml", "ucx"),
    ("osc", "ucx,sm"),
    ("spml", "ucx"),
    ("btl", "self"),
    ("coll_hcoll_enable", "0"),
    ("coll_ucc_enable", "0"),
    ("scoll_ucc_enable", "0"),
    // Open MPI declines UCX unless it finds a transport and a device of these lists.
    ("opal_common_ucx_tls", "any"),
    ("opal_common_ucx_devices", "any"),
    ("pml_ucx_tls", "any"),
    ("pml_ucx_devices", "any"),
    ("osc_ucx_tls", "any"),
    ("osc_ucx_devices", "any"),
];
/// Other names for the daemons' forced settings, and settings that would contradict them.
const HIDDEN_FROM_DAEMONS: &str = "orte_rsh_agent pls_rsh_agent plm_rsh_args prte_ssh_agent pls_ssh_agent plm_ssh_args \
    routed_radix prte_if_include prte_if_exclude oob_tcp_if_include oob_tcp_if_exclude oob_tcp_include oob_tcp_exclude \
    orte_local_tmpdir_base orte_remote_tmpdir_base prte_local_tmpdir_base prte_remote_tmpdir_base";
/// The daemons' addresses, from the block for benchmarks (RFC 2544). No packet ever bears one.
const FIRST_ADDRESS: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
/// What a login sets if the agent was started without it.
const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

pub(crate) struct OpenMpi {
    pub mpirun: PathBuf,
    /// Each node's name for Open MPI.
    names: Vec<String>,
    /// The variables that every process must have, beside the preloads.
    forced: Vec<(String, String)>,
    preloads: [PathBuf; 2],
    login: Vec<(&'static str, OsString)>,
}

impl OpenMpi {
    /// Writes the host file and the guard's file into the job's directory.
    pub fn new(plan: &Plan, roster: &Roster, node: usize, directory: &Directory, settings: &Settings) -> Result<Self> {
        let named = plan.mpirun.clone().or_else(|| settings.mpirun.clone());
        if let Some(path) = named.as_ref().filter(|path| path.is_absolute()) {
            ensure!(path.exists(), "there is no {}: every node needs Open MPI at the same path", path.display());
        }
        let hostfile = directory.path().join("hosts");
        let mut forced: Vec<_> =
            DATA_SETTINGS.iter().map(|(name, value)| (format!("OMPI_MCA_{name}"), (*value).to_owned())).collect();
        // An mpirun that has lost the guard finds no such launcher or interface, and stops. The guard overrules these.
        let traps = ["OMPI_MCA_plm", "PRTE_MCA_plm", "PRTE_MCA_prte_if_include"];
        forced.extend(traps.map(|name| (name.into(), "secmpi_guard_is_not_preloaded".into())));
        forced.push((SOCKET_VARIABLE.into(), directory.path().join("agent").display().to_string()));
        // A rank that is killed while UCX sets up shared memory leaves a file, which must go with the job.
        if directory.path().starts_with("/dev/shm") {
            forced.push(("UCX_POSIX_DIR".into(), directory.path().display().to_string()));
        }
        let this = Self {
            mpirun: named.unwrap_or_else(|| "mpirun".into()),
            names: roster.nodes.iter().enumerate().map(|(index, node)| plain_name(&node.name, index)).collect(),
            forced,
            preloads: directory.preloads(),
            login: settings.user.login.clone(),
        };
        fs::write(
            &hostfile,
            this.names.iter().zip(&plan.nodes).map(|(name, node)| host_line(name, node)).collect::<String>(),
        )?;

        let mut entries = vec![
            format!("first {}", plan.first.directory.display()),
            format!("name {}", this.names[node]),
            format!("address {}", Ipv4Addr::from_bits(FIRST_ADDRESS.to_bits() + node as u32)),
        ];
        entries.extend(this.preloads.iter().map(|path| format!("preload {}", path.display())));
        entries.extend(this.forced.iter().map(|(name, value)| format!("force {name}={value}")));
        entries.extend(daemon_settings(directory, &hostfile).iter().map(|setting| format!("daemon {setting}")));
        fs::write(directory.path().join("guard"), entries.join("\0"))?;
        Ok(this)
    }

    /// A hostfile's `user@` is passed over, since the agent there already runs as the job's user.
    pub fn node_named(&self, name: &str) -> Option<usize> {
        let name = name.rsplit_once('@').map_or(name, |(_, host)| host);
        self.names.iter().position(|known| known == name)
    }

    pub fn node_at(&self, address: Ipv4Addr) -> Option<usize> {
        Some(address.to_bits().checked_sub(FIRST_ADDRESS.to_bits())? as usize).filter(|&node| node < self.names.len())
    }

    /// The agent's own environment, then the owner's, then what is forced.
    pub fn environment(&self, plan: &Plan) -> BTreeMap<OsString, OsString> {
        let mut variables: BTreeMap<_, _> = std::env::vars_os().collect();
        let own_path = variables.get(OsStr::new("PATH")).cloned().unwrap_or_else(|| DEFAULT_PATH.into());
        variables.extend(self.login.iter().map(|(name, value)| (name.into(), value.clone())));
        let lacks = |name: &OsString, value: &OsString| name == "TMPDIR" && !Path::new(value).is_dir();
        variables.extend(plan.environment.iter().filter(|(name, value)| !lacks(name, value)).cloned());
        // Those of a launcher that started the agent would make Open MPI look for that launcher.
        variables.retain(|name, _| {
            let name = name.to_string_lossy();
            !(name.starts_with("PMI_") || name.starts_with("PMIX_"))
                || name.starts_with("PMIX_MCA_")
                || name.ends_with("PREFIX")
        });

        let mut search = |name: &str, before: Option<&Path>, after: &[&OsStr]| {
            let given = variables.remove(OsStr::new(name));
            let mut parts: Vec<&OsStr> =
                before.map(Path::as_os_str).into_iter().chain(given.as_deref()).chain(after.iter().copied()).collect();
            parts.retain(|part| !part.is_empty());
            parts.dedup();
            variables.insert(name.into(), parts.join(OsStr::new(":")));
        };
        search("PATH", self.mpirun.parent(), &[&own_path]);
        search("LD_PRELOAD", None, &self.preloads.each_ref().map(|path| path.as_os_str()));
        variables.extend(self.forced.iter().map(|(name, value)| (name.into(), value.into())));
        variables
    }
}

/// mpirun starts every daemon itself, through the agent, and is the only one that they talk to.
fn daemon_settings(directory: &Directory, hostfile: &Path) -> Vec<String> {
    let (rsh, session, hostfile) =
        (format!("{} rsh", directory.agent().display()), directory.session(), hostfile.display());
    let session = session.display();
    let both = |version_4: &str, version_5: &str, value: &dyn std::fmt::Display| {
        [format!("OMPI_MCA_{version_4}={value}"), format!("PRTE_MCA_{version_5}={value}")]
    };
    let pairs = [
        both("plm_rsh_agent", "plm_ssh_agent", &rsh),
        both("plm_rsh_no_tree_spawn", "plm_ssh_no_tree_spawn", &1),
        both("plm_rsh_num_concurrent", "plm_ssh_num_concurrent", &MAX_NODES),
        both("plm_rsh_disable_qrsh", "plm_ssh_disable_qrsh", &1),
        both("routed_radix", "rml_base_radix", &MAX_NODES),
        both("orte_leave_session_attached", "prte_leave_session_attached", &1),
        both("orte_keep_fqdn_hostnames", "prte_keep_fqdn_hostnames", &1),
        both("orte_default_hostfile", "prte_default_hostfile", &hostfile),
        both("orte_tmpdir_base", "prte_tmpdir_base", &session),
        both("ras", "ras", &"^slurm,gridengine,tm,pbs,lsf,alps,pals"),
        both("oob_tcp_disable_ipv6_family", "oob_tcp_disable_ipv6_family", &1),
    ];
    let singles = [
        "OMPI_MCA_plm=rsh",
        "OMPI_MCA_routed=radix",
        "OMPI_MCA_regx=naive",
        "OMPI_MCA_oob_tcp_if_include=secmpi0",
        "PRTE_MCA_plm=ssh",
        "PRTE_MCA_prtereachable=weighted",
        // The agent, not mpirun, decides which user a job runs as.
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
        "PRTE_ALLOW_RUN_AS_ROOT=1",
        "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    ];
    let hidden = HIDDEN_FROM_DAEMONS
        .split_whitespace()
        .flat_map(|name| [format!("OMPI_MCA_{name}"), format!("PRTE_MCA_{name}")]);
    // The guard takes the first that matches.
    pairs.into_iter().flatten().chain(singles.map(String::from)).chain(hidden).collect()
}

/// The node's own name, unless Open MPI cannot parse it or would take it for whichever node it runs on.
fn plain_name(name: &str, index: usize) -> String {
    let parses = name.len() < 64
        && name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c));
    let means_here =
        name == "localhost" || name.parse().is_ok_and(|ip: Ipv4Addr| ip.is_loopback() || ip.octets()[..2] == [198, 18]);
    if parses && !means_here { name.to_owned() } else { format!("secmpi-node{index}") }
}

fn host_line(name: &str, node: &Placement) -> String {
    let count = |key, value: Option<u32>| value.map(|value| format!(" {key}={value}")).unwrap_or_default();
    format!("{name}{}{}\n", count("slots", node.slots), count("max_slots", node.max_slots))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_unless_open_mpi_would_misread_them() {
        for name in ["a.example.org", "10.0.0.2", "node_7"] {
            assert_eq!(plain_name(name, 3), name);
        }
        for name in ["localhost", "127.0.0.2", "fd00::2", "a slots=9", "-x", "a\nb"] {
            assert_eq!(plain_name(name, 3), "secmpi-node3");
        }
    }
}
