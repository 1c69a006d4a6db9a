//! Drafts a policy from what a running node, or a saved report, shows.

use crate::bytes::Hex;
use crate::error::{Error, Result};
use crate::evidence::{Answer, Evidence, Request, Response, Wanted};
use crate::policy::bulletins::Floor;
use crate::policy::draft::{AMD_KEY_SERVICE, Draft, GOOGLE_KEY_SERVICE, INTEL_KEY_SERVICE};
use crate::policy::image::{Covers, Image, TdxImage};
use crate::policy::list::Allowed;
use crate::policy::rules::{Policy, Rules};
use crate::policy::sections::check_key_service;
use crate::service::admission::{activation, check_activated, open_case};
use crate::service::fetch::{self, unexpected};
use crate::service::saved::Saved;
use crate::service::vendor::Vendor;
use crate::session::{Session, Start};
use crate::time::Time;
use crate::verify::facts::Facts;
use crate::verify::tpm::trust::TpmKind;
use crate::x509;
use secmpi_config::files;
use secmpi_wire::Assurance;
use std::path::PathBuf;

/// The PCRs that depend on the image and not on the size of the machine.
const PINNED_PCRS: [u8; 8] = [2, 4, 7, 8, 9, 11, 12, 13];

/// What a draft needs to know beyond the evidence. Whatever the node runs, the draft takes as good.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    /// The name of the image.
    pub name: String,
    /// What the launch measurement covers. Without it, firmware alone is assumed unless there is a paravisor.
    pub covers: Option<Covers>,
    pub roots: Vec<PathBuf>,
    pub provider_roots: Vec<PathBuf>,
    pub simulated_roots: Vec<PathBuf>,
    pub bundle: Option<PathBuf>,
    /// Without this and a bundle, the vendor's own is asked about a running node, and none about saved evidence.
    pub key_service: Option<String>,
}

impl Survey {
    /// Asks the agent at the other end of `session` for its evidence.
    pub fn node<E: From<Error>>(
        &self,
        session: &Session,
        mut ask: impl FnMut(Request) -> Result<Response, E>,
    ) -> Result<Draft, E> {
        let mut policy = self.policy()?;
        if self.key_service.is_none() && self.bundle.is_none() {
            let Policy(Rules { snp, tdx, google, .. }) = &mut policy;
            [snp.key_service, tdx.key_service, google.key_service] =
                [AMD_KEY_SERVICE, INTEL_KEY_SERVICE, GOOGLE_KEY_SERVICE].map(|url| Some(url.into()));
        }
        let tpm = self.covers != Some(Covers::Kernel);
        let provider_key =
            !self.provider_roots.is_empty() || (self.roots.is_empty() && self.simulated_roots.is_empty());
        let (nonce, evidence) =
            fetch::evidence(Wanted { snp: true, tdx: true, tpm, nitro: tpm, provider_key }, &mut ask)?;
        let draft = self.answered(&policy, session, nonce, evidence.clone())?;
        // Without this, whoever answers could name a TPM of which it has only the certificate.
        if let Some((secret, request)) = activation(&evidence)? {
            match ask(request)?.0 {
                Answer::Activated(opened) => check_activated(&secret, &opened)?,
                other => return Err(unexpected(other).into()),
            }
        }
        Ok(draft)
    }

    pub fn saved(&self, saved: &Saved, at: Time) -> Result<Draft> {
        let policy = self.policy()?;
        self.draft(&policy, &saved.facts(&policy, at)?.0)
    }

    fn answered(&self, policy: &Policy, session: &Session, nonce: Hex<32>, evidence: Evidence) -> Result<Draft> {
        let vendor = Vendor::new(&policy.0, Vendor::user_cache())?;
        let case = open_case((*session, Start::AtBoot, nonce), evidence, policy, &vendor)?;
        let facts = Facts::verify(&case.evidence, case.collateral.as_ref(), &policy.0, case.at)?;
        case.check_binding(&facts)?;
        let mut draft = self.draft(policy, &facts)?;
        draft.co_owners = case.evidence.owners.into_iter().filter(|owner| *owner != session.owner).collect();
        if case.evidence.start == Start::AfterBoot {
            draft.minimum = draft.minimum.min(Assurance::Measured);
        }
        Ok(draft)
    }

