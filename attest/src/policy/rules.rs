//! A whole policy, read and checked.

use crate::bytes::Hex;
use crate::error::{Error, Result};
use crate::evidence::Wanted;
use crate::policy::clouds::{AwsRules, AzureRules, GoogleRules, is_default};
use crate::policy::image::Image;
use crate::policy::list::{Allowed, listed};
use crate::policy::sections::{Deny, HafniumRules, SnpRules, TpmRules, check_key_service, resolve_bundle};
use crate::policy::tdx::TdxRules;
use crate::session::sha256;
use crate::x509::Certificate;
use secmpi_config::{abridge, files, versioned_toml};
use secmpi_wire::{Assurance, PublicKey};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer, Serialize};
use std::collections::HashSet;
use std::path::Path;
use std::time::Duration;

pub(super) const VERSION: u32 = 1;
const DEFAULT_REATTEST_SECONDS: u32 = 300;
/// Names a directory with `amd.pem` and `vendors.pem`, whose roots every policy file then trusts.
#[cfg(feature = "synthetic")]
pub const STAND_INS_VARIABLE: &str = "SECMPI_SYNTHETIC_STAND_INS";

/// A policy that has been checked and needs no other file to appraise evidence.
#[derive(Clone, Debug)]
pub struct Policy(pub(crate) Rules);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Rules {
    version: u32,
    #[serde(default = "confidential", deserialize_with = "in_any_case")]
    pub minimum: Assurance,
    #[serde(default, deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub co_owners: Vec<PublicKey>,
    pub reattest_seconds: Option<u32>,
    /// Stand in for the pinned roots of Intel, AWS and Google.
    #[cfg(feature = "synthetic")]
    #[serde(default, skip_serializing_if = "crate::policy::roots::Roots::is_empty")]
    pub synthetic_vendors: crate::policy::roots::Roots,
    #[serde(default, rename = "image", deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub images: Vec<Image>,
    #[serde(default)]
    pub tpm: TpmRules,
    #[serde(default)]
    pub snp: SnpRules,
    #[serde(default, skip_serializing_if = "is_default")]
    pub tdx: TdxRules,
    #[serde(default, skip_serializing_if = "is_default")]
    pub azure: AzureRules,
    #[serde(default, skip_serializing_if = "is_default")]
    pub google: GoogleRules,
    #[serde(default, skip_serializing_if = "is_default")]
    pub aws: AwsRules,
    #[serde(default, skip_serializing_if = "HafniumRules::is_empty")]
    pub hafnium: HafniumRules,
    #[serde(default)]
    pub deny: Deny,
}

fn confidential() -> Assurance {
    Assurance::Confidential
}

fn in_any_case<'de, D: Deserializer<'de>>(input: D) -> Result<Assurance, D::Error> {
    Assurance::deserialize(String::deserialize(input)?.to_lowercase().into_deserializer())
}

impl Policy {
    /// Reads a policy file. Paths in it are relative to its directory.
    /// The bare name of a shipped policy stands for that one.
    pub fn load(path: &Path) -> Result<Self> {
        let shipped = [Assurance::Unattested, Assurance::Simulated, Assurance::Confidential];
        if let Some(level) = shipped.into_iter().find(|level| path.as_os_str() == &*level.to_string()) {
            let both = format!("this names both a file and a shipped policy: write ./{level}, or rename the file");
            return if path.is_file() { Err(Error::file(path, both)) } else { Ok(Self::builtin(level)) };
        }
        let policy = Self::read(&files::read_text(path)?, path.parent());
        let policy = policy.map_err(|cause| Error::file(path, abridge(cause)))?;
        #[cfg(feature = "synthetic")]
        let policy = policy.trusting_stand_ins()?;
        Ok(policy)
    }

    /// Where a test asks for it, takes its stand-ins for the vendors, and so asks none of their key services.
    #[cfg(feature = "synthetic")]
    fn trusting_stand_ins(mut self) -> Result<Self> {
        let Some(directory) = std::env::var_os(STAND_INS_VARIABLE) else { return Ok(self) };
        let read = |name| files::read(&Path::new(&directory).join(name));
        self.0.synthetic_vendors.add(&read("vendors.pem")?).map_err(Error::Input)?;
        self.0.snp.synthetic_roots.add(&read("amd.pem")?).map_err(Error::Input)?;
        self.0.snp.key_service = None;
        self.0.tdx.key_service = None;
        self.0.google.key_service = None;
        Ok(self)
    }

    /// Reads a policy that holds its certificates in line, as [`Self::to_toml`] writes it. No file is opened.
    pub fn parse(text: &str) -> Result<Self> {
        Self::read(text, None).map_err(|cause| Error::Input(format!("invalid policy: {}", abridge(cause))))
    }

