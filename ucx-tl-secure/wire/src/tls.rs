//! The TLS configuration of secmpi: version 1.3, X25519MLKEM768, raw Ed25519 keys on both sides, no resumption.

use crate::{PublicKey, SigningKey};
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::aws_lc_rs::cipher_suite::{TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256};
use rustls::crypto::{CryptoProvider, aws_lc_rs};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::server::{AlwaysResolvesServerRawPublicKeys, NoServerSessionStorage};
use rustls::sign::{CertifiedKey, Signer};
use rustls::{
    CertificateError, ClientConfig, CommonState, ConnectionCommon, DigitallySignedStruct, DistinguishedName, Error,
    ServerConfig, SignatureAlgorithm, SignatureScheme,
};
use std::fmt;
use std::sync::Arc;

/// The DER of an Ed25519 SubjectPublicKeyInfo up to the key (RFC 8410, section 4).
const SPKI_PREFIX: &[u8] = b"\x30\x2a\x30\x05\x06\x03\x2b\x65\x70\x03\x21\x00";

/// The cipher suites that one side of a TLS connection allows. The client's order decides. Both have keys of 256 bits.
#[derive(Clone, Copy)]
pub(crate) enum Ciphers {
    /// The fastest for a connection that carries data.
    AesOnly,
    /// For a connection that only yields keys. Its cost is in hashing, and ChaCha20's suite has SHA-256, for which
    /// processors have instructions.
    ChaChaFirst,
}

/// A client that proves `key`, offers `alpn`, and goes on only with a server whose key `admit` accepts.
pub fn client_config(
    key: Arc<SigningKey>,
    alpn: &[u8],
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Arc<ClientConfig> {
    ClientTemplate::new(Ciphers::AesOnly, key, alpn).admitting(admit)
}

/// All of a client's configuration but for the server that it accepts. A copy is much cheaper than a new one.
pub(crate) struct ClientTemplate(ClientConfig);

impl ClientTemplate {
    pub(crate) fn new(ciphers: Ciphers, key: Arc<SigningKey>, alpn: &[u8]) -> Self {
        let mut config = ClientConfig::builder_with_provider(provider(ciphers))
            .with_protocol_versions(&[&rustls::version::TLS13])
            .expect("the provider has TLS 1.3")
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(Verifier(Box::new(|_| false))))
            .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(certified(key))));
        config.alpn_protocols = vec![alpn.to_vec()];
        config.resumption = Resumption::disabled();
        config.enable_sni = false;
        Self(config)
    }

    pub(crate) fn admitting(&self, admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static) -> Arc<ClientConfig> {
        let mut config = self.0.clone();
        config.dangerous().set_certificate_verifier(Arc::new(Verifier(Box::new(admit))));
        Arc::new(config)
    }
}

/// A server that proves `key`, speaks `alpn`, and goes on only with a client whose key `admit` accepts.
pub fn server_config(
    key: Arc<SigningKey>,
    alpn: &[u8],
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Arc<ServerConfig> {
    server_config_for(Ciphers::AesOnly, key, alpn, admit)
}

pub(crate) fn server_config_for(
    ciphers: Ciphers,
    key: Arc<SigningKey>,
    alpn: &[u8],
    admit: impl Fn(&PublicKey) -> bool + Send + Sync + 'static,
) -> Arc<ServerConfig> {
    let mut config = ServerConfig::builder_with_provider(provider(ciphers))
        .with_protocol_versions(&[&rustls::version::TLS13])
        .expect("the provider has TLS 1.3")
        .with_client_cert_verifier(Arc::new(Verifier(Box::new(admit))))
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(certified(key))));
    config.alpn_protocols = vec![alpn.to_vec()];
    config.session_storage = Arc::new(NoServerSessionStorage {});
    config.send_tls13_tickets = 0;
    Arc::new(config)
}

/// The name that rustls asks a client for. It is neither sent nor checked: peers are known by their keys.
pub fn server_name() -> ServerName<'static> {
    ServerName::try_from("secmpi").expect("a valid DNS name")
}

/// The key that the peer proved, once the handshake is complete.
pub fn peer_key(connection: &CommonState) -> Option<PublicKey> {
    let certificate = connection.peer_certificates()?.first().filter(|_| !connection.is_handshaking())?;
    parse_key(certificate).ok()
}

/// The `tls-exporter` value of RFC 9266, which binds evidence to this connection.
pub fn channel_binding<Side>(connection: &ConnectionCommon<Side>) -> Result<[u8; 32], Error> {
    connection.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", Some(&[]))
}

fn provider(ciphers: Ciphers) -> Arc<CryptoProvider> {
    let cipher_suites = match ciphers {
        Ciphers::AesOnly => vec![TLS13_AES_256_GCM_SHA384],
        Ciphers::ChaChaFirst => vec![TLS13_CHACHA20_POLY1305_SHA256, TLS13_AES_256_GCM_SHA384],
    };
    Arc::new(CryptoProvider {
        kx_groups: vec![aws_lc_rs::kx_group::X25519MLKEM768],
        cipher_suites,
        ..aws_lc_rs::default_provider()
    })
}

fn certified(key: Arc<SigningKey>) -> Arc<CertifiedKey> {
    let spki = CertificateDer::from([SPKI_PREFIX, &key.public().0].concat());
    Arc::new(CertifiedKey::new(vec![spki], Arc::new(LockedSigner(key))))
}

fn parse_key(spki: &[u8]) -> Result<PublicKey, Error> {
    let key = spki.strip_prefix(SPKI_PREFIX).and_then(|key| key.try_into().ok());
    key.map(PublicKey).ok_or(CertificateError::BadEncoding.into())
}

/// Signs handshakes without copying the key out of locked memory.
#[derive(Clone, Debug)]
struct LockedSigner(Arc<SigningKey>);

impl rustls::sign::SigningKey for LockedSigner {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&SignatureScheme::ED25519).then(|| Box::new(self.clone()) as _)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ED25519
    }
}

impl Signer for LockedSigner {
    fn sign(&self, text: &[u8]) -> Result<Vec<u8>, Error> {
        Ok(self.0.sign_raw(text).0.to_vec())
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ED25519
    }
}

struct Verifier(Box<dyn Fn(&PublicKey) -> bool + Send + Sync>);

impl Verifier {
    fn admit(&self, spki: &[u8]) -> Result<(), Error> {
        (self.0)(&parse_key(spki)?).then_some(()).ok_or(CertificateError::ApplicationVerificationFailure.into())
    }
}

impl fmt::Debug for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Verifier")
    }
}

/// rustls has one trait for each side, and these methods are the same in both.
macro_rules! raw_key_signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(rustls::PeerIncompatible::Tls12NotOffered.into())
        }

        fn verify_tls13_signature(
            &self,
            text: &[u8],
            spki: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
            rustls::crypto::verify_tls13_signature_with_raw_key(text, &spki.as_ref().into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.admit(spki).map(|()| ServerCertVerified::assertion())
    }

    raw_key_signatures!();
}

impl ClientCertVerifier for Verifier {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        spki: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.admit(spki).map(|()| ClientCertVerified::assertion())
    }

    raw_key_signatures!();
}
