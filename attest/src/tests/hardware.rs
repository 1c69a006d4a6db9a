//! Evidence that real processors and clouds signed, read from `../shared/evidence` beside the checkout.

use super::*;
use crate::verify::snp::chain::{Authority, Collateral, Genuine};
use crate::{Bundle, Covers, Saved, SavedQuote, Survey, Time, x509};
use secmpi_wire::Assurance;
use serde_json::Value;
use std::fs;
use std::path::{Path, PathBuf};

pub struct Set(pub PathBuf);

pub fn set(name: &str) -> Option<Set> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/evidence").join(name);
    if path.is_dir() { Some(Set(path)) } else { skip("../shared/evidence is absent") }
}

pub fn snp_sets() -> Option<Vec<Set>> {
    let paths = fs::read_dir(set("")?.0).unwrap().map(|entry| entry.unwrap().path());
    let sets: Vec<Set> = paths.filter(|path| path.join("report.bin").exists()).map(Set).collect();
    assert!(sets.len() >= 12);
    Some(sets)
}

pub fn date(text: &str) -> Time {
    text.parse().unwrap()
}

impl Set {
    pub fn expected(&self) -> Value {
        serde_json::from_slice(&fs::read(self.0.join("expected.json")).unwrap()).unwrap()
    }

    /// The first second at which its certificate was valid.
    pub fn valid(&self) -> Time {
        date(self.expected()["certs"]["vek"]["not_before"].as_str().unwrap())
    }

    pub fn report(&self) -> Saved {
        let mut certificates = vec![self.0.join("vek.der"), self.0.join("../amd-roots/milan.crl")];
        if self.expected()["signing_key"] == "vlek" {
            certificates.push(self.0.join("../amd-roots/milan-asvk.pem"));
        }
        Saved { report: Some(self.0.join("report.bin")), certificates, ..Saved::default() }
    }

    pub fn quote(&self, certificate: Option<PathBuf>) -> Option<SavedQuote> {
        let path = |name| self.0.join(name);
        Some(SavedQuote {
            message: path("quote.msg"),
            signature: path("quote.sig"),
            pcrs: path("pcrs.bin"),
            certificate,
        })
    }

    /// The policy that `secmpi policy init` drafts from the evidence.
    fn policy(&self, saved: &Saved, require_crl: bool) -> Policy {
        let survey = Survey { name: "real".into(), covers: Some(Covers::Kernel), ..Survey::default() };
        let mut policy = Policy::parse(&survey.saved(saved, self.valid()).unwrap().to_toml()).unwrap();
        // These reports are of others' firmware. The tests are of everything else.
        let image = &mut policy.0.images[0];
        image.snp_firmware = image.has_unknown_firmware().then(|| crate::GUEST_FIRMWARE.into());
        (policy.0.snp.require_crl, policy.0.snp.key_service) = (require_crl, None);
        policy
    }
}

#[test]
fn every_report_gives_its_expected_values() {
    const SAME: &str = "product report_version signing_key measurement report_data host_data id_key_digest policy debug \
        migrate_ma smt_allowed vmpl platform_info chip_id reported_tcb current_tcb committed_tcb launch_tcb firmware \
        launch_mit_vector current_mit_vector";
    for set in snp_sets().into_iter().flatten() {
        let (found, expected) =
            (serde_json::to_value(set.report().inspect(set.valid()).unwrap()).unwrap(), set.expected());
        for (ours, theirs) in
            SAME.split(' ').map(|key| (key, key)).chain([("cpuid", "cpuid_fms"), ("provider", "csp_id")])
        {
            assert_eq!(found.get(ours).unwrap(), expected.get(theirs).unwrap(), "{ours} of {}", set.0.display());
        }
    }
}

#[test]
fn every_report_passes_its_own_draft_but_the_debug_guest_and_those_without_an_alias_check() {
    for set in snp_sets().into_iter().flatten() {
        let (saved, expected) = (set.report(), set.expected());
        let (policy, nonce) =
            (set.policy(&saved, false), hex::decode(expected["report_data"].as_str().unwrap()).unwrap());
        let verify = |nonce: &[u8], owners: &[PublicKey]| saved.verify(&policy, Some(nonce), owners, set.valid());
        if expected["debug"] == true {
            refused(verify(&nonce, &[]), Check::Debug, "0xb0000");
            continue;
        }
        if expected["report_version"] == 2 {
            refused(verify(&nonce, &[]), Check::AliasCheck, "too old to say");
            continue;
        }
        let is_patched = expected["committed_tcb"]["snp"] == 29;
        assert_eq!(is_patched, !policy.warnings().join("").contains("has since fixed"), "{}", set.0.display());
        assert_eq!(verify(&nonce, &[]).unwrap().not_checked, ["owners"]);
        refused(verify(b"another nonce", &[]), Check::Binding, "report data");
        refused(verify(&nonce, &owners()), Check::Owner, "host data");
    }
}

