//! SNP reports from the kernel: configfs-tsm (Linux 6.7 and later), or else `/dev/sev-guest`.

use crate::bytes::{Bytes, Reader};
use crate::collect::device::{Collected, SnpDevice};
use crate::evidence::SnpEvidence;
use std::path::{Path, PathBuf};
use std::{fs, io};

const TSM_REPORTS: &str = "/sys/kernel/config/tsm/report";
const GUEST_DEVICE: &str = "/dev/sev-guest";

pub(super) fn find() -> Option<Box<dyn SnpDevice>> {
    #[cfg(feature = "synthetic")]
    if let Some(path) = std::env::var_os(crate::synthetic::VARIABLE) {
        return Some(Box::new(crate::synthetic::GuestFile(path.into())));
    }
    // The kernel registers this in every SNP guest, even if the host has made the driver fail. Such a guest must get an
    // error, and not pass for one without host data.
    let is_guest = Path::new("/sys/devices/platform/sev-guest").exists() || Path::new(GUEST_DEVICE).exists();
    is_guest.then(|| if Path::new(TSM_REPORTS).is_dir() { Box::new(Tsm) as _ } else { Box::new(GuestDevice) as _ })
}

/// The attributes of one report in configfs (the kernel's `Documentation/ABI/testing/configfs-tsm`).
trait Entry {
    fn read(&self, attribute: &str) -> io::Result<Vec<u8>>;
    fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()>;

    fn text(&self, attribute: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read(attribute)?).trim().to_owned())
    }
}

struct Directory(PathBuf);

impl Entry for Directory {
    fn read(&self, attribute: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(attribute))
    }

    fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
        fs::write(self.0.join(attribute), value)
    }
}

struct Tsm;

impl SnpDevice for Tsm {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence> {
        let entry = Directory(Path::new(TSM_REPORTS).join(format!("secmpi-{}", hex::encode(&data[..16]))));
        let failed = |cause| format!("{TSM_REPORTS}: {cause}");
        fs::create_dir(&entry.0).map_err(failed)?;
        let evidence = request(&entry, data);
        fs::remove_dir(&entry.0).and(evidence).map_err(failed)
    }
}

fn request(entry: &impl Entry, data: &[u8; 64]) -> io::Result<SnpEvidence> {
    let provider = entry.text("provider")?;
    if provider != "sev_guest" {
        return Err(io::Error::other(format!("reports come from {provider:?}, not from SEV-SNP")));
    }
    let generation = || entry.text("generation")?.parse::<u64>().map_err(io::Error::other);
    let before = generation()?;
    entry.write("privlevel", entry.text("privlevel_floor")?.as_bytes())?;
    entry.write("inblob", data)?;
    let (report, table) = (entry.read("outblob")?, entry.read("auxblob")?);
    // Each write counts one.
    if generation()? != before + 2 {
        return Err(io::Error::other("another process changed the request"));
    }
    Ok(SnpEvidence { report: Bytes(report), host_table: table_entries(&table) })
}

/// The blobs of the host's certificate table (GHCB specification, 4.1.8.1), up to the first bad entry.
///
/// Their GUIDs are passed over, since the verifier tells certificates apart by what AMD signed in them.
fn table_entries(table: &[u8]) -> Vec<Bytes> {
    let mut reader = Reader::new("certificate table", table);
    let next = || {
        let (guid, offset, length) = (reader.array::<16>().ok()?, reader.u32_le().ok()?, reader.u32_le().ok()?);
        table.get(offset as usize..)?.get(..length as usize).filter(|_| guid != [0; 16]).map(Bytes::from)
    };
    std::iter::from_fn(next).take(crate::evidence::MAX_HOST_TABLE).collect()
}

struct GuestDevice;

