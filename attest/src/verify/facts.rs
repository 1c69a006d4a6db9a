//! What the hardware of one node has signed.

use crate::bytes::{Bytes, Hex};
use crate::error::{Check, Refusal, require};
use crate::evidence::Evidence;
use crate::policy::rules::Rules;
use crate::time::Time;
use crate::verify::azure::Launch;
use crate::verify::claims::Claims;
use crate::verify::nitro::Document;
use crate::verify::snp::chain::{Collateral, Genuine};
use crate::verify::tdx::TrustDomain;
use crate::verify::tpm::trust::TpmKind;
use crate::verify::tpm::{self, Quoted};

/// What trusted hardware has signed.
pub(crate) struct Facts {
    pub snp: Option<Genuine>,
    pub tdx: Option<TrustDomain>,
    pub tpm: Option<Quoted>,
    pub nitro: Option<Document>,
}

impl Facts {
    pub fn verify(
        evidence: &Evidence,
        collateral: Option<&Collateral>,
        rules: &Rules,
        at: Time,
    ) -> Result<Self, Refusal> {
        let Evidence { snp, tdx, tpm, nitro, .. } = evidence;
        let kinds = [snp.is_some(), tdx.is_some(), nitro.is_some()].into_iter().filter(|present| *present).count();
        require!(kinds <= 1 && (nitro.is_none() || tpm.is_none()), Format, "the evidence of several platforms", "one");
        let tdx = tdx.as_ref().map(|quote| TrustDomain::verify(quote, rules, at)).transpose()?;
        let nitro = nitro.as_ref().map(|document| Document::verify(document, rules, at)).transpose()?;
        let snp = match (snp, collateral) {
            (Some(snp), Some(collateral)) => Some(Genuine::verify(&snp.report, collateral, &rules.snp, at)?),
            (Some(_), None) => return Err(Check::Chain.refusal("an SNP report alone", "its certificates")),
            (None, _) => None,
        };
        // Of the partitions of a trust domain, only the paravisor's can get a report.
        let launch = tdx.as_ref().map(|domain| Launch { data: Hex(domain.report.report_data), vmpl: 0, id_key: None });
        let launch = launch.or(snp.as_ref().map(|genuine| (&genuine.report).into()));
        let tpm = tpm.as_ref().map(|quote| tpm::verify(quote, rules, launch, at)).transpose()?;
        Ok(Self { snp, tdx, tpm, nitro })
    }

    pub fn tpm_kind(&self) -> Option<TpmKind> {
        self.tpm.as_ref().map(|quoted| quoted.kind)
    }

    /// The processor's claims, then the TPM's.
    pub fn claims(&self) -> impl Iterator<Item = Claims> {
        let through_quote = self.tpm_kind() == Some(TpmKind::Paravisor);
        let processor = self.snp.iter().map(Genuine::claims).chain(self.tdx.iter().map(TrustDomain::claims));
        let processor = processor.map(move |it| Claims { challenge: it.challenge.filter(|_| !through_quote), ..it });
        processor.chain(self.tpm.iter().map(Quoted::claims)).chain(self.nitro.iter().map(Document::claims))
    }

    pub fn chip(&self) -> Option<Bytes> {
        self.claims().find_map(|claims| claims.chip)
    }
}
