//! Quotes from a TPM: a chip, swtpm, or the vTPM of Azure, Google Cloud or AWS.

use crate::bytes::{Bytes, Hex};
use crate::collect::device::{Collected, TpmDevice, Vouching};
use crate::evidence::{Credential, TpmEvidence, Voucher, Wanted};
use crate::session::{Start, sha256};
use crate::verify::azure::split;
use crate::x509;
use connection::Connection;
use nitro::Nitro;
use std::path::{Path, PathBuf};
use tss_esapi::TctiNameConf;
use tss_esapi::abstraction::AsymmetricAlgorithmSelection::{self as Algorithm, Ecc, Rsa};
use tss_esapi::handles::KeyHandle;
use tss_esapi::interface_types::{ecc::EccCurve, key_bits::RsaKeyBits};

mod azure;
mod connection;
pub(crate) mod nitro;

/// Where endorsement certificates are (TCG EK Credential Profile, 2.2.1). ECC comes first, being faster to derive.
const ENDORSEMENTS: [(u32, Algorithm); 4] = [
    (0x01c0_000a, Ecc(EccCurve::NistP256)),
    (0x01c0_0016, Ecc(EccCurve::NistP384)),
    (0x01c0_0002, Rsa(RsaKeyBits::Rsa2048)),
    (0x01c0_001c, Rsa(RsaKeyBits::Rsa3072)),
];
const ENDORSEMENT_CHAIN: std::ops::RangeInclusive<u32> = 0x01c0_0100..=0x01c0_01ff;
/// The certificate and the template of Google's attestation keys: ECC, then RSA.
const GOOGLE_KEYS: [(u32, u32); 2] = [(0x01c1_0002, 0x01c1_0003), (0x01c1_0000, 0x01c1_0001)];
const EVENT_LOG: &str = "/sys/kernel/security/tpm0/binary_bios_measurements";

pub(crate) struct Tpm {
    pub tcti: TctiNameConf,
    pub event_log: PathBuf,
    /// The URL at which Azure turns a TDX report into a quote.
    pub quoting: String,
    pub nitro: Nitro,
}

pub(super) fn find(tcti: Option<&str>) -> Collected<Option<Box<dyn TpmDevice>>> {
    #[cfg(feature = "synthetic")]
    if let Some(path) = std::env::var_os(crate::synthetic::nitro::VARIABLE) {
        return Ok(Some(Box::new(crate::synthetic::Saved(path.into()))));
    }
    let kernel = Path::new("/dev/tpmrm0").exists().then_some("device:/dev/tpmrm0");
    let Some(name) = tcti.or(kernel) else { return Ok(None) };
    Ok(Some(Box::new(Tpm::named(name)?)))
}

impl TpmDevice for Tpm {
    fn measure_owners(&self, digest: &[u8; 32], start: Start) -> Collected<()> {
        let mut tpm = Connection::open(&self.tcti)?;
        let value = tpm.pcrs()?[usize::from(crate::pcr::OWNER_PCR)];
        // A node that has been another owner's must not attest for the first again. A mere login leaves that alone.
        let changes_hands = start == Start::AtBoot && value != crate::pcr::extend(&[0; 32], digest);
        let is_nitro = tpm.is_made_by(self.nitro.maker)?;
        if value == [0; 32] || changes_hands { tpm.extend_owner_pcr(digest, is_nitro) } else { Ok(()) }
    }

    fn quote(&self, nonce: &[u8], wanted: Wanted) -> Collected<(TpmEvidence, Option<Vouching>)> {
        let mut tpm = Connection::open(&self.tcti)?;
        let google = GOOGLE_KEYS.into_iter().find(|(certificate, _)| wanted.provider_key && tpm.has(*certificate));
        if (wanted.snp || wanted.tdx) && tpm.has(azure::REPORT) {
            let stored = tpm.read_as_owner(azure::REPORT)?;
            let (report, claims) = split(&stored).map_err(|refusal| refusal.to_string())?;
            let key = tpm.persistent(azure::KEY)?;
            let evidence = quote(&mut tpm, key, nonce, Voucher::Paravisor { claims: claims.into() })?;
            return Ok((evidence, Some(azure::vouching(report, &self.quoting)?)));
        }
        let (key, voucher) = match google {
            Some(indices) => self.provider_key(&mut tpm, indices)?,
            None => endorsed_key(&mut tpm)?,
        };
        Ok((quote(&mut tpm, key, nonce, voucher)?, None))
    }

