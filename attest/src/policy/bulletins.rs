//! The firmware that AMD's bulletins ask for. `docs/reference/policies.md` repeats the table; change both together.

use crate::policy::product::{Product, Tcb};

/// Where the versions come from, with the date of each bulletin's revision.
pub(super) const SOURCES: &str =
    "AMD-SB-3020 of 2026-02-23 (mitigations), 3027 of 2026-02-27 (microcode) and 3034 of 2026-04 (snp, mitigations)";

/// Name, CPUID family, model and stepping, then the versions of SNP firmware and microcode, and the mitigation bits.
/// Processors of one product count their microcode apart.
const PROCESSORS: [(&str, [u8; 3], u8, u8, u64); 7] = [
    ("Milan", [0x19, 0x01, 1], 29, 222, 0b1_0010),
    ("Milan-X", [0x19, 0x01, 2], 29, 71, 0b1_0010),
    ("Genoa", [0x19, 0x11, 1], 28, 86, 0b10),
    ("Genoa-X", [0x19, 0x11, 2], 28, 81, 0b10),
    ("Bergamo and Siena", [0x19, 0xa0, 2], 28, 27, 0b10),
    ("Turin", [0x1a, 0x02, 1], 5, 81, 0b01),
    ("Turin Dense", [0x1a, 0x11, 0], 5, 78, 0b01),
];

/// The lowest firmware of one processor, or without a CPUID of a whole product.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Floor {
    pub(crate) product: Product,
    pub(crate) cpu: Option<[u8; 3]>,
    pub(crate) tcb: Tcb,
    pub(crate) mitigations: u64,
}

impl Floor {
    pub(crate) fn of_bulletins() -> Vec<Self> {
        let floor = |(_, cpu, snp, microcode, mitigations): (_, [u8; 3], _, _, _)| {
            let product = Product::of_cpuid(cpu[0], cpu[1]).expect("a known product");
            let tcb = Tcb { fmc: (product == Product::Turin).then_some(0), bootloader: 0, tee: 0, snp, microcode };
            Self { product, cpu: Some(cpu), tcb, mitigations }
        };
        PROCESSORS.map(floor).into()
    }

    pub(super) fn name(&self) -> String {
        let known = PROCESSORS.iter().find(|processor| Some(processor.1) == self.cpu);
        known.map_or(self.product.to_string(), |processor| processor.0.into())
    }

    /// The highest floor that both reach.
    pub(super) fn lowest(self, other: Self) -> Self {
        Self { tcb: self.tcb.lowest(other.tcb), mitigations: self.mitigations & other.mitigations, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The signatures are those that the shipped processors give in EAX of CPUID's leaf 1.
    #[test]
    fn each_processor_has_the_cpuid_of_the_part_that_shipped() {
        let signatures: [u32; 7] = [0xa00f11, 0xa00f12, 0xa10f11, 0xa10f12, 0xaa0f02, 0xb00f21, 0xb10f10];
        for ((name, cpu, ..), signature) in PROCESSORS.into_iter().zip(signatures) {
            let family = (signature >> 20) + (signature >> 8 & 0xf);
            let model = (signature >> 12 & 0xf0) | (signature >> 4 & 0xf);
            let stepping = signature & 0xf;
            assert_eq!(cpu.map(u32::from), [family, model, stepping], "{name}");
        }
    }
}
