//! Gives `dcap-qvl` the cryptography and the X.509 reader that the rest of secmpi uses.

use crate::session::{sha256, sha384};
use crate::x509::Certificate;
use dcap_qvl::config::{Config, CryptoProvider, EcdsaSigEncoder, ParsedCert, PckCa, X509Codec};
use rustls_pki_types::SignatureVerificationAlgorithm;
use x509_cert::der::asn1::UintRef;
use x509_cert::der::{Encode, oid::ObjectIdentifier};

pub(crate) struct Ours;

impl Config for Ours {
    type X509 = Self;
    type SigEncoder = Self;
    type Crypto = Self;
}

impl CryptoProvider for Ours {
    fn sig_algo() -> &'static dyn SignatureVerificationAlgorithm {
        webpki::aws_lc_rs::ECDSA_P256_SHA256
    }

    fn sha256(data: &[u8]) -> [u8; 32] {
        sha256(data)
    }

    fn sha384(data: &[u8]) -> [u8; 48] {
        sha384(data)
    }
}

impl EcdsaSigEncoder for Ours {
    fn encode_ecdsa_sig(r: &[u8], s: &[u8]) -> anyhow::Result<Vec<u8>> {
        Ok([UintRef::new(r)?, UintRef::new(s)?].to_der()?)
    }
}

pub(crate) struct Parsed(Certificate);

impl X509Codec for Ours {
    type Parsed<'a> = Parsed;

    fn from_der(der: &[u8]) -> anyhow::Result<Parsed> {
        Ok(Parsed(Certificate::parse(der)?))
    }
}

impl ParsedCert for Parsed {
    fn pck_ca(&self) -> Option<PckCa> {
        let issuer = self.0.issuer().to_string();
        let known = [("Processor", PckCa::Processor), ("Platform", PckCa::Platform)];
        known.into_iter().find(|(word, _)| issuer.contains(word)).map(|(_, authority)| authority)
    }

    fn extension(&self, oid: &[u8]) -> anyhow::Result<Option<Vec<u8>>> {
        let oid = ObjectIdentifier::from_bytes(oid).map_err(anyhow::Error::msg)?;
        Ok(self.0.extension(oid).map(<[u8]>::to_vec))
    }
}
