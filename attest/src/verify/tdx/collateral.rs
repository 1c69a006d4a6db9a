//! Intel's collateral: which platforms it is for, for how long, and whether Intel signed it.

use crate::bytes::{Bytes, Hex};
use crate::error::{Check, Refusal};
use crate::evidence::IntelCollateral;
use crate::policy::rules::Rules;
use crate::time::Time;
use crate::verify::tdx::library::Ours;
use crate::x509::{self, Certificate, Crl};
use aws_lc_rs::signature::{ECDSA_P256_SHA256_ASN1, ECDSA_P256_SHA256_FIXED, UnparsedPublicKey};
use dcap_qvl::intel::{quote_ca_with, quote_fmspc_with};
use serde::Deserialize;
use std::ops::Range;

/// The SHA-256 of the certificate of "Intel SGX Root CA".
const ROOT: &str = "44a0196b2b99f889b8e149e95b807a350e7424964399e885a7cbb8ccfab674d3";

/// The platforms that share one set of collateral.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Family {
    pub fmspc: Hex<6>,
    /// Which of Intel's authorities certifies them: `platform` or `processor`.
    pub authority: &'static str,
}

/// The fields that TCB information and a quoting enclave's identity begin with.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Heading {
    issue_date: Time,
    next_update: Time,
    tcb_evaluation_data_number: u32,
    fmspc: Option<Hex<6>>,
}

impl Family {
    /// What a quote says of itself, which only its appraisal proves.
    pub fn of(quote: &[u8]) -> Result<Self, Refusal> {
        let read = || {
            let quote = dcap_qvl::quote::Quote::parse(quote)?;
            let authority = quote_ca_with::<Ours>(&quote)?.as_id_str();
            anyhow::Ok(Self { fmspc: Hex(quote_fmspc_with::<Ours>(&quote)?), authority })
        };
        read().map_err(|cause| Check::Format.refusal(format_args!("an unusable quote ({cause:#})"), "one of TDX"))
    }
}

impl IntelCollateral {
    pub fn family(&self) -> Option<Family> {
        let issuer = Crl::parse(&self.pck_crl).ok()?.parsed.tbs_cert_list.issuer.to_string().to_lowercase();
        let authority = ["platform", "processor"].into_iter().find(|word| issuer.contains(word))?;
        Some(Family { fmspc: serde_json::from_str::<Heading>(&self.tcb_info).ok()?.fmspc?, authority })
    }

    /// When all of its parts hold.
    pub fn validity(&self) -> Option<Range<Time>> {
        let heading = |text| serde_json::from_str::<Heading>(text).ok().map(|it| it.issue_date..it.next_update);
        let list = |der: &Bytes| Crl::parse(der).ok().map(|crl| crl.issued()..crl.expires());
        let parts =
            [heading(&self.tcb_info)?, heading(&self.qe_identity)?, list(&self.pck_crl)?, list(&self.root_ca_crl)?];
        parts.into_iter().reduce(|all, part| all.start.max(part.start)..all.end.min(part.end))
    }

    /// Orders the sets of one family. Intel signs old verdicts anew for a while, so their number counts first.
    pub fn recency(&self) -> Option<(u32, Time)> {
        Some((serde_json::from_str::<Heading>(&self.tcb_info).ok()?.tcb_evaluation_data_number, self.validity()?.start))
    }

    pub fn is_fresh(&self, at: Time) -> bool {
        self.validity().is_some_and(|validity| validity.contains(&at))
    }

    /// Intel's root, which ends each of its chains.
    pub fn root(&self, rules: &Rules) -> Option<Certificate> {
        x509::certificates(self.tcb_info_issuer_chain.as_bytes()).ok()?.pop().filter(|root| rules.is_pinned(root, ROOT))
    }

    /// Whether it is worth keeping. Only the appraisal of a quote checks it in full.
    pub fn is_intels(&self, rules: &Rules) -> bool {
        let signed = |chain: &str, text: &str, signature: &Bytes| {
            let (root, signer) = (self.root(rules)?, x509::certificates(chain.as_bytes()).ok()?.into_iter().next()?);
            let by_root = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, root.key());
            by_root.verify(x509::signed_part(&signer.der)?, signer.parsed.signature.raw_bytes()).ok()?;
            UnparsedPublicKey::new(&ECDSA_P256_SHA256_FIXED, signer.key()).verify(text.as_bytes(), signature).ok()
        };
        signed(&self.tcb_info_issuer_chain, &self.tcb_info, &self.tcb_info_signature)
            .and(signed(&self.qe_identity_issuer_chain, &self.qe_identity, &self.qe_identity_signature))
            .and(self.family())
            .is_some()
    }

    pub(super) fn for_library(self) -> dcap_qvl::QuoteCollateralV3 {
        dcap_qvl::QuoteCollateralV3 {
            pck_crl_issuer_chain: self.pck_crl_issuer_chain,
            root_ca_crl: self.root_ca_crl.0,
            pck_crl: self.pck_crl.0,
            tcb_info_issuer_chain: self.tcb_info_issuer_chain,
            tcb_info: self.tcb_info,
            tcb_info_signature: self.tcb_info_signature.0,
            qe_identity_issuer_chain: self.qe_identity_issuer_chain,
            qe_identity: self.qe_identity,
            qe_identity_signature: self.qe_identity_signature.0,
            pck_certificate_chain: None,
        }
    }
}
