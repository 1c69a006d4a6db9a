//! Chains from a TPM's certificate to a root of the policy.

use crate::bytes::Bytes;
use crate::error::{Check, Refusal, require};
use crate::policy::rules::Rules;
use crate::policy::sections::TpmRules;
use crate::time::Time;
use crate::verify::tpm::google;
use crate::x509::Certificate;
use rustls_pki_types::{CertificateDer, UnixTime};
use std::time::Duration;
use x509_cert::ext::pkix::KeyUsage;

/// The extended key usages tcg-kp-EKCertificate and tcg-kp-AIKCertificate: 2.23.133.8.1 and 2.23.133.8.3.
const ENDORSEMENT_KEY: &[u8] = &[0x67, 0x81, 0x05, 0x08, 0x01];
pub(crate) const ATTESTATION_KEY: &[u8] = &[0x67, 0x81, 0x05, 0x08, 0x03];
const MAX_CHAIN_BYTES: usize = 16 << 10;

/// What software TPMs' certificates carry: swtpm's name, the vendor ID of IBM's simulator, or our own words.
const SOFTWARE_MARKS: [&[u8]; 3] = [b"swtpm", b"id:00001014", b"simulated TPM"];

/// Who could make a TPM lie.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TpmKind {
    Software,
    /// A chip, or a cloud provider's vTPM.
    Hardware,
    /// A vTPM inside the confidential guest.
    Paravisor,
}

pub(super) fn endorsement(
    certificate: &Certificate,
    intermediates: &[Bytes],
    rules: &TpmRules,
    at: Time,
) -> Result<TpmKind, Refusal> {
    check_length(intermediates)?;
    certificate.check_dates("TPM endorsement", at)?;
    let chain = |roots| chain(certificate, intermediates, roots, ENDORSEMENT_KEY, at);
    match chain(&rules.simulated_roots.certificates) {
        Ok(()) => Ok(TpmKind::Software),
        Err(webpki::Error::UnknownIssuer) => chain(&rules.roots.certificates).map(|()| kind(certificate)),
        Err(error) => Err(error),
    }
    .map_err(|error| untrusted(certificate, error, "tpm.roots or tpm.simulated_roots"))
}

pub(super) fn provider(
    certificate: &Certificate,
    authorities: &[Bytes],
    rules: &Rules,
    at: Time,
) -> Result<TpmKind, Refusal> {
    check_length(authorities)?;
    let mut roots = rules.tpm.provider_roots.certificates.clone();
    if !rules.google.projects.is_unset() {
        let offered = authorities.iter().filter_map(|der| Certificate::parse(der).ok());
        roots.extend(offered.filter(|root| google::is_root(root, rules)));
    }
    certificate.check_dates("TPM attestation", at)?;
    provider_chain(certificate, authorities, &roots, at)
        .map_err(|error| untrusted(certificate, error, "tpm.provider_roots, or from Google with google.projects"))?;
    let usage = certificate.parsed.tbs_certificate.get::<KeyUsage>().ok().flatten();
    let signs = usage.is_some_and(|(_, usage)| usage.digital_signature());
    require!(signs, SigningKey, "a certificate whose key may not sign", "that of an attestation key");
    Ok(kind(certificate))
}

/// Google has certified attestation keys under both usages.
pub(crate) fn provider_chain(
    leaf: &Certificate,
    authorities: &[Bytes],
    roots: &[Certificate],
    at: Time,
) -> Result<(), webpki::Error> {
    chain(leaf, authorities, roots, ATTESTATION_KEY, at)
        .or_else(|_| chain(leaf, authorities, roots, ENDORSEMENT_KEY, at))
}

pub(crate) fn check_length(intermediates: &[Bytes]) -> Result<(), Refusal> {
    let bytes: usize = intermediates.iter().map(|der| der.len().max(256)).sum();
    require!(bytes <= MAX_CHAIN_BYTES, Chain, "too many intermediate certificates", "at most 16 KiB");
    Ok(())
}

/// A software TPM stays one even where a policy lists its authority among the makers of hardware.
fn kind(certificate: &Certificate) -> TpmKind {
    let carries = |mark: &&[u8]| certificate.der.windows(mark.len()).any(|window| window == *mark);
    if SOFTWARE_MARKS.iter().any(carries) { TpmKind::Software } else { TpmKind::Hardware }
}

pub(crate) fn chain(
    leaf: &Certificate,
    intermediates: &[Bytes],
    roots: &[Certificate],
    usage: &'static [u8],
    at: Time,
) -> Result<(), webpki::Error> {
    let roots: Vec<CertificateDer> = roots.iter().map(|root| root.der[..].into()).collect();
    let anchors = roots.iter().map(webpki::anchor_from_trusted_cert).collect::<Result<Vec<_>, _>>()?;
    let intermediates: Vec<CertificateDer> = intermediates.iter().map(|der| der[..].into()).collect();
    let (leaf, at) = (CertificateDer::from(&leaf.der[..]), UnixTime::since_unix_epoch(Duration::from_secs(at.0)));
    let usage = webpki::KeyUsage::required_if_present(usage);
    webpki::EndEntityCert::try_from(&leaf)?
        .verify_for_usage(webpki::ALL_VERIFICATION_ALGS, &anchors, &intermediates, at, usage, None, None)
        .map(drop)
}

fn untrusted(certificate: &Certificate, error: webpki::Error, keys: &str) -> Refusal {
    Check::Chain.refusal(
        format_args!("a TPM certificate from \"{}\" ({error})", certificate.issuer()),
        format_args!("one from an authority in the policy's {keys}"),
    )
}
