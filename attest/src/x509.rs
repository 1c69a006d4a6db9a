//! Certificates and revocation lists, kept with the bytes that were signed.

use crate::bytes::parse_hex;
use crate::error::{Check, Refusal, require};
use crate::files;
use crate::time::Time;
use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use x509_cert::der::{AnyRef, Decode, Reader, SliceReader, oid::ObjectIdentifier};

#[derive(Clone, Debug)]
pub(crate) struct Certificate {
    pub der: Vec<u8>,
    pub parsed: x509_cert::Certificate,
}

#[derive(Clone, Debug)]
pub(crate) struct Crl {
    pub der: Vec<u8>,
    pub parsed: x509_cert::crl::CertificateList,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Result<Self, Refusal> {
        let malformed = |error| Check::Format.refusal(format_args!("a malformed certificate ({error})"), "X.509");
        Ok(Self { parsed: Decode::from_der(der).map_err(malformed)?, der: der.to_vec() })
    }

    pub fn subject(&self) -> &x509_cert::name::Name {
        &self.parsed.tbs_certificate.subject
    }

    pub fn issuer(&self) -> &x509_cert::name::Name {
        &self.parsed.tbs_certificate.issuer
    }

    /// An RSAPublicKey in DER, or an uncompressed point.
    pub fn key(&self) -> &[u8] {
        self.parsed.tbs_certificate.subject_public_key_info.subject_public_key.raw_bytes()
    }

    pub fn extension(&self, id: ObjectIdentifier) -> Option<&[u8]> {
        let mut extensions = self.parsed.tbs_certificate.extensions.iter().flatten();
        extensions.find(|extension| extension.extn_id == id).map(|extension| extension.extn_value.as_bytes())
    }

    pub fn check_dates(&self, role: &str, at: Time) -> Result<(), Refusal> {
        let validity = self.parsed.tbs_certificate.validity;
        let (from, until) = (Time::of(validity.not_before), Time::of(validity.not_after));
        let wanted = format_args!("one that is valid at {at}");
        require!(at >= from, Validity, format_args!("a {role} certificate that is not valid before {from}"), wanted);
        require!(at <= until, Validity, format_args!("a {role} certificate that expired at {until}"), wanted);
        Ok(())
    }
}

impl Crl {
    pub fn parse(der: &[u8]) -> Result<Self, Refusal> {
        let malformed = |error| Check::Format.refusal(format_args!("a malformed revocation list ({error})"), "X.509");
        Ok(Self { parsed: Decode::from_der(der).map_err(malformed)?, der: der.to_vec() })
    }

    pub fn issued(&self) -> Time {
        Time::of(self.parsed.tbs_cert_list.this_update)
    }

    /// A list that names no next update is stale from the start.
    pub fn expires(&self) -> Time {
        self.parsed.tbs_cert_list.next_update.map_or(self.issued(), Time::of)
    }

    pub fn is_fresh(&self, at: Time) -> bool {
        (self.issued()..self.expires()).contains(&at)
    }

    pub fn lists(&self, certificate: &Certificate) -> bool {
        let mut revoked = self.parsed.tbs_cert_list.revoked_certificates.iter().flatten();
        revoked.any(|entry| entry.serial_number == certificate.parsed.tbs_certificate.serial_number)
    }
}

/// The first element of a DER sequence, as it stands: what the signature of a certificate or list covers.
pub(crate) fn signed_part(der: &[u8]) -> Option<&[u8]> {
    SliceReader::new(AnyRef::from_der(der).ok()?.value()).ok()?.tlv_bytes().ok()
}

/// The first DER value of `bytes`, without the padding that follows it in a TPM's storage.
pub(crate) fn first_value(bytes: &[u8]) -> Option<&[u8]> {
    SliceReader::new(bytes).ok()?.tlv_bytes().ok().filter(|value| value[0] == 0x30)
}

/// The binary objects of a file that is PEM, hex, base64 or itself binary.
pub(crate) fn unarmor(bytes: &[u8]) -> Result<Vec<Vec<u8>>, &'static str> {
    let Some(text) = files::text(bytes).filter(|text| !text.contains('\0')) else {
        return Ok(vec![bytes.to_vec()]);
    };
    let base64 = |text: &str| {
        let digits = text.replace(|c: char| c.is_whitespace() || c == '=', "").replace('-', "+").replace('_', "/");
        BASE64_STANDARD_NO_PAD.decode(digits).ok()
    };
    if text.trim().is_empty() {
        return Err("it is empty");
    }
    if !text.contains("-----BEGIN ") {
        let decoded = parse_hex(&text).ok().or_else(|| base64(&text));
        return Ok(vec![decoded.ok_or("it is text, but not PEM, hex or base64")?]);
    }
    let block = |block: &str| base64(block.split_once("-----")?.1.split_once("-----END ")?.0);
    text.split("-----BEGIN ").skip(1).map(block).collect::<Option<_>>().ok_or("it has a damaged PEM block")
}

/// The certificates of a file, which holds nothing else.
pub(crate) fn certificates(bytes: &[u8]) -> Result<Vec<Certificate>, String> {
    let parse = |der: &Vec<u8>| Certificate::parse(der).map_err(|refusal| format!("it holds {}", refusal.found));
    unarmor(bytes)?.iter().map(parse).collect()
}

pub(crate) fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|chunk| BASE64_STANDARD.encode(chunk) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}