#[test]
fn the_pinned_roots_are_amds() {
    let Some(roots) = set("amd-roots") else { return };
    let (expected, rules) = (roots.expected(), Default::default());
    for product in Product::ALL {
        let (authority, name) = (Authority::of(product, &rules), product.key());
        for (certificate, role) in [(authority.root, "ark"), (authority.signing_key, "ask")] {
            assert_eq!(
                hex::encode(crate::session::sha256(&certificate.der)),
                expected[format!("{name}-{role}")]["sha256"]
            );
        }
        let asvk = x509::certificates(&fs::read(roots.0.join(format!("{name}-asvk.pem"))).unwrap()).unwrap().remove(0);
        assert_eq!(
            Product::ALL.map(|other| Authority::of(other, &rules).issued(&asvk)),
            Product::ALL.map(|p| p == product)
        );
        assert!(asvk.subject().to_string().contains("CN=SEV-VLEK"));
    }
}

#[test]
fn the_expired_vlek_and_the_stale_crl_are_refused_for_those_reasons() {
    let (Some(aws), Some(milan)) = (set("snp-milan-aws-vlek"), set("snp-milan-stogas")) else { return };
    refused(aws.report().inspect(date("2026-01-01")), Check::Validity, "VLEK certificate that expired at 2025-12-10");
    let (saved, policy) = (milan.report(), milan.policy(&milan.report(), true));
    saved.verify(&policy, None, &[], date("2026-08-01")).unwrap();
    refused(
        saved.verify(&policy, None, &[], date("2026-08-08")),
        Check::Revocation,
        "stale CRL, which expired at 2026-08-08",
    );
}

#[test]
fn changing_any_one_byte_of_a_report_makes_it_fail() {
    let Some(set) = set("snp-turin-oak") else { return };
    let (policy, at) = (Policy::builtin(Assurance::Confidential), set.valid());
    let (report, collateral): (_, Collateral) =
        (fs::read(set.0.join("report.bin")).unwrap(), set.report().facts(&policy, at).unwrap().1.unwrap());
    let verify = |report: &[u8]| Genuine::verify(report, &collateral, &policy.0.snp, at);
    verify(&report).unwrap();
    for offset in 0..report.len() {
        let mut changed = report.clone();
        changed[offset] ^= 1 << (offset % 8);
        assert!(verify(&changed).is_err(), "byte {offset:#x}");
    }
}

#[test]
fn a_report_is_read_with_the_certificate_table_that_follows_it() {
    let Some(set) = set("snp-genoa-oak") else { return };
    let [report, vcek] = ["report.bin", "vek.der"].map(|name| fs::read(set.0.join(name)).unwrap());
    let file = tempfile::NamedTempFile::new().unwrap();
    let inspect = |appended: &[u8], certificates: Vec<PathBuf>| {
        fs::write(&file, [&report, appended].concat()).unwrap();
        Saved { report: Some(file.path().into()), certificates, ..Saved::default() }.inspect(set.valid())
    };
    let vcek_guid = hex::decode("63da758de6644564adc5f4b93be8accd").unwrap();
    let table = [&vcek_guid[..], &48u32.to_le_bytes(), &(vcek.len() as u32).to_le_bytes(), &[0; 24], &vcek].concat();
    let alone = set.report().inspect(set.valid()).unwrap().to_string();
    assert_eq!(inspect(&table, Vec::new()).unwrap().to_string(), alone);
    assert_eq!(inspect(&[0; 4096], set.report().certificates).unwrap().to_string(), alone);
    for damaged in [&table[..table.len() - 1], &[0], b"this is no table of certificates"] {
        refused(inspect(damaged, set.report().certificates), Check::Format, "1184");
    }
}

#[test]
fn another_chips_certificate_is_refused() {
    let (Some(one), Some(other)) = (set("snp-milan-virtee"), set("snp-milan-trustee")) else { return };
    let mixed = Saved { certificates: other.report().certificates, ..one.report() };
    refused(mixed.inspect(date("2026-01-01")), Check::Certificate, "a VCEK for chip");
}

