//! Each check refuses, with a key of the test's own in the TPM's place. The loader's tests appraise a real quote.

use crate::bytes::{Bytes, Hex};
use crate::collect::hafnium::{HafniumAttester, HafniumBoot};
use crate::error::Check;
use crate::evidence::{Answer, HafniumEvidence, Question, Request, SnpEvidence, Wanted};
use crate::pcr::extend;
use crate::policy::rules::Policy;
use crate::session::{Session, Start, sha256};
use crate::time::Time;
use crate::verify::case::Case;
use crate::verify::hafnium::PURPOSE;
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use secmpi_wire::{Assurance, JobId, PublicKey, SigningKey};

const OWNER: PublicKey = PublicKey([1; 32]);
const BUNDLE: [u8; 32] = [2; 32];

/// A TPMS_ATTEST begins with TPM_GENERATED_VALUE and, for a quote, TPM_ST_ATTEST_QUOTE.
const QUOTE_HEADER: [u8; 6] = [0xff, 0x54, 0x43, 0x47, 0x80, 0x18];
/// A TPML_PCR_SELECTION of PCR 8 in the SHA-256 bank.
const LOADERS_PCR: [u8; 10] = [0, 0, 0, 1, 0, 0x0b, 3, 0, 1, 0];

struct ArmNode {
    tpm: EcdsaKeyPair,
    case: Case,
    policy: Policy,
}

fn sized_pair(pair: &[u8]) -> Vec<u8> {
    [&[0, 32], &pair[..32], &[0, 32], &pair[32..]].concat()
}

fn quote(tpm: &EcdsaKeyPair, header: &[u8], selection: &[u8], events: &[[u8; 32]]) -> (Bytes, Bytes) {
    let register = events.iter().fold([0; 32], |register, event| extend(&register, event));
    let quote = [header, &[0; 4 + 25], selection, &[0, 32], &sha256(&register)].concat();
    let signature = sized_pair(tpm.sign(&SystemRandom::new(), &quote).unwrap().as_ref());
    (Bytes(quote), Bytes([&[0, 0x18, 0, 0x0b], &signature[..]].concat()))
}

impl ArmNode {
    fn new() -> Self {
        let (tpm, key) =
            (EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap(), SigningKey::generate().unwrap());
        let template = hex::decode("0023000b00050072000000100018000b00030010").unwrap();
        let attestation_key = &[template, sized_pair(&tpm.public_key().as_ref()[1..])].concat();
        let keys = &[[9; 32], key.public().0].concat();
        let (quote, signature) = &quote(&tpm, &QUOTE_HEADER, &LOADERS_PCR, &[sha256(&OWNER.0), BUNDLE, sha256(keys)]);
        let boot = HafniumBoot { owner: OWNER, bundle: BUNDLE, keys, attestation_key, quote, signature };
        let (session, nonce) =
            (Session { job: JobId([3; 16]), owner: OWNER, node: PublicKey([4; 32]), exporter: [5; 32] }, Hex([6; 32]));
        let response = HafniumAttester::new(key, boot)
            .answer(&session, &Request(Question::Evidence { nonce, wanted: Wanted::default() }));
        let Answer::Evidence(evidence) = response.0 else { panic!("no evidence") };
        let mut policy = Policy::builtin(Assurance::Simulated);
        policy.trust_simulated_arm_node(attestation_key);
        policy.trust_arm_bundle(BUNDLE);
        let case =
            Case { at: Time::now(), session, nonce, start: Start::AtBoot, evidence: *evidence, collateral: None };
        Self { tpm, case, policy: Policy::parse(&policy.to_toml()).unwrap() }
    }

    fn evidence(&mut self) -> &mut HafniumEvidence {
        self.case.evidence.hafnium.as_mut().unwrap()
    }

