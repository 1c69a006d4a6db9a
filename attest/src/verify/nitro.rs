//! The attestation documents of AWS's NitroTPM: COSE_Sign1 (RFC 9052) by a certificate under AWS's pinned root.

use crate::bytes::{Bytes, Hex};
use crate::error::{Check, Refusal, require};
use crate::pcr::PCR_COUNT;
use crate::policy::clouds::AwsRules;
use crate::policy::rules::Rules;
use crate::session::sha256;
use crate::time::Time;
use crate::verify::claims::{Challenge, Claims};
use crate::verify::tpm::trust;
use crate::x509::Certificate;
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED, UnparsedPublicKey};
use coset::{Algorithm, CborSerializable, CoseSign1, TaggedCborSerializable, iana};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use std::collections::BTreeMap;

/// The SHA-256 of the certificate of "aws.nitro-enclaves".
const ROOT: &str = "641a0321a3e244efe456463195d606317ed7cdcc3c1756e09893f3c68f79bb5b";

/// A Nitro Enclave's document has the same root, but its registers are `pcrs`, so it is not read as one of these.
#[derive(Serialize, Deserialize)]
pub(crate) struct Payload {
    pub module_id: String,
    pub digest: String,
    /// In milliseconds.
    pub timestamp: u64,
    pub nitrotpm_pcrs: BTreeMap<u8, ByteBuf>,
    pub certificate: ByteBuf,
    /// From the root down.
    pub cabundle: Vec<ByteBuf>,
    pub public_key: Option<ByteBuf>,
    pub user_data: Option<ByteBuf>,
    pub nonce: Option<ByteBuf>,
}

/// What a document that AWS signed says.
#[derive(Debug)]
pub(crate) struct Document {
    pub module: String,
    pub made: Time,
    pub pcrs: [Hex<48>; PCR_COUNT],
    pub nonce: Bytes,
    pub public_key: Bytes,
    pub user_data: Bytes,
}

impl Document {
    pub fn verify(bytes: &[u8], rules: &Rules, at: Time) -> Result<Self, Refusal> {
        let malformed =
            |cause: String| Check::Format.refusal(format_args!("an unusable document ({cause})"), "NitroTPM's");
        let signed = CoseSign1::from_slice(bytes).or_else(|_| CoseSign1::from_tagged_slice(bytes));
        let signed = signed.map_err(|cause| malformed(cause.to_string()))?;
        let payload: Payload = coset::cbor::from_reader(signed.payload.as_deref().unwrap_or_default())
            .map_err(|cause| malformed(cause.to_string()))?;
        let key = Certificate::parse(&payload.certificate)?;
        check_chain(&key, &payload.cabundle, rules, at)?;
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_FIXED, key.key());
        let valid = signed.protected.header.alg == Some(Algorithm::Assigned(iana::Algorithm::ES384))
            && signed.verify_signature(&[], |signature, text| key.verify(text, signature)).is_ok();
        require!(valid, Signature, "a document that its certificate did not sign", "a valid ES384 signature");

        let value = |index| Some(Hex(payload.nitrotpm_pcrs.get(&index)?[..].try_into().ok()?));
        let pcrs: Option<Vec<_>> = (0..PCR_COUNT as u8).map(value).collect();
        let pcrs = pcrs.and_then(|pcrs| pcrs.try_into().ok()).filter(|_| payload.digest == "SHA384");
        let bytes = |field: Option<ByteBuf>| Bytes(field.unwrap_or_default().into_vec());
        Ok(Self {
            pcrs: pcrs.ok_or_else(|| Check::Pcr.refusal("a document of other PCRs", "all 24 of the SHA-384 bank"))?,
            module: payload.module_id,
            made: Time(payload.timestamp / 1000),
            nonce: bytes(payload.nonce),
            public_key: bytes(payload.public_key),
            user_data: bytes(payload.user_data),
        })
    }

    pub fn instance(&self) -> &str {
        self.module.split("-tpm").next().unwrap_or_default()
    }

    /// A document names no account, and anyone can start an instance.
    pub fn check(&self, rules: &AwsRules) -> Result<(), Refusal> {
        let instance = self.instance().to_owned();
        let wanted = format_args!("one of aws.instances; if it is yours, add under [aws]: instances = [{instance:?}]");
        require!(rules.instances.allows(&instance), Chip, format_args!("instance {instance}"), wanted);
        Ok(())
    }

    pub fn claims(&self) -> Claims {
        Claims {
            challenge: Some(Challenge::Document(self.nonce.clone())),
            chip: Some(sha256(self.instance().as_bytes())[..].into()),
            measurements: self.pcrs.iter().map(|pcr| pcr.0[..].into()).collect(),
        }
    }
}

fn check_chain(key: &Certificate, bundle: &[ByteBuf], rules: &Rules, at: Time) -> Result<(), Refusal> {
    let bundle: Vec<Bytes> = bundle.iter().map(|der| der[..].into()).collect();
    trust::check_length(&bundle)?;
    let root = bundle.first().and_then(|der| Certificate::parse(der).ok()).filter(|root| rules.is_pinned(root, ROOT));
    let root = root.ok_or_else(|| Check::Chain.refusal("a document from another authority", "one under AWS's root"))?;
    key.check_dates("NitroTPM", at)?;
    trust::chain(key, &bundle[1..], &[root], trust::ATTESTATION_KEY, at)
        .map_err(|cause| Check::Chain.refusal(format_args!("a broken chain ({cause})"), "one to AWS's root"))
}
