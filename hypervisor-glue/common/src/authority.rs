//! Provisions a software TPM as a manufacturer would. `swtpm_setup` takes seconds for this, making RSA keys.

use anyhow::{Result, bail};
use rcgen::{
    BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    KeyPair, KeyUsagePurpose, PublicKeyData, SignatureAlgorithm,
};
use tss_esapi::Context;
use tss_esapi::abstraction::{AsymmetricAlgorithmSelection, ek};
use tss_esapi::attributes::NvIndexAttributes;
use tss_esapi::handles::NvIndexTpmHandle;
use tss_esapi::interface_types::algorithm::HashingAlgorithm;
use tss_esapi::interface_types::ecc::EccCurve;
use tss_esapi::interface_types::resource_handles::{NvAuth, Provision};
use tss_esapi::interface_types::session_handles::AuthSession;
use tss_esapi::structures::{MaxNvBuffer, NvPublic, Public};

/// Where the TCG's EK Credential Profile keeps the certificate of the P-256 endorsement key.
const EK_CERTIFICATE_INDEX: u32 = 0x01c0_000a;
/// tcg-kp-EKCertificate.
const EK_CERTIFICATE_USAGE: [u64; 5] = [2, 23, 133, 8, 1];

/// The manufacturer of one cluster's TPMs. Its key is never written down.
pub struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    pub fn new() -> Result<Self> {
        let mut params = named("secmpi simulated TPM authority");
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        Ok(Self(CertifiedIssuer::self_signed(params, KeyPair::generate()?)?))
    }

    /// Its own certificate, in DER.
    pub fn certificate(&self) -> Vec<u8> {
        self.0.der().to_vec()
    }

    /// Stores a certificate for the P-256 endorsement key of the running TPM at `tcti` in that TPM.
    pub fn provision(&self, tcti: &str, node: &str) -> Result<()> {
        secmpi_tss::load().map_err(|cause| anyhow::anyhow!("a software TPM needs libtss2, from tpm2-tss: {cause}"))?;
        let mut tpm = Context::new(tcti.parse()?)?;
        let key = endorsement_key(&mut tpm)?;
        tpm.set_sessions((Some(AuthSession::Password), None, None));
        store_certificate(&mut tpm, self.certify(node, &key)?)
    }

    fn certify(&self, node: &str, key: &EndorsementKey) -> Result<Vec<u8>> {
        let mut params = named(&format!("secmpi simulated TPM of {node}"));
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::KeyAgreement];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::Other(EK_CERTIFICATE_USAGE.into())];
        params.use_authority_key_identifier_extension = true;
        Ok(params.signed_by(key, &self.0)?.der().to_vec())
    }
}

fn named(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params
}

/// An uncompressed P-256 point.
struct EndorsementKey([u8; 65]);

impl PublicKeyData for EndorsementKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

fn endorsement_key(tpm: &mut Context) -> Result<EndorsementKey> {
    let handle = ek::create_ek_object_2(tpm, AsymmetricAlgorithmSelection::Ecc(EccCurve::NistP256), None)?;
    let (public, _, _) = tpm.read_public(handle)?;
    tpm.flush_context(handle.into())?;
    let Public::Ecc { unique, .. } = public else { bail!("the endorsement key is not on a curve") };
    let mut point = [0; 65];
    point[0] = 4;
    // A TPM may leave out leading zeros.
    for (field, coordinate) in point[1..].chunks_mut(32).zip([unique.x(), unique.y()]) {
        field[32 - coordinate.len()..].copy_from_slice(coordinate);
    }
    Ok(EndorsementKey(point))
}

fn store_certificate(tpm: &mut Context, certificate: Vec<u8>) -> Result<()> {
    let attributes = NvIndexAttributes::builder()
        .with_platform_create(true)
        .with_pp_write(true)
        .with_pp_read(true)
        .with_owner_read(true)
        .with_auth_read(true)
        .with_no_da(true)
        .build()?;
    let public = NvPublic::builder()
        .with_nv_index(NvIndexTpmHandle::new(EK_CERTIFICATE_INDEX)?)
        .with_index_name_algorithm(HashingAlgorithm::Sha256)
        .with_index_attributes(attributes)
        .with_data_area_size(certificate.len())
        .build()?;
    let index = tpm.nv_define_space(Provision::Platform, None, public)?;
    Ok(tpm.nv_write(NvAuth::Platform, index, MaxNvBuffer::try_from(certificate)?, 0)?)
}
