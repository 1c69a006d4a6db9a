//! Collection on Azure and Google Cloud, against a software TPM that is laid out as they document theirs.

use super::swtpm::{Authority, Swtpm, primary};
use super::*;
use crate::Covers;
use crate::collect::device::SnpDevice;
use crate::collect::tpm::Tpm;
use crate::session::sha256;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use rcgen::KeyUsagePurpose;
use secmpi_wire::Assurance;
use tss_esapi::handles::{PcrHandle, PersistentTpmHandle};
use tss_esapi::interface_types::resource_handles::Provision;
use tss_esapi::interface_types::session_handles::AuthSession::Password;
use tss_esapi::structures::Public;
use tss_esapi::traits::UnMarshall;

/// TPMT_PUBLIC templates of restricted signing keys.
const RSA_KEY: &str = "0001000b00050072000000100014000b0800000000000000";
const ECC_KEY: &str = "0023000b00050072000000100018000b0003001000000000";
pub const VM: &str = r#""console-enabled":true,"secure-boot":false,"tpm-enabled":true,"vmUniqueId":"AB-12""#;
pub const KERNEL: [u8; 32] = [4; 32];

fn template(digits: &str) -> Public {
    Public::unmarshall(&hex::decode(digits).unwrap()).unwrap()
}

fn policy(covers: Covers, more: &str) -> Policy {
    let mut policy = snp_policy(more);
    policy.0.images[0].snp_covers = Some(covers);
    policy.0.images[0].pcrs = [(4, crate::pcr::extend(&[0; 32], &KERNEL)), (9, [0; 32])].into();
    policy
}

