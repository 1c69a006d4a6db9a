//! Each check of an SNP report, on synthetic evidence that is validly signed and wrong in one way.

use super::*;
use crate::collect::attester::Processor;
use crate::synthetic::{Issuer, MEASUREMENT, in_days};
use crate::verify::snp::report::{at, policy as bits};
use crate::{Covers, Image};
use secmpi_wire::Assurance;

static PROVIDERS: LazyLock<Issuer> = LazyLock::new(|| Issuer::new("SEV-VLEK-Synthetic", 3, false, Some(&MAKER.root)));

fn appraise(guest: Guest, more_policy: &str) -> Result<Record> {
    attest(snp_policy(more_policy), &guest.attester(&owners()))
}

fn with(offset: usize, bytes: &[u8]) -> Guest {
    let mut guest = guest();
    guest.set(offset, bytes);
    guest
}

fn with_policy(more: u64) -> Guest {
    with(at::POLICY, &(bits::ALWAYS_SET | more).to_le_bytes())
}

fn provider_guest(issuer: &Issuer) -> Guest {
    let mut guest = with(at::KEY_INFO, &[1 << 2]);
    guest.set(at::CHIP_ID, &[0; 64]);
    guest.host_table[0] = guest.certificate(issuer, Product::Genoa, Some("cloud.example"));
    guest.host_table.push(issuer.certificate[..].into());
    guest
}

#[test]
fn every_product_and_report_version_is_confidential() {
    for (product, version) in
        Product::ALL.into_iter().flat_map(|product| (2..=5).map(move |version| (product, version)))
    {
        let mut guest = MAKER.guest(product, &owners());
        guest.set(at::VERSION, &[version]);
        if version == 2 {
            guest.set(at::CPUID, &[0; 3]);
            refused(appraise(guest.clone(), ""), Check::AliasCheck, "too old to say");
        }
        assert_eq!(
            appraise(guest, if version == 2 { "require_alias_check = false" } else { "" }).unwrap().summary(),
            "confidential: SEV-SNP under a synthetic root, image \"synthetic\""
        );
    }
    let siena = appraise(with(at::CPUID, &[0x19, 0xa0, 2]), "").unwrap();
    assert_eq!(siena.reappraise(&Policy::parse(&snp_policy("").to_toml()).unwrap()).unwrap(), Assurance::Confidential);
}

#[test]
fn a_malformed_report_is_refused_though_signed() {
    refused(appraise(with(at::VERSION, &[1]), ""), Check::Format, "version 1");
    refused(appraise(with(at::VERSION, &[6]), ""), Check::Format, "version 6");
    refused(appraise(with(at::SIGNATURE_ALGORITHM, &[2]), ""), Check::Format, "algorithm 2");
    refused(appraise(with(at::POLICY, &[0; 8]), ""), Check::Format, "bit 17");
    refused(appraise(with_policy(1 << 40), ""), Check::Format, "guest policy");
    refused(appraise(with(at::KEY_INFO, &[1 << 5]), ""), Check::Format, "key information");
    refused(appraise(with(at::LAUNCH_TCB + 3, &[1]), ""), Check::Format, "reserved bytes");
    for offset in [0x4c, 0x18b, 0x1eb, 0x1ef, 0x208, 0x29f, 0x2d0, 0x318, 0x49f] {
        refused(appraise(with(offset, &[1]), ""), Check::Format, &format!("reserved byte {offset:#x}"));
    }
    let longer = |evidence: &mut Evidence| evidence.snp.as_mut().unwrap().report.0.push(0);
    refused(attest_altered(snp_policy(""), &guest().attester(&owners()), longer), Check::Format, "1185 bytes");
}

#[test]
fn a_report_that_its_certificate_did_not_sign_is_refused() {
    let flip = |evidence: &mut Evidence| evidence.snp.as_mut().unwrap().report.0[0x10] ^= 1;
    refused(attest_altered(snp_policy(""), &guest().attester(&owners()), flip), Check::Signature, "did not sign");
}

#[test]
fn only_pinned_roots_are_trusted_and_only_within_their_dates() {
    let mut self_made = guest();
    self_made.host_table.extend([&MAKER.root, &MAKER.chips].map(|issuer| issuer.certificate[..].into()));
    let mut amd_only = snp_policy("");
    amd_only.0.snp.synthetic_roots = Default::default();
    refused(attest(amd_only, &self_made.attester(&owners())), Check::Chain, "from another authority");

    let (mut forged, namesake) = (guest(), Issuer::new("SEV-Synthetic", 2, false, None));
    forged.host_table[0] = forged.certificate(&namesake, Product::Genoa, None);
    refused(appraise(forged, ""), Check::Chain, "did not sign");

    let mut record = appraise(guest(), "").unwrap();
    for (days, words) in [(400, "VCEK certificate that expired"), (-2, "not valid before"), (9999, "root certificate")]
    {
        record.case.at = in_days(days);
        refused(record.reappraise(&snp_policy("")), Check::Validity, words);
    }
}

