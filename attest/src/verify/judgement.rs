//! How what a node's hardware has signed stands against a policy.

use crate::bytes::{Bytes, Hex, is_padded};
use crate::error::{Check, Refusal, one_of, require};
use crate::pcr::{OWNER_PCR, extend, extend_384};
use crate::policy::image::{Covers, Image};
use crate::policy::rules::Rules;
use crate::session::{owners_digest, sha384};
use crate::time::Time;
use crate::verify::claims::Verdict;
use crate::verify::facts::Facts;
use crate::verify::snp::{self, chain::Collateral};
use crate::verify::tdx::TrustDomain;
use crate::verify::tpm::trust::TpmKind;
use secmpi_wire::{Assurance, PublicKey};
use std::collections::BTreeMap;

impl Facts {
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
        self.tdx.iter().try_for_each(|domain| domain.check(&rules.tdx, self.tpm.is_none()))?;
        self.nitro.iter().try_for_each(|document| document.check(&rules.aws))?;
        self.tpm.iter().try_for_each(|quoted| quoted.check(rules))?;
        self.claims().try_for_each(|claims| claims.check_denied(&rules.deny))?;
        let image = self.best_image(rules)?;
        if let (Some(image), Some(owners)) = (image, owners) {
            self.check_measured_owners(image, owners)?;
        }
        let (assurance, basis) = match image.map_or((Assurance::Unattested, "no evidence"), |image| self.level(image)) {
            (Assurance::Confidential, _) if late && self.tdx.is_some() => {
                (Assurance::Measured, "TDX, with an agent started after boot")
            }
            (Assurance::Confidential, _) if late => (Assurance::Measured, "SEV-SNP, with an agent started after boot"),
            level => level,
        };
        // A policy without images asks for no evidence, so it is not known whether the node has any.
        let no_image = "; the policy lists no image (`secmpi policy init` drafts one, and a node without SEV-SNP, TDX \
                        or a TPM needs `--policy unattested`)";
        let hint = if rules.images.is_empty() { no_image } else { "" };
        let found = format_args!("a node that is {assurance} ({basis})");
        require!(assurance >= rules.minimum, Assurance, found, format_args!("at least {}{hint}", rules.minimum));
        let basis = basis.to_owned() + if rules.is_synthetic() { " under a synthetic root" } else { "" };
        Ok(Verdict { assurance, image: image.map(|image| image.name.clone()), basis })
    }

    /// The matching image that gives the highest level; none only for a node without evidence.
    fn best_image<'a>(&self, rules: &'a Rules) -> Result<Option<&'a Image>, Refusal> {
        if self.claims().next().is_none() {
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
        (image.pcrs.is_empty() || self.tpm.is_some())
            && (image.snp_covers.is_none() || self.snp.is_some())
            && (image.tdx.is_none() || self.tdx.is_some())
            && (image.nitro_pcrs.is_empty() || self.nitro.is_some())
    }

    fn mismatches(&self, image: &Image) -> Vec<Refusal> {
        let mut faults = Vec::new();
        let measurement = self.snp.as_ref().map(|genuine| genuine.report.measurement());
        let is_listed = |found: Hex<48>| image.any_signed_paravisor || image.snp_measurements.contains(&found.0);
        if image.snp_covers.is_some() && !measurement.is_some_and(is_listed) {
            let found = measurement.map_or("no SNP report".into(), |found| format!("measurement {found}"));
            faults.push(Check::Measurement.refusal(found, one_of(image.snp_measurements.iter().map(hex::encode))));
        }
        if let Some(wanted) = &image.tdx {
            let measurement = self.tdx.as_ref().map(|domain| Hex(domain.report.mr_td));
            if !measurement.is_some_and(|found| wanted.measurements.contains(&found.0)) {
                let found = measurement.map_or("no TDX quote".into(), |found| format!("MRTD {found}"));
                faults.push(Check::Measurement.refusal(found, one_of(wanted.measurements.iter().map(hex::encode))));
            }
            let rtmrs = self.tdx.as_ref().map(TrustDomain::rtmrs);
            faults.extend(differences(Check::Measurement, "RTMR", &wanted.rtmrs, rtmrs.as_ref().ok_or("no TDX quote")));
        }
        // Any guest can sign claims in a paravisor's format, so only the policy can say that it is one.
        match (image.covers() == Some(Covers::Paravisor), self.tpm_kind() == Some(TpmKind::Paravisor)) {
            (true, false) => faults.push(Check::Chain.refusal("no vTPM bound to the report", "the paravisor's")),
            (false, true) => {
                faults.push(Check::Chain.refusal("a paravisor's vTPM", "tdx_covers or snp_covers = \"paravisor\""))
            }
            _ => {}
        }
        let quoted = self.tpm.as_ref().map(|quoted| &quoted.pcrs).ok_or("no TPM quote");
        faults.extend(differences(Check::Pcr, "PCR", &image.pcrs, quoted));
        let documented = self.nitro.as_ref().map(|document| &document.pcrs).ok_or("no NitroTPM document");
        faults.extend(differences(Check::Pcr, "PCR", &image.nitro_pcrs, documented));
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
        if let (Some(Covers::Kernel), Some(domain)) = (image.covers(), &self.tdx) {
            let found = Hex(domain.report.mr_config_id);
            let wanted = format_args!("{digest}, the digest of the owners' keys, and then zeros");
            require!(is_padded(&digest.0, &found.0), Owner, format_args!("MRCONFIGID {found}"), wanted);
        }
        let pair = |found: &[u8], wanted: &[u8]| (Bytes::from(found), Bytes::from(wanted));
        let index = usize::from(OWNER_PCR);
        let quoted = self.tpm.iter().map(|it| pair(&it.pcrs[index].0, &extend(&[0; 32], &digest.0)));
        let documented = self.nitro.iter().map(|it| pair(&it.pcrs[index].0, &extend_384(&[0; 48], &sha384(&digest.0))));
        for (found, wanted) in quoted.chain(documented) {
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
            (Some(TpmKind::Software), _) => (Assurance::Simulated, "a software TPM"),
            (_, Some(Covers::Kernel)) if !image.has_unknown_firmware() => (Assurance::Confidential, "SEV-SNP"),
            (Some(TpmKind::Paravisor), _) if self.tdx.is_some() => {
                (Assurance::Confidential, "TDX with a vTPM bound to its quote")
            }
            // No firmware for TDX is known here to run nothing of the host's.
            (_, None) if image.covers() == Some(Covers::Kernel) => {
                (Assurance::Measured, "TDX, with firmware that may run the host's code")
            }
            (None, _) if self.nitro.is_some() => (Assurance::Measured, "NitroTPM"),
            (None, _) if self.tdx.is_some() => (Assurance::Unattested, "TDX that covers firmware alone"),
            (Some(TpmKind::Paravisor), _) => (Assurance::Confidential, "SEV-SNP with a vTPM bound to its report"),
            (Some(TpmKind::Hardware), _) if image.pins_boot() => (Assurance::Measured, "a TPM"),
            (_, Some(Covers::Kernel)) => (
                Assurance::Unattested,
                "SEV-SNP under firmware that may run the host's code; build the image and measure again",
            ),
            (Some(TpmKind::Hardware), _) => (Assurance::Unattested, "a TPM, but the image lacks PCR 4 or 9"),
            _ => (Assurance::Unattested, "SEV-SNP that covers firmware alone"),
        }
    }
}

/// A refusal for each register that lacks its value. In place of the values, `found` may say that there are none.
fn differences<const N: usize, const COUNT: usize>(
    check: Check,
    kind: &str,
    wanted: &BTreeMap<u8, [u8; N]>,
    found: Result<&[Hex<N>; COUNT], &str>,
) -> Vec<Refusal> {
    let fault = |(&index, &wanted): (&u8, &[u8; N])| {
        let found = match found.map(|values| values[usize::from(index)]) {
            Ok(value) if value.0 == wanted => return None,
            Ok(value) => format!("{kind} {index} = {value}"),
            Err(absence) => absence.into(),
        };
        Some(check.refusal(found, format_args!("{kind} {index} = {}", Hex(wanted))))
    };
    wanted.iter().filter_map(fault).collect()
}
