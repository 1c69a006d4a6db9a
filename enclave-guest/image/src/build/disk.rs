//! The disk image: a GPT with one EFI system partition, which holds the unified kernel image (UEFI 2.10, 5.3 and 13.3).

use std::io::{Cursor, Write};

use anyhow::Result;
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};
use gpt::mbr::ProtectiveMBR;
use gpt::partition::Partition;
use gpt::{GptConfig, partition_types};
use uuid::Uuid;

use crate::hash::sha256;

const SECTOR: usize = 512;
const MIB: usize = 1 << 20;
/// FAT32 needs 65,525 clusters.
const SMALLEST_PARTITION: usize = 36 * MIB;

pub(super) fn build(uki: &[u8]) -> Result<Vec<u8>> {
    let partition = (uki.len() + uki.len() / 32 + 2 * MIB).next_multiple_of(MIB).max(SMALLEST_PARTITION);
    let mut disk = vec![0; MIB + partition + MIB];
    fill_partition(&mut disk[MIB..MIB + partition], uki)?;
    // GUIDs that follow from the content keep the image reproducible.
    write_tables(&mut disk, &sha256(uki))?;
    Ok(disk)
}

fn fill_partition(partition: &mut [u8], uki: &[u8]) -> Result<()> {
    let options = FormatVolumeOptions::new().fat_type(FatType::Fat32).volume_label(*b"SECMPI     ");
    fatfs::format_volume(Cursor::new(&mut *partition), options)?;
    let filesystem = FileSystem::new(Cursor::new(partition), FsOptions::new())?;
    filesystem.root_dir().create_dir("EFI")?.create_dir("BOOT")?.create_file("BOOTX64.EFI")?.write_all(uki)?;
    Ok(filesystem.unmount()?)
}

fn write_tables(disk: &mut Vec<u8>, guids: &[u8; 32]) -> Result<()> {
    let (last, margin) = (u32::try_from(disk.len() / SECTOR - 1)?, (MIB / SECTOR) as u64);
    let mut disk = Cursor::new(disk);
    ProtectiveMBR::with_lb_size(last).overwrite_lba0(&mut disk)?;
    let mut table = GptConfig::new().writable(true).create_from_device(disk, Some(Uuid::from_slice(&guids[..16])?))?;
    let partition = Partition {
        part_type_guid: partition_types::EFI,
        part_guid: Uuid::from_slice(&guids[16..])?,
        first_lba: margin,
        last_lba: u64::from(last) - margin,
        ..Partition::zero()
    };
    table.update_partitions([(1, partition)].into())?;
    Ok(table.write().map(drop)?)
}