#[test]
fn the_kind_of_key_must_match_report_chain_and_policy() {
    let allowed = "vlek_providers = [\"cloud.example\"]";
    assert_eq!(appraise(provider_guest(&PROVIDERS), allowed).unwrap().assurance(), Assurance::Confidential);
    refused(appraise(provider_guest(&PROVIDERS), ""), Check::Provider, "cloud.example");
    refused(appraise(provider_guest(&PROVIDERS), "vlek_providers = [\"other\"]"), Check::Provider, "cloud.example");
    refused(appraise(provider_guest(&MAKER.chips), allowed), Check::SigningKey, "under the ASVK");
    refused(appraise(with(at::KEY_INFO, &[1 << 2]), allowed), Check::SigningKey, "the VLEK that the report names");
    for unsigned in [7 << 2, 2] {
        refused(appraise(with(at::KEY_INFO, &[unsigned]), ""), Check::SigningKey, "signed by a VCEK or VLEK");
    }
}

#[test]
fn the_revocation_list_must_be_there_fresh_signed_and_silent() {
    let with_lists = |lists: &[crate::bytes::Bytes], more| {
        let mut guest = guest();
        guest.host_table.splice(1.., lists.iter().cloned());
        appraise(guest, more)
    };
    let (revoking, foreign) = (MAKER.crl(-9..-1, &[&MAKER.chips]), Issuer::new("ARK-Synthetic", 1, false, None));
    let foreign = foreign.crl(in_days(-1), in_days(1), &[])[..].into();
    refused(with_lists(&[], ""), Check::Revocation, "no CRL");
    refused(with_lists(std::slice::from_ref(&foreign), ""), Check::Revocation, "no CRL");
    refused(with_lists(&[MAKER.crl(-9..-1, &[])], ""), Check::Revocation, "stale");
    refused(with_lists(&[MAKER.crl(1..9, &[])], ""), Check::Revocation, "not valid before");
    refused(with_lists(&[MAKER.crl(-1..9, &[]), revoking.clone()], ""), Check::Revocation, "a revoked ASK");
    refused(with_lists(&[revoking], "require_crl = false"), Check::Revocation, "a revoked ASK");
    with_lists(&[], "require_crl = false").unwrap();

    let mut record = with_lists(&[MAKER.crl(-1..9, &[&PROVIDERS])], "").unwrap();
    record.case.collateral.as_mut().unwrap().crls = vec![foreign];
    refused(record.reappraise(&snp_policy("")), Check::Revocation, "another authority");
}

#[test]
fn the_certificate_must_be_for_the_reported_tcb_chip_and_product() {
    refused(appraise(with(at::REPORTED_TCB, &[4]), ""), Check::Certificate, "the reported TCB, bootloader=4");
    refused(appraise(with(at::CHIP_ID, &[0; 8]), ""), Check::Certificate, "a VCEK for chip");
    refused(appraise(with(at::CPUID, &[0x19, 0x01]), ""), Check::Certificate, "model 0x1");
    appraise(with(at::CURRENT_TCB, &[4]), "").unwrap();
    appraise(with(at::CHIP_ID, &[0; 64]), "").unwrap();
}

#[test]
fn each_component_of_each_tcb_has_its_own_minimum_and_may_exceed_it() {
    let layouts = [
        (Product::Milan, &[(0, "bootloader"), (1, "tee"), (6, "snp"), (7, "microcode")][..]),
        (Product::Turin, &[(0, "fmc"), (1, "bootloader"), (2, "tee"), (3, "snp"), (7, "microcode")]),
    ];
    for (product, components) in layouts {
        for (offset, which) in
            [(at::REPORTED_TCB, "reported"), (at::COMMITTED_TCB, "committed"), (at::LAUNCH_TCB, "launch")]
        {
            for &(byte, name) in components {
                let mut guest = MAKER.guest(product, &owners());
                let lowered = guest.report[offset + byte] - 1;
                components.iter().for_each(|(other, _)| guest.set(offset + other, &[255]));
                guest.host_table[0] = guest.certificate(&MAKER.chips, product, None);
                appraise(guest.clone(), "").unwrap();
                guest.set(offset + byte, &[lowered]);
                guest.host_table[0] = guest.certificate(&MAKER.chips, product, None);
                refused(appraise(guest, ""), Check::Tcb, &format!("{name} version {lowered} in the {which} TCB"));
            }
        }
    }
    let mut policy = snp_policy("");
    policy.0.snp.minimum_tcb.remove(&Product::Genoa);
    refused(attest(policy, &guest().attester(&owners())), Check::Tcb, "no [snp.minimum_tcb.genoa]");
}