    /// A policy with no images, which says only whom to believe.
    fn policy(&self) -> Result<Policy> {
        let mut policy = Policy::builtin(Assurance::Confidential);
        let (tpm, snp) = (&mut policy.0.tpm, &mut policy.0.snp);
        for (roots, paths) in [
            (&mut tpm.roots, &self.roots),
            (&mut tpm.provider_roots, &self.provider_roots),
            (&mut tpm.simulated_roots, &self.simulated_roots),
        ] {
            paths
                .iter()
                .try_for_each(|path| roots.add(&files::read(path)?).map_err(|cause| Error::file(path, cause)))?;
        }
        self.key_service.as_deref().map(check_key_service).transpose().map_err(Error::Input)?;
        let absolute = |path: &PathBuf| std::path::absolute(path).map_err(|cause| Error::file(path, cause));
        (snp.bundle, snp.key_service) = (self.bundle.as_ref().map(absolute).transpose()?, self.key_service.clone());
        let Policy(Rules { snp, tdx, google, .. }) = &mut policy;
        (tdx.bundle, tdx.key_service) = (snp.bundle.clone(), snp.key_service.clone());
        (google.projects, google.key_service) = (Allowed::Any, snp.key_service.clone());
        #[cfg(feature = "synthetic")]
        if let Some(path) = std::env::var_os(crate::synthetic::VENDORS_VARIABLE) {
            policy.0.synthetic_vendors.add(&files::read(path.as_ref())?).map_err(Error::Input)?;
        }
        Ok(policy)
    }

    fn draft(&self, Policy(rules): &Policy, facts: &Facts) -> Result<Draft> {
        let pem = |roots: &crate::policy::roots::Roots| {
            roots.certificates.iter().map(|root| x509::pem("CERTIFICATE", &root.der)).collect()
        };
        let mut draft = Draft {
            roots: pem(&rules.tpm.roots),
            provider_roots: pem(&rules.tpm.provider_roots),
            simulated_roots: pem(&rules.tpm.simulated_roots),
            bundle: rules.snp.bundle.as_ref().map(|path| path.display().to_string()),
            key_service: self.key_service.clone(),
            ..Draft::default()
        };
        let mut image = Image { name: self.name.clone(), ..Image::default() };
        if let Some(quoted) = &facts.tpm {
            image.pcrs = PINNED_PCRS.iter().map(|&index| (index, quoted.pcrs[usize::from(index)].0)).collect();
            let is_named_by_id = quoted.kind == TpmKind::Hardware && quoted.project.is_none();
            draft.chips.extend(quoted.id.as_ref().filter(|_| is_named_by_id).map(ToString::to_string));
            draft.google_projects.extend(quoted.project.clone());
        }
        if let Some(document) = &facts.nitro {
            image.nitro_pcrs = PINNED_PCRS.iter().map(|&index| (index, document.pcrs[usize::from(index)].0)).collect();
            draft.aws_instances.push(document.instance().into());
        }
        let paravisor = (facts.tpm_kind() == Some(TpmKind::Paravisor)).then_some(Covers::Paravisor);
        if let Some(domain) = &facts.tdx {
            // Without a TPM, the registers are all that there is to tell of the kernel.
            let usual = if facts.tpm.is_some() { Covers::Firmware } else { Covers::Kernel };
            let covers = paravisor.or(self.covers).unwrap_or(usual);
            let rtmrs = (0..3).zip(domain.rtmrs().map(|value| value.0)).filter(|_| covers == Covers::Kernel).collect();
            image.tdx = Some(TdxImage { covers, measurements: vec![domain.report.mr_td], rtmrs });
            draft.tdx_chips.extend(facts.tpm.is_none().then(|| domain.chip.to_string()));
        }
        if let Some(genuine) = &facts.snp {
            image.snp_covers = paravisor.or(self.covers).or(Some(Covers::Firmware));
            image.snp_measurements = vec![genuine.report.measurement().0];
            draft.vmpl = genuine.report.vmpl();
            draft.vlek_providers = genuine.vek.provider().map(String::from).into_iter().collect();
            draft.admit_firmware(Floor {
                product: genuine.vek.product,
                cpu: genuine.report.cpuid(),
                tcb: genuine.vek.tcb.lowest(genuine.committed).lowest(genuine.launch),
                mitigations: genuine.report.mitigations().map_or(0, |[launch, current]| launch & current),
            });
        }
        // A report does not show its firmware. Such a draft admits no node until it has the entry of a measured image.
        draft.minimum = if image.has_unknown_firmware() { Assurance::Confidential } else { facts.level(&image).0 };
        // A policy that accepts `unattested` would admit any node that keeps its evidence to itself.
        if draft.minimum == Assurance::Unattested {
            return Err(Error::Input(match facts.snp {
                Some(_) => "SEV-SNP alone proves an image only if its measurement covers kernel, initrd and command \
                            line; if it does, pass --covers kernel"
                    .into(),
                None if facts.tdx.is_some() => "TDX alone proves an image only with --covers kernel".into(),
                None => "the node has neither SEV-SNP, TDX nor a TPM, so only `--policy unattested` fits it".into(),
            }));
        }
        draft.images = vec![image];
        Policy::parse(&draft.to_toml()).map(|_| draft)
    }
}
