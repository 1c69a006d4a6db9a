//! Appraisal: from evidence and a policy to an assurance level. Nothing here does I/O or reads a clock.

use crate::bytes::{Bytes, Hex};
use crate::error::{one_of, require};
use crate::evidence::Evidence;
use crate::policy::{Covers, Deny, Image, Rules};
use crate::snp::{self, Collateral, Genuine};
use crate::tpm::{self, Kind, OWNER_PCR, Quoted};
use crate::{Check, Refusal, Session, Start, Time, owners_digest};
use secmpi_wire::{Assurance, PublicKey};
use serde::{Deserialize, Serialize};

/// Everything that an appraisal depends on, but for the policy.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Case {
    pub at: Time,
    pub session: Session,
    pub nonce: Hex<32>,
    /// When the agent was started, as far as the launcher knows.
    pub start: Start,
    pub evidence: Evidence,
    pub collateral: Option<Collateral>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Verdict {
    pub assurance: Assurance,
    pub image: Option<String>,
    /// The evidence, in a few words.
    pub basis: String,
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}: {}", self.assurance, self.basis)?;
        self.image.as_ref().map_or(Ok(()), |name| write!(f, ", image \"{name}\""))
    }
}

/// What trusted hardware has signed.
pub(crate) struct Facts {
    pub snp: Option<Genuine>,
    pub tpm: Option<Quoted>,
}

impl Case {
    /// The verdict, and the ID of the node's chip.
    pub fn appraise(&self, rules: &Rules) -> Result<(Verdict, Option<Bytes>), Refusal> {
        if let Some(hafnium) = &self.evidence.hafnium {
            return hafnium.appraise(self, rules);
        }
        let facts = Facts::verify(&self.evidence, self.collateral.as_ref(), rules, self.at)?;
        self.check_binding(&facts)?;
        check_owners(&self.evidence.owners, &self.session.owner, rules)?;
        let late = [self.start, self.evidence.start].contains(&Start::AfterBoot);
        let verdict = facts.judge(rules, self.collateral.as_ref(), Some(&self.evidence.owners), late, self.at)?;
        Ok((verdict, facts.chip().cloned()))
    }

    pub fn check_binding(&self, facts: &Facts) -> Result<(), Refusal> {
        let binding = self.session.binding(&self.nonce.0, &self.evidence.owners, self.evidence.start);
        let wanted = "evidence made for this nonce, connection, node key and job; this was replayed or relayed";
        if let Some(quoted) = &facts.tpm {
            require!(*quoted.nonce == binding[..32], Binding, format_args!("a quote of {}", quoted.nonce), wanted);
        }
        // A paravisor's report is bound through the quote, whose key it vouches for.
        if let Some(genuine) = facts.snp.as_ref().filter(|_| facts.tpm_kind() != Some(Kind::Paravisor)) {
            let data = genuine.report.report_data();
            require!(data.0 == binding, Binding, format_args!("report data {data}"), wanted);
        }
        Ok(())
    }
}

/// Whoever else a node obeys could have run a job there first, and left something behind.
fn check_owners(owners: &[PublicKey], owner: &PublicKey, rules: &Rules) -> Result<(), Refusal> {
    require!(owners.contains(owner), Owner, format_args!("a node that obeys [{}]", one_of(owners)), owner);
    for other in owners.iter().filter(|other| *other != owner) {
        let found = format_args!("a node that also obeys {other}");
        require!(rules.co_owners.contains(other), Owner, found, "only the job's owner and the policy's co_owners");
    }
    Ok(())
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
        let listed = &rules.tpm.chips;
        if let Some(id) = self.tpm.as_ref().and_then(|quoted| quoted.id.as_ref()).filter(|_| !listed.is_empty()) {
            require!(listed.contains(id), Chip, format_args!("TPM {id}"), "one of tpm.chips");
        }
        self.check_denied(&rules.deny)?;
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

    /// The ID of the processor, or else of the TPM.
    pub fn chip(&self) -> Option<&Bytes> {
        self.snp.as_ref().and_then(|genuine| genuine.vek.chip()).or(self.tpm.as_ref().and_then(|tpm| tpm.id.as_ref()))
    }

    fn check_denied(&self, deny: &Deny) -> Result<(), Refusal> {
        let processor = self.snp.iter().filter_map(|genuine| genuine.vek.chip());
        for chip in processor.chain(self.tpm.iter().filter_map(|quoted| quoted.id.as_ref())) {
            let denied = deny.chips.iter().any(|denied| crate::bytes::is_padded(chip, denied));
            require!(!denied, DenyList, format_args!("chip {chip}"), "one that is not in deny.chips");
        }
        let measurement = self.snp.as_ref().map(|genuine| genuine.report.measurement());
        let pcrs = self.tpm.iter().flat_map(|quoted| &quoted.pcrs).map(|pcr| &pcr.0[..]);
        for value in pcrs.chain(measurement.as_ref().map(|measurement| &measurement.0[..])) {
            let denied = deny.images.iter().any(|denied| **denied == *value);
            require!(!denied, DenyList, format_args!("image {}", hex::encode(value)), "one that is not in deny.images");
        }
        Ok(())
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
            let (found, wanted) = (quoted.pcrs[usize::from(OWNER_PCR)], Hex(tpm::extend(&[0; 32], &digest.0)));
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
            (_, Some(Covers::Kernel)) => (Assurance::Confidential, "SEV-SNP"),
            (Some(Kind::Paravisor), _) => (Assurance::Confidential, "SEV-SNP with a vTPM bound to its report"),
            (Some(Kind::Hardware), _) if image.pins_boot() => (Assurance::Measured, "a TPM"),
            (Some(Kind::Hardware), _) => (Assurance::Unattested, "a TPM, but the image lacks PCR 4 or 9"),
            _ => (Assurance::Unattested, "SEV-SNP that covers firmware alone"),
        }
    }
}
