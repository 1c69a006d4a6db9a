//! An `[[image]]` of a policy: the measurements of one accepted boot.

use crate::bytes::Hex;
use crate::pcr::OWNER_PCR;
use crate::policy::list::listed;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;

/// The firmware of `secmpi image build`, which starts the hashed kernel and nothing else, and makes its own ACPI
/// tables. A mended flaw gives it a new name, and so withdraws every policy that has the old one.
pub const GUEST_FIRMWARE: &str = "secmpi-1";

/// A node matches an image when it has the value of every register, and one of the launch measurements.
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
    /// In place of SNP measurements: every paravisor that one of the policy's ID keys has signed.
    pub any_signed_paravisor: bool,
    pub tdx: Option<TdxImage>,
    /// Values in the SHA-384 bank of AWS's NitroTPM.
    pub nitro_pcrs: BTreeMap<u8, [u8; 48]>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TdxImage {
    /// With `Kernel`, RTMRs 0 to 2 cover all that follows the firmware.
    pub covers: Covers,
    /// Values of MRTD.
    pub measurements: Vec<[u8; 48]>,
    pub rtmrs: BTreeMap<u8, [u8; 48]>,
}

/// What a launch measurement covers. The digest cannot tell, so the policy's author does.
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
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    any_signed_paravisor: bool,
    tdx_covers: Option<Covers>,
    #[serde(default, deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    tdx_measurements: Vec<Hex<48>>,
    pcrs: Registers<32>,
    rtmrs: Registers<48>,
    nitro_pcrs: Registers<48>,
}

type Registers<const N: usize> = Option<BTreeMap<String, Hex<N>>>;

impl Image {
    /// Whether the PCRs pin what the firmware started (4) and its initrd and command line: as the kernel saw them (9),
    /// or as a UKI holds them (11) and its boot entry replaced (12) or added to them (13).
    pub(crate) fn pins_boot(&self) -> bool {
        let pins = |index| self.pcrs.contains_key(&index) || self.nitro_pcrs.contains_key(&index);
        pins(4) && (pins(9) || [11, 12, 13].into_iter().all(pins))
    }

    /// Whether the measurements cover the kernel, but under firmware that may also run code of the host's.
    pub(crate) fn has_unknown_firmware(&self) -> bool {
        self.snp_covers == Some(Covers::Kernel) && self.snp_firmware.as_deref() != Some(GUEST_FIRMWARE)
    }

    /// What the launch measurement covers, whichever processor makes it.
    pub(crate) fn covers(&self) -> Option<Covers> {
        self.snp_covers.or(self.tdx.as_ref().map(|tdx| tdx.covers))
    }

    fn check_kinds(&self) -> Result<(), &'static str> {
        let has_rtmrs = |tdx: &TdxImage| (0..3).all(|index| tdx.rtmrs.contains_key(&index));
        let by_signer = self.snp_covers == Some(Covers::Paravisor) && self.snp_measurements.is_empty();
        Err(match &self.tdx {
            _ if self.any_signed_paravisor && !by_signer => {
                "has any_signed_paravisor, so it needs snp_covers = \"paravisor\" and no snp_measurements"
            }
            Some(_) if self.snp_covers.is_some() => "is for both SEV-SNP and TDX; give each its own [[image]]",
            Some(tdx) if tdx.covers == Covers::Kernel && !has_rtmrs(tdx) => "needs rtmrs 0, 1 and 2 to cover a kernel",
            _ if self.nitro_pcrs.is_empty() => return Ok(()),
            _ if self.covers().is_some() || !self.pcrs.is_empty() => "has nitro_pcrs, which must stand alone",
            _ if !self.pins_boot() => "needs nitro_pcrs 4 and 9, or 4, 11, 12 and 13",
            _ => return Ok(()),
        })
    }

    fn check(&self) -> Result<(), &'static str> {
        let pins = |index| self.pcrs.contains_key(&index);
        self.check_kinds()?;
        Err(match self.snp_covers {
            _ if self.name.is_empty() || self.name.contains(char::is_control) => "needs a name of printable text",
            None if !self.snp_measurements.is_empty() => "needs snp_covers: \"kernel\", \"firmware\" or \"paravisor\"",
            Some(_) if self.snp_measurements.is_empty() && !self.any_signed_paravisor => {
                "has snp_covers but no snp_measurements"
            }
            covers if covers != Some(Covers::Kernel) && self.snp_firmware.is_some() => {
                "has snp_firmware, which needs snp_covers = \"kernel\""
            }
            None if self.pcrs.is_empty() && self.tdx.is_none() && self.nitro_pcrs.is_empty() => {
                "lists neither registers nor measurements, so it would match any node"
            }
            _ if self.covers() == Some(Covers::Paravisor) && !self.pins_boot() => {
                "has a paravisor, so it needs PCRs 4 and 9, or 4, 11, 12 and 13"
            }
            _ if (pins(9) || pins(11)) && !pins(4) => "needs PCR 4: any boot loader could write PCRs 9 and 11",
            _ => return Ok(()),
        })
    }
}

