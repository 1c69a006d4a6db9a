//! The tables of a policy that concern one cloud.

use crate::bytes::Hex;
use crate::policy::list::{Allowed, listed};
use serde::{Deserialize, Serialize};

/// The digest of the key with which Microsoft signs the launch of its paravisors, as Azure's reports give it.
const MICROSOFT_ID_KEY: &str =
    "942fd93ebde6ea7a96efadeafc60f1c6b3d10e703b1dafd7555b92f7f3d32d0e006767648cba5b102af3d65756af4177";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AzureRules {
    pub id_keys: Allowed<Hex<48>>,
    pub require_secure_boot: bool,
    pub allow_console: bool,
    pub allow_persisted_tpm: bool,
    pub allow_pci_devices: bool,
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    pub vms: Vec<String>,
}

impl Default for AzureRules {
    fn default() -> Self {
        Self {
            id_keys: Allowed::Only(vec![Hex(hex::FromHex::from_hex(MICROSOFT_ID_KEY).expect("48 bytes in hex"))]),
            require_secure_boot: false,
            allow_console: true,
            allow_persisted_tpm: true,
            allow_pci_devices: false,
            vms: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct GoogleRules {
    /// With any, Google's pinned root is trusted.
    #[serde(skip_serializing_if = "Allowed::is_unset")]
    pub projects: Allowed<String>,
    pub key_service: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct AwsRules {
    #[serde(skip_serializing_if = "Allowed::is_unset")]
    pub instances: Allowed<String>,
}

/// A table that says nothing new is not written.
pub(super) fn is_default<T: Default + PartialEq>(table: &T) -> bool {
    *table == T::default()
}
