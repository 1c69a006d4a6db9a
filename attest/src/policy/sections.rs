//! The `[tpm]`, `[snp]`, `[hafnium]` and `[deny]` tables of a policy.

use crate::bytes::{Bytes, Hex};
use crate::policy::list::{Allowed, listed};
use crate::policy::product::{Product, Tcb};
use crate::policy::roots::Roots;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct TpmRules {
    #[serde(skip_serializing_if = "Roots::is_empty")]
    pub roots: Roots,
    #[serde(skip_serializing_if = "Roots::is_empty")]
    pub provider_roots: Roots,
    #[serde(skip_serializing_if = "Roots::is_empty")]
    pub simulated_roots: Roots,
    #[serde(skip_serializing_if = "Allowed::is_unset")]
    pub chips: Allowed<Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct SnpRules {
    pub vmpl: u32,
    pub allow_smt: bool,
    pub require_crl: bool,
    pub require_alias_check: bool,
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub vlek_providers: Vec<String>,
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub chips: Vec<Bytes>,
    pub bundle: Option<PathBuf>,
    pub key_service: Option<String>,
    /// Stands in for AMD's roots. To any build but the tests' this is an unknown key.
    #[cfg(feature = "synthetic")]
    #[serde(skip_serializing_if = "Roots::is_empty")]
    pub synthetic_roots: Roots,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub minimum_tcb: BTreeMap<Product, MinimumTcb>,
    /// By CPUID family, model and stepping.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub minimum_tcb_by_cpu: BTreeMap<Hex<3>, MinimumTcb>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct MinimumTcb {
    pub fmc: Option<u8>,
    pub bootloader: u8,
    pub tee: u8,
    pub snp: u8,
    pub microcode: u8,
    /// The bits that both mitigation vectors must have.
    #[serde(default)]
    pub mitigations: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Deny {
    pub chips: Vec<Bytes>,
    /// Launch measurements, and the values of PCRs and RTMRs.
    pub images: Vec<Bytes>,
}

fn check_lengths(key: &str, values: &[Bytes], digits: &[usize]) -> Result<(), String> {
    match values.iter().find(|value| !digits.contains(&(2 * value.len()))) {
        Some(value) => Err(format!("{key}: \"{value}\" must have {} hex digits", crate::error::one_of(digits))),
        None => Ok(()),
    }
}

impl TpmRules {
    pub(super) fn resolve(&mut self, directory: Option<&Path>) -> Result<(), String> {
        check_lengths("tpm.chips", self.chips.items(), &[64])?;
        self.roots.resolve("tpm.roots", directory)?;
        self.provider_roots.resolve("tpm.provider_roots", directory)?;
        self.simulated_roots.resolve("tpm.simulated_roots", directory)
    }
}

impl Default for SnpRules {
    fn default() -> Self {
        Self {
            vmpl: 0,
            allow_smt: true,
            require_crl: true,
            require_alias_check: true,
            vlek_providers: Vec::new(),
            chips: Vec::new(),
            bundle: None,
            key_service: None,
            #[cfg(feature = "synthetic")]
            synthetic_roots: Roots::default(),
            minimum_tcb: BTreeMap::new(),
            minimum_tcb_by_cpu: BTreeMap::new(),
        }
    }
}

impl SnpRules {
    /// The minimums that apply to a processor: its product's, and its own.
    pub fn minimums(&self, product: Product, cpu: Option<[u8; 3]>) -> impl Iterator<Item = &MinimumTcb> {
        self.minimum_tcb.get(&product).into_iter().chain(cpu.and_then(|cpu| self.minimum_tcb_by_cpu.get(&Hex(cpu))))
    }

    pub fn is_synthetic(&self) -> bool {
        #[cfg(feature = "synthetic")]
        return !self.synthetic_roots.is_empty();
        #[cfg(not(feature = "synthetic"))]
        false
    }

    pub(super) fn resolve(&mut self, directory: Option<&Path>) -> Result<(), String> {
        resolve_bundle(&mut self.bundle, directory)?;
        #[cfg(feature = "synthetic")]
        self.synthetic_roots.resolve("snp.synthetic_roots", directory)?;
        Ok(())
    }

    pub(super) fn check(&self) -> Result<(), String> {
        if self.vmpl > 3 {
            return Err(format!("snp.vmpl is {}; use 0 to 3", self.vmpl));
        }
        for (product, minimum) in &self.minimum_tcb {
            if minimum.fmc.is_some() != (*product == Product::Turin) {
                return Err(format!("snp.minimum_tcb.{}: turin needs fmc, and no other product has it", product.key()));
            }
        }
        for (cpu, minimum) in &self.minimum_tcb_by_cpu {
            let product = Product::of_cpuid(cpu.0[0], cpu.0[1]);
            let product =
                product.ok_or(format!("snp.minimum_tcb_by_cpu.{cpu}: no product has this family and model"))?;
            if minimum.fmc.is_some() != (product == Product::Turin) {
                return Err(format!("snp.minimum_tcb_by_cpu.{cpu}: turin needs fmc, and no other product has it"));
            }
        }
        check_lengths("snp.chips", &self.chips, &[16, 128])
    }
}

impl MinimumTcb {
    pub fn tcb(&self) -> Tcb {
        let Self { fmc, bootloader, tee, snp, microcode, .. } = *self;
        Tcb { fmc, bootloader, tee, snp, microcode }
    }
}

impl Deny {
    pub(super) fn check(&self) -> Result<(), String> {
        check_lengths("deny.chips", &self.chips, &[16, 32, 64, 128])?;
        check_lengths("deny.images", &self.images, &[64, 96])
    }
}

/// The `[hafnium]` table of a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HafniumRules {
    /// The SHA-256 of each TPM's attestation key.
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub simulated_tpms: Vec<Hex<32>>,
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub bundles: Vec<Hex<32>>,
}

impl HafniumRules {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A job's record holds the policy, and is read again from any directory.
pub(super) fn resolve_bundle(bundle: &mut Option<PathBuf>, directory: Option<&Path>) -> Result<(), String> {
    if let (Some(bundle), Some(directory)) = (bundle, directory) {
        *bundle = std::path::absolute(directory.join(&bundle)).map_err(|cause| format!("bundle: {cause}"))?;
    }
    Ok(())
}

/// Checks the form of a key service's URL. Plain HTTP is allowed, for mirrors: all that it serves is signed.
pub(crate) fn check_key_service(url: &str) -> Result<(), String> {
    let rest = url.strip_prefix("https://").or_else(|| url.strip_prefix("http://")).unwrap_or_default();
    let usable = !rest.is_empty() && rest.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#".contains(&byte));
    usable.then_some(()).ok_or_else(|| format!("{url:?} is not a URL such as https://kdsintf.amd.com"))
}
