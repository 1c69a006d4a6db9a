//! Everything that Open MPI 4.1 and 5.0 are told.

use std::path::Path;

use secmpi_proto::names::host_line;
use secmpi_proto::plan::{MAX_NODES, Plan};

use super::needs::{AGENT, Needs};

const HOSTFILE: &str = "hosts";
/// UCX is the only way between ranks. The others would be slow, or fail for want of a device.
const DATA_SETTINGS: [(&str, &str); 15] = [
    ("pml", "ucx"),
    ("osc", "ucx,sm"),
    ("spml", "ucx"),
    ("btl", "self"),
    ("coll_hcoll_enable", "0"),
    ("coll_fca_enable", "0"),
    ("scoll_fca_enable", "0"),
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
    prte_if_include prte_if_exclude oob_tcp_if_include oob_tcp_if_exclude oob_tcp_include oob_tcp_exclude \
    orte_local_tmpdir_base orte_remote_tmpdir_base prte_local_tmpdir_base prte_remote_tmpdir_base";

pub(super) fn needs(plan: &Plan, names: &[String]) -> Needs {
    let mut forced = Vec::from(DATA_SETTINGS.map(|(name, value)| (format!("OMPI_MCA_{name}"), value.to_owned())));
    // An mpirun that has lost the guard finds no such launcher or interface, and stops. The guard overrules these.
    let traps = ["OMPI_MCA_plm", "PRTE_MCA_plm", "PRTE_MCA_prte_if_include"];
    forced.extend(traps.map(|name| (name.into(), "secmpi_guard_is_not_preloaded".into())));
    let every_node = names.iter().zip(&plan.nodes).map(|(name, node)| host_line(name, node.slots, node.max_slots));
    let hosts = plan.line.default_hosts.clone().unwrap_or_else(|| every_node.collect());
    Needs {
        files: vec![(HOSTFILE, hosts, 0o600)],
        forced,
        defaults: Vec::new(),
        // Without a private network, the guard makes up a device of this name.
        in_daemons: daemon_settings(&plan.private_directory, secmpi_sandbox::DEVICE),
    }
}

/// Daemons are started through the agent: by mpirun, and beyond its radix by each other, as they would be through ssh.
fn daemon_settings(directory: &Path, device: &str) -> Vec<String> {
    let [agent, session, hostfile] =
        [AGENT, "session", HOSTFILE].map(|name| directory.join(name).display().to_string());
    let rsh = format!("{agent} rsh");
    let both = |version_4: &str, version_5: &str, value: &dyn std::fmt::Display| {
        [format!("OMPI_MCA_{version_4}={value}"), format!("PRTE_MCA_{version_5}={value}")]
    };
    let pairs = [
        both("plm_rsh_agent", "plm_ssh_agent", &rsh),
        both("plm_rsh_num_concurrent", "plm_ssh_num_concurrent", &MAX_NODES),
        both("plm_rsh_disable_qrsh", "plm_ssh_disable_qrsh", &1),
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
        &format!("OMPI_MCA_oob_tcp_if_include={device}"),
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
