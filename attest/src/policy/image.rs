//! An `[[image]]` of a policy: the measurements of one accepted boot.

use crate::bytes::Hex;
use crate::pcr::OWNER_PCR;
use crate::policy::list::listed;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The firmware of `secmpi image build`, which starts the hashed kernel and nothing else, and makes its own ACPI
/// tables. A mended flaw gives it a new name, and so withdraws every policy that has the old one.
pub const GUEST_FIRMWARE: &str = "secmpi-1";

/// A node matches an image when it has every PCR value and one of the SNP measurements.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Written", try_from = "Written")]
pub struct Image {
    pub name: String,
    /// Values in the SHA-256 bank.
    pub pcrs: BTreeMap<u8, [u8; 32]>,
    /// One for each number and type of vCPUs.
    pub snp_measurements: Vec<[u8; 48]>,
    pub snp_covers: Option<Covers>,
    /// With [`Covers::Kernel`]: which firmware the measurements are of.
    pub snp_firmware: Option<String>,
}

/// What an SNP measurement covers. The digest cannot tell, so the policy's author does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Covers {
    /// Firmware, kernel, initrd and command line.
    Kernel,
    /// Firmware alone.
    Firmware,
    /// A paravisor that holds the vTPM which measures the rest.
    Paravisor,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    name: String,
    snp_covers: Option<Covers>,
    snp_firmware: Option<String>,
    #[serde(default, deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    snp_measurements: Vec<Hex<48>>,
    pcrs: Option<BTreeMap<String, Hex<32>>>,
}

impl Image {
    /// Whether the PCRs pin what the firmware started (4) and its initrd and command line: as the kernel saw them (9),
    /// or as a UKI holds them (11) and its boot entry replaced (12) or added to them (13).
    pub(crate) fn pins_boot(&self) -> bool {
        let pins = |index| self.pcrs.contains_key(&index);
        pins(4) && (pins(9) || [11, 12, 13].into_iter().all(pins))
    }

    /// Whether the measurements cover the kernel, but under firmware that may also run code of the host's.
    pub(crate) fn has_unknown_firmware(&self) -> bool {
        self.snp_covers == Some(Covers::Kernel) && self.snp_firmware.as_deref() != Some(GUEST_FIRMWARE)
    }

    fn check(&self) -> Result<(), &'static str> {
        let pins = |index| self.pcrs.contains_key(&index);
        Err(match self.snp_covers {
            _ if self.name.is_empty() || self.name.contains(char::is_control) => "needs a name of printable text",
            None if !self.snp_measurements.is_empty() => "needs snp_covers: \"kernel\", \"firmware\" or \"paravisor\"",
            Some(_) if self.snp_measurements.is_empty() => "has snp_covers but no snp_measurements",
            covers if covers != Some(Covers::Kernel) && self.snp_firmware.is_some() => {
                "has snp_firmware, which needs snp_covers = \"kernel\""
            }
            None if self.pcrs.is_empty() => "lists neither pcrs nor snp_measurements, so it would match any node",
            Some(Covers::Paravisor) if !self.pins_boot() => {
                "has a paravisor, so it needs PCRs 4 and 9, or 4, 11, 12 and 13"
            }
            _ if (pins(9) || pins(11)) && !pins(4) => "needs PCR 4: any boot loader could write PCRs 9 and 11",
            _ => return Ok(()),
        })
    }
}

impl TryFrom<Written> for Image {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let Written { name, snp_covers, snp_firmware, snp_measurements, pcrs: written } = written;
        if written.as_ref().is_some_and(BTreeMap::is_empty) {
            return Err(format!("image {name:?} has an empty table of pcrs; list some, or remove the key"));
        }
        let mut pcrs = BTreeMap::new();
        for (key, value) in written.unwrap_or_default() {
            let index = key.parse().ok().filter(|&index| index < OWNER_PCR).ok_or_else(|| {
                format!(
                    "image {name:?} lists PCR {key:?}; use 0 to 14 (15 holds the owners, and later ones can be reset)"
                )
            })?;
            if pcrs.insert(index, value.0).is_some() {
                return Err(format!("image {name:?} lists PCR {index} twice"));
            }
        }
        let snp_measurements = snp_measurements.iter().map(|m| m.0).collect();
        let image = Self { name, pcrs, snp_covers, snp_firmware, snp_measurements };
        image.check().map_err(|fault| format!("image {:?} {fault}", image.name))?;
        Ok(image)
    }
}

impl From<Image> for Written {
    fn from(Image { name, pcrs, snp_measurements, snp_covers, snp_firmware }: Image) -> Self {
        let pcrs: BTreeMap<_, _> = pcrs.into_iter().map(|(index, value)| (index.to_string(), Hex(value))).collect();
        let snp_measurements = snp_measurements.into_iter().map(Hex).collect();
        Self { name, snp_covers, snp_firmware, snp_measurements, pcrs: Some(pcrs).filter(|pcrs| !pcrs.is_empty()) }
    }
}
