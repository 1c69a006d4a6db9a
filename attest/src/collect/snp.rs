//! SNP reports from the kernel: configfs-tsm (Linux 6.7 and later), or else `/dev/sev-guest`.

use crate::bytes::Bytes;
use crate::collect::device::{Collected, SnpDevice};
use crate::collect::tsm::{self, Entry};
use crate::evidence::SnpEvidence;
use crate::verify::snp::table::table_entries;
use std::io;
use std::path::Path;

const GUEST_DEVICE: &str = "/dev/sev-guest";

pub(super) fn find() -> Option<Box<dyn SnpDevice>> {
    #[cfg(feature = "synthetic")]
    if let Some(path) = std::env::var_os(crate::synthetic::VARIABLE) {
        return Some(Box::new(crate::synthetic::Saved(path.into())));
    }
    // The kernel registers this in every SNP guest, even if the host has made the driver fail. Such a guest must get an
    // error, and not pass for one without host data.
    let is_guest = Path::new("/sys/devices/platform/sev-guest").exists() || Path::new(GUEST_DEVICE).exists();
    is_guest.then(|| if Path::new(tsm::REPORTS).is_dir() { Box::new(Tsm) as _ } else { Box::new(GuestDevice) as _ })
}

struct Tsm;

impl SnpDevice for Tsm {
    fn report(&self, data: &[u8; 64]) -> Collected<SnpEvidence> {
        tsm::with_entry(data, |entry| request(entry, data))
    }
}

fn request(entry: &impl Entry, data: &[u8; 64]) -> io::Result<SnpEvidence> {
    let level = entry.text("privlevel_floor")?;
    let inputs = [("privlevel", level.as_bytes()), ("inblob", data)];
    let [report, table] = tsm::exchange(entry, "sev_guest", &inputs, ["outblob", "auxblob"])?;
    Ok(SnpEvidence { report: Bytes(report), host_table: table_entries(&table) })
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