    fn document(&self, nonce: &[u8], key: &[u8]) -> Collected<Option<Bytes>> {
        let mut tpm = Connection::open(&self.tcti)?;
        tpm.is_made_by(self.nitro.maker)?.then(|| self.nitro.document(&mut tpm, nonce, key)).transpose()
    }

    fn activate(&self, credential: &Credential) -> Collected<Bytes> {
        let mut tpm = Connection::open(&self.tcti)?;
        let (_, algorithm) = endorsement(&tpm)?;
        tpm.activate(algorithm, credential)
    }
}

impl Tpm {
    pub fn named(name: &str) -> Collected<Self> {
        let unknown = |_| format!("{name:?} does not name a TPM: use device:PATH or swtpm:host=HOST,port=PORT");
        let (tcti, nitro) = (name.parse().map_err(unknown)?, Nitro::at(name.trim_start_matches("device:").into()));
        Ok(Self { tcti, event_log: EVENT_LOG.into(), quoting: azure::QUOTING.into(), nitro })
    }

    fn provider_key(&self, tpm: &mut Connection, (index, template): (u32, u32)) -> Collected<(KeyHandle, Voucher)> {
        let log = std::fs::read(&self.event_log).map_err(|cause| format!("{}: {cause}", self.event_log.display()))?;
        let voucher =
            Voucher::Provider { certificate: certificate(tpm, index)?, event_log: Bytes(log), authorities: Vec::new() };
        Ok((tpm.key_from_template(template)?, voucher))
    }
}

fn endorsement(tpm: &Connection) -> Collected<(u32, Algorithm)> {
    let found = ENDORSEMENTS.into_iter().find(|(index, _)| tpm.has(*index));
    found.ok_or_else(|| "its TPM holds no endorsement certificate (for swtpm: swtpm_setup --create-ek-cert)".into())
}

fn certificate(tpm: &mut Connection, index: u32) -> Collected<Bytes> {
    x509::first_value(&tpm.read(index)?)
        .map(Bytes::from)
        .ok_or_else(|| format!("NV index {index:#x} of its TPM does not hold a certificate"))
}

fn endorsed_key(tpm: &mut Connection) -> Collected<(KeyHandle, Voucher)> {
    let certificate = certificate(tpm, endorsement(tpm)?.0)?;
    // The chain is one run of certificates, which may continue from one index into the next.
    let indices: Vec<u32> = ENDORSEMENT_CHAIN.filter(|index| tpm.has(*index)).collect();
    let chain = indices.into_iter().map(|index| tpm.read(index)).collect::<Collected<Vec<_>>>()?.concat();
    let (mut rest, mut intermediates) = (&chain[..], Vec::new());
    while let Some(next) = x509::first_value(rest) {
        intermediates.push(next.into());
        rest = &rest[next.len()..];
    }
    let (handle, key) = tpm.attestation_key()?;
    Ok((handle, Voucher::Endorsement { certificate, intermediates, key }))
}

/// The PCRs are read apart from the quote, and the kernel may extend one in between.
fn quote(tpm: &mut Connection, key: KeyHandle, nonce: &[u8], voucher: Voucher) -> Collected<TpmEvidence> {
    for _ in 0..5 {
        let pcrs = tpm.pcrs()?;
        let (quote, signature) = tpm.quote(key, nonce)?;
        if quote.ends_with(&sha256(pcrs.as_flattened())) {
            return Ok(TpmEvidence { voucher, quote, signature, pcrs: pcrs.into_iter().map(Hex).collect() });
        }
    }
    Err("its PCRs keep changing while they are quoted".into())
}