impl SnpDevice for GuestDevice {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence> {
        let mut device = sev::firmware::guest::Firmware::open().map_err(|cause| format!("{GUEST_DEVICE}: {cause}"))?;
        at_highest_privilege(|vmpl| {
            let (report, table) = device.get_ext_report(None, Some(*data), Some(vmpl)).map_err(|e| e.to_string())?;
            let host_table = table.into_iter().flatten().map(|entry| Bytes(entry.data)).collect();
            Ok(SnpEvidence { report: Bytes(report), host_table })
        })
    }
}

/// The device does not say at which VMPL the guest runs, and the firmware refuses any more privileged one.
fn at_highest_privilege(mut request: impl FnMut(u32) -> Collected<SnpEvidence>) -> Collected<SnpEvidence> {
    request(0).or_else(|cause| (1..=3).find_map(|vmpl| request(vmpl).ok()).ok_or(format!("{GUEST_DEVICE}: {cause}")))
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;
    use std::collections::HashMap;

    /// configfs-tsm as the kernel documents it, for a guest at VMPL 2. Its report is the data it was given.
    #[derive(Default)]
    struct StandIn {
        provider: &'static str,
        table: Vec<u8>,
        contended: bool,
        written: RefCell<HashMap<String, Vec<u8>>>,
    }

    impl Entry for StandIn {
        fn read(&self, attribute: &str) -> io::Result<Vec<u8>> {
            if attribute == "auxblob" && self.contended {
                self.write("another writer", b"")?;
            }
            let written = self.written.borrow();
            match attribute {
                "provider" => Ok(format!("{}\n", self.provider).into()),
                "privlevel_floor" => Ok(b"2\n".into()),
                "generation" => Ok(format!("{}\n", written.len()).into()),
                "outblob" if written.get("privlevel").is_some_and(|level| level == b"2") => {
                    Ok(written["inblob"].clone())
                }
                "auxblob" => Ok(self.table.clone()),
                _ => Err(io::ErrorKind::InvalidInput.into()),
            }
        }

        fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
            self.written.borrow_mut().insert(attribute.into(), value.into());
            Ok(())
        }
    }

    fn table(offset: u32, length: u32) -> Vec<u8> {
        [&[1; 16][..], &offset.to_le_bytes(), &length.to_le_bytes(), &[0; 24], b"vcek"].concat()
    }

    #[test]
    fn configfs_gives_the_report_and_the_hosts_certificates() {
        let entry = StandIn { provider: "sev_guest", table: table(48, 4), ..StandIn::default() };
        let evidence = request(&entry, &[7; 64]).unwrap();
        assert_eq!((&*evidence.report, evidence.host_table), (&[7; 64][..], vec![Bytes(b"vcek".into())]));
    }

    #[test]
    fn another_provider_or_a_concurrent_writer_is_an_error() {
        let fault = |entry: StandIn| request(&entry, &[7; 64]).unwrap_err().to_string();
        assert!(fault(StandIn { provider: "tdx_guest", ..StandIn::default() }).contains("tdx_guest"));
        assert!(fault(StandIn { provider: "sev_guest", contended: true, ..StandIn::default() }).contains("changed"));
    }

    #[test]
    fn an_absent_or_lying_table_gives_nothing() {
        for table in [vec![], vec![0; 4096], table(48, 5), table(u32::MAX, u32::MAX)] {
            assert_eq!(table_entries(&table), []);
        }
    }

    #[test]
    fn the_device_is_asked_from_the_most_privileged_level_down() {
        let guest_at = |floor: u32| {
            at_highest_privilege(|vmpl| match vmpl >= floor {
                true => Ok(SnpEvidence { report: Bytes(vec![vmpl as u8]), host_table: Vec::new() }),
                false => Err("invalid parameters".into()),
            })
        };
        assert_eq!([0, 2].map(|floor| guest_at(floor).unwrap().report[0]), [0, 2]);
        assert_eq!(guest_at(4).unwrap_err(), "/dev/sev-guest: invalid parameters");
    }
}
