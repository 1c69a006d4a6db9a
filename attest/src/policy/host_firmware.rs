//! Holds a host's firmware against a policy before any guest runs there. The host's word proves nothing.

use crate::error::{Check, Result, require};
use crate::policy::draft::Draft;
use crate::policy::image::{Covers, Image};
use crate::policy::product::{Product, Tcb};
use crate::policy::rules::Policy;

impl Policy {
    /// A policy with the firmware versions that every draft has. It admits no node.
    pub fn of_bulletins() -> Self {
        let placeholder = Image {
            name: "none".into(),
            snp_covers: Some(Covers::Firmware),
            snp_measurements: vec![[0; 48]],
            ..Image::default()
        };
        let draft = Draft { images: vec![placeholder], ..Draft::default() };
        Self::parse(&draft.to_toml()).expect("a draft is a valid policy")
    }

    /// Checks a TCB_VERSION of the processor with this family, model and stepping, and returns its components.
    pub fn check_host_firmware(&self, cpuid: [u8; 3], tcb: [u8; 8]) -> Result<Tcb> {
        let cpu = hex::encode(cpuid);
        let unlisted = || {
            let wanted = format!("one with a minimum: the policy has no [snp.minimum_tcb_by_cpu.{cpu}]");
            Check::Tcb.refusal(format_args!("the processor {cpu}"), wanted)
        };
        let product = Product::of_cpuid(cpuid[0], cpuid[1]).ok_or_else(unlisted)?;
        let tcb = Tcb::parse(product, tcb)?;
        let minimums: Vec<_> = self.0.snp.minimums(product, Some(cpuid)).collect();
        if minimums.is_empty() {
            return Err(unlisted().into());
        }
        for minimum in minimums {
            for ((name, version), (_, least)) in tcb.components().zip(minimum.tcb().components()) {
                require!(
                    version >= least,
                    Tcb,
                    format_args!("{name} version {version}"),
                    format_args!("at least {least}")
                );
            }
        }
        Ok(tcb)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_component_must_reach_the_minimum_of_a_listed_processor() {
        let check =
            |cpuid, tcb| Policy::of_bulletins().check_host_firmware(cpuid, tcb).map_err(|error| error.to_string());
        let (genoa, turin_dense) = ([0x19, 0x11, 1], [0x1a, 0x11, 0]);
        assert_eq!(check(genoa, [10, 0, 0, 0, 0, 0, 28, 86]).unwrap().snp, 28);
        assert_eq!(check(turin_dense, [1, 1, 1, 5, 0, 0, 0, 78]).unwrap().snp, 5);
        assert!(check(genoa, [10, 0, 0, 0, 0, 0, 28, 84]).unwrap_err().contains("microcode version 84"));
        assert!(check([0x19, 0x11, 0], [10, 0, 0, 0, 0, 0, 99, 99]).unwrap_err().contains("by_cpu.191100"));
    }
}
