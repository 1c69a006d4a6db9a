//! The messages between verifier and agent, and the evidence in them.

use crate::bytes::{Bytes, Hex};
use crate::error::{Error, Result};
use crate::session::Start;
use secmpi_wire::{PublicKey, Signature};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The most bytes of an encoded [`Request`] or [`Response`]. An event log, the largest part, has about 50 KiB.
pub const MAX_MESSAGE: usize = 1 << 20;
/// The most entries of a host's certificate table that are looked at.
pub(crate) const MAX_HOST_TABLE: usize = 16;
const VERSION: u8 = 2;

/// From the verifier to an agent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request(pub(crate) Question);

/// From an agent to the verifier.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Response(pub(crate) Answer);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Question {
    Evidence { nonce: Hex<32>, wanted: Wanted },
    Activate(Credential),
}

/// The kinds of evidence that the policy can use. An agent sends those that it has.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Wanted {
    pub snp: bool,
    pub tdx: bool,
    pub tpm: bool,
    /// A document of AWS's NitroTPM, which then comes alone.
    pub nitro: bool,
    /// A quote by an attestation key that a cloud provider has certified.
    pub provider_key: bool,
}

/// The input of `TPM2_ActivateCredential`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Credential {
    pub blob: Bytes,
    pub encrypted_seed: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Answer {
    Evidence(Box<Evidence>),
    Activated(Bytes),
    Failed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Evidence {
    /// Every key that the agent obeys.
    pub owners: Vec<PublicKey>,
    pub start: Start,
    pub snp: Option<SnpEvidence>,
    pub tpm: Option<TpmEvidence>,
    pub hafnium: Option<HafniumEvidence>,
    #[serde(default)]
    pub tdx: Option<TdxEvidence>,
    #[serde(default)]
    pub nitro: Option<Bytes>,
}

impl Evidence {
    /// That of a node without devices.
    pub fn none(owners: Vec<PublicKey>, start: Start) -> Self {
        Self { owners, start, snp: None, tpm: None, hafnium: None, tdx: None, nitro: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TdxEvidence {
    pub quote: Bytes,
    /// The firmware's CCEL. A paravisor keeps none.
    pub event_log: Bytes,
    /// The verifier adds it. What a node puts here is not used.
    pub collateral: Option<IntelCollateral>,
}

/// What Intel has signed about one family of platforms. In JSON it is `dcap-qvl`'s `QuoteCollateralV3`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct IntelCollateral {
    pub pck_crl_issuer_chain: String,
    pub root_ca_crl: Bytes,
    pub pck_crl: Bytes,
    pub tcb_info_issuer_chain: String,
    pub tcb_info: String,
    pub tcb_info_signature: Bytes,
    pub qe_identity_issuer_chain: String,
    pub qe_identity: String,
    pub qe_identity_signature: Bytes,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SnpEvidence {
    pub report: Bytes,
    /// Certificates and revocation lists from the host, which are trusted only as far as AMD has signed them.
    pub host_table: Vec<Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct TpmEvidence {
    pub voucher: Voucher,
    /// A TPMS_ATTEST.
    pub quote: Bytes,
    /// A TPMT_SIGNATURE.
    pub signature: Bytes,
    /// The SHA-256 bank.
    pub pcrs: Vec<Hex<32>>,
}

/// What shows that the key of a quote lives in a TPM.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Voucher {
    /// The maker's certificate of the endorsement key. Credential activation ties `key`, a TPMT_PUBLIC, to it.
    Endorsement { certificate: Bytes, intermediates: Vec<Bytes>, key: Bytes },
    /// A cloud provider's certificate of the key itself. The verifier adds the authorities above it.
    Provider {
        certificate: Bytes,
        event_log: Bytes,
        #[serde(default)]
        authorities: Vec<Bytes>,
    },
    /// The claims of Azure's paravisor, which name the key and whose hash is in the SNP report or TDX quote.
    Paravisor { claims: Bytes },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HafniumEvidence {
    pub bundle: Hex<32>,
    pub keys: Bytes,
    pub attestation_key: Bytes,
    pub quote: Bytes,
    pub quote_signature: Bytes,
    pub boot_key: PublicKey,
    /// The boot key's, over the session's binding.
    pub signature: Signature,
}

pub(crate) fn encode(message: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(message, vec![VERSION]).expect("postcard can encode every message")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8], limit: usize) -> Result<T> {
    let fault = match bytes {
        _ if bytes.len() > limit => format!("is larger than the limit of {limit} bytes"),
        [VERSION, rest @ ..] => match postcard::take_from_bytes(rest) {
            Ok((message, [])) => return Ok(message),
            _ => "is malformed".into(),
        },
        [version, ..] => format!("has version {version}, not {VERSION}; use the same secmpi on both ends"),
        [] => "is empty".into(),
    };
    Err(Error::Input(format!("an attestation message {fault}")))
}

impl Request {
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode(bytes, MAX_MESSAGE)
    }
}

impl Response {
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        decode(bytes, MAX_MESSAGE)
    }
}
