//! TPM evidence, from a real software TPM.

use super::swtpm::{Authority, Swtpm};
use super::*;
use crate::evidence::{Question, TpmEvidence, Voucher};
use crate::policy::list::Allowed;
use crate::{Survey, Time};
use secmpi_wire::Assurance;
use tss_esapi::handles::PcrHandle;

struct Node {
    tpm: Swtpm,
    authority: Authority,
    attester: Attester,
}

impl Node {
    fn new() -> Option<Self> {
        let authority = Authority::new("Chip maker");
        let tpm = Swtpm::endorsed_by(&authority)?;
        Some(Self { attester: agent(&tpm, &owners()), tpm, authority })
    }

    fn policy(&self) -> Policy {
        simulated(self.authority.der())
    }

    fn altered(&self, alter: impl Fn(&mut TpmEvidence)) -> Result<Record> {
        attest_altered(self.policy(), &self.attester, |evidence| alter(evidence.tpm.as_mut().unwrap()))
    }
}

fn agent(tpm: &Swtpm, owners: &[PublicKey]) -> Attester {
    Attester::new(owners, Start::AtBoot, Some(&tpm.tcti)).unwrap()
}

fn simulated(root: &[u8]) -> Policy {
    let mut policy = Policy::builtin(Assurance::Simulated);
    policy.trust_simulated_root(root).unwrap();
    policy
}

/// The same, but that the root is said to be a chip maker's.
fn hardware(root: &[u8], minimum: Assurance) -> Policy {
    let mut policy = Policy::builtin(Assurance::Simulated);
    policy.0.tpm.roots.add(root).unwrap();
    (policy.0.minimum, policy.0.tpm.chips) = (minimum, Allowed::Any);
    policy
}

#[test]
fn a_node_is_admitted_again_and_again_and_stands_in_the_roster() {
    let Some(node) = Node::new() else { return };
    let (verifier, session) = (verifier(node.policy()), session());
    fails(verifier.roster(&["a"]), "has not been admitted");
    // More often than the TPM has room for keys.
    for _ in 0..5 {
        exchange(&verifier, ("a", &session, Start::AtBoot), |request| node.attester.answer(&session, request)).unwrap();
    }
    let roster = verifier.roster(&["a"]).unwrap().verify(&OWNER.public()).unwrap();
    assert_eq!((roster.job, roster.nodes[0].key, roster.level()), (JOB, session.node, Assurance::Simulated));
}

#[test]
fn a_record_is_appraised_again_from_json_and_its_policy_alone() {
    let Some(node) = Node::new() else { return };
    let json = serde_json::to_string(&attest(node.policy(), &node.attester).unwrap()).unwrap();
    let policy = Policy::parse(&node.policy().to_toml()).unwrap();
    drop(node);
    let reread = |json: &str| serde_json::from_str::<Record>(json).unwrap().reappraise(&policy);
    assert_eq!(reread(&json).unwrap(), Assurance::Simulated);
    assert_eq!(reread(&json.replace("\"simulated\"", "\"confidential\"")).unwrap(), Assurance::Simulated);
    refused(reread(&json.replace(&JOB.to_string(), &JobId([9; 16]).to_string())), Check::Binding, "a quote of");
    fails(reread(&json.replace("\"version\":2", "\"version\":3")), "has version 3");
}

#[test]
fn swtpm_setups_p384_and_rsa_keys_work_and_are_never_above_simulated() {
    let Some(tpm) = Swtpm::manufactured() else { return };
    let root = std::fs::read(tpm.state.path().join("issuercert.pem")).unwrap();
    let attester = agent(&tpm, &owners());
    let p384 = attest(simulated(&root), &attester).unwrap();
    tpm.remove(0x01c0_0016);
    let rsa = attest(hardware(&root, Assurance::Simulated), &attester).unwrap();
    assert_ne!(p384.chip, rsa.chip);
    assert_eq!([p384.assurance(), rsa.assurance()], [Assurance::Simulated; 2]);
    refused(attest(hardware(&root, Assurance::Measured), &attester), Check::Assurance, "a software TPM");
}

#[test]
fn a_chip_with_its_chain_in_storage_is_measured_and_no_more() {
    let root = Authority::new("Chip maker");
    let intermediate = Authority::below(&root);
    let Some(tpm) = Swtpm::endorsed_by(&intermediate) else { return };
    let admit = |minimum| attest(hardware(root.der(), minimum), &agent(&tpm, &owners()));
    refused(admit(Assurance::Measured), Check::Chain, "Chip intermediate");
    let (front, back) = intermediate.der().split_at(100);
    tpm.store(0x01c0_0100, front);
    tpm.store(0x01c0_0101, back);
    assert_eq!(admit(Assurance::Measured).unwrap().assurance(), Assurance::Measured);
    refused(admit(Assurance::Confidential), Check::Assurance, "at least confidential");
}

