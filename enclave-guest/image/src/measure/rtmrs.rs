//! Predicts TDX's registers after edk2 has booted the disk (UEFI 2.10, 38.4.1, maps them to PCRs).
//!
//! MRTD and RTMR 0 measure the platform's firmware, its settings and the host's tables, so no image determines them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::pcrs::{Boot, hash, replay};

const SECTOR: usize = 512;

/// systemd-stub 252 knows only TPMs, so RTMR 2 has just the kernel's own two events.
pub(super) fn from_disk(disk: &[u8], boot: &Boot<48>) -> Result<BTreeMap<u8, [u8; 48]>> {
    Ok(BTreeMap::from([(1, loading(disk, boot.programs)?), (2, replay(&boot.parameters))]))
}

/// RTMR 1, which takes the events of PCRs 2 to 6.
fn loading(disk: &[u8], [first, second]: [[u8; 48]; 2]) -> Result<[u8; 48]> {
    let table = hash(&partition_event(disk).context("the disk has no partition table")?);
    let [attempt, separator] = super::pcrs::boot_attempt();
    let exit =
        ["Invocation", "Returned with Success"].map(|step| hash(format!("Exit Boot Services {step}").as_bytes()));
    Ok(replay(&[attempt, separator, table, first, second, exit[0], exit[1]]))
}

/// UEFI_GPT_DATA: the table's header, the number of entries in use, and those.
fn partition_event(disk: &[u8]) -> Option<Vec<u8>> {
    let (header, entries) = (disk.get(SECTOR..SECTOR + 92)?, disk.get(2 * SECTOR..34 * SECTOR)?);
    let used: Vec<_> = entries.chunks(128).filter(|entry| entry[..16] != [0; 16]).collect();
    Some([header, &(used.len() as u64).to_le_bytes(), &used.concat()].concat())
}

#[cfg(test)]
mod tests {
    use secmpi_tests::{repository, skip};

    use super::*;

    /// That guest booted another system. Its partitions and its two programs are taken from its log.
    #[test]
    fn the_prediction_gives_what_real_tdx_hardware_quoted() {
        let set = repository("").with_file_name("shared/evidence/tdx-google-cos-ccel");
        let Ok(log) = std::fs::read(set.join("ccel_data.dat")) else { return skip("../shared/evidence is absent") };
        let places = |bytes: &[u8]| Vec::from_iter((0..log.len()).filter(|&at| log[at..].starts_with(bytes)));
        let event = &log[places(b"EFI PART")[0]..];
        let mut disk = vec![0; 34 * SECTOR];
        disk[SECTOR..][..92].copy_from_slice(&event[..92]);
        let entries = &event[100..][..128 * usize::from(event[92])];
        disk[2 * SECTOR..][..entries.len()].copy_from_slice(entries);
        // In RTMR 1, EV_EFI_BOOT_SERVICES_APPLICATION, with one digest, which is SHA-384.
        let programs = places(&[2, 0, 0, 0, 3, 0, 0, 0x80, 1, 0, 0, 0, 0x0c, 0]);
        let programs = [0, 1].map(|index| *log[programs[index] + 14..].first_chunk().unwrap());

        let quote = std::fs::read(set.join("cos-113-tdx-quote.dat")).unwrap();
        assert_eq!(loading(&disk, programs).unwrap(), quote[48 + 328 + 48..][..48]);
    }
}
