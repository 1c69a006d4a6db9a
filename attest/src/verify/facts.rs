//! What the hardware of one node has signed, and how it stands against a policy.

use crate::bytes::{Bytes, Hex};
use crate::error::{Check, Refusal, one_of, require};
use crate::evidence::Evidence;
use crate::pcr::{OWNER_PCR, extend};
use crate::policy::image::{Covers, Image};
use crate::policy::rules::Rules;
use crate::session::owners_digest;
use crate::time::Time;
use crate::verify::claims::{Claims, Verdict};
use crate::verify::snp::chain::{Collateral, Genuine};
use crate::verify::tpm::Quoted;
use crate::verify::tpm::trust::Kind;
use crate::verify::{snp, tpm};
use secmpi_wire::{Assurance, PublicKey};

/// What trusted hardware has signed.
pub(crate) struct Facts {
    pub snp: Option<Genuine>,
    pub tpm: Option<Quoted>,
}

impl Facts {
    pub fn verify(
        evidence: &Evidence,
        collateral: Option<&Collateral>,
        rules: &Rules,
        at: Time,
    ) -> Result<Self, Refusal> {
        let snp = match (&evidence.snp, collateral) {
            (Some(snp), Some(collateral)) => Some(Genuine::verify(&snp.report, collateral, &rules.snp, at)?),
            (Some(_), None) => return Err(Check::Chain.refusal("an SNP report alone", "its certificates")),
            (None, _) => None,
        };
        let report = snp.as_ref().map(|genuine| &genuine.report);
        let tpm = evidence.tpm.as_ref().map(|quote| tpm::verify(quote, &rules.tpm, report, at)).transpose()?;
        Ok(Self { snp, tpm })
    }

    /// Holds the facts against the policy. Only evidence from a file is judged without `owners`.
    pub fn judge(
        &self,
        rules: &Rules,
        collateral: Option<&Collateral>,
        owners: Option<&[PublicKey]>,
        late: bool,
        at: Time,
    ) -> Result<Verdict, Refusal> {
        if let Some(genuine) = &self.snp {
            snp::rules::check(genuine, &rules.snp)?;
            genuine.check_revocation(collateral.map_or(&[], |collateral| &collateral.crls), &rules.snp, at)?;
        }
        self.tpm.iter().try_for_each(|quoted| quoted.check(rules))?;
        self.claims().try_for_each(|claims| claims.check_denied(&rules.deny))?;
        let image = self.best_image(rules)?;
        if let (Some(image), Some(owners)) = (image, owners) {
            self.check_measured_owners(image, owners)?;
        }
        let (assurance, basis) = match image.map_or((Assurance::Unattested, "no evidence"), |image| self.level(image)) {
            (Assurance::Confidential, _) if late => (Assurance::Measured, "SEV-SNP, with an agent started after boot"),
            level => level,
        };
        let hint =
            if rules.images.is_empty() { "; the policy lists no image (`secmpi policy init` drafts one)" } else { "" };
        let found = format_args!("a node that is {assurance} ({basis})");
        require!(assurance >= rules.minimum, Assurance, found, format_args!("at least {}{hint}", rules.minimum));
        let basis = basis.to_owned() + if rules.snp.is_synthetic() { " under a synthetic root" } else { "" };
        Ok(Verdict { assurance, image: image.map(|image| image.name.clone()), basis })
    }

    pub fn tpm_kind(&self) -> Option<Kind> {
        self.tpm.as_ref().map(|quoted| quoted.kind)
    }

    /// The processor's claims, then the TPM's.
    pub fn claims(&self) -> impl Iterator<Item = Claims> {
        let through_quote = self.tpm_kind() == Some(Kind::Paravisor);
        let processor = self.snp.iter().map(Genuine::claims);
        let processor = processor.map(move |it| Claims { challenge: it.challenge.filter(|_| !through_quote), ..it });
        processor.chain(self.tpm.iter().map(Quoted::claims))
    }

    pub fn chip(&self) -> Option<Bytes> {
        self.claims().find_map(|claims| claims.chip)
    }

