//! Processor generations, and the firmware versions that make up their trusted computing base.

use crate::error::{Error, Refusal, require};
use serde::{Deserialize, Serialize};
use std::fmt;

/// A generation of EPYC processors with its own root key. Siena and Bergamo count as Genoa.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Product {
    Milan,
    Genoa,
    Turin,
}

/// The security version of each firmware component. Only Turin has an FMC.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub struct Tcb {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) fmc: Option<u8>,
    pub(crate) bootloader: u8,
    pub(crate) tee: u8,
    pub(crate) snp: u8,
    pub(crate) microcode: u8,
}

impl Product {
    pub(crate) const ALL: [Self; 3] = [Self::Milan, Self::Genoa, Self::Turin];

    pub(crate) fn of_cpuid(family: u8, model: u8) -> Option<Self> {
        match (family, model) {
            (0x19, 0x00..=0x0f) => Some(Self::Milan),
            (0x19, 0x10..=0x1f | 0xa0..=0xaf) => Some(Self::Genoa),
            (0x1a, 0x00..=0x1f) => Some(Self::Turin),
            _ => None,
        }
    }

    /// The name in a policy.
    pub(crate) fn key(self) -> String {
        self.to_string().to_lowercase()
    }

    /// How many bytes of a report's chip ID name the chip.
    pub(crate) fn chip_id_bytes(self) -> usize {
        if self == Self::Turin { 8 } else { 64 }
    }
}

impl fmt::Display for Product {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl std::str::FromStr for Product {
    type Err = Error;

    /// A name in either case, perhaps with a stepping, as in `Milan-B0`.
    fn from_str(name: &str) -> Result<Self, Error> {
        match name.split('-').next().unwrap_or_default().to_lowercase().as_str() {
            "milan" => Ok(Self::Milan),
            "genoa" | "siena" | "bergamo" => Ok(Self::Genoa),
            "turin" => Ok(Self::Turin),
            _ => Err(Error::Input(format!("{name:?} is not a product: use milan, genoa or turin"))),
        }
    }
}

impl Tcb {
    /// Reads a TCB_VERSION (SEV-SNP firmware ABI, section 2.2).
    pub(crate) fn parse(product: Product, bytes: [u8; 8]) -> Result<Self, Refusal> {
        let (tcb, reserved) = if product == Product::Turin {
            let [fmc, bootloader, tee, snp, .., microcode] = bytes;
            (Self { fmc: Some(fmc), bootloader, tee, snp, microcode }, &bytes[4..7])
        } else {
            let [bootloader, tee, .., snp, microcode] = bytes;
            (Self { fmc: None, bootloader, tee, snp, microcode }, &bytes[2..6])
        };
        let found = format_args!("the TCB version {}", hex::encode(bytes));
        require!(
            reserved.iter().all(|&byte| byte == 0),
            Format,
            found,
            format_args!("{product}'s reserved bytes zero")
        );
        Ok(tcb)
    }

    pub(crate) fn components(&self) -> impl Iterator<Item = (&'static str, u8)> + use<> {
        let common =
            [("bootloader", self.bootloader), ("tee", self.tee), ("snp", self.snp), ("microcode", self.microcode)];
        self.fmc.map(|fmc| ("fmc", fmc)).into_iter().chain(common)
    }

    /// The lower version of each component.
    pub(crate) fn lowest(self, other: Self) -> Self {
        Self {
            fmc: self.fmc.min(other.fmc),
            bootloader: self.bootloader.min(other.bootloader),
            tee: self.tee.min(other.tee),
            snp: self.snp.min(other.snp),
            microcode: self.microcode.min(other.microcode),
        }
    }
}

impl fmt::Display for Tcb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts: Vec<String> = self.components().map(|(name, version)| format!("{name}={version}")).collect();
        f.write_str(&parts.join(" "))
    }
}
