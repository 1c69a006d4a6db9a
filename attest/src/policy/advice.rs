//! What is valid in a policy but probably not meant.

use crate::policy::bulletins::Floor;
use crate::policy::image::{Covers, Image};
use crate::policy::list::Allowed;
use crate::policy::rules::Policy;
use crate::policy::sections::MinimumTcb;
use crate::policy::tdx::TcbStatus;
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
                wanted.snp && rules.snp.minimum_tcb.is_empty() && rules.snp.minimum_tcb_by_cpu.is_empty(),
                "no SNP node is admitted without [snp.minimum_tcb.PRODUCT]",
            ),
            (
                wanted.snp && rules.snp.require_crl && no_source,
                "without snp.bundle or snp.key_service, only hosts that supply AMD's revocation list are admitted",
            ),
            (
                has_makers && rules.tpm.chips.is_unset() && rules.google.projects.is_unset(),
                "without tpm.chips, only software TPMs are admitted; `secmpi policy init --cluster` lists real ones",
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
            (
                wanted.tdx && rules.tdx.bundle.is_none() && rules.tdx.key_service.is_none(),
                "no TDX node is admitted without tdx.bundle or tdx.key_service",
            ),
            (
                rules.tdx.tcb_statuses.iter().any(|status| *status != TcbStatus::UpToDate),
                "tdx.tcb_statuses accepts platforms with known flaws",
            ),
            (wanted.nitro && rules.aws.instances.is_unset(), "no NitroTPM is admitted without aws.instances"),
            (
                rules.aws.instances == Allowed::Any || rules.google.projects == Allowed::Any,
                "every customer of that cloud can start a node that is admitted",
            ),
        ];
        let general = general.into_iter().filter(|(applies, _)| *applies).map(|(_, warning)| warning.to_owned());
        general
            .chain(rules.images.iter().filter_map(|image| self.image_warning(image)))
            .chain(self.firmware_warning())
            .collect()
    }

    fn firmware_warning(&self) -> Option<String> {
        let is_lax = |floor: &Floor| {
            let minimums: Vec<_> = self.0.snp.minimums(floor.product, floor.cpu).collect();
            let reaches = |minimum: &&MinimumTcb| minimum.tcb().lowest(floor.tcb) == floor.tcb;
            !minimums.is_empty() && !minimums.iter().any(reaches)
        };
        let lax: Vec<String> = Floor::of_bulletins().into_iter().filter(is_lax).map(|floor| floor.name()).collect();
        (!lax.is_empty())
            .then(|| format!("firmware with flaws that AMD has since fixed is accepted on {}", lax.join(", ")))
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
            _ if image.covers() == Some(Covers::Paravisor) => return None,
            None if image.covers() == Some(Covers::Kernel) || !image.nitro_pcrs.is_empty() => Assurance::Measured,
            Some(Covers::Kernel | Covers::Paravisor) => return None,
            _ if image.pcrs.is_empty() => Assurance::Unattested,
            _ if !image.pins_boot() && minimum > Assurance::Simulated => {
                return Some(format!(
                    "image {name:?} does not pin what boots, so a node could run another kernel; list PCRs 4 and 9, \
                     or 4, 11, 12 and 13"
                ));
            }
            _ if tpm.roots.is_empty() && tpm.provider_roots.is_empty() && self.0.google.projects.is_unset() => {
                Assurance::Simulated
            }
            _ => Assurance::Measured,
        };
        (best < minimum).then(|| {
            format!(
                "image {name:?} can be at most {best} under this policy, which is below the minimum, {minimum}, so it \
                 admits no node"
            )
        })
    }
}
