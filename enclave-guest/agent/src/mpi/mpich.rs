//! Everything that MPICH and its launcher Hydra are told.

use secmpi_proto::plan::Plan;

use super::needs::{AGENT, Needs};

pub(super) const HOSTFILE: &str = "hydra-hosts";
/// Hydra takes a program without arguments as its remote shell. Under `-launcher ssh` it passes `-x` first.
const RSH: &str = "rsh";

pub(super) fn needs(plan: &Plan, names: &[String]) -> Needs {
    let path = |name| plan.private_directory.join(name).display().to_string();
    let line = |(name, slots): (&String, Option<u32>)| format!("{name}:{}\n", slots.unwrap_or(1));
    let hosts = names.iter().zip(plan.nodes.iter().map(|node| node.slots)).map(line).collect();
    let forced = [
        ("HYDRA_LAUNCHER", "rsh".into()),
        ("HYDRA_LAUNCHER_EXEC", path(RSH)),
        ("HYDRA_RMK", "user".into()),
        ("HYDRA_IFACE", secmpi_sandbox::DEVICE.into()),
    ];
    Needs {
        files: vec![
            (HOSTFILE, hosts, 0o600),
            (RSH, format!("#!/bin/sh\n[ \"$1\" != -x ] || shift\nexec {} rsh \"$@\"\n", path(AGENT)), 0o700),
        ],
        forced: forced.map(|(name, value)| (name.into(), value)).into(),
        defaults: vec![("HYDRA_HOST_FILE", path(HOSTFILE))],
        in_daemons: Vec::new(),
    }
}