fn read_registers<const N: usize>(key: &str, written: Registers<N>) -> Result<BTreeMap<u8, [u8; N]>, String> {
    let (kind, end, advice) = match key {
        "rtmrs" => ("RTMR", 4, "0 to 3"),
        _ => ("PCR", OWNER_PCR, "0 to 14 (15 holds the owners, and later ones can be reset)"),
    };
    if written.as_ref().is_some_and(BTreeMap::is_empty) {
        return Err(format!("has an empty table of {key}; list some, or remove the key"));
    }
    let mut registers = BTreeMap::new();
    for (number, value) in written.unwrap_or_default() {
        let index = number.parse().ok().filter(|&index| index < end);
        let index = index.ok_or_else(|| format!("lists {kind} {number:?}; use {advice}"))?;
        if registers.insert(index, value.0).is_some() {
            return Err(format!("lists {kind} {index} twice"));
        }
    }
    Ok(registers)
}

fn write_registers<const N: usize>(registers: BTreeMap<u8, [u8; N]>) -> Registers<N> {
    (!registers.is_empty())
        .then(|| registers.into_iter().map(|(index, value)| (index.to_string(), Hex(value))).collect())
}

impl Written {
    fn read(self) -> Result<Image, String> {
        let bare = |digests: Vec<Hex<48>>| digests.into_iter().map(|digest| digest.0).collect::<Vec<_>>();
        let (measurements, rtmrs) = (bare(self.tdx_measurements), read_registers("rtmrs", self.rtmrs)?);
        let tdx = match self.tdx_covers {
            Some(covers) if !measurements.is_empty() => Some(TdxImage { covers, measurements, rtmrs }),
            None if measurements.is_empty() && rtmrs.is_empty() => None,
            _ => return Err("needs both tdx_covers and tdx_measurements".into()),
        };
        let image = Image {
            name: self.name,
            pcrs: read_registers("pcrs", self.pcrs)?,
            snp_measurements: bare(self.snp_measurements),
            snp_covers: self.snp_covers,
            snp_firmware: self.snp_firmware,
            any_signed_paravisor: self.any_signed_paravisor,
            tdx,
            nitro_pcrs: read_registers("nitro_pcrs", self.nitro_pcrs)?,
        };
        image.check()?;
        Ok(image)
    }
}

impl TryFrom<Written> for Image {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        let name = written.name.clone();
        written.read().map_err(|fault| format!("image {name:?} {fault}"))
    }
}

impl From<Image> for Written {
    fn from(image: Image) -> Self {
        let tdx_covers = image.tdx.as_ref().map(|tdx| tdx.covers);
        let (measurements, rtmrs) = image.tdx.map(|tdx| (tdx.measurements, tdx.rtmrs)).unwrap_or_default();
        Self {
            name: image.name,
            snp_covers: image.snp_covers,
            snp_firmware: image.snp_firmware,
            snp_measurements: image.snp_measurements.into_iter().map(Hex).collect(),
            any_signed_paravisor: image.any_signed_paravisor,
            tdx_covers,
            tdx_measurements: measurements.into_iter().map(Hex).collect(),
            pcrs: write_registers(image.pcrs),
            rtmrs: write_registers(rtmrs),
            nitro_pcrs: write_registers(image.nitro_pcrs),
        }
    }
}
