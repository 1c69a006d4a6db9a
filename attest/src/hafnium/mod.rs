//! The evidence of a Kitten VM under Hafnium.
//!
//! Before any VM runs, the loader measures the owner, the bundle and each VM's boot key into one PCR, and quotes it.
//! The quote is made once, so freshness comes from the VM, which signs the session's binding with its boot key.

#[cfg(test)]
mod tests;

use crate::appraise::{Case, Verdict};
use crate::bytes::{Bytes, Hex};
use crate::error::{one_of, require};
use crate::evidence::{Answer, Evidence, Question};
use crate::policy::{Rules, listed};
use crate::session::sha256;
use crate::tpm::{QuoteKey, extend, quote};
use crate::{Policy, Refusal, Request, Response, Session, Start};
use secmpi_wire::{Assurance, PublicKey, Signature, SigningKey};
use serde::{Deserialize, Serialize};

const PURPOSE: &str = "hafnium evidence";
const LOADERS_PCR: (u32, &str) = (1 << 8, "one of PCR 8 in the SHA-256 bank");

/// The `[hafnium]` table of a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct HafniumRules {
    /// The SHA-256 of each TPM's attestation key.
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    simulated_tpms: Vec<Hex<32>>,
    #[serde(deserialize_with = "listed", skip_serializing_if = "Vec::is_empty")]
    bundles: Vec<Hex<32>>,
}

impl HafniumRules {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Policy {
    /// Accepts, as `simulated`, the Arm node whose software TPM has this attestation key (a TPMT_PUBLIC).
    pub fn trust_simulated_arm_node(&mut self, attestation_key: &[u8]) {
        self.0.hafnium.simulated_tpms.push(Hex(sha256(attestation_key)));
    }

    /// Accepts the bundle with this digest, unless the policy lists its own.
    pub fn default_arm_bundle(&mut self, digest: [u8; 32]) {
        if self.0.hafnium.bundles.is_empty() {
            self.0.hafnium.bundles.push(Hex(digest));
        }
    }
}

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct HafniumEvidence {
    bundle: Hex<32>,
    keys: Bytes,
    attestation_key: Bytes,
    quote: Bytes,
    quote_signature: Bytes,
    boot_key: PublicKey,
    /// The boot key's, over the session's binding.
    signature: Signature,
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
        Response(Answer::Evidence(Box::new(Evidence { owners, start, snp: None, tpm: None, hafnium })))
    }
}

impl HafniumEvidence {
    /// The verdict, and the ID of the node's TPM.
    pub fn appraise(&self, case: &Case, rules: &Rules) -> Result<(Verdict, Option<Bytes>), Refusal> {
        let Case { session, nonce, evidence, .. } = case;
        let (tpm, allowed) = (Hex(sha256(&self.attestation_key)), &rules.hafnium);
        require!(evidence.snp.is_none() && evidence.tpm.is_none(), Format, "Arm evidence mixed with other", "one kind");
        require!(
            allowed.simulated_tpms.contains(&tpm),
            Chain,
            format_args!("TPM {tpm}"),
            "one of hafnium.simulated_tpms"
        );
        let found = format_args!("a node that obeys [{}]", one_of(&evidence.owners));
        require!(evidence.owners == [session.owner], Owner, found, session.owner);
        self.check_quote(&session.owner)?;

        let certified = self.keys.as_chunks().0.contains(&self.boot_key.0);
        require!(certified, SigningKey, format_args!("boot key {}", self.boot_key), "one that the loader measured");
        let binding = session.binding(&nonce.0, &evidence.owners, evidence.start);
        let bound = self.boot_key.verify(PURPOSE, &binding, &self.signature).is_ok();
        let wanted = "evidence made for this nonce, connection, node key and job; this was replayed or relayed";
        require!(bound, Binding, "a signature over something else", wanted);

        let bundle = format_args!("bundle {}", self.bundle);
        require!(
            !rules.deny.chips.contains(&tpm.0[..].into()),
            DenyList,
            format_args!("chip {tpm}"),
            "one not in deny.chips"
        );
        require!(!rules.deny.images.contains(&self.bundle.0[..].into()), DenyList, bundle, "one not in deny.images");
        let wanted = format_args!("hafnium.bundles: {}", one_of(&allowed.bundles));
        require!(allowed.bundles.contains(&self.bundle), Measurement, bundle, wanted);

        // No board gives the loader a root of trust, so no policy can raise this level.
        let (assurance, basis) = (Assurance::Simulated, "Kitten under Hafnium, with a software TPM");
        let found = format_args!("a node that is {assurance} ({basis})");
        require!(assurance >= rules.minimum, Assurance, found, format_args!("at least {}", rules.minimum));
        Ok((Verdict { assurance, image: None, basis: basis.into() }, Some(tpm.0[..].into())))
    }

    /// The register must hold the loader's three events and no more: the primary VM, which owns the TPM after the
    /// boot, can add events but remove none.
    fn check_quote(&self, owner: &PublicKey) -> Result<(), Refusal> {
        let key = QuoteKey::restricted(&self.attestation_key)?;
        let (_nonce, digest) = quote::open(&key, (&self.quote, &self.quote_signature), LOADERS_PCR)?;
        let events = [sha256(&owner.0), self.bundle.0, sha256(&self.keys)];
        let register = events.iter().fold([0; 32], |register, event| extend(&register, event));
        let wanted = "one of this owner, bundle and boot keys";
        require!(digest == sha256(&register), Pcr, "a quote of another boot", wanted);
        Ok(())
    }
}
