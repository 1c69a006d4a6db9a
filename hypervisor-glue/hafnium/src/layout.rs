//! The description of a node, and where in memory its VMs land.

use secmpi_boot::board::{BUNDLE, BUNDLE_LIMIT, MIB, RAM};
use secmpi_boot::bundle::MAX_SECONDARIES;
use secmpi_config::{VersionedError, versioned_toml};
use serde::Deserialize;

const VERSION: u32 = 1;
/// The primary keeps the start of RAM, which holds the loader, Hafnium and the bundle.
pub(crate) const PRIMARY_MIB: u64 = (BUNDLE + BUNDLE_LIMIT - RAM) / MIB;
const MIN_VM_MIB: u64 = 64;
/// Kitten's linear map of memory ends here.
const MAX_NODE_MIB: u64 = 128 * 1024;
/// Hafnium reads `vm1`, `vm2` and so on from its manifest until one is missing, and compares only the start of a name.
/// After `vm9` it would take the primary, `vm1`, for `vm10`. So the last must be `vm8`, the seventh secondary.
const MAX_VMS: usize = 7;
const _: () = assert!(MAX_VMS <= MAX_SECONDARIES);
/// Hafnium's limit on QEMU.
const MAX_CORES: u16 = 8;
/// Hafnium's manifest strings hold 31 bytes.
const MAX_NAME: usize = 31;

#[derive(Debug, thiserror::Error)]
pub enum LayoutError {
    #[error(transparent)]
    Format(#[from] VersionedError),
    #[error("a node has 1 to {MAX_VMS} [[vm]] tables, not {0}; change the description, and raise --nodes for more VMs")]
    Count(usize),
    #[error("{0:?} cannot name a VM: use 1 to {MAX_NAME} letters, digits, '-' or '_'")]
    Name(String),
    #[error("two VMs are named {0}; rename one")]
    RepeatedName(String),
    #[error("VM {0} has {1} cores; give it 1 to {MAX_CORES}")]
    Cores(String, u16),
    #[error(
        "VM {0} cannot own a core: that needs cores = 1, and one of the node's {MAX_CORES} cores stays the primary's; \
         give it one core, or remove own_core"
    )]
    OwnCore(String),
    #[error("{what} has memory_mib = {given}; give an even number from {least} to {most}")]
    Memory { what: String, given: u64, least: u64, most: u64 },
    #[error(
        "VM {0} would overlap the primary VM, which keeps the first {PRIMARY_MIB} MiB; \
         give the node memory_mib = {1} or more"
    )]
    Overlap(String, u64),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Description {
    #[serde(rename = "version")]
    _version: u32,
    memory_mib: u64,
    #[serde(default)]
    primary: Primary,
    #[serde(default)]
    channel: Channel,
    #[serde(default)]
    vm: Vec<Vm>,
}

/// The primary VM's kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Primary {
    #[default]
    Kitten,
    Linux,
}

/// What carries frames between a secondary and the primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Channel {
    #[default]
    Mailbox,
    Ring,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Vm {
    name: String,
    cores: Option<u16>,
    #[serde(default)]
    own_core: bool,
    memory_mib: u64,
}

/// A node whose VMs all fit.
#[derive(Debug)]
pub struct NodeLayout {
    pub(crate) memory: u64,
    pub(crate) primary: Primary,
    pub(crate) channel: Channel,
    partitions: Vec<Partition>,
}

/// A secondary VM and its memory.
#[derive(Debug, PartialEq, Eq)]
pub struct Partition {
    pub name: String,
    pub(crate) cores: u16,
    /// The physical core that it has to itself, or 0, which the primary shares with the other VMs.
    pub(crate) own_core: u16,
    pub(crate) base: u64,
    pub(crate) size: u64,
}

impl NodeLayout {
    pub fn parse(text: &str) -> Result<Self, LayoutError> {
        Self::lay_out(versioned_toml(text, VERSION)?)
    }

    /// The names of the VMs in a description, whether or not a node could hold them.
    pub fn vm_names(text: &str) -> Result<Vec<String>, LayoutError> {
        let description: Description = versioned_toml(text, VERSION)?;
        Ok(description.vm.into_iter().map(|vm| vm.name).collect())
    }

    /// The description of a node that has one VM.
    pub fn with_one_vm(cores: u8, memory_mib: u32) -> String {
        let node = format!("version = {VERSION}\nmemory_mib = {}\n", PRIMARY_MIB + u64::from(memory_mib));
        format!("{node}\n[[vm]]\nname = \"rank\"\ncores = {cores}\nmemory_mib = {memory_mib}\n")
    }

    pub fn primary(&self) -> Primary {
        self.primary
    }

    pub fn partitions(&self) -> &[Partition] {
        &self.partitions
    }

    pub(crate) fn physical_cores(&self) -> u16 {
        1 + self.partitions.iter().map(|vm| vm.own_core).max().unwrap_or(0)
    }

