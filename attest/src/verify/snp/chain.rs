//! From a report to AMD's pinned roots: what makes a report genuine.

use crate::bytes::Bytes;
use crate::error::{Check, Refusal, require};
use crate::policy::product::{Product, Tcb};
use crate::policy::sections::SnpRules;
use crate::time::Time;
use crate::verify::claims::{Challenge, Claims};
use crate::verify::snp::report::{KeyKind, Report, at};
use crate::verify::snp::vek::Vek;
use crate::x509;
use crate::x509::{Certificate, Crl};
use aws_lc_rs::signature::{RSA_PSS_2048_8192_SHA384, UnparsedPublicKey};
use serde::{Deserialize, Serialize};
use sev::certs::snp::builtin::{genoa, milan, turin};
use std::sync::LazyLock;
use x509_cert::der::asn1::BitString;

/// The certificates and revocation lists with which a report is checked, from wherever they came.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Collateral {
    pub vek: Bytes,
    pub intermediate: Bytes,
    pub crls: Vec<Bytes>,
}

/// The root key (ARK) of one product, and the signing key (ASK) that is known without asking.
#[derive(Clone, Copy)]
pub(crate) struct Authority<'a> {
    pub product: Product,
    pub root: &'a Certificate,
    pub signing_key: &'a Certificate,
}

/// A report that AMD's hardware signed.
#[derive(Debug)]
pub(crate) struct Genuine {
    pub report: Report,
    pub vek: Vek,
    pub intermediate: Certificate,
    pub current: Tcb,
    pub committed: Tcb,
    pub launch: Tcb,
}

/// In the order of `Product`.
static PINNED: LazyLock<[[Certificate; 2]; 3]> = LazyLock::new(|| {
    let parse = |pem| x509::certificates(pem).expect("AMD's certificates are well-formed").remove(0);
    [[milan::ARK, milan::ASK], [genoa::ARK, genoa::ASK], [turin::ARK, turin::ASK]].map(|pair| pair.map(parse))
});

impl<'a> Authority<'a> {
    #[cfg_attr(not(feature = "synthetic"), expect(unused_variables))]
    pub fn of(product: Product, rules: &'a SnpRules) -> Self {
        #[cfg(feature = "synthetic")]
        if let [root, signing_key] = &rules.synthetic_roots.certificates[..] {
            return Self { product, root, signing_key };
        }
        let [root, signing_key] = &PINNED[product as usize];
        Self { product, root, signing_key }
    }

    pub fn issued(&self, intermediate: &Certificate) -> bool {
        issued(self.root, intermediate)
    }

    pub fn issued_crl(&self, crl: &Crl) -> bool {
        crl.parsed.tbs_cert_list.issuer == *self.root.subject() && signed(self.root, &crl.der, &crl.parsed.signature)
    }

    pub fn check_chain(&self, vek: &Vek, intermediate: &Certificate, at: Time) -> Result<(), Refusal> {
        let (kind, role, product) = (vek.kind().name(), vek.kind().issuer(), self.product);
        let subject = intermediate.subject().to_string();
        let wanted = format_args!("an {role} that AMD's root key for {product} signed");
        require!(self.issued(intermediate), Chain, format_args!("\"{subject}\" from another authority"), wanted);
        let for_providers = subject.contains("CN=SEV-VLEK");
        let found = format_args!("a {kind} under \"{subject}\"");
        require!(
            for_providers == (vek.kind() == KeyKind::Vlek),
            SigningKey,
            found,
            format_args!("one under the {role}")
        );
        let found = format_args!("a {kind} that \"{subject}\" did not sign");
        require!(issued(intermediate, &vek.certificate), Chain, found, "one that AMD signed");
        self.root.check_dates("root", at)?;
        intermediate.check_dates(role, at)?;
        vek.certificate.check_dates(kind, at)
    }
}

impl Genuine {
    pub fn verify(report: &[u8], collateral: &Collateral, rules: &SnpRules, now: Time) -> Result<Self, Refusal> {
        let report = Report::parse(report)?;
        let vek = Vek::parse(Certificate::parse(&collateral.vek)?)?;
        let intermediate = Certificate::parse(&collateral.intermediate)?;
        Authority::of(vek.product, rules).check_chain(&vek, &intermediate, now)?;
        vek.check_describes(&report)?;
        let found = format_args!("a report that this {} did not sign", vek.kind().name());
        require!(report.is_signed_by(vek.certificate.key()), Signature, found, "a valid signature");
        let tcb = |offset| report.tcb(vek.product, offset);
        let (current, committed, launch) = (tcb(at::CURRENT_TCB)?, tcb(at::COMMITTED_TCB)?, tcb(at::LAUNCH_TCB)?);
        Ok(Self { report, vek, intermediate, current, committed, launch })
    }

    pub fn claims(&self) -> Claims {
        Claims {
            challenge: Some(Challenge::Report(self.report.report_data())),
            chip: self.vek.chip().cloned(),
            measurements: vec![self.report.measurement().0[..].into()],
        }
    }

    /// Every VCEK has serial number 0, so AMD can revoke only the intermediate.
    pub fn check_revocation(&self, crls: &[Bytes], rules: &SnpRules, at: Time) -> Result<(), Refusal> {
        let (authority, role) = (Authority::of(self.vek.product, rules), self.vek.kind().issuer());
        let crls = crls.iter().map(|der| Crl::parse(der)).collect::<Result<Vec<_>, _>>()?;
        for crl in &crls {
            require!(
                authority.issued_crl(crl),
                Revocation,
                "a CRL from another authority",
                "one that AMD's root signed"
            );
            require!(
                !crl.lists(&self.intermediate),
                Revocation,
                format_args!("a revoked {role}"),
                "one in good standing"
            );
        }
        if !rules.require_crl || crls.iter().any(|crl| crl.is_fresh(at)) {
            return Ok(());
        }
        let found = match crls.iter().max_by_key(|crl| crl.issued()) {
            Some(crl) if crl.issued() > at => format!("a CRL that is not valid before {}", crl.issued()),
            Some(crl) => format!("a stale CRL, which expired at {}", crl.expires()),
            None => format!("no CRL for {}", self.vek.product),
        };
        let wanted = format_args!("one that is fresh at {at}, from the policy's snp.bundle or snp.key_service");
        Err(Check::Revocation.refusal(found, wanted))
    }
}

pub(crate) fn issued(issuer: &Certificate, certificate: &Certificate) -> bool {
    certificate.issuer() == issuer.subject() && signed(issuer, &certificate.der, &certificate.parsed.signature)
}

/// AMD signs with RSA-PSS and SHA-384 only, so the algorithm that the object names is not consulted.
fn signed(issuer: &Certificate, der: &[u8], signature: &BitString) -> bool {
    let key = UnparsedPublicKey::new(&RSA_PSS_2048_8192_SHA384, issuer.key());
    x509::signed_part(der).is_some_and(|text| key.verify(text, signature.raw_bytes()).is_ok())
}