#[test]
fn a_chip_is_measured_only_if_the_image_pins_what_boots() {
    let Some(node) = Node::new() else { return };
    let pinning = |indices: &[u8]| {
        let mut policy = hardware(node.authority.der(), Assurance::Measured);
        policy.0.images[0].pcrs = indices.iter().map(|&index| (index, [0; 32])).collect();
        attest(policy, &node.attester)
    };
    for indices in [&[0, 7][..], &[4], &[4, 11], &[4, 11, 12]] {
        refused(pinning(indices), Check::Assurance, "lacks PCR 4 or 9");
    }
    pinning(&[4, 9]).and(pinning(&[4, 11, 12, 13])).unwrap();
}

#[test]
fn a_wrong_pcr_is_refused_and_takes_the_node_off_the_roster() {
    let Some(node) = Node::new() else { return };
    let (verifier, session) = (verifier(node.policy()), session());
    let again =
        || exchange(&verifier, ("a", &session, Start::AtBoot), |request| node.attester.answer(&session, request));
    again().unwrap();
    node.tpm.extend(PcrHandle::Pcr4, [4; 32]);
    refused(again(), Check::Pcr, "wanted PCR 4 = 0000");
    fails(verifier.roster(&["a"]), "has not been admitted");
    refused(node.altered(|tpm| tpm.pcrs[4].0 = [0; 32]), Check::Pcr, "that the quote does not cover");
}

#[test]
fn a_replayed_quote_is_refused_and_a_nonce_serves_once() {
    let Some(node) = Node::new() else { return };
    let (verifier, session) = (verifier(node.policy()), session());
    let old = node.attester.answer(&session, &verifier.begin("a", &session, Start::AtBoot).unwrap());
    refused(exchange(&verifier, ("a", &session, Start::AtBoot), |_| old.clone()), Check::Binding, "replayed");
    refused(verifier.advance("a", &old), Check::Nonce, "no open request");
}

#[test]
fn evidence_from_another_connection_node_key_or_job_is_refused() {
    let Some(node) = Node::new() else { return };
    let ours = session();
    let others = [
        Session { exporter: random(), ..ours },
        Session { node: STRANGER, ..ours },
        Session { job: JobId([9; 16]), ..ours },
    ];
    for theirs in others {
        let relay = |request: &Request| node.attester.answer(&theirs, request);
        refused(exchange(&verifier(node.policy()), ("a", &ours, Start::AtBoot), relay), Check::Binding, "relayed");
    }
    let verifier = verifier(node.policy());
    refused(verifier.begin("a", &others[2], Start::AtBoot), Check::Binding, "a node of job 0909");
    verifier.begin("a", &ours, Start::AtBoot).unwrap();
    refused(verifier.begin("a", &others[1], Start::AtBoot), Check::Binding, "with which it joined");
}

#[test]
fn a_node_booted_for_another_owner_is_refused_whatever_its_agent_says() {
    let authority = Authority::new("Chip maker");
    let Some(tpm) = Swtpm::endorsed_by(&authority) else { return };
    let policy = || simulated(authority.der());
    fails(attest(policy(), &agent(&tpm, &[STRANGER])), "is not one of its owners");
    refused(attest(policy(), &agent(&tpm, &owners())), Check::Owner, "PCR 15");
}

#[test]
fn a_second_owner_must_be_in_the_policy() {
    let authority = Authority::new("Chip maker");
    let Some(tpm) = Swtpm::endorsed_by(&authority) else { return };
    let (mut policy, attester) = (simulated(authority.der()), agent(&tpm, &[STRANGER, OWNER.public()]));
    refused(attest(policy.clone(), &attester), Check::Owner, "also obeys 0202");
    refused(
        attest_altered(policy.clone(), &attester, |evidence| evidence.owners = owners().into()),
        Check::Binding,
        "",
    );
    policy.0.co_owners = vec![STRANGER];
    attest(policy, &attester).unwrap();
}

#[test]
fn a_foreign_endorsement_root_is_refused() {
    let Some(node) = Node::new() else { return };
    refused(attest(simulated(Authority::new("Chip maker").der()), &node.attester), Check::Chain, "a TPM certificate");
    refused(attest(Policy::builtin(Assurance::Simulated), &node.attester), Check::Chain, "tpm.simulated_roots");
    let mut record = attest(node.policy(), &node.attester).unwrap();
    record.case.at = Time(0);
    refused(record.reappraise(&node.policy()), Check::Validity, "not valid before");
}