#[test]
fn a_draft_asks_each_processor_for_what_the_bulletins_do() {
    let mut policy =
        Policy::parse(&crate::Draft { images: snp_policy("").0.images, ..Default::default() }.to_toml()).unwrap();
    assert_eq!(
        (policy.warnings(), policy.0.snp.key_service.take().unwrap()),
        (vec![], "https://kdsintf.amd.com".into())
    );
    policy.0.snp.synthetic_roots = snp_policy("").0.snp.synthetic_roots;
    let milan = |stepping, snp, microcode, mitigations| {
        let mut guest = MAKER.guest(Product::Milan, &owners());
        guest.set(at::CPUID + 2, &[stepping]);
        [at::REPORTED_TCB, at::COMMITTED_TCB, at::LAUNCH_TCB]
            .into_iter()
            .for_each(|at| guest.set(at + 6, &[snp, microcode]));
        [at::LAUNCH_MITIGATIONS, at::CURRENT_MITIGATIONS].into_iter().for_each(|at| guest.set(at, &[mitigations]));
        guest.host_table[0] = guest.certificate(&MAKER.chips, Product::Milan, None);
        attest(policy.clone(), &guest.attester(&owners()))
    };
    milan(1, 29, 222, 0x12).and(milan(2, 29, 71, 0x12)).unwrap();
    refused(milan(1, 29, 221, 0x12), Check::Tcb, "at least 222");
    refused(milan(1, 28, 222, 0x12), Check::Tcb, "at least 29");
    for mitigations in [0x02, 0x10] {
        refused(milan(1, 29, 222, mitigations), Check::Mitigations, "the bits 0x12");
    }
    refused(milan(3, 29, 255, 0x12), Check::Tcb, "[snp.minimum_tcb_by_cpu.190103]");
    assert!(snp_policy("").warnings().iter().any(|warning| warning.contains("has since fixed is accepted on Milan")));
}

#[test]
fn debugging_migration_vmpl_and_smt_are_checked() {
    refused(appraise(with_policy(bits::DEBUG), ""), Check::Debug, "debug guest");
    refused(appraise(with_policy(bits::MIGRATE_MA), ""), Check::Migration, "MIGRATE_MA");
    refused(appraise(with(at::VMPL, &[2]), ""), Check::Vmpl, "VMPL 2");
    appraise(with(at::VMPL, &[2]), "vmpl = 2").unwrap();
    for guest in [with_policy(bits::SMT), with(at::PLATFORM_INFO, &[0x21])] {
        appraise(guest.clone(), "").unwrap();
        refused(appraise(guest, "allow_smt = false"), Check::Smt, "allow_smt");
    }
    appraise(guest(), "allow_smt = false").unwrap();
}

/// The record of a node whose memory was not checked for aliases, marked with this version.
fn record_without_alias_check(version: u32) -> Record {
    let unchecked = with(at::PLATFORM_INFO, &[0x1f]);
    let mut json = serde_json::to_value(appraise(unchecked, "require_alias_check = false").unwrap()).unwrap();
    json["version"] = version.into();
    serde_json::from_value(json).unwrap()
}

#[test]
fn memory_must_have_been_checked_for_aliases_whatever_version_the_record_claims() {
    refused(appraise(with(at::PLATFORM_INFO, &[0x1f]), ""), Check::AliasCheck, "not checked for aliases");
    let from_receipt = Policy::parse(&snp_policy("").to_toml()).unwrap();
    for version in [1, 2] {
        refused(record_without_alias_check(version).reappraise(&from_receipt), Check::AliasCheck, "");
    }
}

#[test]
fn the_first_releases_rules_hold_only_for_a_policy_that_it_could_have_written() {
    let of_today = snp_policy("").to_toml();
    let of_first_release = of_today.replace("require_alias_check = true\n", "");
    let lenient = Policy::parse_first_release(&of_first_release).unwrap();
    assert_eq!(record_without_alias_check(1).reappraise(&lenient).unwrap(), Assurance::Confidential);

    for (text, setting) in [
        (of_today, "snp.require_alias_check"),
        (format!("{of_first_release}[azure]\nallow_pci_devices = false"), "azure.allow_pci_devices"),
        (format!("{of_first_release}[azure]\nid_keys = ['{}']", "ab".repeat(48)), "azure.id_keys"),
    ] {
        let refusal = Policy::parse_first_release(&text).unwrap_err().to_string();
        assert!(refusal.contains(&format!("sets {setting}, so secmpi 0.1.0 did not write it")), "{refusal}");
    }
}

