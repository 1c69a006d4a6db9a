//! Certificates and revocation lists as AMD writes them: RSA-PSS with SHA-384, which no certificate builder offers.

use crate::time::Time;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{EcdsaKeyPair, KeyPair, RSA_PSS_SHA384, RsaKeyPair};
use x509_cert::der::asn1::{GeneralizedTime, Ia5StringRef};
use x509_cert::der::{AnyRef, Encode, Tag, oid::ObjectIdentifier};

pub(crate) struct Issuer {
    key: RsaKeyPair,
    name: Vec<u8>,
    serial: u8,
    pub certificate: Vec<u8>,
}

impl Issuer {
    /// A certified authority, which without a `parent` is a root.
    pub fn new(common_name: &str, serial: u8, full_size: bool, parent: Option<&Self>) -> Self {
        let key = RsaKeyPair::generate(if full_size { KeySize::Rsa4096 } else { KeySize::Rsa2048 }).expect("a key");
        let mut issuer = Self { key, name: name(common_name), serial, certificate: Vec::new() };
        let key = issuer.key.public_key().as_der().expect("DER");
        issuer.certificate = parent.unwrap_or(&issuer).issue(serial, &issuer.name, key.as_ref(), 9000, &[]);
        issuer
    }

    /// A certificate for a key that signs reports, valid for a year.
    pub fn certify(&self, key: &EcdsaKeyPair, extensions: &[(ObjectIdentifier, Vec<u8>)]) -> Vec<u8> {
        self.issue(0, &name("SEV-VEK"), key.public_key().as_der().expect("DER").as_ref(), 365, extensions)
    }

    pub fn crl(&self, from: Time, until: Time, revoked: &[&Self]) -> Vec<u8> {
        let entries: Vec<_> = revoked.iter().map(|issuer| sequence(&[integer(issuer.serial), time(from)])).collect();
        self.sign(&[integer(1), algorithm(), self.name.clone(), time(from), time(until), sequence(&entries)])
    }

    fn issue(
        &self,
        serial: u8,
        subject: &[u8],
        key: &[u8],
        days: i64,
        extensions: &[(ObjectIdentifier, Vec<u8>)],
    ) -> Vec<u8> {
        let extension = |(id, value): &(ObjectIdentifier, Vec<u8>)| sequence(&[der(id), tagged(0x04, value)]);
        let extensions = tagged(0xa3, &sequence(&extensions.iter().map(extension).collect::<Vec<_>>()));
        let (version, validity) = (tagged(0xa0, &integer(2)), sequence(&[time(in_days(-1)), time(in_days(days))]));
        self.sign(&[
            version,
            integer(serial),
            algorithm(),
            self.name.clone(),
            validity,
            subject.into(),
            key.into(),
            extensions,
        ])
    }

    fn sign(&self, fields: &[Vec<u8>]) -> Vec<u8> {
        let (text, mut bits) = (sequence(fields), vec![0; 1 + self.key.public_modulus_len()]);
        self.key
            .sign(&RSA_PSS_SHA384, &aws_lc_rs::rand::SystemRandom::new(), &text, &mut bits[1..])
            .expect("a signature");
        sequence(&[text, algorithm(), tagged(0x03, &bits)])
    }
}

pub(super) fn integer(value: u8) -> Vec<u8> {
    der(&value)
}

pub(super) fn text(text: &str) -> Vec<u8> {
    der(&Ia5StringRef::new(text).expect("ASCII"))
}

fn algorithm() -> Vec<u8> {
    sequence(&[der(&ObjectIdentifier::new_unwrap("1.2.840.113549.1.1.10"))])
}

fn name(common_name: &str) -> Vec<u8> {
    der(&format!("CN={common_name}").parse::<x509_cert::name::Name>().expect("a name"))
}

fn time(time: Time) -> Vec<u8> {
    der(&GeneralizedTime::from_unix_duration(std::time::Duration::from_secs(time.0)).expect("a date"))
}

pub(crate) fn sequence(fields: &[Vec<u8>]) -> Vec<u8> {
    tagged(0x30, &fields.concat())
}

pub(crate) fn tagged(tag: u8, contents: &[u8]) -> Vec<u8> {
    der(&AnyRef::new(Tag::try_from(tag).expect("a tag"), contents).expect("a short value"))
}

pub(crate) fn der(value: &impl Encode) -> Vec<u8> {
    value.to_der().expect("a value that DER can encode")
}

pub(crate) fn in_days(days: i64) -> Time {
    Time(Time::now().0.saturating_add_signed(days * 24 * 3600))
}