    /// The matching image that gives the highest level; none only for a node without evidence.
    fn best_image<'a>(&self, rules: &'a Rules) -> Result<Option<&'a Image>, Refusal> {
        if self.snp.is_none() && self.tpm.is_none() {
            return Ok(None);
        }
        let matching = rules.images.iter().filter(|image| self.mismatches(image).is_empty());
        if let Some(image) = matching.rev().max_by_key(|image| self.level(image).0) {
            return Ok(Some(image));
        }
        // The nearest image is most likely the one that was meant.
        let distance = |(image, faults): &(&Image, Vec<Refusal>)| (!self.has_evidence_for(image), faults.len());
        let nearest = rules.images.iter().map(|image| (image, self.mismatches(image))).min_by_key(distance);
        let none = || Check::Measurement.refusal("a policy that lists no image", "one; `secmpi policy init` drafts it");
        let (image, mut faults) = nearest.ok_or_else(none)?;
        let mut fault = faults.swap_remove(0);
        fault.wanted += &format!(" (image {:?}, the nearest of {})", image.name, rules.images.len());
        Err(fault)
    }

    fn has_evidence_for(&self, image: &Image) -> bool {
        (image.pcrs.is_empty() || self.tpm.is_some()) && (image.snp_covers.is_none() || self.snp.is_some())
    }

    fn mismatches(&self, image: &Image) -> Vec<Refusal> {
        let mut faults = Vec::new();
        let measurement = self.snp.as_ref().map(|genuine| genuine.report.measurement());
        if image.snp_covers.is_some() && !measurement.is_some_and(|found| image.snp_measurements.contains(&found.0)) {
            let found = measurement.map_or("no SNP report".into(), |found| format!("measurement {found}"));
            faults.push(Check::Measurement.refusal(found, one_of(image.snp_measurements.iter().map(hex::encode))));
        }
        // Any SNP guest can sign claims in a paravisor's format, so only the policy can say that it is one.
        match (image.snp_covers == Some(Covers::Paravisor), self.tpm_kind() == Some(Kind::Paravisor)) {
            (true, false) => faults.push(Check::Chain.refusal("no vTPM bound to the report", "the paravisor's")),
            (false, true) => faults.push(Check::Chain.refusal("a paravisor's vTPM", "snp_covers = \"paravisor\"")),
            _ => {}
        }
        for (&index, wanted) in &image.pcrs {
            let value = self.tpm.as_ref().map(|quoted| quoted.pcrs[usize::from(index)]);
            if value != Some(Hex(*wanted)) {
                let found = value.map_or("no TPM quote".into(), |value| format!("PCR {index} = {value}"));
                faults.push(Check::Pcr.refusal(found, format_args!("PCR {index} = {}", Hex(*wanted))));
            }
        }
        faults
    }

    /// The agent's word for its owners is not enough: whoever has run a job on a node can speak for its agent.
    fn check_measured_owners(&self, image: &Image, owners: &[PublicKey]) -> Result<(), Refusal> {
        let digest = Hex(owners_digest(owners));
        if let (Some(Covers::Kernel), Some(genuine)) = (image.snp_covers, &self.snp) {
            let found = genuine.report.host_data();
            let wanted = format_args!("{digest}, the digest of the owners' keys");
            require!(found == digest, Owner, format_args!("host data {found}"), wanted);
        }
        if let Some(quoted) = &self.tpm {
            let (found, wanted) = (quoted.pcrs[usize::from(OWNER_PCR)], Hex(extend(&[0; 32], &digest.0)));
            require!(
                found == wanted,
                Owner,
                format_args!("PCR {OWNER_PCR} = {found}, from another owner or program since the node booted"),
                format_args!("{wanted}, which measures the owners' keys"),
            );
        }
        Ok(())
    }

    /// The table of assurance levels, for a node that matches `image`.
    pub fn level(&self, image: &Image) -> (Assurance, &'static str) {
        match (self.tpm_kind(), image.snp_covers) {
            (Some(Kind::Software), _) => (Assurance::Simulated, "a software TPM"),
            (_, Some(Covers::Kernel)) if !image.has_unknown_firmware() => (Assurance::Confidential, "SEV-SNP"),
            (Some(Kind::Paravisor), _) => (Assurance::Confidential, "SEV-SNP with a vTPM bound to its report"),
            (Some(Kind::Hardware), _) if image.pins_boot() => (Assurance::Measured, "a TPM"),
            (_, Some(Covers::Kernel)) => (
                Assurance::Unattested,
                "SEV-SNP under firmware that may run the host's code; build the image and measure again",
            ),
            (Some(Kind::Hardware), _) => (Assurance::Unattested, "a TPM, but the image lacks PCR 4 or 9"),
            _ => (Assurance::Unattested, "SEV-SNP that covers firmware alone"),
        }
    }
}
