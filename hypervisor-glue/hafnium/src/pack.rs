//! Lays a node's images out in memory, as one bundle.

use crate::bundle::{Contents, SignedBundle};
use crate::images::{ImageError, Images, check_room, loaded_size};
use crate::layout::{NodeLayout, Partition, Primary};
use crate::{cpio, trees};
use secmpi_boot::board::{BUNDLE, BUNDLE_LIMIT, MIB, RAM};
use secmpi_wire::SigningKey;

/// Kitten runs this far into a block of 2 MiB, and builds its first page tables below itself.
const KERNEL_OFFSET: u64 = 0x8_0000;
/// Leaves room for the kernel's zeroed data, whose size its image does not state.
pub(crate) const KERNEL_LIMIT: u64 = 8 * MIB;
const HAFNIUM: u64 = RAM + 4 * MIB + 0x1000;
const HAFNIUM_LIMIT: u64 = 2 * MIB;
const PRIMARY: u64 = RAM + 8 * MIB;
/// Debian's takes 32 MiB, and one more for its zeroed data.
const LINUX_LIMIT: u64 = 40 * MIB;
/// The agent's own, and the least for a job's rank and files.
const AGENTS_HEAP: u64 = 20 * MIB;
const MIN_POOL: u64 = 8 * MIB;
/// For Kitten's rounding of each allocation.
const SLACK: u64 = 4 * MIB;

/// Packs and signs what every node of a cluster boots. Equal inputs give equal bytes.
pub fn pack(node: &NodeLayout, images: Images, owner: &SigningKey) -> Result<SignedBundle, ImageError> {
    check_room("Hafnium", images.hafnium, HAFNIUM_LIMIT)?;
    check_room("Kitten", images.secondary_kernel, KERNEL_LIMIT)?;
    // Linux is too large for Hafnium's initrd, so the loader puts it in its place.
    let (entry, in_initrd, kernel_limit, board_tree) = match node.primary {
        Primary::Kitten => (PRIMARY + KERNEL_OFFSET, true, KERNEL_LIMIT, RAM + 32 * MIB),
        Primary::Linux => (PRIMARY, false, LINUX_LIMIT, RAM + 52 * MIB),
    };
    check_room("the primary's kernel", images.primary_kernel, kernel_limit)?;
    check_room("the agent", images.agent, BUNDLE_LIMIT - 24 * MIB - kernel_limit)?;
    let (manifest, secondary) = (trees::manifest(node, entry, in_initrd), with_trampoline(images.secondary_kernel));
    let mut files = vec![("manifest.dtb", &manifest[..])];
    files.extend(in_initrd.then_some((trees::PRIMARY_KERNEL_FILE, images.primary_kernel)));
    files.extend([(trees::RELAY_FILE, images.relay), (trees::SECONDARY_KERNEL_FILE, &secondary)]);
    let (initrd, initrd_start) = (cpio::archive(&files), board_tree + 2 * MIB);
    check_room("Hafnium's initrd", &initrd, BUNDLE - initrd_start - HAFNIUM_LIMIT)?;
    let board = trees::board(node, initrd_start..initrd_start + initrd.len() as u64);
    let vm_trees = node.partitions().iter().map(|vm| vm_tree(node, vm, images.agent));
    let vm_trees = vm_trees.collect::<Result<Vec<_>, _>>()?;

    let mut segments = vec![(HAFNIUM, images.hafnium), (board_tree, &board), (initrd_start, &initrd)];
    segments.extend((!in_initrd).then_some((entry, images.primary_kernel)));
    // Hafnium gives a secondary no ramdisk, but leaves alone what the loader has put in its memory.
    for (vm, tree) in node.partitions().iter().zip(&vm_trees) {
        segments.extend([(vm.device_tree(), &tree[..]), (vm.agent(), images.agent)]);
    }
    let handovers = node.partitions().iter().map(Partition::handover).collect();
    Ok(Contents { entry: HAFNIUM, argument: board_tree, segments, handovers }.sign(owner))
}

/// Kitten fixes a program's heap at start, so it gets all that the rest leaves.
fn vm_tree(node: &NodeLayout, vm: &Partition, agent: &[u8]) -> Result<Vec<u8>, ImageError> {
    let file_size = agent.len() as u64;
    let kernel_memory = (vm.size / 128).next_power_of_two().max(Partition::KERNEL_ROOM);
    let taken = (kernel_memory + file_size + loaded_size(agent)? + trees::STACK_SIZE + SLACK).next_multiple_of(2 * MIB);
    // The rest is for keeping track of the pages.
    let own = AGENTS_HEAP + vm.size / 64;
    if vm.size < taken + own + MIN_POOL {
        return Err(ImageError::VmTooSmall(
            vm.name.clone(),
            (taken + own + MIN_POOL).next_multiple_of(2 * MIB) / MIB + 2,
        ));
    }
    let heap = vm.size - taken;
    Ok(trees::secondary(node, vm, file_size, trees::Memory { kernel: kernel_memory, heap, pool: heap - own }))
}

/// Hafnium enters a secondary at its first byte. Two instructions there point x0 at the device tree, and go on to
/// the kernel.
pub(crate) fn with_trampoline(kernel: &[u8]) -> Vec<u8> {
    let pages = (Partition::DEVICE_TREE_OFFSET >> 12) as u32;
    let adrp_x0 = 0x9000_0000 | (pages & 3) << 29 | (pages >> 2) << 5;
    let branch = 0x1400_0000 | (KERNEL_OFFSET as u32 / 4 - 1);
    let mut image = [adrp_x0.to_le_bytes(), branch.to_le_bytes()].concat();
    image.resize(KERNEL_OFFSET as usize, 0);
    image.extend(kernel);
    image
}
