//! Each check of a TDX quote, on synthetic evidence that is validly signed and wrong in one way.

use super::mock::{Mock, requests};
use super::swtpm::Swtpm;
use super::*;
use crate::bytes::{Bytes, Hex};
use crate::collect::attester::Processor;
use crate::collect::device::TdxDevice;
use crate::collect::tpm::Tpm;
use crate::evidence::{IntelCollateral, TdxEvidence};
use crate::service::vendor::Vendor;
use crate::synthetic::tdx::{Domain, FMSPC, Intel, at};
use crate::verify::tdx::TrustDomain;
use crate::{Bundle, Covers, Time};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use secmpi_wire::Assurance;
use std::sync::Mutex;

static INTEL: LazyLock<Intel> = LazyLock::new(Intel::default);

fn policy(more: &str) -> Policy {
    let (root, image) = (INTEL.root(), Intel::image());
    Policy::parse(&format!(
        "version = 1\nminimum = 'measured'\nsynthetic_vendors = ['''{root}''']\n{image}[tdx]\n{more}"
    ))
    .unwrap()
}

fn current() -> IntelCollateral {
    INTEL.collateral("UpToDate", -1..30)
}

fn with(offset: usize, bytes: &[u8]) -> Domain {
    let mut domain = INTEL.guest(&owners());
    domain.set(offset, bytes);
    domain
}

fn agent(domain: Domain) -> Result<Attester> {
    Attester::over(Some(Processor::Tdx(Box::new(domain))), None, &owners(), Start::AtBoot)
}

fn appraise_with(
    mut policy: Policy,
    set: &IntelCollateral,
    attester: &Attester,
    alter: impl Fn(&mut Evidence),
) -> Result<Record> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, serde_json::to_vec(set).unwrap()).unwrap();
    policy.0.tdx.bundle = Some(file.path().into());
    attest_altered(policy, attester, alter)
}

fn appraise(domain: Domain, set: &IntelCollateral, rules: &str) -> Result<Record> {
    appraise_with(policy(&format!("chips = 'any'\n{rules}")), set, &agent(domain)?, |_| {})
}

#[test]
fn both_versions_are_measured_on_a_listed_platform_and_never_confidential() {
    for version in [4, 5] {
        let mut domain = INTEL.guest(&owners());
        domain.version = version;
        let (listed, attester) = (format!("chips = [\"{}\"]", domain.chip()), agent(domain).unwrap());
        let admit = |policy| appraise_with(policy, &current(), &attester, |_| {});
        refused(admit(policy("")), Check::Chip, &listed);
        let json = serde_json::to_string(&admit(policy(&listed)).unwrap()).unwrap();
        let (record, mut policy) = (serde_json::from_str::<Record>(&json).unwrap(), policy(&listed));
        assert_eq!(record.reappraise(&Policy::parse(&policy.to_toml()).unwrap()).unwrap(), Assurance::Measured);
        policy.0.minimum = Assurance::Confidential;
        refused(admit(policy.clone()), Check::Assurance, "firmware that may run the host's code");
        policy.0.deny.chips.extend(record.chip);
        refused(admit(policy), Check::DenyList, "deny.chips");
    }
}

#[test]
fn a_guest_that_the_host_can_look_into_or_move_is_refused() {
    for (bit, check) in [(0, Check::Debug), (4, Check::Debug), (29, Check::Migration)] {
        refused(appraise(with(at::ATTRIBUTES, &(1u64 << 28 | 1 << bit).to_le_bytes()), &current(), ""), check, "");
    }
}

#[test]
fn a_guest_with_unsafe_attributes_is_shown_as_genuine_and_refused_with_the_reason() {
    let with_bits = |bits: u64| with(at::ATTRIBUTES, &bits.to_le_bytes());
    let mut with_service_td = INTEL.guest(&owners());
    with_service_td.version = 5;
    with_service_td.service_td = Some(Hex([0x5d; 48]));
    let rules = policy("").0;
    for (domain, check, words) in [
        (with_service_td, Check::Migration, "service TD (MRSERVICETD 5d5d"),
        (with_bits(1 << 28 | 1 << 17), Check::Migration, "service TD"),
        (with_bits(1 << 28 | 1 << 29), Check::Migration, "MIGRATABLE"),
        (with_bits(0), Check::Attributes, "SEPT_VE_DISABLE"),
        (with_bits(1 << 28 | 1 << 40), Check::Attributes, "reserved bits"),
    ] {
        let genuine = TdxEvidence { collateral: Some(current()), ..domain.quote(&[0; 64]).unwrap() };
        let inspect = |evidence: &TdxEvidence| TrustDomain::verify(evidence, &rules, Time::now()).map_err(Error::from);
        assert_eq!(inspect(&genuine).unwrap().chip.to_string(), domain.chip());
        refused(appraise(domain, &current(), ""), check, words);

        // The attributes must not hide that a quote is forged, or that its platform is revoked.
        let mut forged = genuine.clone();
        forged.quote.0[48 + at::RTMRS + 10] ^= 1;
        refused(inspect(&forged), Check::Signature, "");
        let revoking = IntelCollateral { pck_crl: INTEL.platforms.crl(-1..9, true), ..current() };
        refused(inspect(&TdxEvidence { collateral: Some(revoking), ..genuine }), Check::Revocation, "");
    }
}

