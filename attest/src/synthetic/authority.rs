//! Authorities that sign with ECDSA, as Intel's and AWS's do.

use crate::bytes::Bytes;
use crate::synthetic::der::in_days;
use crate::x509;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{EcdsaKeyPair, EcdsaSigningAlgorithm};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, SignatureAlgorithm};
use std::ops::Range;
use std::time::Duration;

pub(crate) struct Authority(CertifiedIssuer<'static, KeyPair>, &'static SignatureAlgorithm);

/// A certificate, and its secret key in PKCS #8.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub(crate) struct Signer {
    pub certificate: Bytes,
    key: Bytes,
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

impl Authority {
    pub fn new(name: &str, algorithm: &'static SignatureAlgorithm, parent: Option<&Self>) -> Self {
        let (mut params, key) = (named(name), KeyPair::generate_for(algorithm).expect("a key"));
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = match parent {
            Some(parent) => CertifiedIssuer::signed_by(params, key, &parent.0),
            None => CertifiedIssuer::self_signed(params, key),
        };
        Self(issuer.expect("a certificate"), algorithm)
    }

    pub fn der(&self) -> Bytes {
        self.0.der()[..].into()
    }

    pub fn pem(&self) -> String {
        x509::pem("CERTIFICATE", self.0.der())
    }

    /// All that it certifies have the serial number 7.
    pub fn certify(&self, name: &str, extension: Option<rcgen::CustomExtension>) -> Signer {
        let (mut params, key) = (named(name), KeyPair::generate_for(self.1).expect("a key"));
        (params.is_ca, params.serial_number) = (IsCa::ExplicitNoCa, Some(7.into()));
        params.key_usages = vec![rcgen::KeyUsagePurpose::DigitalSignature];
        params.custom_extensions.extend(extension);
        let certificate = params.signed_by(&key, &self.0).expect("a certificate");
        Signer { certificate: certificate.der()[..].into(), key: Bytes(key.serialize_der()) }
    }

    /// A revocation list that is fresh on these days, counted from now.
    pub fn crl(&self, days: Range<i64>, revokes_all: bool) -> Bytes {
        let date = |days| rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(in_days(days).0);
        let revoked = rcgen::RevokedCertParams {
            serial_number: 7.into(),
            revocation_time: date(days.start),
            reason_code: None,
            invalidity_date: None,
        };
        let list = rcgen::CertificateRevocationListParams {
            this_update: date(days.start),
            next_update: date(days.end),
            crl_number: 1.into(),
            issuing_distribution_point: None,
            revoked_certs: Vec::from_iter(revokes_all.then_some(revoked)),
            key_identifier_method: rcgen::KeyIdMethod::Sha256,
        };
        list.signed_by(&self.0).expect("a list").der()[..].into()
    }
}

impl Signer {
    pub fn sign(&self, algorithm: &'static EcdsaSigningAlgorithm, text: &[u8]) -> Vec<u8> {
        let key = EcdsaKeyPair::from_pkcs8(algorithm, &self.key).expect("a key");
        key.sign(&SystemRandom::new(), text).expect("a signature").as_ref().into()
    }

    pub fn pem(&self) -> String {
        x509::pem("CERTIFICATE", &self.certificate)
    }
}
