//! A stand-in for Intel and its TDX platforms.

use crate::bytes::{Bytes, Hex};
use crate::collect::device::{Collected, TdxDevice};
use crate::evidence::{IntelCollateral, TdxEvidence};
use crate::pcr::extend_384;
use crate::session::{owners_digest, sha256};
use crate::synthetic::authority::{Authority, Signer};
use crate::synthetic::der::{der, in_days, sequence, tagged};
use crate::x509::{self, Certificate};
use aws_lc_rs::signature::ECDSA_P256_SHA256_FIXED_SIGNING as P256;
use secmpi_wire::{PublicKey, random};
use serde::{Deserialize, Serialize};
use serde_json::json;
use std::ops::Range;
use x509_cert::der::oid::ObjectIdentifier;

/// Names a file, which holds a saved [`Domain`], that an agent then takes for its processor.
pub const VARIABLE: &str = "SECMPI_SYNTHETIC_TDX";
pub(crate) const FMSPC: [u8; 6] = [0x5e, 0xc0, 0, 0, 0, 0];
const MEASUREMENT: [u8; 48] = [0x7d; 48];
const SGX_EXTENSION: [u64; 7] = [1, 2, 840, 113741, 1, 13, 1];

/// Offsets into a quote's body.
pub mod at {
    pub const ATTRIBUTES: usize = 120;
    pub const MEASUREMENT: usize = 136;
    pub const CONFIGURATION_ID: usize = 184;
    pub const RTMRS: usize = 328;
    pub const REPORT_DATA: usize = 520;
}

pub struct Intel {
    root: Authority,
    pub(crate) platforms: Authority,
    verdicts: Signer,
}

/// A guest on one platform. The key of the platform's certificate also serves as its attestation key.
#[derive(Clone, Serialize, Deserialize)]
pub struct Domain {
    pub(crate) version: u8,
    /// Only a quote of version 5 can name one.
    pub(crate) service_td: Option<Hex<48>>,
    body: Bytes,
    chip: Hex<16>,
    signer: Signer,
    chain: String,
}

impl Default for Intel {
    fn default() -> Self {
        let root = Authority::new("Synthetic Intel", &rcgen::PKCS_ECDSA_P256_SHA256, None);
        let platforms = Authority::new("Synthetic Platform CA", &rcgen::PKCS_ECDSA_P256_SHA256, Some(&root));
        Self { verdicts: root.certify("Synthetic TCB Signing", None), platforms, root }
    }
}

/// The one event in each of RTMRs 0 to 2.
fn event(index: u8) -> [u8; 48] {
    [index + 1; 48]
}