#[test]
fn intels_verdict_must_be_fresh_its_own_and_good() {
    let (domain, old) = (|| INTEL.guest(&owners()), INTEL.collateral("OutOfDate", -1..30));
    refused(appraise(domain(), &old, ""), Check::Tcb, "rates OutOfDate");
    appraise(domain(), &old, "tcb_statuses = ['OutOfDate']").unwrap();
    refused(appraise(domain(), &INTEL.collateral("Revoked", -1..30), ""), Check::Tcb, "Revoked");
    refused(appraise(domain(), &INTEL.collateral("UpToDate", -9..-1), ""), Check::Validity, "expired at");
    refused(appraise(domain(), &INTEL.collateral("UpToDate", 1..9), ""), Check::Validity, "not valid before");
    let improved = IntelCollateral { tcb_info: old.tcb_info.replace("OutOfDate", "UpToDate"), ..old.clone() };
    refused(appraise(domain(), &improved, ""), Check::Signature, "tcb_info");
    let revoking = IntelCollateral { pck_crl: INTEL.platforms.crl(-1..9, true), ..current() };
    refused(appraise(domain(), &revoking, ""), Check::Revocation, "");

    let other = Intel::default();
    refused(
        appraise(other.guest(&owners()), &other.collateral("UpToDate", -1..9), ""),
        Check::Chain,
        "another authority",
    );
    assert!(appraise(other.guest(&owners()), &current(), "").is_err());
    let own_choice = |evidence: &mut Evidence| evidence.tdx.as_mut().unwrap().collateral = Some(current());
    refused(
        appraise_with(policy("chips = 'any'"), &old, &agent(domain()).unwrap(), own_choice),
        Check::Tcb,
        "OutOfDate",
    );
}

#[test]
fn the_registers_must_be_the_images_and_the_log_must_replay_to_them() {
    refused(appraise(with(at::MEASUREMENT, &[0; 48]), &current(), ""), Check::Measurement, "MRTD 0000");
    refused(appraise(with(at::RTMRS + 96, &[0; 48]), &current(), ""), Check::EventLog, "for RTMR 2");
    let (attester, mut other) = (agent(INTEL.guest(&owners())).unwrap(), policy("chips = 'any'"));
    let without_log = |evidence: &mut Evidence| evidence.tdx.as_mut().unwrap().event_log.0.clear();
    refused(appraise_with(other.clone(), &current(), &attester, without_log), Check::EventLog, "no event log");
    other.0.images[0].tdx.as_mut().unwrap().rtmrs.insert(1, [0; 48]);
    refused(appraise_with(other, &current(), &attester, |_| {}), Check::Measurement, "wanted RTMR 1 = 0000");
}

#[test]
fn a_quote_is_for_one_connection_and_its_guest_for_its_owners() {
    refused(agent(INTEL.guest(&[STRANGER])), Check::Owner, "this agent's owners");
    let (policy, attester) = (|| policy("chips = 'any'"), agent(INTEL.guest(&owners())).unwrap());
    let replayed = |evidence: &mut Evidence| evidence.tdx = Some(INTEL.guest(&owners()).quote(&[0; 64]).unwrap());
    refused(appraise_with(policy(), &current(), &attester, replayed), Check::Binding, "report data");
    let operators = |evidence: &mut Evidence| {
        let data = *evidence.tdx.as_ref().unwrap().quote[48 + at::REPORT_DATA..].first_chunk().unwrap();
        evidence.tdx = Some(INTEL.guest(&[STRANGER]).quote(&data).unwrap());
    };
    refused(appraise_with(policy(), &current(), &attester, operators), Check::Owner, "MRCONFIGID");
    let mixed = |evidence: &mut Evidence| evidence.nitro = Some(Bytes::default());
    refused(appraise_with(policy(), &current(), &attester, mixed), Check::Format, "several platforms");
}