    /// Predicts what Hafnium does: it cuts each VM, in the manifest's order, from the top of what is left.
    fn lay_out(description: Description) -> Result<Self, LayoutError> {
        let Description { memory_mib, primary, channel, vm: vms, .. } = description;
        if !(1..=MAX_VMS).contains(&vms.len()) {
            return Err(LayoutError::Count(vms.len()));
        }
        check_memory("the node".into(), memory_mib, PRIMARY_MIB + MIN_VM_MIB, MAX_NODE_MIB)?;
        vms.iter().try_for_each(|vm| vm.check(memory_mib))?;
        let needed = PRIMARY_MIB + vms.iter().map(|vm| vm.memory_mib).sum::<u64>();
        let (mut partitions, mut left) = (Vec::<Partition>::new(), memory_mib);
        for Vm { name, cores, own_core, memory_mib } in vms {
            let next_core = 1 + partitions.iter().filter(|vm| vm.own_core > 0).count() as u16;
            if own_core && (next_core == MAX_CORES || cores.is_some_and(|cores| cores > 1)) {
                return Err(LayoutError::OwnCore(name));
            }
            if partitions.iter().any(|other| other.name == name) {
                return Err(LayoutError::RepeatedName(name));
            }
            if left < PRIMARY_MIB + memory_mib {
                return Err(LayoutError::Overlap(name, needed));
            }
            left -= memory_mib;
            partitions.push(Partition {
                name,
                cores: cores.unwrap_or(1),
                own_core: if own_core { next_core } else { 0 },
                base: RAM + left * MIB,
                size: memory_mib * MIB,
            });
        }
        Ok(Self { memory: memory_mib * MIB, primary, channel, partitions })
    }
}

impl Vm {
    fn check(&self, node_mib: u64) -> Result<(), LayoutError> {
        let plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        if !(1..=MAX_NAME).contains(&self.name.len()) || !self.name.chars().all(plain) {
            return Err(LayoutError::Name(self.name.clone()));
        }
        if let Some(cores) = self.cores.filter(|cores| !(1..=MAX_CORES).contains(cores)) {
            return Err(LayoutError::Cores(self.name.clone(), cores));
        }
        check_memory(format!("VM {}", self.name), self.memory_mib, MIN_VM_MIB, node_mib - PRIMARY_MIB)
    }
}

/// Kitten maps itself in blocks of 2 MiB, so every VM must start on one.
fn check_memory(what: String, given: u64, least: u64, most: u64) -> Result<(), LayoutError> {
    if (least..=most).contains(&given) && given.is_multiple_of(2) {
        return Ok(());
    }
    Err(LayoutError::Memory { what, given, least, most })
}

impl Partition {
    /// Where the loader leaves this VM's key.
    pub fn handover(&self) -> u64 {
        self.base + 15 * MIB
    }

    pub(crate) fn device_tree(&self) -> u64 {
        self.base + Self::DEVICE_TREE_OFFSET
    }

    pub(crate) fn agent(&self) -> u64 {
        self.base + Self::KERNEL_ROOM
    }

    pub(crate) const DEVICE_TREE_OFFSET: u64 = 14 * MIB;
    pub(crate) const KERNEL_ROOM: u64 = 16 * MIB;
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(memory: u64, vms: &[(&str, u64)]) -> Result<NodeLayout, String> {
        let tables = vms.iter().map(|(name, memory)| format!("[[vm]]\nname = {name:?}\nmemory_mib = {memory}\n"));
        NodeLayout::parse(&format!("version = 1\nmemory_mib = {memory}\n{}", tables.collect::<String>()))
            .map_err(|e| e.to_string())
    }

    #[test]
    fn vms_are_cut_from_the_top_in_order() {
        let node = node(448, &[("a", 128), ("b", 64)]).unwrap();
        let places: Vec<_> = node.partitions().iter().map(|vm| (vm.base, vm.size)).collect();
        assert_eq!(places, [(RAM + 320 * MIB, 128 * MIB), (RAM + 256 * MIB, 64 * MIB)]);
    }

    #[test]
    fn overlapping_and_oversized_partitions_are_refused() {
        let overlap = node(446, &[("a", 128), ("b", 64)]).unwrap_err();
        assert!(overlap.starts_with("VM b would overlap the primary") && overlap.ends_with("448 or more"), "{overlap}");
        assert_eq!(
            node(512, &[("a", 258)]).unwrap_err(),
            "VM a has memory_mib = 258; give an even number from 64 to 256"
        );
        assert!(node(1 << 60, &[("a", 64)]).unwrap_err().starts_with("the node has memory_mib"));
        assert!(node(512, &[("a", 65)]).unwrap_err().contains("even number"));
    }

    #[test]
    fn bad_names_counts_cores_keys_and_versions_are_refused() {
        assert!(node(512, &[("a b", 64)]).unwrap_err().contains("cannot name a VM"));
        assert_eq!(node(512, &[("a", 64), ("a", 64)]).unwrap_err(), "two VMs are named a; rename one");
        assert!(node(512, &[]).unwrap_err().contains("not 0"));
        assert_eq!(
            node(4096, &[("a", 64); 8]).unwrap_err(),
            "a node has 1 to 7 [[vm]] tables, not 8; change the description, and raise --nodes for more VMs"
        );
        let with = |line: &str| {
            NodeLayout::parse(&format!("version = 1\nmemory_mib = 512\n[[vm]]\nname = 'a'\nmemory_mib = 64\n{line}"))
        };
        assert!(matches!(with("cores = 0"), Err(LayoutError::Cores(_, 0))));
        assert!(matches!(with("cores = 2\nown_core = true"), Err(LayoutError::OwnCore(_))));
        assert!(matches!(with("core = 1"), Err(LayoutError::Format(VersionedError::Syntax(_)))));
        assert!(matches!(
            NodeLayout::parse("version = 2\nnew = 1"),
            Err(LayoutError::Format(VersionedError::Other { found: 2, .. }))
        ));
    }
}
