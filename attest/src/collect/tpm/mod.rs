//! Quotes from a TPM: a chip, swtpm, or the vTPM of Azure or Google Cloud.

use crate::bytes::{Bytes, Hex};
use crate::collect::device::{Collected, TpmDevice};
use crate::evidence::{Credential, SnpEvidence, TpmEvidence, Voucher, Wanted};
use crate::session::{Start, sha256};
use crate::verify::azure;
use crate::x509;
use connection::Connection;
use std::path::{Path, PathBuf};
use tss_esapi::TctiNameConf;
use tss_esapi::abstraction::AsymmetricAlgorithmSelection::{self as Algorithm, Ecc, Rsa};
use tss_esapi::handles::KeyHandle;
use tss_esapi::interface_types::{ecc::EccCurve, key_bits::RsaKeyBits};

mod connection;

/// Where endorsement certificates are (TCG EK Credential Profile, 2.2.1). ECC comes first, being faster to derive.
const ENDORSEMENTS: [(u32, Algorithm); 4] = [
    (0x01c0_000a, Ecc(EccCurve::NistP256)),
    (0x01c0_0016, Ecc(EccCurve::NistP384)),
    (0x01c0_0002, Rsa(RsaKeyBits::Rsa2048)),
    (0x01c0_001c, Rsa(RsaKeyBits::Rsa3072)),
];
const ENDORSEMENT_CHAIN: std::ops::RangeInclusive<u32> = 0x01c0_0100..=0x01c0_01ff;
const AZURE_REPORT: u32 = 0x0140_0001;
const AZURE_KEY: u32 = 0x8100_0003;
/// The certificate and the template of Google's attestation keys: ECC, then RSA.
const GOOGLE_KEYS: [(u32, u32); 2] = [(0x01c1_0002, 0x01c1_0003), (0x01c1_0000, 0x01c1_0001)];
const EVENT_LOG: &str = "/sys/kernel/security/tpm0/binary_bios_measurements";

pub(super) struct Tpm {
    pub tcti: TctiNameConf,
    pub event_log: PathBuf,
}

pub(super) fn find(tcti: Option<&str>) -> Collected<Option<Box<dyn TpmDevice>>> {
    let kernel = Path::new("/dev/tpmrm0").exists().then_some("device:/dev/tpmrm0");
    let Some(name) = tcti.or(kernel) else { return Ok(None) };
    let unknown = |_| format!("{name:?} does not name a TPM: use device:PATH or swtpm:host=HOST,port=PORT");
    Ok(Some(Box::new(Tpm { tcti: name.parse().map_err(unknown)?, event_log: EVENT_LOG.into() })))
}

impl TpmDevice for Tpm {
    fn measure_owners(&self, digest: &[u8; 32], start: Start) -> Collected<()> {
        let mut tpm = Connection::open(&self.tcti)?;
        let value = tpm.pcrs()?[usize::from(crate::pcr::OWNER_PCR)];
        // A node that has been another owner's must not attest for the first again. A mere login leaves that alone.
        let changes_hands = start == Start::AtBoot && value != crate::pcr::extend(&[0; 32], digest);
        if value == [0; 32] || changes_hands { tpm.extend_owner_pcr(digest) } else { Ok(()) }
    }

    fn quote(&self, nonce: &[u8], wanted: Wanted) -> Collected<(TpmEvidence, Option<SnpEvidence>)> {
        let mut tpm = Connection::open(&self.tcti)?;
        let google = GOOGLE_KEYS.into_iter().find(|(certificate, _)| wanted.provider_key && tpm.has(*certificate));
        if wanted.snp && tpm.has(AZURE_REPORT) {
            let stored = tpm.read_as_owner(AZURE_REPORT)?;
            let (report, claims) = azure::split(&stored).map_err(|refusal| refusal.to_string())?;
            let key = tpm.persistent(AZURE_KEY)?;
            let evidence = quote(&mut tpm, key, nonce, Voucher::Paravisor { claims: claims.into() })?;
            return Ok((evidence, Some(SnpEvidence { report: report.into(), host_table: Vec::new() })));
        }
        let (key, voucher) = match google {
            Some(indices) => self.provider_key(&mut tpm, indices)?,
            None => endorsed_key(&mut tpm)?,
        };
        Ok((quote(&mut tpm, key, nonce, voucher)?, None))
    }

    fn activate(&self, credential: &Credential) -> Collected<Bytes> {
        let mut tpm = Connection::open(&self.tcti)?;
        let (_, algorithm) = endorsement(&tpm)?;
        tpm.activate(algorithm, credential)
    }
}

impl Tpm {
    fn provider_key(&self, tpm: &mut Connection, (index, template): (u32, u32)) -> Collected<(KeyHandle, Voucher)> {
        let log = std::fs::read(&self.event_log).map_err(|cause| format!("{}: {cause}", self.event_log.display()))?;
        let voucher = Voucher::Provider { certificate: certificate(tpm, index)?, event_log: Bytes(log) };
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
        .ok_or_else(|| format!("NV index {index:#x} is no certificate"))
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