#[test]
fn azures_host_turns_the_paravisors_report_into_a_quote_that_is_confidential() {
    if ran_isolated() {
        return;
    }
    let Some(tpm) = Swtpm::blank() else { return };
    let claims = clouds::paravisor_claims(&tpm, clouds::VM);
    clouds::store_hcl_report(&tpm, 4, &[9; 1184], &claims);
    let quote_of = |claims: &str| {
        let data = [crate::session::sha256(claims.as_bytes()), [0; 32]].concat().try_into().unwrap();
        let quote = BASE64_URL_SAFE_NO_PAD.encode(&*INTEL.guest(&[]).quote(&data).unwrap().quote);
        vec![("/acc/tdquote".to_owned(), format!(r#"{{"quote":"{quote}"}}"#).as_bytes().into())]
    };
    let (host, url) = Mock { files: quote_of(&claims), ..Mock::default() }.start();
    let device = Tpm { quoting: url + "/acc/tdquote", ..Tpm::named(&tpm.tcti).unwrap() };
    let (attester, mut policy) = (Attester::bare(&owners(), Start::AtBoot).with_tpm_device(device), policy(""));
    policy.0.images[0].pcrs = [(4, crate::pcr::extend(&[0; 32], &clouds::KERNEL)), (9, [0; 32])].into();
    let admit = |policy: &Policy| appraise_with(policy.clone(), &current(), &attester, |_| {});
    refused(admit(&policy), Check::Chain, "a paravisor's vTPM");
    policy.0.images[0].tdx.as_mut().unwrap().covers = Covers::Paravisor;
    assert_eq!(admit(&policy).unwrap().assurance(), Assurance::Confidential);
    let sent = format!(r#"{{"report":"{}"}}"#, BASE64_URL_SAFE_NO_PAD.encode([9; 1024]));
    assert_eq!(host.lock().unwrap().requests[0].1, sent.as_bytes());

    host.lock().unwrap().files = quote_of("another VM's");
    refused(admit(&policy), Check::Binding, "runtime claims");
    host.lock().unwrap().files.clear();
    fails(admit(&policy), "gave no TDX quote");
}

/// What a PCCS would serve.
fn served(set: &IntelCollateral) -> Mock {
    let signed = |member, text: &str, signature: &Bytes| format!(r#"{{"{member}":{text},"signature":"{signature}"}}"#);
    let files = [
        (
            format!("/tdx/certification/v4/tcb?fmspc={}", Hex(FMSPC)),
            signed("tcbInfo", &set.tcb_info, &set.tcb_info_signature).into(),
        ),
        (
            "/tdx/certification/v4/qe/identity".into(),
            signed("enclaveIdentity", &set.qe_identity, &set.qe_identity_signature).into(),
        ),
        ("/sgx/certification/v4/pckcrl?ca=platform&encoding=der".into(), set.pck_crl.0.clone()),
        ("/sgx/certification/v4/rootcacrl".into(), set.root_ca_crl.to_string().into()),
    ];
    let header = |(name, chain): (&str, &String)| {
        format!("{name}-Issuer-Chain: {}\r\n", chain.replace('\n', "%0A").replace(' ', "%20").replace('+', "%2B"))
    };
    let chains = [
        ("TCB-Info", &set.tcb_info_issuer_chain),
        ("SGX-Enclave-Identity", &set.qe_identity_issuer_chain),
        ("SGX-PCK-CRL", &set.pck_crl_issuer_chain),
    ];
    Mock {
        files: files.map(|(path, body)| (path, Bytes(body))).into(),
        headers: chains.map(header).concat(),
        ..Mock::default()
    }
}

fn serve(set: &IntelCollateral) -> (Arc<Mutex<Mock>>, Policy) {
    let (mock, url) = served(set).start();
    (mock, policy(&format!("key_service = '{url}'")))
}

#[test]
fn collateral_is_fetched_once_for_all_platforms_of_a_family_and_cached_if_intel_signed_it() {
    if ran_isolated() {
        return;
    }
    let (set, cache) = (current(), tempfile::tempdir().unwrap());
    let find = |policy: &Policy| {
        let (vendor, quote) = (Vendor::new(&policy.0, Some(cache.path().into()))?, INTEL.guest(&[]).quote(&[0; 64]));
        vendor.intel_collateral(&quote.unwrap().quote, &policy.0, Time::now())
    };
    refused(find(&policy("")), Check::Chain, "no collateral for platforms of FMSPC 5ec0");
    fails(find(&serve(&Intel::default().collateral("UpToDate", -1..9)).1), "Intel did not sign it");
    assert_eq!(cache.path().read_dir().unwrap().count(), 0);
    let (mock, online) = serve(&set);
    for policy in [&online, &online, &policy("")] {
        assert_eq!((find(policy).unwrap(), requests(&mock)), (set.clone(), 4));
    }
}

#[test]
fn a_bundle_keeps_the_newest_collateral_and_serves_offline() {
    if ran_isolated() {
        return;
    }
    let (directory, domain) = (tempfile::tempdir().unwrap(), INTEL.guest(&owners()));
    let (quote, path) = (directory.path().join("quote"), directory.path().join("bundle.pem"));
    std::fs::write(&quote, &*domain.quote(&[0; 64]).unwrap().quote).unwrap();
    let (bundle, attester) = (Bundle { reports: vec![quote], ..Bundle::default() }, agent(domain).unwrap());
    let renew = |set| bundle.write_under(&serve(&set).1.0, None, &path, Time::now()).unwrap();
    let offline = || attest(policy(&format!("chips = 'any'\nbundle = {path:?}")), &attester);
    assert!(renew(INTEL.collateral("UpToDate", -5..30))[0].starts_with("TDX 5ec000000000: collateral that is fresh"));
    offline().unwrap();
    for set in [INTEL.collateral("OutOfDate", -1..30), INTEL.collateral("UpToDate", -5..30)] {
        renew(set);
        refused(offline(), Check::Tcb, "OutOfDate");
    }
}