fn event_log() -> Bytes {
    let header = [&b"Spec ID Event03\0"[..], &[0; 8], &[1, 0, 0, 0, 0x0c, 0, 48, 0, 0]].concat();
    let first = [&[1, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &(header.len() as u32).to_le_bytes(), &header].concat();
    let entry =
        |index| [&[index + 1, 0, 0, 0, 3, 0, 0, 0x80, 1, 0, 0, 0, 0x0c, 0][..], &event(index), &[0; 4]].concat();
    Bytes([first, entry(0), entry(1), entry(2)].concat())
}

impl Intel {
    pub fn root(&self) -> String {
        self.root.pem()
    }

    /// An `[[image]]` that its guests match.
    pub fn image() -> String {
        let rtmr = |index| format!("rtmrs.{index} = \"{}\"\n", Hex(extend_384(&[0; 48], &event(index))));
        let rtmrs: String = (0..3).map(rtmr).collect();
        format!(
            "[[image]]\nname = \"tdx\"\ntdx_covers = \"kernel\"\ntdx_measurements = [\"{}\"]\n{rtmrs}",
            Hex(MEASUREMENT)
        )
    }

    /// A bundle that rates all its platforms so.
    pub fn bundle(&self, status: &str) -> String {
        x509::pem("TDX COLLATERAL", &serde_json::to_vec(&self.collateral(status, -1..30)).expect("JSON"))
    }

    /// Collateral that is fresh on these days, counted from now.
    pub(crate) fn collateral(&self, status: &str, days: Range<i64>) -> IntelCollateral {
        let (from, until, zeros) = (in_days(days.start), in_days(days.end), |bytes| "00".repeat(bytes));
        let components = vec![json!({ "svn": 0 }); 16];
        let tcb = json!({ "sgxtcbcomponents": components, "tdxtcbcomponents": components, "pcesvn": 1 });
        let tcb_info = json!({
            "id": "TDX", "version": 3, "issueDate": from, "nextUpdate": until, "tcbEvaluationDataNumber": 1,
            "fmspc": Hex(FMSPC), "pceId": "0000", "tcbType": 0,
            "tdxModule": { "mrsigner": zeros(48), "attributes": zeros(8), "attributesMask": "FF".repeat(8) },
            "tcbLevels": [{ "tcb": tcb, "tcbDate": from, "tcbStatus": status }],
        });
        let qe_identity = json!({
            "id": "TD_QE", "version": 2, "issueDate": from, "nextUpdate": until, "tcbEvaluationDataNumber": 1,
            "miscselect": zeros(4), "miscselectMask": zeros(4), "attributes": zeros(16), "attributesMask": zeros(16),
            "mrsigner": zeros(32), "isvprodid": 0,
            "tcbLevels": [{ "tcb": { "isvsvn": 0 }, "tcbDate": from, "tcbStatus": "UpToDate" }],
        });
        let (tcb_info, qe_identity) = (tcb_info.to_string(), qe_identity.to_string());
        IntelCollateral {
            pck_crl_issuer_chain: self.platforms.pem() + &self.root(),
            root_ca_crl: self.root.crl(days.clone(), false),
            pck_crl: self.platforms.crl(days, false),
            tcb_info_issuer_chain: self.verdicts.pem() + &self.root(),
            tcb_info_signature: Bytes(self.verdicts.sign(&P256, tcb_info.as_bytes())),
            tcb_info,
            qe_identity_issuer_chain: self.verdicts.pem() + &self.root(),
            qe_identity_signature: Bytes(self.verdicts.sign(&P256, qe_identity.as_bytes())),
            qe_identity,
        }
    }

    /// A guest of `owners` on a new platform.
    pub fn guest(&self, owners: &[PublicKey]) -> Domain {
        let field = |arcs: &str, value: Vec<u8>| {
            sequence(&[der(&ObjectIdentifier::new_unwrap(&format!("1.2.840.113741.1.13.1.{arcs}"))), value])
        };
        let (chip, octets) = (random(), |bytes: &[u8]| tagged(0x04, bytes));
        let extension = sequence(&[
            field("1", octets(&chip)),
            field("2", sequence(&[field("2.17", der(&1u8)), field("2.18", octets(&[0; 16]))])),
            field("3", octets(&[0; 2])),
            field("4", octets(&FMSPC)),
            field("5", tagged(0x0a, &[1])),
        ]);
        let extension = rcgen::CustomExtension::from_oid_content(&SGX_EXTENSION, extension);
        let signer = self.platforms.certify("Synthetic PCK", Some(extension));
        let chain = signer.pem() + &self.platforms.pem() + &self.root();
        let mut domain =
            Domain { version: 4, service_td: None, body: Bytes(vec![0; 584]), chip: Hex(chip), signer, chain };
        // SEPT_VE_DISABLE.
        domain.set(at::ATTRIBUTES, &(1u64 << 28).to_le_bytes());
        domain.set(at::MEASUREMENT, &MEASUREMENT);
        domain.set(at::CONFIGURATION_ID, &owners_digest(owners));
        domain.set(at::RTMRS, [0, 1, 2].map(|index| extend_384(&[0; 48], &event(index))).as_flattened());
        domain
    }
}

impl Domain {
    /// Changes the bytes of its quotes' body at `offset`.
    pub fn set(&mut self, offset: usize, bytes: &[u8]) {
        self.body.0[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    /// The ID of its platform in hex, as a policy lists it.
    pub fn chip(&self) -> String {
        self.chip.to_string()
    }
}

impl TdxDevice for Domain {
    fn quote(&self, data: &[u8; 64]) -> Collected<TdxEvidence> {
        let sized = |bytes: &[u8]| [&(bytes.len() as u32).to_le_bytes(), bytes].concat();
        let typed = |kind: u16, bytes: &[u8]| [kind.to_le_bytes().to_vec(), sized(bytes)].concat();
        let header = [&[self.version, 0, 2, 0, 0x81, 0, 0, 0, 0, 0, 0, 0][..], &dcap_qvl::INTEL_QE_VENDOR_ID, &[0; 20]];
        let body = [&self.body[..at::REPORT_DATA], data].concat();
        let body = match (self.version, self.service_td) {
            (4, _) => body,
            (_, None) => typed(2, &body),
            // The body of TDX 1.5 also has the current versions of the TDX module.
            (_, Some(digest)) => typed(3, &[&body[..], &[0; 16], &digest.0].concat()),
        };
        let signed = [header.concat(), body].concat();

        let key = Certificate::parse(&self.signer.certificate).expect("a certificate").key()[1..].to_vec();
        let enclave = [&[0; 320][..], &sha256(&[&key[..], &[0; 32]].concat()), &[0; 32]].concat();
        let (by_platform, chain) = (self.signer.sign(&P256, &enclave), typed(5, self.chain.as_bytes()));
        let certified = typed(6, &[enclave, by_platform, vec![32, 0], vec![0; 32], chain].concat());
        let signature = sized(&[self.signer.sign(&P256, &signed), key, certified].concat());
        Ok(TdxEvidence { quote: Bytes([signed, signature].concat()), event_log: event_log(), collateral: None })
    }
}
