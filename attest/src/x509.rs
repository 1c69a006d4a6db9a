//! Certificates and revocation lists, kept with the bytes that were signed.

use crate::bytes::parse_hex;
use crate::error::{Check, Error, Refusal, require};
use crate::time::Time;
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use pem::{EncodeConfig, LineEnding, Pem};
use secmpi_config::files;
use std::path::Path;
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
    match text.matches("-----BEGIN ").count() {
        0 if text.trim().is_empty() => Err("it is empty"),
        0 => {
            let digits = text.replace(|c: char| c.is_whitespace() || c == '=', "").replace('-', "+").replace('_', "/");
            let decoded = parse_hex(&text).ok().or_else(|| BASE64_STANDARD_NO_PAD.decode(digits).ok());
            Ok(vec![decoded.ok_or("it is text, but not PEM, hex or base64")?])
        }
        // The library passes over a block that is cut short.
        begun => match pem::parse_many(&*text) {
            Ok(blocks) if blocks.len() == begun => Ok(blocks.into_iter().map(Pem::into_contents).collect()),
            _ => Err("it has a damaged PEM block"),
        },
    }
}

/// The certificates of a file, which holds nothing else.
pub(crate) fn certificates(bytes: &[u8]) -> Result<Vec<Certificate>, String> {
    let parse = |der: &Vec<u8>| Certificate::parse(der).map_err(|refusal| format!("it holds {}", refusal.found));
    unarmor(bytes)?.iter().map(parse).collect()
}

/// The certificates of a file in any encoding, as a policy holds them in line.
pub fn read_as_pem(path: &Path) -> crate::Result<String> {
    let certificates = certificates(&files::read(path)?).map_err(|cause| Error::file(path, cause))?;
    Ok(certificates.iter().map(|certificate| pem("CERTIFICATE", &certificate.der)).collect())
}

pub(crate) fn pem(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), EncodeConfig::new().set_line_ending(LineEnding::LF))
}
