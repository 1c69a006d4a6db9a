//! Policies in the receipts of secmpi 0.1.0, which lacked some of today's checks.

use crate::error::{Error, Result};
use crate::policy::list::Allowed;
use crate::policy::rules::Policy;

impl Policy {
    /// The checks that [`Self::parse_first_release`] leaves out, as a phrase for the user.
    pub const CHECKS_SINCE_FIRST_RELEASE: &str = "the identity of an unlisted TPM chip, SEV-SNP's memory alias check, or an Azure paravisor's signer and PCI devices";

    /// Reads a policy that secmpi 0.1.0 wrote, with the meaning that it had then. It is only for receipts of format 1.
    ///
    /// It never turns off a check that the text asks for: a text with a setting that 0.1.0 lacked is refused.
    pub fn parse_first_release(text: &str) -> Result<Self> {
        let Self(mut rules) = Self::parse(text)?;
        if let Some(setting) = later_setting(text) {
            return Err(Error::Input(format!("its policy sets {setting}, so secmpi 0.1.0 did not write it")));
        }
        if rules.tpm.chips.is_unset() {
            rules.tpm.chips = Allowed::Any;
        }
        rules.snp.require_alias_check = false;
        rules.azure.allow_pci_devices = true;
        // Such an image is trusted for its signer alone, so that check must stay.
        let relies_on_signer = rules.images.iter().any(|image| image.any_signed_paravisor);
        if !relies_on_signer {
            rules.azure.id_keys = Allowed::Any;
        }
        Ok(Self(rules))
    }
}

/// A setting in `text` that 0.1.0 did not have, and whose value would be overridden.
fn later_setting(text: &str) -> Option<String> {
    const LATER: [(&str, &str); 3] =
        [("snp", "require_alias_check"), ("azure", "allow_pci_devices"), ("azure", "id_keys")];
    let policy: toml::Table = text.parse().ok()?;
    let is_set = |table: &str, key: &str| policy.get(table).is_some_and(|table| table.get(key).is_some());
    let (table, key) = LATER.into_iter().find(|(table, key)| is_set(table, key))?;
    Some(format!("{table}.{key}"))
}
