//! What a VM gets of its Slurm allocation: a name, memory and variables. All three rest on the cluster's word.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use secmpi_proto::text::size;

const MAX_NAME: usize = 63;
/// The least that `--memory` takes.
const MIN_MIB: u64 = 256;
/// For a node on which Slurm states no amount.
const DEFAULT_MIB: u32 = 1024;
/// Slurm kills a job that exceeds its memory. QEMU and the network need this much, and page tables a 64th more.
const HOSTS_SHARE_MIB: u64 = 256;

/// Slurm's variables that give a job's identity and size. Each holds a number.
const PASSED_VARIABLES: [&str; 10] = [
    "SLURM_ARRAY_JOB_ID",
    "SLURM_ARRAY_TASK_COUNT",
    "SLURM_ARRAY_TASK_MAX",
    "SLURM_ARRAY_TASK_MIN",
    "SLURM_CPUS_PER_TASK",
    "SLURM_JOB_ID",
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
    "SLURM_NTASKS",
    "SLURM_NTASKS_PER_NODE",
];

/// Slurm's name for a node, in the letters that a guest accepts.
pub(super) fn name_after(node: &str) -> String {
    let prefix = if node.starts_with(|first: char| first.is_ascii_alphabetic()) { "" } else { "vm-" };
    let letters = node.chars().map(|letter| if letter.is_ascii_alphanumeric() { letter } else { '-' });
    prefix.chars().chain(letters).take(MAX_NAME).collect()
}

/// In MiB. `wanted` is the user's `--memory`, and `allocated` is what Slurm gives the node.
pub(super) fn memory(wanted: Option<u32>, allocated: Option<u64>) -> Result<u32> {
    let Some(allocated) = allocated else { return Ok(wanted.unwrap_or(DEFAULT_MIB)) };
    let available = allocated.saturating_sub(HOSTS_SHARE_MIB + allocated / 64);
    let needed = wanted.map_or(MIN_MIB, u64::from);
    ensure!(
        needed <= available,
        "Slurm has allocated {} of memory, which is too little for QEMU and a VM of {}: ask for more with --mem in \
         --sbatch",
        mebibytes(allocated),
        mebibytes(needed)
    );
    Ok(wanted.unwrap_or(u32::try_from(available).unwrap_or(u32::MAX)))
}

pub(super) fn mebibytes(count: u64) -> String {
    size(count.saturating_mul(1 << 20))
}

/// The cluster must not be able to put text of its own into the environment of a job that is hidden from it.
pub(super) fn keep_harmless(variables: &mut BTreeMap<String, String>) {
    let is_number = |value: &str| value.parse::<u32>().is_ok();
    variables.retain(|name, value| PASSED_VARIABLES.contains(&name.as_str()) && is_number(value));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_of_a_node_becomes_one_that_a_guest_accepts() {
        assert_eq!(["n01", "gpu_3.site", "7,x=/"].map(name_after), ["n01", "gpu-3-site", "vm-7-x--"]);
        assert_eq!(name_after(&"n".repeat(200)).len(), 63);
    }

    #[test]
    fn a_vm_leaves_room_for_qemu_within_the_allocation() {
        assert_eq!(memory(None, None).unwrap(), 1024);
        assert_eq!(memory(None, Some(65536)).unwrap(), 64256);
        assert_eq!(memory(Some(512), Some(65536)).unwrap(), 512);
        let refusal = memory(Some(2048), Some(2048)).unwrap_err().to_string();
        assert!(refusal.contains("has allocated 2 GiB") && refusal.contains("--mem"), "{refusal}");
        assert!(memory(None, Some(300)).is_err());
    }

    #[test]
    fn the_cluster_passes_only_known_numbers_to_the_job() {
        let given = [("SLURM_NTASKS", "4"), ("SLURM_JOB_ID", "$(id)"), ("SLURM_JOB_NAME", "7"), ("SLURM_CONF", "/x")];
        let mut variables = given.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        keep_harmless(&mut variables);
        assert_eq!(Vec::from_iter(variables.keys()), ["SLURM_NTASKS"]);
    }
}