    /// What the primary VM can get from the TPM after the boot.
    fn requote(&mut self, header: &[u8], selection: &[u8], more: &[[u8; 32]]) {
        let events = [&[sha256(&OWNER.0), BUNDLE, sha256(&self.evidence().keys)], more].concat();
        let (quote, signature) = quote(&self.tpm, header, selection, &events);
        (self.evidence().quote, self.evidence().quote_signature) = (quote, signature);
    }

    fn sign_with(&mut self, key: &SigningKey) {
        let binding = self.case.session.binding(&self.case.nonce.0, &self.case.evidence.owners, Start::AtBoot);
        (self.evidence().boot_key, self.evidence().signature) = (key.public(), key.sign(PURPOSE, &binding));
    }
}

#[track_caller]
fn refuses(check: Check, change: impl FnOnce(&mut ArmNode)) {
    let mut node = ArmNode::new();
    change(&mut node);
    assert_eq!(node.case.appraise(&node.policy.0).unwrap_err().check, check);
}

#[test]
fn a_measured_vm_is_simulated_and_never_more() {
    let node = ArmNode::new();
    assert_eq!(node.case.appraise(&node.policy.0).unwrap().0.assurance, Assurance::Simulated);
    refuses(Check::Assurance, |node| node.policy.0.minimum = Assurance::Measured);
}

#[test]
fn replayed_or_relayed_evidence_is_refused() {
    refuses(Check::Binding, |node| node.case.nonce.0[0] ^= 1);
    refuses(Check::Binding, |node| node.case.session.exporter[0] ^= 1);
    refuses(Check::Binding, |node| node.case.session.node.0[0] ^= 1);
    refuses(Check::Binding, |node| node.case.session.job.0[0] ^= 1);
}

#[test]
fn the_primary_cannot_pose_as_a_secondary() {
    let own = SigningKey::generate().unwrap();
    refuses(Check::SigningKey, |node| node.sign_with(&own));
    refuses(Check::Pcr, |node| {
        node.requote(&QUOTE_HEADER, &LOADERS_PCR, &[sha256(&own.public().0)]);
        node.evidence().keys = own.public().0[..].into();
        node.sign_with(&own);
    });
    let resettable_pcr_16 = [0, 0, 0, 1, 0, 0x0b, 3, 0, 0, 1];
    refuses(Check::Pcr, |node| node.requote(&QUOTE_HEADER, &resettable_pcr_16, &[]));
    refuses(Check::Format, |node| {
        node.case.evidence.snp = Some(SnpEvidence { report: Bytes(vec![]), host_table: vec![] })
    });
    refuses(Check::Signature, |node| node.evidence().quote_signature.0[1] = 0x1c);
    refuses(Check::SigningKey, |node| {
        // P-384 in place of P-256.
        node.evidence().attestation_key.0[17] = 4;
        let key = node.evidence().attestation_key.clone();
        node.policy.trust_simulated_arm_node(&key);
    });
    refuses(Check::Format, |node| node.requote(&[0; 6], &LOADERS_PCR, &[]));
    refuses(Check::Signature, |node| node.evidence().quote.0[12] ^= 1);
}

#[test]
fn another_tpm_owner_or_bundle_is_refused() {
    refuses(Check::Chain, |node| node.policy = ArmNode::new().policy);
    refuses(Check::Owner, |node| node.case.session.owner.0[0] ^= 1);
    refuses(Check::Pcr, |node| {
        node.case.session.owner.0[0] ^= 1;
        node.case.evidence.owners = vec![node.case.session.owner];
    });
    refuses(Check::Pcr, |node| node.evidence().bundle.0[0] ^= 1);
    refuses(Check::Measurement, |node| node.policy.0.hafnium.bundles = vec![Hex([7; 32])]);
    refuses(Check::Measurement, |node| node.policy.0.hafnium.bundles.clear());
}

#[test]
fn the_deny_lists_hold() {
    refuses(Check::DenyList, |node| node.policy.0.deny.images.push(BUNDLE[..].into()));
    refuses(Check::DenyList, |node| {
        let tpm = sha256(&node.evidence().attestation_key);
        node.policy.0.deny.chips.push(tpm[..].into());
    });
}
