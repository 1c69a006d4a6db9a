//! configfs-tsm, through which Linux 6.7 and later give the reports of both SEV-SNP and TDX.

use crate::collect::device::Collected;
use std::path::{Path, PathBuf};
use std::{fs, io};

pub(super) const REPORTS: &str = "/sys/kernel/config/tsm/report";

/// The attributes of one report in configfs (the kernel's `Documentation/ABI/testing/configfs-tsm`).
pub(super) trait Entry {
    fn read(&self, attribute: &str) -> io::Result<Vec<u8>>;
    fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()>;

    fn text(&self, attribute: &str) -> io::Result<String> {
        Ok(String::from_utf8_lossy(&self.read(attribute)?).trim().to_owned())
    }
}

pub(super) struct Directory(PathBuf);

impl Entry for Directory {
    fn read(&self, attribute: &str) -> io::Result<Vec<u8>> {
        fs::read(self.0.join(attribute))
    }

    fn write(&self, attribute: &str, value: &[u8]) -> io::Result<()> {
        fs::write(self.0.join(attribute), value)
    }
}

/// Does `work` in a new entry.
pub(super) fn with_entry<T>(data: &[u8; 64], work: impl FnOnce(&Directory) -> io::Result<T>) -> Collected<T> {
    let entry = Directory(Path::new(REPORTS).join(format!("secmpi-{}", hex::encode(&data[..16]))));
    let failed = |cause| format!("{REPORTS}: {cause}");
    fs::create_dir(&entry.0).map_err(failed)?;
    let outcome = work(&entry);
    fs::remove_dir(&entry.0).and(outcome).map_err(failed)
}

/// Writes the inputs, and reads the outputs that `provider` makes of just those.
pub(super) fn exchange<const N: usize>(
    entry: &impl Entry,
    provider: &str,
    inputs: &[(&str, &[u8])],
    outputs: [&str; N],
) -> io::Result<[Vec<u8>; N]> {
    let found = entry.text("provider")?;
    if found != provider {
        return Err(io::Error::other(format!("reports come from {found:?}, not from {provider:?}")));
    }
    let generation = || entry.text("generation")?.parse::<usize>().map_err(io::Error::other);
    let before = generation()?;
    inputs.iter().try_for_each(|(attribute, value)| entry.write(attribute, value))?;
    let values = outputs.into_iter().map(|attribute| entry.read(attribute)).collect::<io::Result<Vec<_>>>()?;
    // Each write counts one.
    if generation()? != before + inputs.len() {
        return Err(io::Error::other("another process changed the request for a report while it was being made"));
    }
    Ok(values.try_into().expect("one value for each output"))
}