#[test]
fn required_mitigations_must_hold_at_launch_and_now() {
    let vectors = |version, launch, current| {
        let (mut guest, mut policy) = (with(at::VERSION, &[version]), snp_policy(""));
        guest.set(at::LAUNCH_MITIGATIONS, &[launch]);
        guest.set(at::CURRENT_MITIGATIONS, &[current]);
        policy.0.snp.minimum_tcb.get_mut(&Product::Genoa).unwrap().mitigations = 0b101;
        attest(policy, &guest.attester(&owners()))
    };
    vectors(5, 0b101, 0b111).unwrap();
    refused(vectors(5, 0b001, 0b111), Check::Mitigations, "0x1 at launch");
    refused(vectors(5, 0b111, 0b110), Check::Mitigations, "0x6 now");
    refused(vectors(4, 0, 0), Check::Mitigations, "version 4");
}

#[test]
fn the_measurement_must_be_of_one_of_the_images() {
    let other = with(at::MEASUREMENT, &[0xee; 48]);
    refused(appraise(other.clone(), ""), Check::Measurement, &hex::encode(MEASUREMENT));
    let mut policy = snp_policy("");
    let snp_measurements = vec![[0xdd; 48], [0xee; 48]];
    policy.0.images.push(Image { name: "next".into(), snp_measurements, ..policy.0.images[0].clone() });
    assert!(attest(policy, &other.attester(&owners())).unwrap().summary().ends_with("\"next\""));
}

#[test]
fn the_operators_copy_of_the_image_is_refused() {
    refused(appraise(MAKER.guest(Product::Genoa, &[STRANGER]), ""), Check::Owner, "host data");
    refused(appraise(with(at::HOST_DATA, &[0; 32]), ""), Check::Owner, "host data");
}

#[test]
fn an_agent_does_not_serve_others_than_its_host_data_names() {
    let start = |guest: Guest, owners: &[PublicKey]| {
        Attester::over(Some(Processor::Snp(Box::new(guest))), None, owners, Start::AtBoot)
    };
    refused(start(guest(), &[STRANGER]), Check::Owner, "this agent's owners");
    refused(start(guest(), &[OWNER.public(), STRANGER]), Check::Owner, "this agent's owners");
    refused(start(with(at::HOST_DATA, &[0; 32]), &owners()), Check::Owner, "host data 0000");
    start(guest(), &owners()).unwrap();
}

#[test]
fn a_report_from_another_connection_is_refused() {
    let (attester, ours) = (guest().attester(&owners()), session());
    let relay = |request: &Request| attester.answer(&Session { exporter: random(), ..ours }, request);
    refused(exchange(&verifier(snp_policy("")), ("a", &ours, Start::AtBoot), relay), Check::Binding, "report data");
}

#[test]
fn chips_and_images_are_allowed_and_denied_by_list() {
    let (mut listed, turin) = (guest(), MAKER.guest(Product::Turin, &owners()));
    let chips = format!("chips = [\"{}\", \"{}\"]\n", listed.chip(), &turin.chip()[..16]);
    // Masking its ID does not hide a chip: the certificate names it.
    listed.set(at::CHIP_ID, &[0; 64]);
    for guest in [listed, turin] {
        appraise(guest.clone(), &chips).unwrap();
        refused(appraise(guest, &format!("[deny]\n{chips}")), Check::DenyList, "deny.chips");
    }
    refused(appraise(guest(), &chips), Check::Chip, "found chip");
    let with_provider = chips + "vlek_providers = [\"cloud.example\"]";
    refused(appraise(provider_guest(&PROVIDERS), &with_provider), Check::Chip, "names no chip");
    let images = format!("[deny]\nimages = [\"{}\"]", hex::encode(MEASUREMENT));
    refused(appraise(guest(), &images), Check::DenyList, "deny.images");
}

#[test]
fn firmware_that_is_not_known_is_never_confidential() {
    for firmware in [None, Some("ovmf-amdsev".to_owned())] {
        let mut stored = snp_policy("");
        stored.0.images[0].snp_firmware = firmware;
        assert!(stored.warnings().join("\n").contains("measure again"));
        refused(attest(stored, &guest().attester(&owners())), Check::Assurance, "measure again");
    }
}

#[test]
fn firmware_alone_or_a_late_agent_is_never_confidential() {
    let mut firmware = snp_policy("");
    firmware.0.images[0].snp_covers = Some(Covers::Firmware);
    refused(attest(firmware, &guest().attester(&owners())), Check::Assurance, "firmware alone");

    let late = Attester::bare(&owners(), Start::AfterBoot).with_snp(guest());
    refused(attest(snp_policy(""), &late), Check::Assurance, "started after boot");
    refused(attest_altered(snp_policy(""), &late, |evidence| evidence.start = Start::AtBoot), Check::Binding, "");
    let (boastful, session) = (guest().attester(&owners()), session());
    let answer = |request: &Request| boastful.answer(&session, request);
    refused(
        exchange(&verifier(snp_policy("")), ("a", &session, Start::AfterBoot), answer),
        Check::Assurance,
        "after boot",
    );
}
