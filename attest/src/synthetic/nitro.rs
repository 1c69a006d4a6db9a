//! A stand-in for AWS and its NitroTPMs.

use crate::bytes::{Bytes, Hex};
use crate::pcr::{OWNER_PCR, PCR_COUNT, extend_384, pcrs_of_every_image};
use crate::session::{owners_digest, sha384};
use crate::synthetic::authority::{Authority, Signer};
use crate::time::Time;
use crate::verify::nitro::Payload;
use aws_lc_rs::signature::ECDSA_P384_SHA384_FIXED_SIGNING;
use coset::{CborSerializable, CoseSign1Builder, HeaderBuilder, iana};
use secmpi_wire::PublicKey;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// Names a file, which holds a saved [`Instance`] or vTPM, that an agent then takes for its TPM.
pub const VARIABLE: &str = "SECMPI_SYNTHETIC_NITRO";

pub struct Aws(Authority);

#[derive(Clone, Serialize, Deserialize)]
pub struct Instance {
    id: String,
    pub(crate) pcrs: Vec<Hex<48>>,
    signer: Signer,
    root: Bytes,
}

impl Default for Aws {
    fn default() -> Self {
        Self(Authority::new("Synthetic AWS", &rcgen::PKCS_ECDSA_P384_SHA384, None))
    }
}

impl Aws {
    pub fn root(&self) -> String {
        self.0.pem()
    }

    /// An `[[image]]` that its instances match.
    pub fn image() -> String {
        let pcr = |index: u8| format!("nitro_pcrs.{index} = \"{}\"\n", Hex([index; 48]));
        format!("[[image]]\nname = \"nitro\"\n{}{}", pcr(4), pcr(9))
    }

    pub fn instance(&self, id: &str, owners: &[PublicKey]) -> Instance {
        let mut pcrs: Vec<_> = (0..PCR_COUNT as u8).map(|index| Hex([index; 48])).collect();
        for (index, value) in pcrs_of_every_image() {
            pcrs[usize::from(index)] = Hex(value);
        }
        pcrs[usize::from(OWNER_PCR)] = Hex(extend_384(&[0; 48], &sha384(&owners_digest(owners))));
        Instance { id: id.into(), pcrs, signer: self.0.certify(id, None), root: self.0.der() }
    }
}

impl Instance {
    pub(crate) fn document(&self, nonce: &[u8], key: &[u8]) -> Bytes {
        let payload = Payload {
            module_id: format!("{}-tpm0000000000000000", self.id),
            digest: "SHA384".into(),
            timestamp: Time::now().0 * 1000,
            nitrotpm_pcrs: (0..).zip(self.pcrs.iter().map(|pcr| ByteBuf::from(pcr.0))).collect(),
            certificate: ByteBuf::from(&*self.signer.certificate),
            cabundle: vec![ByteBuf::from(&*self.root)],
            public_key: Some(ByteBuf::from(key)),
            user_data: None,
            nonce: Some(ByteBuf::from(nonce)),
        };
        let mut encoded = Vec::new();
        coset::cbor::into_writer(&payload, &mut encoded).expect("CBOR");
        self.sign(encoded)
    }

    /// A document with this payload, whatever it holds.
    pub(super) fn sign(&self, payload: Vec<u8>) -> Bytes {
        let header = HeaderBuilder::new().algorithm(iana::Algorithm::ES384).build();
        let sign = |text: &[u8]| self.signer.sign(&ECDSA_P384_SHA384_FIXED_SIGNING, text);
        let signed = CoseSign1Builder::new().protected(header).payload(payload).create_signature(&[], sign);
        Bytes(signed.build().to_vec().expect("CBOR"))
    }
}
