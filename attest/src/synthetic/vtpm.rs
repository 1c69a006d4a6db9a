//! Stand-ins for the vTPMs of Google Cloud and Azure.

use crate::bytes::{Bytes, Hex};
use crate::collect::device::{Collected, SnpDevice, Vouching};
use crate::evidence::{TpmEvidence, Voucher};
use crate::pcr::{OWNER_PCR, PCR_COUNT, extend};
use crate::policy::clouds::AzureRules;
use crate::policy::product::Product;
use crate::session::{owners_digest, sha256};
use crate::synthetic::authority::{Authority, Signer};
use crate::synthetic::der::{der, sequence, tagged};
use crate::synthetic::snp::{Guest, Maker};
use crate::verify::snp::report::at;
use crate::verify::tpm::google::INSTANCE;
use aws_lc_rs::encoding::AsDer;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::rsa::KeySize;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, KeyPair, RSA_PKCS1_SHA256, RsaKeyPair};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};
use serde_json::json;
use x509_cert::der::{Decode, asn1::UintRef};

/// The vTPM of one VM, after its boot.
#[derive(Clone, Serialize, Deserialize)]
pub struct Vtpm {
    pcrs: Vec<Hex<32>>,
    voucher: Voucher,
    key: AttestationKey,
}

#[derive(Clone, Serialize, Deserialize)]
enum AttestationKey {
    Google(Signer),
    /// An RSA key in PKCS #8, and the paravisor whose report vouches for it.
    Azure(Bytes, Guest),
}

/// The firmware of a host of Azure's.
#[derive(Clone, Copy)]
pub enum AzureHost {
    /// It has just what AMD's bulletins ask for.
    PatchedGenoa,
    /// As in the real reports from Azure's Milan hosts.
    SampledMilan,
}

/// The one event that the boot leaves in each of these PCRs.
fn boot_events() -> [(u8, [u8; 32]); 3] {
    let separator = sha256(&[0; 4]);
    [(2, separator), (4, [4; 32]), (9, [9; 32])]
}

fn pcrs_after_boot(owners: &[PublicKey]) -> Vec<Hex<32>> {
    let mut pcrs = vec![Hex([0; 32]); PCR_COUNT];
    for (index, event) in boot_events().into_iter().chain([(OWNER_PCR, owners_digest(owners))]) {
        pcrs[usize::from(index)] = Hex(extend(&[0; 32], &event));
    }
    pcrs
}

fn event_log() -> Bytes {
    let header = [&b"Spec ID Event03\0"[..], &[0; 8], &[1, 0, 0, 0, 0x0b, 0, 32, 0, 0]].concat();
    let mut log = [&[0, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &(header.len() as u32).to_le_bytes(), &header].concat();
    for (index, digest) in boot_events() {
        // The PCR, the kind of event, one digest with SHA-256, and no data.
        log.extend([&[index, 0, 0, 0, 4, 0, 0, 0, 1, 0, 0, 0, 0x0b, 0][..], &digest, &[0; 4]].concat());
    }
    Bytes(log)
}

/// A TPM's buffer, which begins with its length.
fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u16).to_be_bytes(), bytes].concat()
}

pub struct Google(Authority);

impl Default for Google {
    fn default() -> Self {
        Self(Authority::new("Synthetic Google", &rcgen::PKCS_ECDSA_P256_SHA256, None))
    }
}

impl Google {
    pub fn root(&self) -> String {
        self.0.pem()
    }

    /// The vTPM of a VM in this project.
    pub fn vm(&self, project: &str, owners: &[PublicKey]) -> Vtpm {
        let text = |text: &str| tagged(0x0c, text.as_bytes());
        let in_production = tagged(0xa0, &sequence(&[tagged(0xa1, &der(&true))]));
        let instance = sequence(&[text("zone"), der(&1u8), text(project), der(&1u8), text("node"), in_production]);
        let arcs: Vec<u64> = INSTANCE.arcs().map(u64::from).collect();
        let signer = self.0.certify("node", Some(rcgen::CustomExtension::from_oid_content(&arcs, instance)));
        let certificate = signer.certificate.clone();
        let voucher = Voucher::Provider { certificate, event_log: event_log(), authorities: vec![self.0.der()] };
        Vtpm { pcrs: pcrs_after_boot(owners), voucher, key: AttestationKey::Google(signer) }
    }
}

