//! The disk image: a GPT with one EFI system partition, which holds the unified kernel image (UEFI 2.10, 5.3 and 13.3).

use std::io::{Cursor, Write};

use anyhow::Result;
use fatfs::{FatType, FileSystem, FormatVolumeOptions, FsOptions};

use crate::sha256;

const SECTOR: usize = 512;
const MIB: usize = 1 << 20;
const ENTRY_COUNT: usize = 128;
const ENTRY_SIZE: usize = 128;
const TABLE_SECTORS: usize = ENTRY_COUNT * ENTRY_SIZE / SECTOR;
/// C12A7328-F81F-11D2-BA4B-00A0C93EC93B.
const EFI_SYSTEM_PARTITION: [u8; 16] = *b"\x28\x73\x2a\xc1\x1f\xf8\xd2\x11\xba\x4b\x00\xa0\xc9\x3e\xc9\x3b";
/// FAT32 needs 65,525 clusters.
const SMALLEST_PARTITION: usize = 36 * MIB;

pub(super) fn build(uki: &[u8]) -> Result<Vec<u8>> {
    let partition = (uki.len() + uki.len() / 32 + 2 * MIB).next_multiple_of(MIB).max(SMALLEST_PARTITION);
    let mut disk = vec![0; MIB + partition + MIB];
    fill_partition(&mut disk[MIB..MIB + partition], uki)?;
    // GUIDs that follow from the content keep the image reproducible.
    write_tables(&mut disk, &sha256(uki));
    Ok(disk)
}

fn fill_partition(partition: &mut [u8], uki: &[u8]) -> Result<()> {
    let options = FormatVolumeOptions::new().fat_type(FatType::Fat32).volume_label(*b"SECMPI     ");
    fatfs::format_volume(Cursor::new(&mut *partition), options)?;
    let filesystem = FileSystem::new(Cursor::new(partition), FsOptions::new())?;
    filesystem.root_dir().create_dir("EFI")?.create_dir("BOOT")?.create_file("BOOTX64.EFI")?.write_all(uki)?;
    Ok(filesystem.unmount()?)
}

fn lba(sector: usize) -> [u8; 8] {
    (sector as u64).to_le_bytes()
}

fn word(value: usize) -> [u8; 4] {
    (value as u32).to_le_bytes()
}

fn write_tables(disk: &mut [u8], guids: &[u8; 32]) {
    let last = disk.len() / SECTOR - 1;
    let protective = [&[0, 0, 2, 0, 0xee, 0xff, 0xff, 0xff][..], &word(1), &word(last)].concat();
    disk[446..462].copy_from_slice(&protective);
    disk[510..512].copy_from_slice(&[0x55, 0xaa]);

    let mut table = [&EFI_SYSTEM_PARTITION, &guids[16..], &lba(MIB / SECTOR), &lba(last - MIB / SECTOR)].concat();
    table.resize(ENTRY_COUNT * ENTRY_SIZE, 0);
    for (this, other, entries) in [(1, last, 2), (last, 1, last - TABLE_SECTORS)] {
        let mut header = [
            &b"EFI PART\0\0\x01\0"[..],
            &word(92),
            // The header's checksum, and a reserved field.
            &[0; 8],
            &lba(this),
            &lba(other),
            &lba(2 + TABLE_SECTORS),
            &lba(last - TABLE_SECTORS - 1),
            &guids[..16],
            &lba(entries),
            &word(ENTRY_COUNT),
            &word(ENTRY_SIZE),
            &crc32fast::hash(&table).to_le_bytes(),
        ]
        .concat();
        let checksum = crc32fast::hash(&header);
        header[16..20].copy_from_slice(&checksum.to_le_bytes());
        disk[this * SECTOR..][..header.len()].copy_from_slice(&header);
        disk[entries * SECTOR..][..table.len()].copy_from_slice(&table);
    }
}
