//! `TPM2_MakeCredential` without a TPM (part 1, section 24): a secret that only the TPM with a given endorsement key
//! can open, and that it opens only while it holds a given attestation key.

use crate::bytes::Bytes;
use crate::error::{Check, Refusal};
use crate::evidence::Credential;
use crate::session::sha256;
use crate::x509::Certificate;
use aws_lc_rs::error::Unspecified;
use aws_lc_rs::{agreement, cipher, digest, hmac, rand, rsa};
use x509_cert::der::Encode;

const IDENTITY: &[u8] = b"IDENTITY\0";

/// The hash and cipher of an endorsement key, by the TCG's default templates.
struct Template {
    hash: hmac::Algorithm,
    oaep: &'static rsa::OaepAlgorithm,
    cipher: &'static cipher::Algorithm,
    key_bytes: usize,
}

/// RSA 2048 and P-256.
static LOW_RANGE: Template =
    Template { hash: hmac::HMAC_SHA256, oaep: &rsa::OAEP_SHA256_MGF1SHA256, cipher: &cipher::AES_128, key_bytes: 16 };
/// RSA 3072 and P-384.
static HIGH_RANGE: Template =
    Template { hash: hmac::HMAC_SHA384, oaep: &rsa::OAEP_SHA384_MGF1SHA384, cipher: &cipher::AES_256, key_bytes: 32 };

struct Seed {
    template: &'static Template,
    plain: Vec<u8>,
    encrypted: Vec<u8>,
}

/// Wraps `secret` for the TPM of `endorsement` and the key whose TPMT_PUBLIC is `key`.
pub(crate) fn make(endorsement: &Certificate, key: &[u8], secret: &[u8; 32]) -> Result<Credential, Refusal> {
    let name = [&super::quote::SHA256.to_be_bytes()[..], &sha256(key)].concat();
    let seed = match endorsement.key() {
        point @ [4, ..] if point.len() == 65 => ecc_seed(point, &agreement::ECDH_P256, &LOW_RANGE),
        point @ [4, ..] => ecc_seed(point, &agreement::ECDH_P384, &HIGH_RANGE),
        _ => rsa_seed(endorsement),
    };
    seed.and_then(|seed| wrap(seed, &name, secret))
        .map_err(|_| Check::Activation.refusal("an unusable endorsement key", "RSA 2048 or 3072, P-256 or P-384"))
}

/// Annex B.10.4.
fn rsa_seed(endorsement: &Certificate) -> Result<Seed, Unspecified> {
    let info = endorsement.parsed.tbs_certificate.subject_public_key_info.to_der().map_err(|_| Unspecified)?;
    let key = rsa::OaepPublicEncryptingKey::new(rsa::PublicEncryptingKey::from_der(&info)?)?;
    let template = if key.key_size_bits() == 2048 { &LOW_RANGE } else { &HIGH_RANGE };
    let (mut plain, mut encrypted) = (vec![0; template.hash_bytes()], vec![0; key.ciphertext_size()]);
    rand::fill(&mut plain)?;
    key.encrypt(template.oaep, &plain, &mut encrypted, Some(IDENTITY))?;
    Ok(Seed { template, plain, encrypted })
}

/// Annex C.6.4, with KDFe of 11.4.10.3.
fn ecc_seed(
    point: &[u8],
    curve: &'static agreement::Algorithm,
    template: &'static Template,
) -> Result<Seed, Unspecified> {
    let ephemeral = agreement::PrivateKey::generate(curve)?;
    let public = ephemeral.compute_public_key()?;
    let (x, y) = public.as_ref()[1..].split_at(public.as_ref().len() / 2);
    let plain = agreement::agree(&ephemeral, agreement::UnparsedPublicKey::new(curve, point), Unspecified, |z| {
        let text = [&1u32.to_be_bytes(), z, IDENTITY, x, &point[1..=x.len()]].concat();
        Ok(digest::digest(template.hash.digest_algorithm(), &text).as_ref().to_vec())
    })?;
    Ok(Seed { template, plain, encrypted: [sized(x), sized(y)].concat() })
}

/// Sections 24.4 and 24.5.
fn wrap(seed: Seed, name: &[u8], secret: &[u8]) -> Result<Credential, Unspecified> {
    let template = seed.template;
    let key = cipher::UnboundCipherKey::new(template.cipher, &seed.derive(b"STORAGE\0", name, template.key_bytes))?;
    let mut identity = sized(secret);
    cipher::EncryptingKey::cfb128(key)?
        .less_safe_encrypt(&mut identity, cipher::EncryptionContext::Iv128([0; 16].into()))?;
    let key = hmac::Key::new(template.hash, &seed.derive(b"INTEGRITY\0", &[], template.hash_bytes()));
    let tag = hmac::sign(&key, &[&identity, name].concat());
    Ok(Credential { blob: Bytes([sized(tag.as_ref()), identity].concat()), encrypted_seed: Bytes(seed.encrypted) })
}

impl Seed {
    /// KDFa of 11.4.10.2, for at most one digest's worth of key.
    fn derive(&self, label: &[u8], context: &[u8], bytes: usize) -> Vec<u8> {
        let text = [&1u32.to_be_bytes(), label, context, &(8 * bytes as u32).to_be_bytes()].concat();
        hmac::sign(&hmac::Key::new(self.template.hash, &self.plain), &text).as_ref()[..bytes].to_vec()
    }
}

impl Template {
    fn hash_bytes(&self) -> usize {
        self.hash.digest_algorithm().output_len()
    }
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}