impl Vtpm {
    /// That of a confidential VM on Azure, whose processor is of `maker`.
    pub fn on_azure(maker: &Maker, host: AzureHost, owners: &[PublicKey]) -> Self {
        let (product, report_version, tcb, mitigations) = match host {
            AzureHost::PatchedGenoa => (Product::Genoa, 5, [10, 0, 0, 0, 0, 0, 28, 86], 0b10),
            AzureHost::SampledMilan => (Product::Milan, 3, [4, 0, 0, 0, 0, 0, 24, 219], 0),
        };
        let mut paravisor = maker.guest(product, &[]);
        paravisor.set(at::VERSION, &[report_version]);
        paravisor.set(at::ID_KEY_DIGEST, &AzureRules::default().id_keys.items()[0].0);
        for offset in [at::CURRENT_TCB, at::REPORTED_TCB, at::COMMITTED_TCB, at::LAUNCH_TCB] {
            paravisor.set(offset, &tcb);
        }
        for offset in [at::LAUNCH_MITIGATIONS, at::CURRENT_MITIGATIONS] {
            paravisor.set(offset, &[mitigations]);
        }
        paravisor.host_table[0] = paravisor.certificate(&maker.chips, product, None);

        let key = RsaKeyPair::generate(KeySize::Rsa2048).expect("a key");
        let [modulus, _exponent] = <[UintRef; 2]>::from_der(key.public_key().as_ref()).expect("an RSAPublicKey");
        let modulus = BASE64_URL_SAFE_NO_PAD.encode(modulus.as_bytes());
        let claims = json!({
            "keys": [{ "kid": "HCLAkPub", "kty": "RSA", "e": "AQAB", "n": modulus }],
            "vm-configuration": { "console-enabled": true, "secure-boot": false, "tpm-enabled": true, "vmUniqueId": "1" },
        });
        let voucher = Voucher::Paravisor { claims: Bytes(claims.to_string().into()) };
        let secret: aws_lc_rs::encoding::Pkcs8V1Der = key.as_der().expect("DER");
        Self { pcrs: pcrs_after_boot(owners), voucher, key: AttestationKey::Azure(secret.as_ref().into(), paravisor) }
    }

    pub fn pcr(&self, index: usize) -> [u8; 32] {
        self.pcrs[index].0
    }

    pub fn set_pcr(&mut self, index: usize, value: [u8; 32]) {
        self.pcrs[index] = Hex(value);
    }

    pub(super) fn quote(&self, nonce: &[u8]) -> Collected<(TpmEvidence, Option<Vouching>)> {
        let values: Vec<u8> = self.pcrs.iter().flat_map(|pcr| pcr.0).collect();
        let all_of_the_sha256_bank = vec![0, 0, 0, 1, 0, 0x0b, 3, 0xff, 0xff, 0xff];
        let (heading, clock_and_firmware) = (b"\xffTCG\x80\x18".to_vec(), vec![0; 25]);
        let digest = sized(&sha256(&values));
        let quote = [heading, sized(&[]), sized(nonce), clock_and_firmware, all_of_the_sha256_bank, digest].concat();
        let signature = Bytes(self.key.sign(&quote));
        let vouching = match (&self.key, &self.voucher) {
            (AttestationKey::Azure(_, paravisor), Voucher::Paravisor { claims }) => {
                let mut data = [0; 64];
                data[..32].copy_from_slice(&sha256(claims));
                Some(Vouching::Snp(paravisor.report(&data)?))
            }
            _ => None,
        };
        let (voucher, pcrs) = (self.voucher.clone(), self.pcrs.clone());
        Ok((TpmEvidence { voucher, quote: Bytes(quote), signature, pcrs }, vouching))
    }
}

impl AttestationKey {
    /// A TPMT_SIGNATURE, with SHA-256.
    fn sign(&self, quote: &[u8]) -> Vec<u8> {
        match self {
            Self::Google(signer) => {
                let numbers = signer.sign(&ECDSA_P256_SHA256_FIXED_SIGNING, quote);
                [vec![0, 0x18, 0, 0x0b], sized(&numbers[..32]), sized(&numbers[32..])].concat()
            }
            Self::Azure(secret, _) => {
                let key = RsaKeyPair::from_pkcs8(secret).expect("an RSA key");
                let mut signature = vec![0; key.public_modulus_len()];
                key.sign(&RSA_PKCS1_SHA256, &SystemRandom::new(), quote, &mut signature).expect("a signature");
                [vec![0, 0x14, 0, 0x0b], sized(&signature)].concat()
            }
        }
    }
}