    /// The shipped policy for a level. Those above `simulated` list no image, and so admit no node.
    pub fn builtin(minimum: Assurance) -> Self {
        let text = match minimum {
            Assurance::Unattested => include_str!("../../../configs/policies/unattested.toml"),
            Assurance::Simulated => include_str!("../../../configs/policies/simulated.toml"),
            Assurance::Measured | Assurance::Confidential => {
                include_str!("../../../configs/policies/confidential.toml")
            }
        };
        Self(Rules { minimum, ..Self::parse(text).expect("the shipped policies are valid").0 })
    }

    /// Also accepts, as `simulated`, the TPMs that this authority (PEM or DER) has endorsed.
    pub fn trust_simulated_root(&mut self, certificates: &[u8]) -> Result<()> {
        let added = self.0.tpm.simulated_roots.add(certificates);
        added.map_err(|cause| Error::Input(format!("cannot use the software TPMs' root certificate: {cause}")))
    }

    /// Accepts, as `simulated`, the Arm node whose software TPM has this attestation key (a TPMT_PUBLIC).
    pub fn trust_simulated_arm_node(&mut self, attestation_key: &[u8]) {
        self.0.hafnium.simulated_tpms.push(Hex(sha256(attestation_key)));
    }

    pub fn trust_arm_bundle(&mut self, digest: [u8; 32]) {
        self.0.hafnium.bundles.push(Hex(digest));
    }

    /// The lowest level that the policy accepts.
    pub fn minimum(&self) -> Assurance {
        self.0.minimum
    }

    pub fn images(&self) -> &[Image] {
        &self.0.images
    }

    pub fn to_toml(&self) -> String {
        toml::to_string(&self.0).expect("a policy can be written as TOML")
    }

    /// Whether it says more than a minimum, an interval and the authorities of software TPMs.
    pub(crate) fn has_rules(&self) -> bool {
        let mut bare = Self::builtin(Assurance::Unattested);
        (bare.0.minimum, bare.0.reattest_seconds) = (self.0.minimum, self.0.reattest_seconds);
        bare.0.tpm.simulated_roots = self.0.tpm.simulated_roots.clone();
        bare.to_toml() != self.to_toml()
    }

    pub(crate) fn interval(&self) -> Duration {
        Duration::from_secs(self.0.reattest_seconds.unwrap_or(DEFAULT_REATTEST_SECONDS).into())
    }

    pub(crate) fn wanted(&self) -> Wanted {
        Wanted {
            snp: self.images().iter().any(|image| image.snp_covers.is_some()),
            tdx: self.images().iter().any(|image| image.tdx.is_some()),
            nitro: self.images().iter().any(|image| !image.nitro_pcrs.is_empty()),
            tpm: self.images().iter().any(|image| !image.pcrs.is_empty()),
            provider_key: !self.0.tpm.provider_roots.is_empty() || !self.0.google.projects.is_unset(),
        }
    }

    fn read(text: &str, directory: Option<&Path>) -> Result<Self, String> {
        let mut rules: Rules = versioned_toml(text, VERSION).map_err(|error| error.to_string())?;
        rules.tpm.resolve(directory)?;
        rules.snp.resolve(directory)?;
        resolve_bundle(&mut rules.tdx.bundle, directory)?;
        #[cfg(feature = "synthetic")]
        rules.synthetic_vendors.resolve("synthetic_vendors", directory)?;
        rules.check()?;
        Ok(Self(rules))
    }
}

impl Rules {
    /// Whether this is the vendor's root whose certificate has the SHA-256 `pin`.
    pub fn is_pinned(&self, root: &Certificate, pin: &str) -> bool {
        hex::encode(sha256(&root.der)) == pin || self.stand_ins().iter().any(|known| known.der == root.der)
    }

    pub fn is_synthetic(&self) -> bool {
        self.snp.is_synthetic() || !self.stand_ins().is_empty()
    }

    fn stand_ins(&self) -> &[Certificate] {
        #[cfg(feature = "synthetic")]
        return &self.synthetic_vendors.certificates;
        #[cfg(not(feature = "synthetic"))]
        &[]
    }

    fn check(&self) -> Result<(), String> {
        if self.reattest_seconds == Some(0) {
            return Err("reattest_seconds must be at least 1".into());
        }
        if self.azure.id_keys == Allowed::Any && self.images.iter().any(|image| image.any_signed_paravisor) {
            return Err("any_signed_paravisor with azure.id_keys = \"any\" would take any guest for a paravisor".into());
        }
        let mut names = HashSet::new();
        for image in &self.images {
            if !names.insert(&image.name) {
                return Err(format!("two images are named {:?}; give each its own name", image.name));
            }
        }
        let services =
            [("snp", &self.snp.key_service), ("tdx", &self.tdx.key_service), ("google", &self.google.key_service)];
        for (table, url) in services {
            url.as_deref()
                .map(check_key_service)
                .transpose()
                .map_err(|cause| format!("{table}.key_service: {cause}"))?;
        }
        self.snp.check()?;
        self.deny.check()
    }
}