#[test]
fn azures_quotes_verify_under_the_key_that_the_report_binds() {
    for set in snp_sets().into_iter().flatten().filter(|set| set.0.join("hcl-report.bin").exists()) {
        let saved = Saved { report: Some(set.0.join("hcl-report.bin")), quote: set.quote(None), ..set.report() };
        let (policy, expected) = (set.policy(&saved, false), set.expected());
        let nonce = hex::decode(expected["azure"]["quote"]["nonce"].as_str().unwrap()).unwrap();
        let finding = saved.verify(&policy, Some(&nonce), &[], set.valid()).unwrap();
        assert_eq!(
            (finding.assurance(), policy.images()[0].snp_covers),
            (Assurance::Confidential, Some(Covers::Paravisor))
        );
        refused(saved.verify(&policy, Some(b"stale"), &[], set.valid()), Check::Binding, "a quote of");
        let other = Set(set.0.with_file_name(if expected["product"] == "Milan" {
            "azure-snp-genoa"
        } else {
            "azure-snp-milan-v1"
        }));
        let mixed = Saved { quote: other.quote(None), ..saved };
        refused(mixed.verify(&policy, None, &[], set.valid()), Check::Signature, "attestation key did not sign");
    }
}

#[test]
fn microsofts_id_key_admits_each_of_its_paravisors_and_no_other_guest() {
    let (Some(azure), Some(other)) = (set("azure-snp-milan-v1"), set("snp-milan-microsoft")) else { return };
    let saved =
        |set: &Set| Saved { report: Some(set.0.join("hcl-report.bin")), quote: set.quote(None), ..set.report() };
    let mut policy = azure.policy(&saved(&azure), false);
    (policy.0.images[0].any_signed_paravisor, policy.0.images[0].snp_measurements) = (true, Vec::new());
    let mut policy = Policy::parse(&policy.to_toml()).unwrap();
    saved(&azure).verify(&policy, None, &[], azure.valid()).unwrap();
    refused(other.report().verify(&policy, None, &[], other.valid()), Check::Chain, "no vTPM bound to the report");
    policy.0.azure.id_keys = crate::policy::list::Allowed::Only(vec![crate::bytes::Hex([0; 48])]);
    refused(saved(&azure).verify(&policy, None, &[], azure.valid()), Check::Paravisor, "ID key 942f");
}

#[test]
fn googles_quote_is_measured_and_its_log_replays() {
    let Some(set) = set("gcp-vtpm") else { return };
    let (path, at) = (|name: &str| set.0.join(name), date("2026-01-01"));
    let saved =
        |log| Saved { quote: set.quote(Some(path("ak-cert.der"))), event_log: Some(path(log)), ..Saved::default() };
    let survey = |root| Survey { name: "cos".into(), provider_roots: vec![path(root)], ..Survey::default() };
    let draft = survey("tpm_ek_intermediate_2.crt").saved(&saved("eventlog.bin"), at).unwrap();
    let policy = Policy::parse(&draft.to_toml()).unwrap();
    let verify = |log| saved(log).verify(&policy, Some(&[0x90, 0x09]), &[], at);
    assert_eq!(verify("eventlog.bin").unwrap().assurance(), Assurance::Measured);
    refused(verify("eventlog-ubuntu-2404-amd-sevsnp.bin"), Check::EventLog, "for PCR 0");
    refused(survey("tpm_ek_intermediate_3.crt").saved(&saved("eventlog.bin"), at), Check::Chain, "provider_roots");

    let log = fs::read(path("eventlog.bin")).unwrap();
    refused(
        crate::verify::tpm::event_log::replay(&log[..log.len() - 1]).map_err(Error::from),
        Check::Format,
        "truncated",
    );
}

#[test]
fn a_bundle_of_real_certificates_serves_offline() {
    let Some(set) = set("snp-milan-stogas") else { return };
    let (directory, at) = (tempfile::tempdir().unwrap(), date("2026-08-01"));
    let (saved, path) = (set.report(), directory.path().join("amd.pem"));
    let bundle = Bundle {
        reports: saved.report.iter().cloned().collect(),
        files: saved.certificates.clone(),
        ..Bundle::default()
    };
    let lines = bundle.write(&path, at).unwrap();
    assert_eq!(lines, ["Milan: 1 VCEK or VLEK, a revocation list that is fresh until 2026-08-08T00:00:00Z"]);
    let mut policy = set.policy(&saved, true);
    policy.0.snp.bundle = Some(path);
    Saved { certificates: Vec::new(), ..saved }.verify(&policy, None, &[], at).unwrap();
}
