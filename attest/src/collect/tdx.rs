//! TDX quotes from the kernel, which has the host's quoting enclave sign its report.

use crate::bytes::Bytes;
use crate::collect::device::{Collected, TdxDevice};
use crate::collect::tsm::{self, Entry};
use crate::evidence::TdxEvidence;
use std::{fs, io};

const EVENT_LOG: &str = "/sys/firmware/acpi/tables/data/CCEL";

pub(super) fn find() -> Option<Box<dyn TdxDevice>> {
    #[cfg(feature = "synthetic")]
    if let Some(path) = std::env::var_os(crate::synthetic::tdx::VARIABLE) {
        return Some(Box::new(crate::synthetic::Saved(path.into())));
    }
    // The processor says this, whatever the host does to the driver.
    let is_guest = fs::read_to_string("/proc/cpuinfo").ok()?.split_whitespace().any(|flag| flag == "tdx_guest");
    is_guest.then(|| Box::new(Tsm) as _)
}

/// MRCONFIGID, which the host sets at launch. In version 5, six bytes describe the body before it begins.
pub(super) fn configuration_id(quote: &[u8]) -> Option<&[u8]> {
    let body = if *quote.first()? == 4 { 48 } else { 54 };
    quote.get(body + 184..)?.get(..48)
}

struct Tsm;

impl TdxDevice for Tsm {
    fn quote(&self, data: &[u8; 64]) -> Collected<TdxEvidence> {
        let log = fs::read(EVENT_LOG).map_err(|cause| format!("{EVENT_LOG}: {cause}"))?;
        tsm::with_entry(data, |entry| request(entry, data, log))
    }
}

fn request(entry: &impl Entry, data: &[u8; 64], mut log: Vec<u8>) -> io::Result<TdxEvidence> {
    let [quote] = tsm::exchange(entry, "tdx_guest", &[("inblob", data)], ["outblob"])?;
    if quote.is_empty() {
        return Err(io::Error::other("the TDX quote is empty: the host must run Intel's quote generation service"));
    }
    // The table is a whole buffer, filled up with ones. Some stay, since the last event may end in ones too.
    log.truncate(log.iter().rposition(|&byte| byte != 0xff).unwrap_or_default() + 1024);
    Ok(TdxEvidence { quote: Bytes(quote), event_log: Bytes(log), collateral: None })
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::cell::RefCell;

    /// configfs-tsm as in a TDX guest, which has no privilege level and no `auxblob`. Its quote is the data's start.
    struct StandIn(usize, RefCell<Vec<u8>>);

    impl Entry for StandIn {
        fn read(&self, attribute: &str) -> io::Result<Vec<u8>> {
            match attribute {
                "provider" => Ok(b"tdx_guest\n".into()),
                "generation" => Ok(format!("{}\n", self.1.borrow().len() / 64).into()),
                "outblob" => Ok(self.1.borrow()[..self.0].into()),
                _ => Err(io::ErrorKind::NotFound.into()),
            }
        }

        fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
            assert_eq!(attribute, "inblob");
            self.1.borrow_mut().extend(value);
            Ok(())
        }
    }

    #[test]
    fn configfs_gives_the_quote_unless_the_host_has_no_service_for_it() {
        let ask =
            |length| request(&StandIn(length, RefCell::default()), &[7; 64], [vec![1], vec![0xff; 9000]].concat());
        let evidence = ask(64).unwrap();
        assert_eq!((&*evidence.quote, evidence.event_log.len()), (&[7; 64][..], 1024));
        assert!(ask(0).unwrap_err().to_string().contains("quote generation service"));
    }
}
