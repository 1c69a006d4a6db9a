//! What is valid in a policy but probably not meant.

use crate::policy::image::{Covers, Image};
use crate::policy::list::Allowed;
use crate::policy::rules::Policy;
use secmpi_wire::Assurance;

impl Policy {
    /// Ways in which this policy admits no node, or more than its author may think.
    pub fn warnings(&self) -> Vec<String> {
        let (rules, wanted) = (&self.0, self.wanted());
        let no_source = rules.snp.bundle.is_none() && rules.snp.key_service.is_none();
        let has_makers = !rules.tpm.roots.is_empty() || !rules.tpm.provider_roots.is_empty();
        let general = [
            (
                rules.images.is_empty() && rules.minimum > Assurance::Unattested,
                "no image is listed, so no node is admitted; `secmpi policy init` drafts one",
            ),
            (rules.minimum == Assurance::Unattested, "a node that shows no evidence is admitted"),
            (
                wanted.snp && rules.snp.minimum_tcb.is_empty(),
                "no SNP node is admitted without [snp.minimum_tcb.PRODUCT]",
            ),
            (
                wanted.snp && rules.snp.require_crl && no_source,
                "without snp.bundle or snp.key_service, only hosts that supply AMD's revocation list are admitted",
            ),
            (
                has_makers && rules.tpm.chips.is_unset(),
                "no TPM of a listed maker or cloud is admitted without tpm.chips; `secmpi policy init --cluster` lists them",
            ),
            (
                has_makers && rules.tpm.chips == Allowed::Any,
                "with tpm.chips = \"any\", whoever controls some TPM of a listed maker or cloud can pose as a node",
            ),
            (
                wanted.snp && !rules.snp.require_alias_check,
                "a host that has altered its memory modules can read and forge its guests' memory (BadRAM)",
            ),
            (wanted.snp && !rules.snp.require_crl, "a signing key that AMD has revoked may be accepted"),
        ];
        let general = general.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned());
        general.chain(rules.images.iter().filter_map(|image| self.image_warning(image))).collect()
    }

    fn image_warning(&self, image: &Image) -> Option<String> {
        let (name, minimum, tpm) = (&image.name, self.minimum(), &self.0.tpm);
        let best = match image.snp_covers {
            _ if image.has_unknown_firmware() => {
                return Some(format!(
                    "image {name:?} names no firmware that keeps the host's code out, so it is never confidential; \
                     build the image and measure again, with `secmpi image measure`"
                ));
            }
            Some(Covers::Kernel | Covers::Paravisor) => return None,
            _ if image.pcrs.is_empty() => Assurance::Unattested,
            _ if !image.pins_boot() && minimum > Assurance::Simulated => {
                return Some(format!("image {name:?} does not pin what boots; list PCRs 4 and 9, or 4, 11, 12 and 13"));
            }
            _ if tpm.roots.is_empty() && tpm.provider_roots.is_empty() => Assurance::Simulated,
            _ => Assurance::Measured,
        };
        (best < minimum)
            .then(|| format!("image {name:?} can be at most {best} here, which is below the minimum, {minimum}"))
    }
}