#[test]
fn a_borrowed_endorsement_certificate_fails_activation() {
    let (Some(honest), Some(borrower)) = (Node::new(), Node::new()) else { return };
    let Some(TpmEvidence { voucher: Voucher::Endorsement { certificate: borrowed, .. }, .. }) =
        attest(honest.policy(), &honest.attester).unwrap().case.evidence.tpm
    else {
        panic!("no endorsement");
    };
    let session = session();
    let attempt = |activate: &dyn Fn(&Request) -> Response| {
        exchange(&verifier(honest.policy()), ("a", &session, Start::AtBoot), |request| {
            if let Question::Activate(_) = request.0 {
                return activate(request);
            }
            let mut response = borrower.attester.answer(&session, request);
            if let Answer::Evidence(evidence) = &mut response.0
                && let Some(TpmEvidence { voucher: Voucher::Endorsement { certificate, .. }, .. }) = &mut evidence.tpm
            {
                *certificate = borrowed.clone();
            }
            response
        })
    };
    refused(attempt(&|_| Response(Answer::Activated([0; 32][..].into()))), Check::Activation, "a wrong secret");
    // The endorsed TPM does not hold the key of the quote, so it does not open the secret either.
    fails(attempt(&|request| honest.attester.answer(&session, request)), "failed to activate");
}

#[test]
fn an_altered_quote_or_a_key_that_signs_anything_is_refused() {
    let Some(node) = Node::new() else { return };
    refused(node.altered(|tpm| tpm.quote.0[50] ^= 1), Check::Signature, "did not sign");
    refused(node.altered(|tpm| tpm.signature.0.truncate(20)), Check::Format, "truncated");
    refused(node.altered(|tpm| tpm.pcrs.truncate(16)), Check::Pcr, "16 values");
    let unrestricted = |tpm: &mut TpmEvidence| {
        if let Voucher::Endorsement { key, .. } = &mut tpm.voucher {
            key.0[5] &= !1;
        }
    };
    refused(node.altered(unrestricted), Check::SigningKey, "a restricted signing key");
}

#[test]
fn a_denied_tpm_or_pcr_value_is_refused() {
    let Some(node) = Node::new() else { return };
    let (mut by_chip, mut by_image) = (node.policy(), node.policy());
    by_chip.0.deny.chips.extend(attest(node.policy(), &node.attester).unwrap().chip);
    refused(attest(by_chip, &node.attester), Check::DenyList, "deny.chips");
    node.tpm.extend(PcrHandle::Pcr8, [8; 32]);
    by_image.0.deny.images.push(crate::pcr::extend(&[0; 32], &[8; 32])[..].into());
    refused(attest(by_image, &node.attester), Check::DenyList, "deny.images");
}

#[test]
fn a_software_tpm_lowers_a_confidential_node() {
    let Some(node) = Node::new() else { return };
    let mut policy = snp_policy("");
    (policy.0.tpm, policy.0.images[0].pcrs) = (node.policy().0.tpm, [(4, [0; 32])].into());
    refused(attest(policy, &node.attester.with_snp(guest())), Check::Assurance, "is simulated");
}

#[test]
fn only_the_unattested_policy_admits_a_node_without_evidence_and_it_needs_no_tpm() {
    let unreachable = Attester::new(&owners(), Start::AfterBoot, Some("device:/nonexistent/tpm")).unwrap();
    assert_eq!(
        attest(Policy::builtin(Assurance::Unattested), &unreachable).unwrap().assurance(),
        Assurance::Unattested
    );
    fails(attest(Policy::builtin(Assurance::Simulated), &unreachable), "cannot reach its TPM");
    let bare = Attester::bare(&owners(), Start::AtBoot);
    refused(attest(Policy::builtin(Assurance::Simulated), &bare), Check::Assurance, "no evidence");
    refused(attest(Policy::builtin(Assurance::Confidential), &bare), Check::Assurance, "secmpi policy init");
}

#[test]
fn a_policy_drafted_from_a_node_admits_it_until_its_image_changes() {
    let Some(node) = Node::new() else { return };
    node.tpm.extend(PcrHandle::Pcr4, [4; 32]);
    let (root, session) = (node.tpm.state.path().join("root.pem"), session());
    std::fs::write(&root, node.authority.pem()).unwrap();
    let survey = Survey { name: "a \"quoted\" name".into(), roots: vec![root], ..Survey::default() };
    let draft = survey.node::<Error>(&session, |request| Ok(node.attester.answer(&session, &request))).unwrap();
    let policy = Policy::parse(&draft.to_toml()).unwrap();
    assert_eq!(policy.minimum(), Assurance::Measured);
    assert_eq!(policy.warnings(), [""; 0]);
    let pretender = |request: Request| match request.0 {
        Question::Activate(_) => Ok(Response(Answer::Activated([0; 32][..].into()))),
        _ => Ok(node.attester.answer(&session, &request)),
    };
    refused(survey.node::<Error>(&session, pretender), Check::Activation, "a wrong secret");
    attest(policy.clone(), &node.attester).unwrap();
    node.tpm.extend(PcrHandle::Pcr9, [9; 32]);
    refused(attest(policy, &node.attester), Check::Pcr, "PCR 9");
}