/// Leaves the paravisor's key in the TPM, and returns its claims.
pub fn paravisor_claims(tpm: &Swtpm, configuration: &str) -> String {
    let mut context = tpm.context();
    let key = primary(&mut context, template(RSA_KEY));
    let handle = PersistentTpmHandle::new(0x8100_0003).unwrap().into();
    let persist =
        |context: &mut tss_esapi::Context| context.evict_control(Provision::Owner, key.key_handle.into(), handle);
    context.execute_with_session(Some(Password), persist).unwrap();
    drop(context);
    let Public::Rsa { unique, .. } = key.out_public else { panic!("not RSA") };
    let modulus = BASE64_URL_SAFE_NO_PAD.encode(unique.value());
    tpm.extend(PcrHandle::Pcr4, KERNEL);
    let key = format!(r#"{{"kid":"HCLAkPub","kty":"RSA","e":"AQAB","n":"{modulus}"}}"#);
    format!(r#"{{"keys":[{key}],"vm-configuration":{{{configuration}}}}}"#)
}

pub fn store_hcl_report(tpm: &Swtpm, kind: u32, report: &[u8], claims: &str) {
    let request = [20 + claims.len() as u32, 1, kind, 1, claims.len() as u32].map(u32::to_le_bytes);
    let parts = [b"HCLA", &[0; 28][..], report, request.as_flattened(), claims.as_bytes(), &[0; 99]];
    tpm.store_with_password(0x0140_0001, &parts.concat());
}

/// Dresses the TPM as a paravisor's, and returns a policy key for the bundle that Azure's nodes need.
fn azure(tpm: &Swtpm, vmpl: u8, configuration: &str) -> String {
    let claims = paravisor_claims(tpm, configuration);
    let mut guest = MAKER.guest(Product::Genoa, &[]);
    guest.set(crate::verify::snp::report::at::VMPL, &[vmpl]);
    guest.set(crate::verify::snp::report::at::ID_KEY_DIGEST, &snp_policy("").0.azure.id_keys.items()[0].0);
    let snp = guest.report(&[sha256(claims.as_bytes()), [0; 32]].concat().try_into().unwrap()).unwrap();
    store_hcl_report(tpm, 2, &snp.report, &claims);

    let (mut pool, bundle) = (crate::service::vendor::pool::Pool::default(), tpm.state.path().join("bundle.pem"));
    snp.host_table.iter().for_each(|entry| pool.add(entry).unwrap());
    pool.save(&bundle).unwrap();
    format!("bundle = {bundle:?}")
}

#[test]
fn a_paravisors_vtpm_is_confidential_only_where_the_policy_knows_the_paravisor() {
    let Some(tpm) = Swtpm::blank() else { return };
    let bundle = azure(&tpm, 0, VM);
    let attester = Attester::new(&owners(), Start::AtBoot, Some(&tpm.tcti)).unwrap();
    let paravisor = || policy(Covers::Paravisor, &bundle);
    assert_eq!(attest(paravisor(), &attester).unwrap().assurance(), Assurance::Confidential);
    refused(attest(policy(Covers::Firmware, &bundle), &attester), Check::Chain, "snp_covers = \"paravisor\"");
    refused(attest(policy(Covers::Paravisor, ""), &attester), Check::Chain, "no VCEK");
    refused(attest_altered(paravisor(), &attester, |evidence| evidence.snp = None), Check::Chain, "vTPM alone");
    refused(attest_altered(paravisor(), &attester, |evidence| evidence.tpm = None), Check::Binding, "report data");
    let other_claims = |evidence: &mut Evidence| {
        evidence.tpm.as_mut().unwrap().voucher = crate::evidence::Voucher::Paravisor { claims: b"{}"[..].into() };
    };
    refused(attest_altered(paravisor(), &attester, other_claims), Check::Binding, "runtime claims");

    let (ours, theirs) = (session(), session());
    let relay = |request: &Request| attester.answer(&theirs, request);
    refused(exchange(&verifier(paravisor()), ("a", &ours, Start::AtBoot), relay), Check::Binding, "a quote of");
    tpm.extend(PcrHandle::Pcr9, [9; 32]);
    refused(attest(paravisor(), &attester), Check::Pcr, "PCR 9");
}

#[test]
fn only_the_paravisor_itself_can_vouch_for_a_key() {
    let Some(tpm) = Swtpm::blank() else { return };
    let policy = policy(Covers::Paravisor, &(azure(&tpm, 2, VM) + "\nvmpl = 2"));
    refused(
        attest(policy, &Attester::new(&owners(), Start::AtBoot, Some(&tpm.tcti)).unwrap()),
        Check::Vmpl,
        "claims from VMPL 2",
    );
}

#[test]
fn the_paravisors_signer_and_its_claims_about_the_vm_are_checked() {
    let admit = |configuration: &str, rules: &str| {
        let tpm = Swtpm::blank()?;
        let policy = policy(Covers::Paravisor, &format!("{}\n[azure]\n{rules}", azure(&tpm, 0, configuration)));
        Some(attest(policy, &Attester::new(&owners(), Start::AtBoot, Some(&tpm.tcti)).unwrap()))
    };
    let strict = "require_secure_boot = true\nallow_console = false\nallow_persisted_tpm = false\nvms = ['ab-12']";
    let vm =
        r#""console-enabled":false,"secure-boot":true,"tpm-enabled":true,"tpm-persisted":false,"vmUniqueId":"AB-12""#;
    let Some(admitted) = admit(vm, strict) else { return };
    admitted.unwrap();
    for (from, to, words) in [
        (r#""console-enabled":false"#, r#""console-enabled":true"#, "allow_console"),
        (r#""secure-boot":true"#, r#""secure-boot":false"#, "require_secure_boot"),
        (r#""tpm-enabled":true"#, r#""tpm-enabled":false"#, "vTPM is off"),
        (r#""tpm-persisted":false,"#, "", "allow_persisted_tpm"),
        (r#""vmUn"#, r#""filtered-vpci-devices-allowed":true,"vmUn"#, "allow_pci_devices"),
        ("AB-12", "CD-34", "azure.vms"),
    ] {
        refused(admit(&vm.replace(from, to), strict).unwrap(), Check::Paravisor, words);
    }
    refused(admit(vm, &format!("id_keys = ['{}']", "00".repeat(48))).unwrap(), Check::Paravisor, "ID key 942f");
    refused(admit("", "").unwrap(), Check::Format, "vm-configuration");
}

/// A log whose one event measures the kernel.
fn event_log() -> Vec<u8> {
    let header = [&b"Spec ID Event03\0"[..], &[0; 8], &[1, 0, 0, 0, 0x0b, 0, 32, 0, 0]].concat();
    let first = [&[0, 0, 0, 0, 3, 0, 0, 0][..], &[0; 20], &(header.len() as u32).to_le_bytes(), &header].concat();
    [&first[..], &[4, 0, 0, 0, 3, 0, 0, 0x80, 1, 0, 0, 0, 0x0b, 0], &KERNEL, &[0; 4]].concat()
}

fn google(tpm: &Swtpm, provider: &Authority, usage: KeyUsagePurpose) -> Attester {
    let key = primary(&mut tpm.context(), template(ECC_KEY)).out_public;
    tpm.store(0x01c1_0002, &provider.certify(&key, usage));
    tpm.store(0x01c1_0003, &hex::decode(ECC_KEY).unwrap());
    tpm.extend(PcrHandle::Pcr4, KERNEL);
    let log = tpm.state.path().join("event-log");
    std::fs::write(&log, event_log()).unwrap();
    MAKER
        .guest(Product::Milan, &[])
        .attester(&owners())
        .with_tpm_device(Tpm { event_log: log, ..Tpm::named(&tpm.tcti).unwrap() })
}

fn google_policy(provider: &Authority, minimum: Assurance) -> Policy {
    let mut policy =
        policy(Covers::Firmware, &format!("[tpm]\nchips = 'any'\nprovider_roots = ['''{}''']", provider.pem()));
    policy.0.minimum = minimum;
    policy
}

#[test]
fn a_providers_vtpm_with_snp_firmware_is_measured_if_its_log_replays() {
    let (Some(tpm), provider) = (Swtpm::blank(), Authority::new("Cloud")) else { return };
    let attester = google(&tpm, &provider, KeyUsagePurpose::DigitalSignature);
    let admit = |provider, minimum| attest(google_policy(provider, minimum), &attester);
    assert_eq!(admit(&provider, Assurance::Measured).unwrap().assurance(), Assurance::Measured);
    refused(admit(&provider, Assurance::Confidential), Check::Assurance, "is measured");
    let without_log = |evidence: &mut Evidence| match &mut evidence.tpm.as_mut().unwrap().voucher {
        crate::evidence::Voucher::Provider { event_log, .. } => event_log.0.clear(),
        _ => panic!("not the provider's key"),
    };
    refused(
        attest_altered(google_policy(&provider, Assurance::Measured), &attester, without_log),
        Check::EventLog,
        "no event log",
    );
    let namesake = Authority::new("Cloud");
    refused(admit(&namesake, Assurance::Measured), Check::Chain, "tpm.provider_roots");
    tpm.extend(PcrHandle::Pcr8, [8; 32]);
    refused(admit(&provider, Assurance::Measured), Check::EventLog, "for PCR 8");
}

#[test]
fn a_providers_certificate_must_be_for_signing() {
    let (Some(tpm), provider) = (Swtpm::blank(), Authority::new("Cloud")) else { return };
    let attester = google(&tpm, &provider, KeyUsagePurpose::KeyAgreement);
    refused(attest(google_policy(&provider, Assurance::Measured), &attester), Check::SigningKey, "may not sign");
}
