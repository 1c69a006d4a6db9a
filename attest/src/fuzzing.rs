//! The way in for `fuzz/targets/evidence.rs`. It vouches for whatever it is given, to reach the parsers behind a signature.

use crate::bytes::{Bytes, Hex};
use crate::evidence::{TpmEvidence, Voucher};
use crate::pcr::PCR_COUNT;
use crate::session::sha256;
use crate::time::Time;
use crate::verify::azure;
use crate::verify::snp::report::{Report, at, policy};
use crate::verify::snp::vek::Vek;
use crate::verify::tpm::quote::QuoteKey;
use crate::verify::tpm::{credential, event_log, quote};
use crate::x509;
use crate::x509::{Certificate, Crl};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use std::sync::LazyLock;

/// Gives `bytes` to every parser of evidence.
pub fn parse_evidence(bytes: &[u8]) {
    let _ = (x509::certificates(bytes), x509::signed_part(bytes), event_log::replay(bytes));
    let _ = QuoteKey::restricted(bytes);
    let _ = Crl::parse(bytes).map(|crl| (crl.issued().to_string(), crl.expires().to_string()));
    if let Ok(certificate) = Certificate::parse(bytes) {
        let _ = (certificate.check_dates("it", Time::now()), credential::make(&certificate, &[], &[0; 32]));
    }
    let _ = report_and_its_key(bytes);
    let _ = event_log::check_rtmrs(bytes, &[Hex([0; 48]); 4]);
    claims(azure::split(bytes).map_or(bytes, |(_, claims)| claims));
    signed_quote(bytes);
}

fn report_and_its_key(bytes: &[u8]) -> Option<()> {
    let (report, certificate) = bytes.split_at_checked(Report::BYTES)?;
    let report = Report::parse(report).ok()?;
    let vek = Vek::parse(Certificate::parse(certificate).ok()?).ok()?;
    vek.check_describes(&report).ok()
}

fn claims(claims: &[u8]) {
    let mut report = [0; Report::BYTES];
    (report[at::VERSION], report[at::SIGNATURE_ALGORITHM]) = (2, 1);
    report[at::POLICY..][..8].copy_from_slice(&policy::ALWAYS_SET.to_le_bytes());
    report[at::REPORT_DATA..][..32].copy_from_slice(&sha256(claims));
    let _ = azure::open(claims, &Report::parse(&report).map(|report| (&report).into()).expect("a well-formed report"));
}

fn signed_quote(bytes: &[u8]) {
    static SIGNER: LazyLock<EcdsaKeyPair> =
        LazyLock::new(|| EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).expect("a key"));
    let numbers = SIGNER.sign(&SystemRandom::new(), bytes).expect("a signature");
    let (r, s) = numbers.as_ref().split_at(32);
    let genuine = [&[0, 0x18, 0, 0x0b, 0, 32], r, &[0, 32], s].concat();
    for signature in [genuine, bytes.to_vec()] {
        let evidence = TpmEvidence {
            voucher: Voucher::Paravisor { claims: Bytes(Vec::new()) },
            quote: bytes.into(),
            signature: Bytes(signature),
            pcrs: vec![Hex([0; 32]); PCR_COUNT],
        };
        let _ = quote::verify(&evidence, &QuoteKey::Encoded(SIGNER.public_key().as_ref().into()));
    }
}
