//! The evidence of a Kitten VM: the loader's quote, and the session's binding signed with the VM's boot key.

use crate::bytes::Hex;
use crate::evidence::{Answer, Evidence, HafniumEvidence, Question, Request, Response};
use crate::session::{Session, Start};
use crate::verify::hafnium::PURPOSE;
use secmpi_wire::{PublicKey, Signature, SigningKey};

/// What the loader tells a VM, but for its secret key.
#[derive(Clone, Copy)]
pub struct HafniumBoot<'a> {
    pub owner: PublicKey,
    pub bundle: [u8; 32],
    /// The public boot keys of the node's VMs, one after another.
    pub keys: &'a [u8],
    /// A TPMT_PUBLIC, a TPMS_ATTEST and a TPMT_SIGNATURE.
    pub attestation_key: &'a [u8],
    pub quote: &'a [u8],
    pub signature: &'a [u8],
}

/// Gives the evidence of the VM that holds a boot key.
pub struct HafniumAttester {
    key: SigningKey,
    owner: PublicKey,
    unsigned: HafniumEvidence,
}

impl HafniumAttester {
    pub fn new(key: SigningKey, boot: HafniumBoot) -> Self {
        let unsigned = HafniumEvidence {
            bundle: Hex(boot.bundle),
            keys: boot.keys.into(),
            attestation_key: boot.attestation_key.into(),
            quote: boot.quote.into(),
            quote_signature: boot.signature.into(),
            boot_key: key.public(),
            signature: Signature([0; 64]),
        };
        Self { key, owner: boot.owner, unsigned }
    }

    /// Answers a request that arrived on `session`.
    pub fn answer(&self, session: &Session, request: &Request) -> Response {
        let Question::Evidence { nonce, .. } = &request.0 else {
            return Response(Answer::Failed("a Kitten VM cannot reach the TPM".into()));
        };
        let (owners, start) = (vec![self.owner], Start::AtBoot);
        let signature = self.key.sign(PURPOSE, &session.binding(&nonce.0, &owners, start));
        let hafnium = Some(HafniumEvidence { signature, ..self.unsigned.clone() });
        Response(Answer::Evidence(Box::new(Evidence { hafnium, ..Evidence::none(owners, start) })))
    }
}