#[test]
fn a_tpm_that_is_not_listed_is_refused_with_the_line_to_add() {
    let Some(node) = Node::new() else { return };
    let Some(loose) = Swtpm::endorsed_by(&node.authority) else { return };
    let mut policy = hardware(node.authority.der(), Assurance::Measured);
    attest(policy.clone(), &agent(&loose, &owners())).unwrap();
    assert!(policy.warnings()[0].contains("can pose as a node"));
    policy.0.tpm.chips = Allowed::default();
    let refusal = attest(policy.clone(), &node.attester).unwrap_err().to_string();
    let line = refusal.split_once("add under [tpm]: ").unwrap().1;
    let policy = Policy::parse(&policy.to_toml().replace("[tpm]\n", &format!("[tpm]\n{line}\n"))).unwrap();
    assert_eq!(policy.warnings(), [""; 0]);
    attest(policy.clone(), &node.attester).unwrap();
    refused(attest(policy, &agent(&loose, &owners())), Check::Chip, "one of tpm.chips");
}

#[test]
fn a_node_whose_agent_was_restarted_for_another_owner_is_not_the_firsts_again() {
    let Some(node) = Node::new() else { return };
    attest(node.policy(), &agent(&node.tpm, &owners())).unwrap();
    agent(&node.tpm, &[STRANGER]);
    refused(attest(node.policy(), &agent(&node.tpm, &owners())), Check::Owner, "PCR 15");
}

#[test]
fn oversized_input_and_an_answer_to_another_question_are_refused() {
    let Some(node) = Node::new() else { return };
    let long_chain = |tpm: &mut TpmEvidence| {
        if let Voucher::Endorsement { intermediates, .. } = &mut tpm.voucher {
            *intermediates = vec![[0][..].into(); 65];
        }
    };
    refused(node.altered(long_chain), Check::Chain, "too many intermediate");
    fails(Response::from_bytes(&vec![1; crate::MAX_MESSAGE + 1]), "larger than the limit");
    let (verifier, session) = (verifier(node.policy()), session());
    refused(verifier.begin(&"a".repeat(321), &session, Start::AtBoot), Check::Format, "a long node name");
    let evidence = node.attester.answer(&session, &verifier.begin("a", &session, Start::AtBoot).unwrap());
    assert!(matches!(verifier.advance("a", &evidence), Ok(Step::Ask(_))));
    refused(verifier.advance("a", &evidence), Check::Format, "the answer to another question");
}

#[test]
fn what_tpm2_quote_writes_by_default_is_read() {
    let (Some(tpm), provider) = (Swtpm::blank(), Authority::new("Cloud")) else { return };
    tpm.extend(PcrHandle::Pcr9, [9; 32]);
    let script = "command -v tpm2_quote || exit 77
        tpm2_createprimary -C e -G ecc256:ecdsa-sha256:null -c key -a 'fixedtpm|fixedparent|sensitivedataorigin|userwithauth|restricted|sign'
        tpm2_flushcontext -t; tpm2_readpublic -c key -f tpmt -o public; tpm2_flushcontext -t
        tpm2_quote -c key -l sha256:all -q 9009 -m message -s signature -o pcrs";
    let mut shell = std::process::Command::new("sh");
    let output = shell.args(["-ec", script]).env("TPM2TOOLS_TCTI", &tpm.tcti).current_dir(&tpm.state).output().unwrap();
    if output.status.code() == Some(77) {
        return skip("tpm2-tools is not installed").unwrap_or_default();
    }
    assert!(output.status.success(), "{output:?}");
    let path = |name| tpm.state.path().join(name);
    let key = tss_esapi::traits::UnMarshall::unmarshall(&std::fs::read(path("public")).unwrap()).unwrap();
    std::fs::write(path("certificate"), provider.certify(&key, rcgen::KeyUsagePurpose::DigitalSignature)).unwrap();
    std::fs::write(path("root"), provider.der()).unwrap();
    let [message, signature, pcrs, certificate] = ["message", "signature", "pcrs", "certificate"].map(path);
    let quote = Some(crate::SavedQuote { message, signature, pcrs, certificate: Some(certificate) });
    let saved = crate::Saved { quote, ..Default::default() };
    let survey = Survey { name: "tools".into(), provider_roots: vec![path("root")], ..Survey::default() };
    let policy = Policy::parse(&survey.saved(&saved, Time::now()).unwrap().to_toml()).unwrap();
    assert_eq!(policy.images()[0].pcrs[&9], crate::pcr::extend(&[0; 32], &[9; 32]));
    saved.verify(&policy, Some(&[0x90, 0x09]), &[], Time::now()).unwrap();
}
